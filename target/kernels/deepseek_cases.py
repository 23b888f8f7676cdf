"""The inputs of sample calls of DeepSeek's operations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from target.batch import PAGE_SIZE, Pooling
from target.kernels.case_inputs import Inputs, Sizes, index_inputs
from target.kernels.deepseek import Gating

STREAMS, WINDOW, RECENT_PAGES = 4, 20, 12


def paged(make: Inputs, s: Sizes) -> tuple[Any, ...]:
    """Returns a page table, ranges of which the first ends a block of 128, and a map of recent pages."""
    pages, _, slots = make.paged(s.rows, s.context)
    ranges = torch.tensor(
        [
            [
                0,
                0,
                *((s.context // 128 * 128, s.context // 128 * 128 - 3, 0b10101), (4, 4, 0), (2, 2, 0), (37, 34, 0b111))[
                    row % 4
                ],
            ]
            for row in range(s.rows)
        ]
    )
    return pages, make.ops.put(ranges), make.distinct(1, slots // PAGE_SIZE, slots // PAGE_SIZE)[0] % RECENT_PAGES


def sinkhorn(make: Inputs, s: Sizes, width: int) -> tuple[Any, ...]:
    return make.floats(s.rows, width), make.floats(3), make.floats(width), STREAMS, 20, 1e-6


def combine(make: Inputs, s: Sizes) -> tuple[Any, ...]:
    streams, weights = make.floats(s.rows, STREAMS, s.hidden - 8), make.floats(s.rows, 6, STREAMS)
    return streams, weights[:, 2:], make.floats(s.rows, s.hidden - 8), weights[:, 1]


def gate(make: Inputs, s: Sizes, rooted: bool, hashed: bool = False) -> tuple[Any, ...]:
    experts, top_k = 8 * max(s.experts // 8, 3), s.top_k
    logits, gating = make.floats(s.rows, experts), Gating(top_k, 1.5, True, rooted, *(() if rooted else (8, 4)))
    if hashed:
        return logits, None, make.distinct(200, top_k, experts), make.distinct(s.rows, 1, 200)[:, 0], gating
    return logits, make.floats(experts) / 4, None, None, gating


def compress(make: Inputs, s: Sizes, ratio: int) -> tuple[Any, ...]:
    width = s.latent * (1 + (ratio == 4))
    states = make.floats(RECENT_PAGES * PAGE_SIZE, 1, 2 * width + 16)[..., 16:]
    return states, make.floats(ratio, width), *paged(make, s), ratio == 4, Pooling(ratio, 200, 300)


def visible(make: Inputs, s: Sizes, ratio: int) -> tuple[Any, ...]:
    return *paged(make, s), make.distinct(s.rows, 5, 9) if ratio == 4 else None, WINDOW, Pooling(ratio, 200, 300)


def attend(make: Inputs, s: Sizes) -> tuple[Any, ...]:
    count = min(s.index_top_k, 640)
    ranges = make.ops.put(torch.tensor([[0, 0, count - 7 * (row % 4)] for row in range(s.rows)]))
    q, pool = make.floats(s.rows, s.heads, s.latent), make.cached(2 * count, 1, s.latent)
    return q, pool, make.distinct(s.rows, count, 2 * count), ranges, 2 + make.floats(s.heads), s.latent**-0.5


def pooled_index(make: Inputs, s: Sizes) -> tuple[Any, ...]:
    *inputs, ranges, top_k = index_inputs(make, s)
    return *inputs, ranges, top_k // 4, Pooling(4, 0, 65)


DEEPSEEK: dict[str, Callable[[Inputs, Sizes], tuple[Any, ...]]] = {
    "sinkhorn": partial(sinkhorn, width=STREAMS * (2 + STREAMS)),
    "sinkhorn head": partial(sinkhorn, width=STREAMS),
    "combine": combine,
    "combine input": lambda m, s: (m.floats(s.rows, STREAMS, s.hidden), m.floats(s.rows, 24)[:, :STREAMS, None]),
    "gate rooted": partial(gate, rooted=True),
    "gate hashed": partial(gate, rooted=True, hashed=True),
    "gate grouped": partial(gate, rooted=False),
    "remap": lambda m, s: (m.distinct(s.rows, 1, 40 * PAGE_SIZE)[:, 0], m.distinct(1, 40, 40)[0]),
    **{f"compress {ratio}": partial(compress, ratio=ratio) for ratio in (4, 128)},
    **{f"visible {ratio}": partial(visible, ratio=ratio) for ratio in (0, 4, 128)},
    "attend": attend,
    "index pooled": pooled_index,
    "swiglu clamped": lambda m, s: (m.floats(s.rows, s.top_k, 2 * s.width), 0.7),
}
