"""Committed rows on their way to the drafter. While drafting is paused they wait here, and go in together."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from drafter.base import Drafter
from spec.request import Request
from target.batch import Chunk

MOST_ROWS = 64


@dataclass
class Waiting:
    start: int
    taps: list[Tensor] = field(default_factory=list)


class Backlog:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.rows = drafter, 0
        self.waiting: dict[Request, Waiting] = {}

    @property
    def full(self) -> bool:
        return self.rows >= MOST_ROWS

    def hold(self, requests: Sequence[Request], taps: Tensor | None) -> None:
        """Keeps the one row that each request is about to commit."""
        for row, request in enumerate(requests):
            waiting = self.waiting.get(request) or self.waiting.setdefault(request, Waiting(request.consumed))
            if taps is not None:
                waiting.taps.append(taps.narrow_copy(0, row, 1))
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
            self.observe(chunks, [taps for waiting in self.waiting.values() for taps in waiting.taps], following)
        self.waiting, self.rows = {}, 0

    def observe(self, chunks: Sequence[Chunk], parts: list[Tensor], following: Sequence[int]) -> None:
        taps = joined(parts) if parts else None
        self.drafter.observe(chunks, taps if taps is None or self.drafter.on_device else taps.cpu(), following)


def joined(parts: list[Tensor]) -> Tensor:
    """On the CPU in NumPy, as torch's threads would compete with the kernels'."""
    if len(parts) == 1:
        return parts[0]
    return torch.from_numpy(np.concatenate([part.numpy() for part in parts])) if parts[0].is_cpu else torch.cat(parts)
