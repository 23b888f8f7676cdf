"""Digests that show whether an input has changed, without reading a large file at every start."""

import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from target.base.files import cache_folder, write_text
from target.checkpoint.hf import Checkpoint
from target.checkpoint.weight import File, Identity, Weight

log = logging.getLogger(__name__)

MOST_READ = 4 << 30  # files that together are larger are known by their sizes and times
LEAST_CACHED = 16 << 20  # a smaller file is read each time
SETTLED_SECONDS = 2  # a file this new could be written again within the same tick of its file system's clock
BY_TIMES = "times:"  # starts a digest that a copy of the files does not share


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def stamp_of(path: Path) -> tuple[int, int, int]:
    """Returns a file's size and times, of which any write moves the last."""
    return Identity.of(path)[1:]


def file_digest(path: Path) -> str:
    """Returns a file's SHA-256. A large file's is cached for as long as its stamp stays the same."""
    size, _, changed = stamp = stamp_of(path)
    cached = cache_folder() / "digests-v1" / digest_of((path.resolve(), path.stat().st_ino, stamp))
    with contextlib.suppress(OSError, ValueError):
        if len(found := cached.read_text()) == 64:
            return found
    settled = time.time() - changed / 1e9 > SETTLED_SECONDS
    if size > MOST_READ // 4:
        log.info("Reading %s once, to know it when a run resumes.", path.name)
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if size >= LEAST_CACHED and settled:
        with contextlib.suppress(OSError):
            write_text(cached, found)
    return found


def files_digest(paths: Iterable[Path], portable: bool = False) -> str:
    """Returns a digest that changes with any byte of the files. A `portable` one reads them, whatever their size."""
    files = sorted(set(paths))
    if not portable and sum(file.stat().st_size for file in files) > MOST_READ:
        return BY_TIMES + digest_of([*map(stamp_of, files)])
    with ThreadPoolExecutor() as pool:
        return digest_of([*pool.map(file_digest, files)])


def weights_digest(weights: Iterable[Weight], portable: bool = False) -> str:
    """Returns a digest of the files that hold these weights, and of the bytes of any that are in memory."""
    files, held = set(), hashlib.sha256()
    for part in (part for weight in weights for part in (weight, weight.scales) if part):
        if isinstance(part.source, File):
            files.add(part.source)
        else:
            held.update(part.bytes.data)
    return files_digest((file.path for file in files), portable) + held.hexdigest()[:16]


def checkpoint_digest(checkpoint: Checkpoint, portable: bool = False) -> str:
    """Returns a digest of every weight and of the config."""
    config = json.dumps(checkpoint.config.values, sort_keys=True)
    return weights_digest(checkpoint.weights.values(), portable) + digest_of(config)[:16]
