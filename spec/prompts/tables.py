"""The records of CSV files, workbooks and Parquet files."""

import csv
import io
import json
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from spec.prompts.contents import MOST_BYTES, too_large
from spec.prompts.fields import COLUMNS, KEYS, NAMED, RELATED, Records, check_names, key_of, names_prompts
from spec.prompts.header import HEAD_ROWS, Header, Row, candidates, find_header
from target.base.errors import UserError

log = logging.getLogger(__name__)

SEPARATORS, NO_SEPARATOR = ",\t;|", "\0"
MOST_CELLS = 1 << 24  # of a workbook or a Parquet file, where an empty cell takes memory but no room in the file
QUOTED = re.compile(r'(?<![^\n,\t;|]) *"(?:[^"]++|"")*+"(?![^\n,\t;|])')
FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>')
RULE = re.compile(r"(:?-{3,}:?)+")  # below a Markdown table's header


def heads_of(text: str, separators: str = SEPARATORS) -> dict[str, list[Row]]:
    """Returns the first rows as each separator splits them. The lines of a quoted cell count as one row."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    joined = QUOTED.sub(lambda cell: cell[0].replace("\n", "\0"), text)
    lines = list(islice(io.StringIO(joined), HEAD_ROWS))
    starts = list(accumulate((1 + line.count("\0") for line in lines), initial=1))
    return {
        separator: [
            Row(start, next(csv.reader([line.replace("\0", " ")], delimiter=separator)))
            for start, line in zip(starts, lines, strict=False)
        ]
        for separator in separators
    }


def csv_records(text: str, path: Path, separators: str = SEPARATORS) -> Records:
    if not text.strip():
        return
    if not (header := find_header(heads := heads_of(text, separators))):
        raise no_header(path, text.lstrip().partition("\n")[0])
    for other in (h for h in candidates(heads) if h.at > header.at and h.is_plain and h.names != header.names):
        log.warning("%s, line %d is read as data. If it is the header, remove the lines above it.", path, other.line)
    for below in header.head[header.at + 1 : header.at + 2]:
        body = text.split("\n", below.line - 1)[-1]
        yield from row_records(header, csv_rows(body, header, below.line, path), f"{path}, line")


def unpadded(body: str, separator: str, padded: bool) -> str:
    """Removes the spaces around quoted cells, and in a `padded` table those around the others too."""
    inner = f"[^\\n{re.escape(separator)}]"
    quoted = rf'(?<!{inner}) *+("(?:[^"]++|"")*+") *+(?!{inner})'
    return re.sub(rf"{quoted}|(?<!{inner}) ++|(?<! ) ++(?!{inner})" if padded else quoted, r"\1", body)


def csv_rows(body: str, header: Header, first: int, path: Path) -> Iterator[Row]:
    """Yields the rows below a header. Spaces belong to a cell, unless they only align the table."""
    # A lone column's cells are whole lines, as nothing shows which separator they would have quoted.
    separator = header.separator if len(header.names) > 1 else NO_SEPARATOR
    text = io.StringIO(unpadded(body, separator, header.is_padded))
    reader, line = csv.reader(text, delimiter=separator, strict=True), first
    try:
        for cells in reader:
            yield Row(line, cells)
            line = first + reader.line_num
    except csv.Error:
        raise UserError(f"{path}, line {line} has unmatched quotes. Quote the cell, and double those in it.") from None


def no_header(path: Path, first: str) -> UserError:
    return UserError(
        f"prompts={path} has no header with a column named {NAMED}. Its first line is {first[:80]!r}. "
        "Add or rename that column, or use a .txt file."
    )


def row_records(header: Header, rows: Iterable[Row], place: str) -> Records:
    check_names(names := header.names, f"{place} {header.line}")
    if header.is_doubtful:
        log.warning("%s %d is read as the header, and all above it as a title.", place, header.line)
    for row in rows:
        origin, cells = f"{place} {row.line}", [cell if cell.strip() else "" for cell in row.cells]
        if any(cells[len(names) :]):
            remedy = f"Put quotes around any that holds {header.separator!r}."
            raise UserError(f"{origin} has more cells than the header. {remedy}")
        ruled = header.separator == "|" and row.line == header.line + 1 and RULE.fullmatch("".join(cells))
        repeated = row.filled > 1 and [*map(key_of, cells[: len(names)])] == names  # where tables were joined
        if row.filled and not repeated and not ruled:
            yield origin, {name: value_of(name, cell, origin) for name, cell in zip(names, cells, strict=False) if cell}


def value_of(name: str, cell: Any, origin: str) -> Any:
    try:
        return json.loads(cell) if name in KEYS[1:] and isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{origin}: '{name}' should be a JSON list. For plain text, name the column 'prompt'."
        ) from error


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the readers raise every type
        reason = str(error).strip().partition("\n")[0][:120]
        raise UserError(f"prompts={path} cannot be read as {kind} ({reason}). Save it as CSV or JSON Lines.") from error


def check_cells(count: int, path: Path) -> None:
    if count > MOST_CELLS:
        raise UserError(f"prompts={path} spans more than {MOST_CELLS:,} cells. Split it, or clear its far cells.")


def check_workbook(data: bytes, path: Path) -> None:
    """Refuses an archive that unpacks past the limits. A text that many cells share counts for each.

    The reader cannot be asked, as it first allocates every cell up to the farthest, which can take gigabytes.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise too_large(path)
        parts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".xml")}
    sizes = list(map(len, parts.get("xl/sharedStrings.xml", b"").split(b"<si")[1:]))
    cells = shared = 0
    for part in parts.values():
        if filled := FILLED_CELL.findall(part):
            letters = max((column for column, _ in filled), key=lambda column: (len(column), column))
            width = sum(26**place * (letter - ord("A") + 1) for place, letter in enumerate(reversed(letters)))
            cells += width * max(int(row) for _, row in filled)
        shared += sum(sizes[int(number)] for number in re.findall(rb't="s"[^>]*><v>(\d+)', part))
    check_cells(cells, path)
    if shared > MOST_BYTES:
        raise too_large(path)


