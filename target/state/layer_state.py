"""One kind of state, for all the layers that keep it.

A forward pass writes only provisional rows, past the text's end. `commit` makes the accepted ones last, so a rejection
needs no clean-up: the next round overwrites the others.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from target.kernels.ops import Kernels
from target.step.capture import Captured, captured


class Text(Protocol):
    """What a store knows of a request."""

    tokens: list[int]
    prompt_ids: list[int]
    pages: list[int]
    consumed: int  # tokens whose rows are committed

    @property
    def salt(self) -> str | None: ...


class Move(NamedTuple):
    """An accepted node of a tree, whose rows are not yet at its position."""

    line: int  # its text's, in the step's page table
    place: int
    position: int
    source: int  # the slots of those two
    target: int
    row: int  # its own, in the step's batch


class LayerState:
    """Hears of all that happens to the store's texts and pages. By default there is nothing to do."""

    def recycle(self, pages: Sequence[int]) -> None:
        """Forgets what these pages held, as a text has just taken them."""

    def reserve(self, text: Text, stop: int) -> None:
        """Makes room for the text's rows up to `stop`. It has the pages for them."""

    def commit(self, moves: Sequence[Move], room: int) -> None:
        """Puts accepted nodes' rows in place. `room` is at least their count, and is the step's shape."""

    def settled(self, text: Text) -> int:
        """Returns how many of the text's rows another text could go on from."""
        return text.consumed

    def settle(self, text: Text) -> None:
        """Writes any of the text's committed rows that it has put off."""

    def resumes(self, pages: Sequence[int]) -> bool:
        """Returns whether a text could go on from the end of these pages."""
        return True

    def checkpoint(self, pages: Sequence[int]) -> bool:
        """Keeps what it would otherwise lose of the end of these pages. Returns whether there is any such thing."""
        return False

    def supersede(self, pages: Sequence[int]) -> None:
        """Gives up first any checkpoints within these pages, as a text has gone past them."""

    def copy(self, source: int, target: int, rows: int) -> None:
        """Begins a page with so many rows of another. Only a store with a row for every token does this."""

    def resume(self, text: Text) -> None:
        """Takes in a text, which goes on from the pages that it has."""

    def release(self, text: Text, lost: Sequence[int]) -> None:
        """Lets a text go. No later text can find its `lost` pages."""

    def clear(self) -> None:
        """Forgets every text, whatever state it was left in."""


class RowState(LayerState):
    """State that lies in rows of the layers' pools, in the same rows of each."""

    length = 1  # the pages before a checkpoint that it is made of

    def __init__(self) -> None:
        self.pools: list[Tensor] = []
        self.movers: dict[Kernels, tuple[list[Tensor], Captured[None]]] = {}

    def add(self, pool: Tensor, ops: Kernels, verifies: bool) -> None:
        """Only a model that `verifies` has rows to move. A drafter writes the accepted ones again."""
        self.pools.append(pool)
        if verifies:
            if ops not in self.movers:
                own: list[Tensor] = []
                self.movers[ops] = own, captured(ops, partial(move, ops, own))
            self.movers[ops][0].append(pool)

    def moved(self, moves: Sequence[Move]) -> list[tuple[int, int]]:
        """Returns the rows that a commit copies from and to."""
        return []

    def rows(self, slots: Tensor) -> Tensor:
        """Returns the rows that it saves in each file, given the slots of the files' pages as [files, slots]."""
        return slots

    def restoring(self, pages: Sequence[int]) -> None:
        """Makes room for the saved rows of one file's pages."""

    def commit(self, moves: Sequence[Move], room: int) -> None:
        pairs, table = self.moved(moves), np.zeros((1 + room, 2), np.int64)
        table[: 1 + len(pairs)] = [(len(pairs), 0), *pairs]
        for _, mover in self.movers.values():
            mover(table)


def move(ops: Kernels, pools: list[Tensor], moves: Tensor) -> None:
    for pool in pools:
        ops.move(pool, moves)


class Mirror:
    """Tells the other ranks what to do to their shares of a store. One process has none to tell."""

    def tell(self, do: str, **message: object) -> None:
        pass
