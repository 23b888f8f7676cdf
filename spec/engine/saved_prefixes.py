"""Copies long prompts' pages between the KV caches and a folder, so that they outlive eviction and restarts."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice, takewhile

import numpy as np
import torch
from torch import Tensor

from spec.engine.page_files import HEADER, PageFiles
from spec.engine.pages import prefix_keys
from target.batch import PAGE_SIZE

LEAST_TOKENS = 256  # a shorter text is quick to compute again
BATCH_BYTES = 32 << 20  # copied at a time


class SavedPrefixes:
    """`pools` are the target's and the drafter's, by slot. `identity` gives all else that their values depend on."""

    def __init__(self, files: PageFiles, pools: Sequence[Tensor], lookahead: int, identity: Callable[[], str]) -> None:
        self.files, self.pools, self.lookahead, self.identity = files, pools, lookahead, identity
        self.starts = [0, *accumulate(pool[:PAGE_SIZE].nbytes for pool in pools)]
        self.page_bytes = self.starts[-1]
        self.most_pages = files.limit // (HEADER + self.page_bytes)  # so that a text never evicts its own start
        self.batch = max(1, BATCH_BYTES // self.page_bytes)

    def _names(self, tokens: Sequence[int], salt: str | None) -> Iterator[str]:
        identity = self.identity().encode()
        return (hashlib.sha256(identity + key).hexdigest()[:32] for key in prefix_keys(tokens, salt, self.lookahead))

    def takes(self, rows: int) -> bool:
        return rows >= LEAST_TOKENS and not self.files.paused

    def save(self, tokens: Sequence[int], salt: str | None, pages: Sequence[int]) -> None:
        """Saves the full pages of these tokens that the folder lacks."""
        names = [*islice(self._names(tokens, salt), self.most_pages)]
        new = [number for number, name in enumerate(names) if name not in self.files]
        for first in range(0, len(new) or 1, self.batch):
            some = new[first : first + self.batch]
            data = np.empty((len(some), self.page_bytes), np.uint8)
            for pool, slots, stored in self._parts(data, [pages[number] for number in some]):
                stored.copy_(pool.index_select(0, slots).view(stored.shape))
            self.files.write(names, {names[number]: page for number, page in zip(some, data, strict=True)})

    def restore(self, tokens: Sequence[int], salt: str | None, pages: list[int], grow: Callable[[int], None]) -> None:
        """Extends `pages`, which hold a start of these tokens, with those on disk. `grow` takes a count of slots."""
        names = [*takewhile(self.files.__contains__, islice(self._names(tokens, salt), len(pages), None))]
        for first in range(0, len(names), self.batch):
            some, held = names[first : first + self.batch], len(pages)
            data = np.empty((len(some), self.page_bytes), np.uint8)
            whole = [*map(self.files.read, some, data), False].index(False)
            grow((held + whole) * PAGE_SIZE)
            for pool, slots, stored in self._parts(data[:whole], pages[held:]):
                pool.index_copy_(0, slots, stored.flatten(0, 1).to(pool.device))
            if whole < len(some):
                return

    def _parts(self, data: np.ndarray, pages: Sequence[int]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each pool, with these pages' slots in it, and its part of their bytes as [pages, slots, ...]."""
        slots = (torch.tensor(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
        for pool, start, stop in zip(self.pools if pages else (), self.starts, self.starts[1:], strict=False):
            stored = torch.from_numpy(data)[:, start:stop].view(pool.dtype)
            yield pool, slots.to(pool.device), stored.unflatten(1, (PAGE_SIZE, *pool.shape[1:]))
