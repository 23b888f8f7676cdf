"""Hyper-connections, and the cache of compressed attention. A program serves one row."""

import triton
import triton.language as tl

from target.kernels.cuda.fused.consumers import inverse_rms, mixed, summed
from target.kernels.cuda.keys import SCRATCH, placed, pooled_rows, slots_of
from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.rows import cache, cos_and_sin, finite_or_nan, tree_sum


@triton.jit
def sinkhorn(
    out: tl.tensor,
    mixes: tl.tensor,
    mixes_row: tl.tensor,
    mixes_segment: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    gains: tl.tensor,
    base: tl.tensor,
    rounds: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    merged: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    weight_eps: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """Given `merged`, it also merges the streams by their weights, and norms the result."""
    take_turn()
    row, at = tl.program_id(0), tl.arange(0, max(2, triton.next_power_of_2(N)))
    columns, live = tl.arange(0, triton.next_power_of_2(DIM))[None, :], at < N
    out, x, squares = out + row * WIDTH, x + row * x_row + columns, tl.zeros(columns.shape, tl.float32)
    for i in tl.static_range(N):
        stream = tl.load(x + i * x_head, columns < DIM, 0)
        squares = tl.fma(stream, stream, squares)
    scale = tl.sum(tl.rsqrt(finite_or_nan(tree_sum(squares)) / (N * DIM) + norm_eps))
    pre = summed(mixes, mixes_row, mixes_segment, None, 0, row, at, live, SEGMENTS) * scale
    pre = tl.sigmoid(pre * tl.load(gains) + tl.load(base + at, live, 0)) + eps
    tl.store(out + at, pre, live)
    if merged is not None:
        total = tl.zeros(columns.shape, tl.float32)
        for i in tl.static_range(N):
            total = tl.fma(tl.load(x + i * x_head, columns < DIM, 0), tl.sum(tl.where(at == i, pre, 0), 0), total)
        tl.store(merged + row * DIM + columns, total, columns < DIM)
        total = total * inverse_rms(total, DIM, weight_eps) * tl.load(weight + columns, columns < DIM, 0)
        tl.store(normed + row * DIM + columns, total, columns < DIM)
    if WIDTH > N:
        post = summed(mixes, mixes_row, mixes_segment, None, 0, row, N + at, live, SEGMENTS) * scale
        tl.store(out + N + at, 2 * tl.sigmoid(post * tl.load(gains + 1) + tl.load(base + N + at, live, 0)), live)
        cells, inside = 2 * N + at[:, None] * N + at[None, :], live[:, None] & live[None, :]
        matrix = summed(mixes, mixes_row, mixes_segment, None, 0, row, cells, inside, SEGMENTS) * scale
        matrix = matrix * tl.load(gains + 2) + tl.load(base + cells, inside, 0)
        matrix = tl.where(live[None, :], matrix, -float("inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
        matrix = tl.where(inside, matrix / tree_sum(matrix) + eps, 0)
        for round in range(rounds):
            if round > 0:
                matrix /= tl.where(live[:, None], tree_sum(matrix) + eps, 1)
            matrix /= tl.where(live[None, :], tl.trans(tree_sum(tl.trans(matrix))) + eps, 1)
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
    y_segment: tl.tensor,
    add: tl.tensor,
    add_row: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    post: tl.tensor,
    post_row: tl.tensor,
    dim: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, j = tl.program_id(0) // OUTPUTS, tl.program_id(0) % OUTPUTS
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(INPUTS):
        stream = tl.load(streams + row * streams_row + i * streams_head + at, at < dim, 0)
        total = tl.fma(stream, tl.load(weights + row * weights_row + i * weights_head + j), total)
    if y is not None:
        own = mixed(
            summed(y, y_row, y_segment, add, add_row, row, at, at < dim, SEGMENTS), experts, shares, row, at, dim, TOP_K
        )
        total = total + own if post is None else tl.fma(own, tl.load(post + row * post_row + j), total)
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
    pool: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    frequencies: tl.tensor,
    PAIRS: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Given a `pool`, it also norms the row, rotates it and caches it."""
    take_turn()
    row, back = tl.program_id(0), tl.arange(0, TOKENS)
    ranges += row * ranges_row
    out, pages, stop = out + row * DIM, pages + tl.load(ranges) * pages_row, tl.load(ranges + 2)
    finishes, positions = stop % RATIO == 0, stop - 1 - back
    held = placed(positions, ranges)
    live = back < tl.where(finishes, tl.minimum(stop, RATIO * WIDTH // DIM), 0)
    states += slots_of(recent, slots_of(pages, held, live), live)[:, None] * states_row
    for start in range(0, DIM, BLOCK):
        at, pooled = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        if finishes:
            columns, inside = (
                tl.where(back < RATIO, WIDTH - DIM, 0)[:, None] + at[None, :],
                live[:, None] & (at < DIM)[None, :],
            )
            gates = tl.load(states + WIDTH + columns, inside, 0)
            gates += tl.load(bias + (positions % RATIO)[:, None] * WIDTH + columns, inside, 0)
            gates = tl.where(live[:, None], gates, -float("inf"))
            weights = tl.exp(gates - tl.max(gates, 0)[None, :])
            pooled = tl.sum(weights * tl.load(states + columns, inside, 0), 0) / tl.sum(weights, 0)
        tl.store(out + at, pooled, at < DIM)
    own, lasting = tl.sum(tl.where(back == 0, held, 0), 0), first + slots_of(pages, stop - RATIO, finishes) // RATIO
    place = tl.where(finishes & (own == stop - 1), lasting, scratch + tl.load(ranges) * SCRATCH + own % SCRATCH)
    opening = tl.where(finishes, stop - RATIO, 0)
    tl.store(places + 2 * row, place)
    tl.store(places + 2 * row + 1, opening)
    if pool is not None:
        tl.debug_barrier()
        each = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        turned = each - (DIM - 2 * PAIRS)
        turns, partner = (turned >= 0) & (each < DIM), each + 1 - 2 * (turned & 1)
        cos, sin = cos_and_sin(opening.to(tl.float32) * tl.load(frequencies + (turned >> 1), turns, 0))
        values = tl.load(out + each, each < DIM, 0)
        scale = inverse_rms(values, DIM, eps)
        other = tl.load(out + partner, turns, 0) * scale * tl.load(weight + partner, turns, 0)
        values = values * scale * tl.load(weight + each, each < DIM, 0)
        cache(
            pool + place * DIM + each, tl.fma(values, cos, other * tl.where((turned & 1) == 1, sin, -sin)), each < DIM
        )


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
