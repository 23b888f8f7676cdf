"""A row for each of a text's last tokens, in a few pages of their own.

A text can go on only from where it has them. So a prefix is shared only up to a checkpoint, whose window was kept.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from target.kernels.ops import Kernels
from target.kernels.reference.deepseek import slots_of
from target.state.layer_state import Mirror, Move, RowState, Text
from target.state.pages import pages_for
from target.state.pools import Capacity
from target.step.batch import PAGE_SIZE, slot_at

Change = tuple[int, int]  # a page of the store, and the window's page that now stands for it


class Window(RowState):
    """Maps the store's pages to its own, and takes back those that no text needs any more."""

    def __init__(self, size: int, capacity: Capacity, mirror: Mirror) -> None:
        """Until it is changed, the map goes round its pages. That serves one text that reserves nothing."""
        super().__init__()
        self.size, self.capacity, self.mirror = size, capacity, mirror
        self.count, self.length = capacity.window_pages(size), pages_for(size)
        self.table = [page % self.count for page in range(capacity.pages)]
        self.maps: dict[Kernels, Tensor] = {}  # the table, on each device
        self.clear()

    def add(self, pool: Tensor, ops: Kernels, verifies: bool) -> None:
        super().add(pool, ops, verifies)
        if ops not in self.maps:
            self.maps[ops] = ops.put(torch.tensor(self.table))

    def clear(self) -> None:
        self.free = [*reversed(range(self.count))]
        self.held: dict[int, None] = {}  # the store's pages that have rows here
        self.kept: dict[int, Sequence[int]] = {}  # those of each checkpoint, by its last. The first is given up first.
        self.texts: set[Text] = set()

    def remap(self, changes: Sequence[Change]) -> None:
        if not (places := dict(changes)):
            return
        self.mirror.tell("remap", window=self.size, changes=changes)
        for page, place in places.items():
            self.table[page] = place
        for ops, table in self.maps.items():
            table[ops.put(torch.tensor([*places]))] = ops.put(torch.tensor([*places.values()]))

    def recycle(self, pages: Sequence[int]) -> None:
        self.remap(self._take_back([page for page in pages if page in self.held]))

    def reserve(self, text: Text, stop: int) -> None:
        self._provide(text.pages[text.consumed // PAGE_SIZE : pages_for(stop)])

    def _provide(self, pages: Sequence[int]) -> None:
        """Unless prefixes are shared, pages that have left the window go first, so that few are ever touched."""
        missing, changes = [page for page in dict.fromkeys(pages) if page not in self.held], []
        if (lacking := len(missing) - (len(self.free) if self.capacity.checkpoints else 0)) > 0:
            needed = {*pages, *chain.from_iterable(map(self._needed, self.texts))}
            worth = {page: rank for rank, kept in enumerate(self.kept.values(), 1) for page in kept}
            by_worth = sorted(self.held, key=lambda page: worth.get(page, 0))
            changes = self._take_back([page for page in by_worth if page not in needed][:lacking])
        self.held |= dict.fromkeys(missing)
        self.remap(changes + [(page, self.free.pop()) for page in missing])

    def _needed(self, text: Text) -> Iterable[int]:
        """A text also holds on to the end of its last whole span, where it may turn out to have ended."""
        whole = text.consumed // PAGE_SIZE // self.capacity.span * self.capacity.span
        last = text.pages[:whole][-self.length :] if self.capacity.checkpoints else ()
        return chain(last, text.pages[max(text.consumed - self.size, 0) // PAGE_SIZE :])

    def _take_back(self, pages: Sequence[int]) -> list[Change]:
        """A drafter that catches up still writes to such pages, so they lead to the spare one."""
        for page in pages:
            self.free.append(self.table[page])
            del self.held[page]
            self.kept.pop(page, None)
        return [(page, self.count) for page in pages]

    def moved(self, moves: Sequence[Move]) -> list[tuple[int, int]]:
        return [(slot_at(self.table, move.source), slot_at(self.table, move.target)) for move in moves]

    def resumes(self, pages: Sequence[int]) -> bool:
        return all(page in self.held for page in pages[-self.length :])

    def checkpoint(self, pages: Sequence[int]) -> bool:
        self.kept.pop(pages[-1], None)
        self.kept[pages[-1]] = pages[-self.length :]
        return True

    def supersede(self, pages: Sequence[int]) -> None:
        for page in self.kept.keys() & pages:
            del self.kept[page]

    def resume(self, text: Text) -> None:
        self.texts.add(text)

    def release(self, text: Text, lost: Sequence[int]) -> None:
        self.texts.discard(text)

    def rows(self, slots: Tensor) -> Tensor:
        return slots_of(torch.tensor(self.table), slots[:, -self.length * PAGE_SIZE :])

    def restoring(self, pages: Sequence[int]) -> None:
        self._provide(pages[-self.length :])
        self.checkpoint(pages)
