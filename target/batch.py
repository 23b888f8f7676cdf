"""The flat batch that prefill, decode and verify all use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

PAGE_SIZE = 16  # slots in a page
TABLE_STEP = 64  # page tables widen in steps, so that a recorded step serves many context lengths
CPU_CHUNK, GPU_CHUNK = 128, 512  # prompt tokens in a step. Either count activates nearly all of GLM-5.2's experts.


def slot_at(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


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


class Batch(NamedTuple):
    """Any number of chunks end to end, as int64 tensors on the device."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows], where each row's cache entry goes
    ranges: Tensor  # [rows, 3]: the row's line in `pages`, and the start and stop of its attention range
    pages: Tensor  # [chunks, width]
    logit_rows: Tensor  # [rows that need logits]


def lay_out(chunks: Sequence[Chunk], lines: int = 0) -> list[np.ndarray]:
    """Returns the fields of a causal `Batch`, on the host. The page table has at least `lines` lines."""
    width = -(-max(len(chunk.pages) for chunk in chunks) // TABLE_STEP) * TABLE_STEP
    table = np.zeros((max(len(chunks), lines), width), np.int64)
    rows: list[tuple[int, ...]] = []
    logit_rows: list[int] = []
    for line, (tokens, start, pages, logits) in enumerate(chunks):
        table[line, : len(pages)] = pages
        for position, token in enumerate(tokens, start):
            slot = pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            rows.append((token, position, slot, line, 0, position + 1))
        logit_rows += range(len(rows) - logits, len(rows))
    flat = np.array(rows, np.int64)
    return [flat[:, 0], flat[:, 1], flat[:, 2], flat[:, 3:], table.view(PageTable), np.array(logit_rows, np.int64)]


def lay_out_chain(starts: Sequence[tuple[int, Sequence[int]]], k: int) -> list[np.ndarray]:
    """Lays out k one-row passes from each (position, pages): positions, slots and ranges by pass, then the table."""
    _, *rows, table, _ = lay_out([Chunk([0] * k, start, pages) for start, pages in starts])
    return [*(field.reshape(len(starts), k, *field.shape[1:]).swapaxes(0, 1) for field in rows), table]
