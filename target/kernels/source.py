"""Tells one release's kernels from another's."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    files = sorted(file for file in Path(__file__).parent.rglob("*") if file.suffix in (".py", ".c", ".h", ".cu"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
