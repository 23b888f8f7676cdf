"""Hyper-connections, and the cache of compressed attention. A program serves one row."""

import triton
import triton.language as tl

from target.kernels.cuda.attention import SCRATCH, placed, pooled_rows, slots_of
from target.kernels.cuda.overlap import take_turn


@triton.jit
def sinkhorn(
    out: tl.tensor,
    mixes: tl.tensor,
    mixes_row: tl.tensor,
    gains: tl.tensor,
    base: tl.tensor,
    rounds: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    out, mixes, live = out + row * WIDTH, mixes + row * mixes_row, at < N
    tl.store(
        out + at, tl.sigmoid(tl.load(mixes + at, live, 0) * tl.load(gains) + tl.load(base + at, live, 0)) + eps, live
    )
    if WIDTH > N:
        post = tl.load(mixes + N + at, live, 0) * tl.load(gains + 1) + tl.load(base + N + at, live, 0)
        tl.store(out + N + at, 2 * tl.sigmoid(post), live)
        cells, inside = 2 * N + at[:, None] * N + at[None, :], live[:, None] & live[None, :]
        matrix = tl.load(mixes + cells, inside, 0) * tl.load(gains + 2) + tl.load(base + cells, inside, 0)
        matrix = tl.where(live[None, :], matrix, -float("inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
        matrix = tl.where(inside, matrix / tl.sum(matrix, 1)[:, None] + eps, 0)
        matrix /= tl.where(live, tl.sum(matrix, 0) + eps, 1)[None, :]
        for _ in range(1, rounds):
            matrix /= tl.where(live, tl.sum(matrix, 1) + eps, 1)[:, None]
            matrix /= tl.where(live, tl.sum(matrix, 0) + eps, 1)[None, :]
        tl.store(out + cells, matrix, inside)


@triton.jit
def combine(
    out: tl.tensor,
    streams: tl.tensor,
    streams_row: tl.tensor,
    streams_head: tl.tensor,
    weights: tl.tensor,
    weights_row: tl.tensor,
    weights_head: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    post: tl.tensor,
    post_row: tl.tensor,
    dim: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, j = tl.program_id(0) // OUTPUTS, tl.program_id(0) % OUTPUTS
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(INPUTS):
        stream = tl.load(streams + row * streams_row + i * streams_head + at, at < dim, 0)
        total += tl.load(weights + row * weights_row + i * weights_head + j) * stream
    if y is not None:
        share = 1.0 if post is None else tl.load(post + row * post_row + j)
        total += share * tl.load(y + row * y_row + at, at < dim, 0)
    tl.store(out + tl.program_id(0) * dim + at, total, at < dim)


@triton.jit
def remap(out: tl.tensor, slots: tl.tensor, slots_row: tl.tensor, recent: tl.tensor) -> None:
    take_turn()
    slot = tl.load(slots + tl.program_id(0) * slots_row)
    tl.store(out + tl.program_id(0), slots_of(recent, slot, slot >= 0))


@triton.jit(do_not_specialize=["pages_row", "scratch", "first"])
def compress(
    out: tl.tensor,
    places: tl.tensor,
    states: tl.tensor,
    states_row: tl.tensor,
    bias: tl.tensor,
    pages: tl.tensor,
    pages_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    recent: tl.tensor,
    scratch: tl.tensor,
    first: tl.tensor,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ranges += row * ranges_row
    pages, stop = pages + tl.load(ranges) * pages_row, tl.load(ranges + 2)
    finishes, back = stop % RATIO == 0, tl.arange(0, TOKENS)
    positions = stop - 1 - back
    held = placed(positions, ranges)
    live = back < tl.where(finishes, tl.minimum(stop, RATIO * WIDTH // DIM), 0)
    columns, inside = tl.where(back < RATIO, WIDTH - DIM, 0)[:, None] + at[None, :], live[:, None] & (at < DIM)[None, :]
    values = states + slots_of(recent, slots_of(pages, held, live), live)[:, None] * states_row + columns
    gates = tl.load(values + WIDTH, inside, 0) + tl.load(
        bias + (positions % RATIO)[:, None] * WIDTH + columns, inside, 0
    )
    gates = tl.where((live | (back == 0))[:, None], gates, -float("inf"))
    weights = tl.exp(gates - tl.max(gates, 0)[None, :])
    tl.store(out + row * DIM + at, tl.sum(weights * tl.load(values, inside, 0), 0) / tl.sum(weights, 0), at < DIM)
    if tl.program_id(1) == 0:
        own, lasting = tl.sum(tl.where(back == 0, held, 0), 0), first + slots_of(pages, stop - RATIO, finishes) // RATIO
        waiting = scratch + tl.load(ranges) * SCRATCH + own % SCRATCH
        tl.store(places + 2 * row, tl.where(finishes & (own == stop - 1), lasting, waiting))
        tl.store(places + 2 * row + 1, tl.where(finishes, stop - RATIO, 0))


@triton.jit(do_not_specialize=["pages_row", "width", "scratch", "first"])
def visible(
    lists: tl.tensor,
    counts: tl.tensor,
    pages: tl.tensor,
    pages_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    recent: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    scratch: tl.tensor,
    first: tl.tensor,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ranges += row * ranges_row
    pages, stop = pages + tl.load(ranges) * pages_row, tl.load(ranges + 2)
    count = tl.minimum(stop, WINDOW)
    held = placed(stop - count + at, ranges)
    seen = tl.where(at < count, slots_of(recent, slots_of(pages, held, at < count), at < count), -1)
    if RATIO > 0:
        blocks, pooled = at - count, tl.minimum(stop // RATIO, width - WINDOW)
        live = (blocks >= 0) & (blocks < pooled)
        if selection is not None:
            selection += row * (width - WINDOW)
            blocks = tl.maximum(tl.load(selection + blocks, live, 0), 0)
            seen = tl.where((at == 0) & (pooled > 0) & (tl.load(selection) < 0), -1, seen)
        seen = tl.where(live, pooled_rows(pages, ranges, blocks, live, scratch, first, RATIO), seen)
        count = count + pooled
    tl.store(lists + row * width + at, seen, at < width)
    tl.store(counts + 3 * row + at, tl.where(at == 2, count, 0), at < 3)
