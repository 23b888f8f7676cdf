"""Where cached things live, and reading and writing files safely."""

import errno
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from target.base.errors import UserError

MOST_BYTES = 256 << 20  # the size limit of a config, an index or a template
ANY_SIZE = 1 << 50  # for users' own results
PARTIAL = ".partial-????????-*"  # matches what `atomic` has not finished


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SPEC_CACHE") or base / "spec")


def sync(path: Path) -> None:
    """Waits until a file's bytes, or the names in a folder, would survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):  # some shared disks and drop folders offer no way
            raise


def make_folder(folder: Path) -> None:
    """Creates the folder and any missing ones above it, so that they survive a power cut."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)


def rename(source: Path, path: Path) -> None:
    """Gives a file or folder a new name. After a power cut, `path` is as it was or is all of `source`."""
    for part in (*source.rglob("*"), source):
        sync(part)
    source.replace(path)
    sync(path.parent)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a temporary name for a file or folder, which becomes `path` only if the block completes."""
    make_folder(path.parent)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        rename(partial, path)
    finally:
        remove(partial)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Keeps other processes out, and clears away what a killed one left half written. A lock dies with its holder."""
    make_folder(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError as error:
            raise UserError(f"{folder} is already in use by a running job. Choose another folder.") from error
        except OSError:
            pass  # some shared disks have no locks
        else:
            for partial in folder.glob(PARTIAL):
                remove(partial)
        yield
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def append_line(path: Path, value: Any) -> None:
    """Appends the value as a line of JSON, and waits for the disk. A full disk leaves the file as it was."""
    line = memoryview(json.dumps(value).encode() + b"\n")
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        try:
            while line:
                line = line[file.write(line) :]
            sync(path)
        except BaseException:
            file.truncate(end)
            raise
    if not end:
        sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # a file's name may not be Unicode


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # a pipe reports no size, so the loop counts too
            while max(size, len(data)) <= most and (piece := file.read(1 << 20)):
                data += piece
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path, or fetch the file again.") from error
    if max(size, len(data)) > most:
        raise UserError(
            f"{path} is larger than {most >> 20:,} MiB, the most for such a file. Check the path, or split it."
        )
    return bytes(data)


def read_json(path: Path, most: int = MOST_BYTES) -> dict[str, Any]:
    data = read_bytes(path, most)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair it or fetch it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Repair it or fetch it again.")
    return value


def check_space(folder: Path, size: int, purpose: str, remedy: str) -> None:
    make_folder(folder)
    free = shutil.disk_usage(folder).free
    if free < size:
        raise UserError(f"{purpose} needs {decimal(size)} in {folder}, which has {decimal(free)}. {remedy}")
