"""A private folder of cache pages, one to a file, within a size limit.

A page is used only by the same models, types, placement, kernels and release. Each page of 16 tokens is a file in
`prefixes-v1/`, named by a hash of those conditions, any key or salt, and the tokens up to its end. It holds `SPECPAGE`,
the version as 8 little-endian bytes, a SHA-256 of its name and data, and then each pool's rows. For DeepSeek V4 a file
holds 128 tokens. One whose name ends in `-window` is a checkpoint, and holds the windows and recurrent states at that
page's end.
"""

import hashlib
import logging
import os
import stat
import time
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from target.base.errors import UserError
from target.base.files import locked

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER, SUFFIX = f"prefixes-v{FORMAT_VERSION}", ".page"
LOCK = f"{FOLDER}.lock"  # an empty folder beside it, whose lock outlives a deletion of the pages
MAGIC = b"SPECPAGE" + FORMAT_VERSION.to_bytes(8, "little")
HEADER = len(MAGIC) + hashlib.sha256().digest_size
MOST_QUEUED = 4  # writes that may wait, before the engine waits for them
RETRY_SECONDS = 60  # after a failed write


def header_for(name: str, page: np.ndarray) -> bytes:
    """The checksum covers the name, so that a file cannot pass for another."""
    digest = hashlib.sha256(name.encode())
    digest.update(page.data)
    return MAGIC + digest.digest()


def make_private(folder: Path) -> None:
    """Makes the pages' folder. A parent that holds other things keeps its permissions."""
    (parent := folder.parent).mkdir(parents=True, exist_ok=True)
    if all(child.name.startswith("prefixes-v") for child in parent.iterdir()):
        with suppress(PermissionError):  # it may be a volume that someone else owns
            parent.chmod(0o700)
    folder.mkdir(0o700, exist_ok=True)
    if not stat.S_ISDIR((status := folder.lstat()).st_mode) or status.st_uid != os.geteuid():
        raise UserError(f"{folder} is a link, or another user's. Give server.cache_dir a folder of your own.")
    folder.chmod(0o700)


class PageFiles:
    """One thread of its own does every write and removal, in the order asked."""

    def __init__(self, parent: Path, limit: int) -> None:
        self.folder, self.limit, self.lock, self.retry_at = parent / FOLDER, limit, ExitStack(), 0.0
        self.claimed: os.stat_result | None = None  # the folder that is locked
        self.sizes: OrderedDict[str, int] = OrderedDict()  # the first is removed next
        try:
            self._claim()
        except OSError as error:
            raise UserError(f"server.cache_dir={parent} cannot be used: {error.strerror}. Choose another.") from error
        self.writer = ThreadPoolExecutor(1, "prefixes")
        self.queue: deque[Future[None]] = deque()
        self.coming: set[str] = set()  # the pages in that queue
        self.write([], {})  # the limit may have been lowered

    def __contains__(self, name: str) -> bool:
        return name in self.coming or name in self.sizes

    @property
    def paused(self) -> bool:
        return time.monotonic() < self.retry_at

    def path(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIX}"

    def read(self, name: str, page: np.ndarray) -> bool:
        """Fills the page, and returns whether its file was whole. One that is not is removed."""
        if name in self.coming:
            self.flush()
        with suppress(OSError), self.path(name).open("rb") as file:
            header, size = file.read(HEADER), file.readinto(page.data)
            if size == len(page) and not file.read(1) and header == header_for(name, page):
                return True
        if name in self.sizes:
            log.warning("The saved page %s is damaged or gone, so it is computed again.", self.path(name))
            self.writer.submit(self._remove, name).result()
        return False

    def write(self, prefix: Sequence[str], pages: Mapping[str, np.ndarray]) -> None:
        """Saves some pages of a prefix, and makes all of its pages the last to be removed."""
        while self.queue and (self.queue[0].done() or len(self.queue) >= MOST_QUEUED):
            self.queue.popleft().result()
        self.coming.update(pages)
        self.queue.append(self.writer.submit(self._write, prefix, pages))

    def flush(self) -> None:
        self.writer.submit(int).result()

    def close(self) -> None:
        self.writer.shutdown()
        self.lock.close()

    def _claim(self) -> None:
        """Locks the folder and lists its pages. After a deletion it goes to the first server that claims it again."""
        with suppress(FileNotFoundError):
            if self.claimed and os.path.samestat(self.claimed, self.folder.stat()):
                return
        self.lock.close()
        self.claimed, self.sizes, self.total = None, OrderedDict(), 0
        make_private(self.folder)
        (beside := self.folder.with_name(LOCK)).mkdir(0o700, exist_ok=True)
        with ExitStack() as locks:
            for folder in (beside, self.folder):
                locks.enter_context(locked(folder, wait=False))
            found = sorted(((file.stat(), file.stem) for file in self.folder.glob(f"*{SUFFIX}")), key=last_used)
            self.claimed, self.lock = self.folder.stat(), locks.pop_all()
        self.sizes = OrderedDict((name, status.st_size) for status, name in found)
        self.total = sum(self.sizes.values())

    def _write(self, prefix: Sequence[str], pages: Mapping[str, np.ndarray]) -> None:
        try:
            self._claim()
            self._touch(prefix)
            self._make_room(sum(HEADER + len(page) for page in pages.values()))
            for name, page in pages.items():
                self._save(name, page)
                self.retry_at = 0
        except (OSError, UserError) as error:
            if not self.retry_at:
                log.warning("Prefixes cannot be saved in %s for now: %s", self.folder, error)
            self.retry_at = time.monotonic() + RETRY_SECONDS
        finally:
            self.coming.difference_update(pages)
        if pages:
            self._touch(prefix)

    def _save(self, name: str, page: np.ndarray) -> None:
        """It does not wait for the disk, which would hold up prefill. A file cut short by a crash fails its hash."""
        try:
            with open(self.path(name), "wb", opener=open_private) as file:
                file.writelines([header_for(name, page), page.data])
        except OSError:
            self._remove(name)
            raise
        self.total += HEADER + len(page) - self.sizes.get(name, 0)
        self.sizes[name] = HEADER + len(page)

    def _touch(self, prefix: Sequence[str]) -> None:
        """A page is of no use without those before it, so the earlier ones count as used later."""
        for at, name in enumerate(filter(self.sizes.__contains__, reversed(prefix)), time.time_ns()):
            self.sizes.move_to_end(name)
            with suppress(OSError):
                os.utime(self.path(name), ns=(at, at))

    def _make_room(self, size: int) -> None:
        while self.sizes and self.total + size > self.limit:
            self._remove(next(iter(self.sizes)))

    def _remove(self, name: str) -> None:
        self.total -= self.sizes.pop(name, 0)
        with suppress(OSError):
            self.path(name).unlink()


def last_used(file: tuple[os.stat_result, str]) -> int:
    return file[0].st_mtime_ns


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
