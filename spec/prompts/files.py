"""Reads prompts from JSON, JSON Lines, a spreadsheet's CSV or TSV, or plain text. docs/prompts.md has the rules."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from spec.prompts.messages import joined
from spec.prompts.records import Prompt
from target.errors import UserError
from target.files import read_bytes

BUNDLED = Path(__file__).with_name("bundled.jsonl")  # model-written, and never trained on
MOST_BYTES = 1 << 30
KEYS = "prompt", "turns", "messages", "conversations", "prompt_ids"
NAMED = "'prompt', 'turns', 'messages', 'conversations' or 'prompt_ids'"
OTHERS = "category", "domain", "system"
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
SEPARATORS, NO_SEPARATOR = ",\t;|", "\0"
HEADER_LINES = 30  # a table's header must lie within this many lines
FENCED = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
SPACE = re.compile(r"\s*")

Records = Iterator[tuple[str, Any]]  # each with its origin


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise UserError(f"prompts={path}: {suffix} files are not read. Save it as CSV in UTF-8, or as JSON Lines.")
    text = read_text(path)
    if suffix != ".txt" and (fenced := FENCED.fullmatch(text.rstrip())):  # as pasted from a chat
        text = fenced[1]
    opening = text.lstrip()[:100]
    if suffix in (".csv", ".tsv"):
        records = table(text, path, SEPARATORS)
    elif suffix in (".json", ".jsonl") or re.match(r'\{\s*"|\[\s*\{' if suffix == ".txt" else r'[{\["]', opening):
        records = json_records(text, path)
    elif KEYS[0] in map(key_of, opening.partition("\n")[0].split("\t")):  # a spreadsheet's "Unicode text"
        records = table(text, path, "\t")
    else:
        records = ((f"{path}, line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    if not (prompts := [parse(record, origin) for origin, record in records]):
        raise UserError(f"prompts={path} holds no prompts. Put one on each line.")
    return prompts


def read_text(path: Path) -> str:
    data = read_bytes(path, MOST_BYTES)
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    except UnicodeError as error:
        raise UserError(f"prompts={path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"prompts={path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    # Files that were joined have a byte-order mark where each began.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lower()


def key_of(name: str) -> str:
    return re.sub(r"[\s-]+", "_", folded(name))


def json_records(text: str, path: Path) -> Records:
    """Yields the records of consecutive JSON values, each a record, a list of them, or an object with such a list."""
    decoder, line, counted, at = json.JSONDecoder(), 1, 0, 0
    while (space := SPACE.match(text, at)) and (at := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        origin = f"{path}, line {line}"
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin} is not valid JSON ({error}). Use one object a line, or a .txt file.") from error
        if isinstance(value, dict) and not set(KEYS) & set(map(key_of, value)):
            lists = [
                items for key, items in value.items() if key_of(key) in ("prompts", "data", "items", "records", "rows")
            ]
            value = lists[0] if len(lists) == 1 and isinstance(lists[0], list) else value
        if isinstance(value, list) and not (
            value and "role" in fields_of(value[0]) and "content" in fields_of(value[0])
        ):
            yield from ((f"{origin}, item {n}", record) for n, record in enumerate(value, 1))
        else:
            yield origin, value


def find_header(text: str, separators: str) -> tuple[int, str, list[str]] | None:
    """Returns a header's line, separator and names. A title above it may name a column too, so the fullest row wins."""
    candidates = [
        (number, separator, [key_of(cell.strip().strip('"')) for cell in next(csv.reader([line], delimiter=separator))])
        for number, line in enumerate(islice(io.StringIO(text), HEADER_LINES))
        for separator in separators
    ]
    headers = [header for header in candidates if set(KEYS) & set(header[2])]
    return max(headers, key=lambda header: len({*KEYS, *OTHERS} & set(header[2])), default=None)


