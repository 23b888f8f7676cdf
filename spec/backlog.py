"""Committed rows on their way to the drafter. While drafting is paused they wait here, and go in together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafter.base import Drafter
from spec.request import Request
from target.batch import Chunk

MOST_ROWS, ROWS_EACH = 64, 16  # in all, or for each request if that is more


def full_at(requests: int) -> int:
    """Rows. The step that fills it may add one more for each request."""
    return max(MOST_ROWS, ROWS_EACH * requests)


@dataclass
class Waiting:
    start: int
    rows: list[int] = field(default_factory=list)


class Backlog:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.rows = drafter, 0
        self.waiting: dict[Request, Waiting] = {}
        self.taps: list[Any] = []  # a copy of each step's

    @property
    def full(self) -> bool:
        return self.rows >= full_at(len(self.waiting))

    def hold(self, requests: Sequence[Request], taps: Tensor | None) -> None:
        """Keeps the one row that each request is about to commit."""
        for row, request in enumerate(requests, self.rows):
            (self.waiting.get(request) or self.waiting.setdefault(request, Waiting(request.consumed))).rows.append(row)
        if taps is not None:
            self.taps.append(taps.numpy().copy() if taps.is_cpu else taps.clone())
        self.rows += len(requests)

    def observed(self, request: Request) -> int:
        """How many of the request's rows the drafter has."""
        return self.waiting[request].start if request in self.waiting else request.consumed

    def drop(self, request: Request) -> None:
        self.waiting.pop(request, None)

    def flush(self) -> None:
        if self.waiting:
            chunks = [Chunk(r.tokens[w.start : r.consumed], w.start, r.pages) for r, w in self.waiting.items()]
            following = [token for r, w in self.waiting.items() for token in r.tokens[w.start + 1 : r.consumed + 1]]
            rows = [row for waiting in self.waiting.values() for row in waiting.rows]
            self.observe(chunks, rows_of(joined(self.taps), rows) if self.taps else None, following)
        self.waiting, self.taps, self.rows = {}, [], 0

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, following: Sequence[int]) -> None:
        self.drafter.observe(chunks, taps if taps is None or self.drafter.on_device else taps.cpu(), following)


def joined(parts: list[Any]) -> Tensor:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else torch.from_numpy(np.concatenate(parts))


def rows_of(taps: Tensor, rows: list[int]) -> Tensor:
    """On the CPU in NumPy, as torch's threads would compete with the kernels'."""
    if rows == list(range(len(rows))):
        return taps[: len(rows)]
    return torch.from_numpy(taps.numpy()[rows]) if taps.is_cpu else taps[rows]
