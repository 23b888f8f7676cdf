"""Writes a GGUF file tensor by tensor, in little memory, and resumes after any interruption.

Until it is whole the file has another name and no header, so no program can take it for a model.
"""

import fcntl
import glob
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from target.base.errors import UserError
from target.base.files import PARTIAL, check_space, read_json, rename, write_json
from target.base.progress import progress
from target.checkpoint.digests import weights_digest
from target.checkpoint.kinds import GGML, row_bytes
from target.checkpoint.quantize import quantize
from target.checkpoint.weight import Weight

FORMAT_VERSION = 1  # of the journal
ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


class Entry(NamedTuple):
    """One tensor to write, whose sources are fetched only when its turn comes."""

    name: str
    kind: str
    shape: tuple[int, ...]
    sources: Callable[[], Sequence[Weight]]  # returns the weights whose rows, end to end, make the tensor

    @property
    def size(self) -> int:
        return prod(self.shape[:-1]) * row_bytes(self.kind, self.shape[-1])


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def header_of(layout: str, metadata: dict[str, Any], entries: Sequence[Entry]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "header"), layout)
        for key, value in metadata.items():
            if value == []:  # which `gguf` cannot write, as it has no item to take the type from
                continue
            unsigned = type(value) is int  # as llama.cpp expects of every size
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
        for entry in entries:
            writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), entry.size, GGML[entry.kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = path.read_bytes()
    return header.ljust(padded(len(header)), b"\0")


def unfinished(path: Path) -> tuple[Path, Path]:
    """Returns the paths of the partial file and of the journal that counts its finished tensors."""
    return path.with_name(f"{path.name}.partial"), path.with_name(f"{path.name}.partial.json")


def write_gguf(path: Path, header: bytes, entries: Sequence[Entry], origin: str, threads: int) -> None:
    """Writes the file, or resumes it if the header, `origin` and every byte of the sources are as they were."""
    offsets = list(accumulate((padded(entry.size) for entry in entries), initial=len(header)))
    (partial, journal), job = unfinished(path), hashlib.sha256(header + origin.encode()).hexdigest()
    sources = weights_digest(source for entry in entries for source in entry.sources())
    facts = {"format_version": FORMAT_VERSION, "job": job, "sources": sources}
    if path.exists() and not partial.exists() and journal.exists() and facts.items() <= read_json(journal).items():
        return journal.unlink()  # it was stopped at its very end
    left = offsets[-1] - offsets[finished_tensors(path, facts, offsets)]
    check_space(path.parent, left, path.name, "Free some space, or choose another `out`.")
    with open(os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(
                f"Another conversion is writing {partial}. Wait for it, or choose another `out`."
            ) from error
        done = finished_tensors(path, facts, offsets)  # again, as another conversion may have run meanwhile
        for half_written in path.parent.glob(PARTIAL.replace("*", glob.escape(journal.name))):
            half_written.unlink()
        pool = ThreadPoolExecutor(threads)
        try:
            with progress("Converting", offsets[-1], offsets[done]) as advance:
                for number in range(done, len(entries)):
                    write_json(journal, facts | {"tensors": number})
                    write_tensor(file.fileno(), offsets[number], entries[number], pool, advance)
                    file.truncate(offsets[number + 1])
                    os.fsync(file.fileno())
            write_at(file.fileno(), header, 0)
        except OSError as error:
            raise UserError(f"Cannot write {partial}: {error.strerror}. The same command resumes it.") from error
        finally:
            pool.shutdown(cancel_futures=True)
        rename(partial, path)
    journal.unlink()


def finished_tensors(path: Path, facts: dict[str, Any], offsets: list[int]) -> int:
    partial, journal = unfinished(path)
    if path.exists():
        raise UserError(f"{path} exists, and results are never overwritten. Choose another `out`.")
    if not (journal.exists() and partial.exists()):
        return 0
    state = {"sources": facts["sources"]} | read_json(journal)  # the first releases did not note them
    if any(state.get(key) != value for key, value in facts.items()):
        raise UserError(
            f"{partial} is an unfinished conversion of other files, or with other settings. "
            "Repeat its command to finish it, delete it, or choose another `out`."
        )
    done = state.get("tensors", 0)
    return done if done in range(len(offsets)) and partial.stat().st_size >= offsets[done] else 0


def write_tensor(file: int, offset: int, entry: Entry, pool: ThreadPoolExecutor, advance: Callable[..., None]) -> None:
    size, sources = row_bytes(entry.kind, entry.shape[-1]), entry.sources()

    def write(source: Weight, ids: np.ndarray, first: int) -> int:
        if entry.kind == "i64":
            data = source.bytes[ids]
        else:
            rows = source.read_rows(ids).float().numpy()
            source.release()
            if not np.isfinite(rows).all():
                raise UserError(f"The source of {entry.name} holds NaN or infinity. Fetch the weights again.")
            data = quantize(rows, entry.kind)
        write_at(file, data.tobytes(), offset + (first + int(ids[0])) * size)
        return len(ids) * size

    firsts = accumulate((source.rows for source in sources), initial=0)
    jobs = [
        pool.submit(write, source, ids, first)
        for source, first in zip(sources, firsts, strict=False)
        for ids in source.piece_rows()
    ]
    for job in jobs:
        advance(job.result(), entry.name)


def write_at(file: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(file, data, offset)
        data, offset = data[written:], offset + written