def table(text: str, path: Path, separators: str) -> Records:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    if not (header := find_header(text, separators)):
        raise UserError(
            f"prompts={path} has no header with a column named {NAMED}. Its first line is "
            f"{text.lstrip().partition(chr(10))[0][:80]!r}. Add or rename that column, or use a .txt file."
        )
    top, separator, names = header
    if twice := next((name for name in (*KEYS, *OTHERS) if names.count(name) > 1), None):
        raise UserError(f"{path}, line {top + 1} has two columns named '{twice}'. Rename one.")
    lines = islice(io.StringIO(text), top + 1, None)
    # A lone column's cells are whole lines, as nothing shows which separator they would have quoted.
    rows = csv.reader(lines, delimiter=separator if names[1:] else NO_SEPARATOR, strict=True, skipinitialspace=True)
    while True:
        origin = f"{path}, line {top + rows.line_num + 2}"
        try:
            # Spaces pad a cell, but may matter in one of several lines.
            cells = [cell if "\n" in cell.strip() else cell.strip() for cell in next(rows)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(
                f"{origin} has unmatched quotes ({error}). Quote the cell, and double those in it."
            ) from error
        if any(cells[len(names) :]):
            raise UserError(f"{origin} has more cells than the header. Put quotes around any that holds {separator!r}.")
        if any(cells) and [*map(key_of, cells)] != names:
            yield (
                origin,
                {name: cell_value(name, cell, origin) for name, cell in zip(names, cells, strict=False) if cell},
            )


def cell_value(name: str, cell: str, origin: str) -> Any:
    try:
        return json.loads(cell) if name in KEYS[1:] else cell
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{origin}: '{name}' should be a JSON list. For plain text, name the column 'prompt'."
        ) from error


def fields_of(record: Any) -> dict[str, Any]:
    return {key_of(key): value for key, value in record.items()} if isinstance(record, dict) else {"prompt": record}


def parse(record: Any, origin: str) -> Prompt:
    fields = fields_of(record)
    domain = folded(str(fields.get("category") or fields.get("domain") or "")) or "all"
    system = [{"role": "system", "content": text}] if isinstance(text := fields.get("system"), str) and text else []
    match fields:
        case {"prompt": str(first)} | {"turns": str(first)}:
            turns = [first]
        case {"turns": [_, *_] as turns} if all(isinstance(turn, str) for turn in turns):
            pass
        case {"messages": [_, *_] as listed} | {"prompt": [dict(), *_] as listed}:
            messages = [message_of(entry, origin) for entry in listed]
            messages = messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages
            return Prompt(messages if messages[0]["role"] == "system" else system + messages, domain, origin)
        case {"conversations": [*listed]}:
            messages = [message_of(entry, origin) for entry in listed]
            if unknown := {message["role"] for message in messages} - {"system", "user", "assistant"}:
                raise UserError(f"{origin} has the speaker {min(unknown)!r:.40}. Use 'system', 'human' and 'gpt'.")
            system = [message for message in messages if message["role"] == "system"] or system
            turns = [message["content"] for message in messages if message["role"] == "user"]
        case {"prompt_ids": [*ids]} if all(type(token) is int for token in ids):
            return Prompt(ids, domain, origin)
        case _:
            turns = []
    if not turns or not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise UserError(f"{origin} has no usable prompt, or an empty turn. Give each record {NAMED}.")
    return Prompt(
        [*system, {"role": "user", "content": turns[0]}] if system else turns[0], domain, origin, (*turns[1:],)
    )


def message_of(entry: Any, origin: str) -> dict[str, Any]:
    match fields_of(entry):
        case {"role": str(role), "content": content, **rest} | {"from": str(role), "value": content, **rest}:
            if isinstance(content, list):
                content = [fields_of(part) if isinstance(part, dict) else part for part in content]
            return {"role": ROLES.get(key_of(role), key_of(role)), "content": joined(content), **rest}
    raise UserError(f"{origin} has no usable prompt. Give each message 'role' and 'content', or 'from' and 'value'.")
