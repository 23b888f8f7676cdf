"""A prompt file's bytes, decompressed within the size limit, and their text."""

import bz2
import gzip
import io
import logging
import lzma
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from target.base.errors import UserError
from target.base.files import read_bytes

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30
OPENERS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
UNICODE, WINDOWS = ["utf_8", "utf_16"], "cp1252"  # no others, as a short text cannot tell code pages apart
MOST_CHAOS = 0.5  # charset_normalizer's measure of garbling, above which a file is taken to be in another code page
BOM = "\ufeff"
BINARY = "A workbook's name must end in .xlsx, and a Parquet file's in .parquet."


def too_large(path: Path) -> UserError:
    return UserError(f"prompts={path} unpacks to more than {MOST_BYTES >> 20:,} MiB, the most for prompts. Split it.")


def read_data(path: Path) -> bytes:
    data = read_bytes(path, MOST_BYTES)
    if not (opener := next((opener for magic, opener in OPENERS.items() if re.match(magic, data)), None)):
        return data
    unpacked = io.BytesIO()
    try:
        with opener(io.BytesIO(data)) as file:
            while piece := file.read(1 << 20):
                if unpacked.tell() + len(piece) > MOST_BYTES:
                    raise too_large(path)
                unpacked.write(piece)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"prompts={path} cannot be decompressed ({error}). Fetch the file again.") from error
    return unpacked.getvalue()


def text_of(data: bytes, path: Path, unicode_only: bool, setting: str = "prompts") -> str:
    """Takes the first encoding that fits. The library's own favourite would garble UTF-8 such as "x → y ± 2"."""
    hint = BINARY * (setting == "prompts")
    encodings = UNICODE if unicode_only else [*UNICODE, WINDOWS]
    matches = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    found = min(matches, key=lambda match: encodings.index(match.encoding), default=None)
    if found is None or (found.encoding == WINDOWS and found.chaos > MOST_CHAOS):
        raise UserError(f"{setting}={path} is not UTF-8 or UTF-16 text. Save it as UTF-8. {hint}".rstrip())
    text = str(found).replace("\r\n", "\n").replace("\r", "\n").lstrip(BOM)
    if (at := text.find("\0")) >= 0:
        line = 1 + text.count("\n", 0, at)
        raise UserError(
            f"{path}, line {line} has a NUL byte. Remove it. If the file is UTF-16 with no byte-order mark, "
            f"save it as UTF-8. {hint}".rstrip()
        )
    if found.encoding == WINDOWS:
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8.", path)
    return text
