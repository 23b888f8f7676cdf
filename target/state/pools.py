"""What a layer keeps of a text, and how many rows that takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from target.state.pages import pages_for
from target.step.batch import GPU_CHUNK, PAGE_SIZE, SCRATCH_ROWS, Pooling

if TYPE_CHECKING:
    from torch import Tensor


USUAL_CACHE = 16384  # tokens that a server's cache has at least


class Pool(NamedTuple):
    """A tensor [rows, heads, dim] of a layer's cache: any window's rows, any scratch rows, and then those that last."""

    heads: int
    dim: int
    ratio: int = 1  # tokens for each row that lasts, or 0 if none does
    window: int = 0  # how many of a text's last tokens also have a row of their own
    exact: bool = False  # whether it is float32, whatever the cache's type
    recurrent: Literal["state", "log"] | None = None  # if its rows are whole texts' states, or the inputs of a step

    @classmethod
    def recurring(cls, heads: int, dim: int, part: Literal["state", "log"] = "state") -> Pool:
        return cls(heads, dim, 0, exact=True, recurrent=part)


def span_of(pools: Iterable[Pool]) -> int:
    """Returns how many pages a text takes at a time, which is enough for whole pooled rows."""
    return math.lcm(PAGE_SIZE, *(pool.ratio or 1 for pool in pools)) // PAGE_SIZE


class Capacity(NamedTuple):
    """What a store has room for. The defaults serve one text."""

    pages: int
    span: int = 1  # pages that lie together, and are taken and shared together
    lines: int = 1  # texts in a step
    chunk: int = GPU_CHUNK  # tokens of their prompts in a step
    ahead: int = 0  # slots past each text that a round writes to
    checkpoints: int = 0  # ends of prefixes whose windows and states are kept. With none, no prefix is shared.
    logged: int = 1  # rows that the rounds of a step usually have

    @property
    def states(self) -> int:
        """The slots for recurrent states. A checkpoint, or one that a prompt goes on from, is not overwritten."""
        return max(self.checkpoints, 2 * self.lines) if self.checkpoints else self.lines + 1

    @property
    def scratch_rows(self) -> int:
        """A drafter on a GPU pads its lines to a power of two."""
        return SCRATCH_ROWS << (self.lines - 1).bit_length()

    def window_pages(self, window: int) -> int:
        running = self.lines * (pages_for(window + self.ahead) + 1) + pages_for(self.chunk)
        return min(running + self.checkpoints * pages_for(window), self.pages)

    def pooling(self, pool: Pool) -> Pooling:
        """A window has one spare page, which takes the writes to pages that have left it."""
        if pool.recurrent:
            return Pooling(0, rows := self.states if pool.recurrent == "state" else self.logged, rows)
        scratch = (self.window_pages(pool.window) + 1) * PAGE_SIZE if pool.window else 0
        return Pooling(pool.ratio, scratch, scratch + (self.scratch_rows if pool.ratio > 1 else 0))

    def rows(self, pool: Pool) -> int:
        return self.pooling(pool).first + (-(-self.pages * PAGE_SIZE // pool.ratio) if pool.ratio else 0)


class View(NamedTuple):
    """What the layers on one device need, beside the batch, to find their rows."""

    capacity: Capacity
    maps: Mapping[int, Tensor]  # by window: which of its own pages stands for each of the store's
    runs: Tensor | None = None  # the table of `Runs`, if there are recurrent layers
