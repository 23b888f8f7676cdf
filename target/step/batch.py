"""The flat batch that prefill, decode and verify all use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


PAGE_SIZE = 16  # slots in a page
RANGES = 5  # the columns of `Batch.ranges`
MOST_NODES = 64  # in a tree, beside its root, as a path is one integer
SCRATCH_ROWS = 1 + MOST_NODES  # that each line of a step has, among pooled rows
TABLE_STEP = 64  # page tables widen in steps, so that a recorded step serves many context lengths
CPU_CHUNK, GPU_CHUNK = 128, 1024  # prompt tokens in a step. Either count activates nearly all of GLM-5.2's experts.
MICRO_BATCHES = 4  # of GPU_CHUNK each, in a step whose layers are on several GPUs


def slot_at(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def scratch_row(line: int, place: int) -> int:
    """Returns where a row's pooled result waits. A tree's places are consecutive, so no two of them share one."""
    return line * SCRATCH_ROWS + place % SCRATCH_ROWS


class Pooling(NamedTuple):
    """Where a pool has the rows that each stand for `ratio` tokens, or for none if that is 0."""

    ratio: int = 1
    scratch: int = 0  # the first scratch row
    first: int = 0  # the first row that lasts


UNPOOLED = Pooling()


class PageTable(np.ndarray):
    """Marks the page table among a step's inputs, as a GPU keeps it between steps."""


class Chunk(NamedTuple):
    """Consecutive tokens of one request."""

    tokens: Sequence[int]
    start: int  # the position of the first token
    pages: Sequence[int]  # the request's pages, which cover the chunk
    logits: int = 0  # how many of the last rows need logits

    @property
    def slots(self) -> list[int]:
        """The cache slot of each token."""
        return [slot_at(self.pages, position) for position in range(self.start, self.start + len(self.tokens))]


class Visible(NamedTuple):
    """The keys that each row attends to: those within its `Batch.ranges`, or at the positions that it has selected."""

    pages: Tensor
    ranges: Tensor
    selection: Tensor | None = None


class Runs(NamedTuple):
    """Each text's rows in a step, for a recurrent layer. A run that begins at position 0 starts from a state of zeros.

    A row goes on from its parent's state, which is worked out again unless that is the row before.
    """

    table: Tensor  # [lines, 4]: a run's first row and stop, its state's slot, and the slot for its last state or -1
    ranges: Tensor  # as in `Batch`


class Batch(NamedTuple):
    """Any number of chunks end to end, as int64 tensors on the device.

    A tree's nodes take consecutive places in their request's pages, whatever their positions. From its fork on, a
    row finds its positions at the places fork + 1 + b, for each bit b of its path. Other rows have the path 0.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows], where each row's cache entry goes
    ranges: Tensor  # [rows, 5]: the row's line in `pages`, the start and stop of its attention range, its fork and path
    pages: Tensor  # [chunks, width]
    logit_rows: Tensor  # [rows that need logits]

    @property
    def visible(self) -> Visible:
        return Visible(self.pages, self.ranges)

    def rows(self, some: slice) -> Batch:
        return Batch(self.tokens[some], self.positions[some], self.slots[some], self.ranges[some], *self[4:])


def micro_batches(rows: int) -> list[slice]:
    """Cuts a step's rows into runs of about GPU_CHUNK. A row reads only what earlier rows cache, so any cut will do."""
    count = max(1, round(rows / GPU_CHUNK))
    size = -(-rows // (PAGE_SIZE * count)) * PAGE_SIZE  # which keeps every field aligned
    return [slice(start, start + size) for start in range(0, rows, size)]


def branches(start: int, parents: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns the stop, fork and path of a root at position `start`, and of its nodes. A parent of -1 is the root."""
    found = [(start + 1, start + 1, 0)]
    for place, parent in enumerate(parents, start + 1):
        position, fork, path = found[parent + 1]
        found.append(
            (position + 1, position + 1, 0) if place == position else (position + 1, fork, path | 1 << place - fork - 1)
        )
    return found


def lay_out(chunks: Sequence[Chunk], lines: int = 0, trees: Sequence[Sequence[int] | None] = ()) -> list[np.ndarray]:
    """Returns the fields of a causal `Batch`, on the host. The page table has at least `lines` lines.

    For a chunk that is a root and its nodes, `trees` has their parents.
    """
    width = -(-max(len(chunk.pages) for chunk in chunks) // TABLE_STEP) * TABLE_STEP
    table = np.zeros((max(len(chunks), lines), width), np.int64)
    rows: list[tuple[int, ...]] = []
    logit_rows: list[int] = []
    for line, (tokens, start, pages, logits) in enumerate(chunks):
        table[line, : len(pages)] = pages
        tree = branches(start, parents) if trees and (parents := trees[line]) else None
        for place, token in enumerate(tokens, start):
            slot = pages[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE
            stop, fork, path = tree[place - start] if tree else (place + 1, place + 1, 0)
            rows.append((token, stop - 1, slot, line, 0, stop, fork, path))
        logit_rows += range(len(rows) - logits, len(rows))
    flat = np.array(rows, np.int64)
    return [flat[:, 0], flat[:, 1], flat[:, 2], flat[:, 3:], table.view(PageTable), np.array(logit_rows, np.int64)]


def lay_out_chain(starts: Sequence[tuple[int, Sequence[int]]], k: int) -> list[np.ndarray]:
    """Lays out k one-row passes from each (position, pages): positions, slots and ranges by pass, then the table."""
    _, *rows, table, _ = lay_out([Chunk([0] * k, start, pages) for start, pages in starts])
    return [*(field.reshape(len(starts), k, *field.shape[1:]).swapaxes(0, 1) for field in rows), table]


def lay_out_levels(starts: Sequence[tuple[int, Sequence[int]]], levels: int, beam: int) -> list[np.ndarray]:
    """Lays out levels of `beam` nodes after each root's (position, pages): positions, slots and ranges by level.

    Which node is whose child is not yet known, so a row's fork holds its place, for `Kernels.beam` to replace.
    """
    rows = [
        (start + 1 + level, slot_at(pages, place), line, 0, start + 2 + level, place, 0)
        for level in range(levels)
        for line, (start, pages) in enumerate(starts)
        for place in range(start + 1 + level * beam, start + 1 + (level + 1) * beam)
    ]
    flat = np.array(rows, np.int64).reshape(levels, len(starts) * beam, 2 + RANGES)
    return [flat[..., 0], flat[..., 1], flat[..., 2:]]