def workbook_records(data: bytes, path: Path) -> Records:
    """Yields the records of every sheet that has a header."""
    import pandas as pd  # slow to import, and few runs need it

    with reading(path, "a workbook"):
        if zipfile.is_zipfile(io.BytesIO(data)):
            check_workbook(data, path)
        frames = pd.read_excel(io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="calamine")
    sheets = {
        name: [Row(n, [str(cell).replace("\r\n", "\n") for cell in row]) for n, row in enumerate(frame.to_numpy(), 1)]
        for name, frame in frames.items()
        if not frame.empty
    }
    headers = {name: header for name, rows in sheets.items() if (header := find_header({"": rows[:HEAD_ROWS]}))}
    if sheets and not headers:
        raise no_header(path, ",".join(next(iter(sheets.values()))[0].cells))
    if len(sheets) > 1:
        log.warning("%s has %d sheets. Those with a header are read: %s.", path, len(sheets), ", ".join(headers))
    for name, header in headers.items():
        yield from row_records(header, sheets[name][header.at + 1 :], f"{path}, sheet {name}, row")


def parquet_records(data: bytes, path: Path) -> Records:
    from pyarrow import parquet

    with reading(path, "Parquet"):
        file = parquet.ParquetFile(io.BytesIO(data))
        columns = [name for name in file.schema_arrow.names if key_of(name) in (*COLUMNS, *RELATED)]
        if not names_prompts(columns):
            raise no_header(path, ",".join(file.schema_arrow.names))
        check_names([*map(key_of, columns)], str(path))
        check_cells(file.metadata.num_rows * len(columns), path)
        batches, size = [], 0
        for batch in file.iter_batches(64, columns=columns):
            if (size := size + batch.nbytes) > MOST_BYTES:  # the file's own sizes count a repeated text once
                raise too_large(path)
            batches.append(batch)
        records = [record for batch in batches for record in batch.to_pylist()]
    for number, record in enumerate(map(without_nulls, records), 1):
        origin = f"{path}, row {number}"
        if record:
            yield origin, {name: value_of(key_of(name), cell, origin) for name, cell in record.items()}


def without_nulls(value: Any) -> Any:
    """Removes the nulls with which Parquet gives every object in a column the same keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
