"""Reads a prompt file, by the reader that its name and first characters call for.

A file with any other suffix, such as Markdown, YAML or XML, is refused unless it holds JSON, as its syntax would run as
prompts.
"""

import json
import logging
import re
from pathlib import Path

from spec.prompts.contents import BOM, read_data, text_of
from spec.prompts.fields import (
    CONSTRAINTS,
    KEYS,
    LISTS,
    OTHERS,
    PASSAGES,
    QUESTIONS,
    Notes,
    Records,
    fields_of,
    key_of,
    parse,
)
from spec.prompts.frames import rows_of
from spec.prompts.header import find_header
from spec.prompts.records import Prompt
from spec.prompts.tables import csv_records, heads_of, parquet_records, workbook_records
from target.base.errors import UserError

log = logging.getLogger(__name__)

BUNDLED = Path(__file__).with_name("bundled.jsonl")  # model-written, and never trained on
JSON, TABLES, WORKBOOKS = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".xlsx", ".xlsm", ".xls", ".ods")
COMPRESSED = ".gz", ".bz2", ".xz"
PLAIN = ".txt", ".text", ""  # any other kind of file has a syntax, which would run as prompts
WRAPPERS = "prompts", "data", "items", "records", "rows"
FENCED = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
SPACE = re.compile(r"\s*")
# A prompt in a .txt may open with a bracket too, so these ask for more: an object, or a whole list of strings or ids.
JSON_IN_TEXT = re.compile(r"""\{\s*"|\[\s*\{|\[[\[\s]*["'].*["'][\s,\]]*\]\Z|\[\s*\n|\[[\d\s,\[\]]*\]\Z""", re.DOTALL)
YAML_IN_TEXT = re.compile(r"(---\n)?(prompts:\s*\n\s*- |- (prompt|turns|messages):)")


def read_prompts(path: Path) -> list[Prompt]:
    notes = Notes()
    prompts = [prompt for origin, record in records_of(path, notes) if (prompt := parse(record, origin, notes))]
    notes.log()
    if not prompts:
        raise UserError(f"prompts={path} holds no prompts. Put one on each line, or in each row below a header.")
    return prompts


def records_of(path: Path, notes: Notes) -> Records:
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()
    data = read_data(path)
    if suffix in WORKBOOKS:
        return workbook_records(data, path)
    if suffix == ".parquet":
        return parquet_records(data, path)
    text = text_of(data, path, unicode_only=suffix in JSON)
    # Files that were joined have a byte-order mark where each began, and tables have their header there.
    header = text.partition("\n")[0] if suffix in TABLES else ""
    text = text.replace(f"\n{BOM}{header}\n", "\n\n").replace(f"\n{BOM}", "\n")
    fenced = FENCED.fullmatch(text.rstrip())  # as pasted from a chat
    if fenced and (suffix != ".txt" or JSON_IN_TEXT.match(fenced[1].strip())):
        text = fenced[1]
    if suffix in TABLES:
        return csv_records(text, path)
    if suffix in JSON or (JSON_IN_TEXT.match(text.strip()) if suffix == ".txt" else re.match(r'\s*[{\["]', text)):
        return json_records(text, path, notes)
    if suffix not in PLAIN or YAML_IN_TEXT.match(text.lstrip()):
        kind = "YAML" if suffix in (*PLAIN, ".yaml", ".yml") else f"a {suffix} file"
        raise UserError(
            f"{path}, line 1: {kind} is not read. Save it as JSON Lines, as CSV, or as a .txt with one prompt a line."
        )
    return text_records(text, path)


def text_records(text: str, path: Path) -> Records:
    """Returns a prompt for each line, or a table's rows if the first line is plainly its header."""
    if "prompt" in (names := [*map(key_of, text.lstrip().partition("\n")[0].split("\t"))]):  # Excel's "Unicode text"
        if not names[1:]:
            log.warning("%s begins with the line 'prompt', which is read as a table's header.", path)
        return csv_records(text, path, "\t")
    header = find_header(heads_of(text))
    if header and header.is_plain:
        if header.is_first:
            log.warning("%s, line %d is a table's header, so the file is read as CSV.", path, header.line)
            return csv_records(text, path)
        log.warning("%s, line %d runs as a prompt. If it is a table's header, name the file .csv.", path, header.line)
    return ((f"{path}, line {n}", line.rstrip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def json_records(text: str, path: Path, notes: Notes) -> Records:
    """Yields the records of consecutive JSON values, each a record, a list of them, a table or a wrapper."""
    decoder, line, counted, at = json.JSONDecoder(), 1, 0, 0
    while (space := SPACE.match(text, at)) and (at := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        origin = f"{path}, line {line}"
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{origin} is not valid JSON ({error}). Use one object a line, or a .txt file of plain lines."
            ) from error
        if isinstance(value, dict) and (rows := rows_of(value, origin)) is not None:
            yield from ((f"{origin}, index {label}", record) for label, record in rows)
            continue
        if isinstance(value, dict) and not set(KEYS) & set(map(key_of, value)):
            lists = [items for key, items in value.items() if key_of(key) in WRAPPERS]
            if len(lists) == 1 and isinstance(lists[0], list):
                outside = *QUESTIONS, *PASSAGES, *OTHERS, *LISTS, *CONSTRAINTS
                notes.unread(fields_of(value), outside, origin, "is outside the records")
                value = lists[0]
        if isinstance(value, list) and not (value and {"role", "content"} <= set(fields_of(value[0]))):
            yield from ((f"{origin}, item {n}", record) for n, record in enumerate(value, 1))
        else:
            yield origin, value
