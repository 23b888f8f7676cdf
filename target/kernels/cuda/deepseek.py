"""Hyper-connections, DeepSeek's routers, and the cache of compressed attention. A program serves one row."""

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
        total += tl.load(post + row * post_row + j) * tl.load(y + row * y_row + at, at < dim, 0)
    tl.store(out + tl.program_id(0) * dim + at, total, at < dim)


@triton.jit
def scores_of(logits: tl.tensor, ROOTED: tl.constexpr) -> tl.tensor:
    """A series takes over where 1 + e^x would round away a small e^x."""
    if ROOTED:
        small = tl.exp(-tl.abs(logits))
        rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.where(logits > 0, logits, 0) + rest)
    else:
        scores = tl.sigmoid(logits)
    return scores


@triton.jit
def first_best(ranks: tl.tensor, free: tl.tensor, at: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    top = tl.max(tl.where(free, ranks, -float("inf")), 0)
    return at == tl.min(tl.where(free & (ranks == top), at, EXPERTS), 0)


@triton.jit
def gate(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    tokens_row: tl.tensor,
    experts: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROOTED: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    take_turn()
    row, at, choice = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, CHOICES)
    logits, free = logits + row * logits_row, at < experts
    x = tl.load(logits + at, free, 0)
    offsets = tl.zeros((EXPERTS,), tl.float32) if bias is None else tl.load(bias + at, free, 0)
    sound = tl.sum((tl.abs(x + offsets) < float("inf")).to(tl.int32), 0) == EXPERTS
    if table is not None:
        chosen = tl.load(table + tl.load(tokens + row * tokens_row) * TOP_K + choice, choice < TOP_K, 0)
    else:
        ranks = tl.where(sound, scores_of(x, ROOTED) + offsets, 0)
        if KEPT < GROUPS:
            group, sums = at // (experts // GROUPS), tl.zeros((EXPERTS,), tl.float32)
            for g in range(GROUPS):
                best = first_best(ranks, group == g, at, EXPERTS)
                second = first_best(ranks, (group == g) & ~best, at, EXPERTS)
                sums = tl.where(group == g, tl.sum(tl.where(best | second, ranks, 0), 0), sums)
            left = free
            for _ in range(KEPT):
                left &= group != tl.sum(tl.where(first_best(sums, left, at, EXPERTS), group, 0), 0)
            free &= ~left
        chosen = tl.zeros((CHOICES,), tl.int64)
        for k in range(TOP_K):
            best = first_best(ranks, free, at, EXPERTS)
            chosen, free = tl.where(choice == k, tl.sum(tl.where(best, at, 0), 0), chosen), free & ~best
    scores = tl.where(choice < TOP_K, scores_of(tl.load(logits + chosen), ROOTED), 0)
    if NORMALISE:
        scores /= tl.sum(scores, 0) + 1e-20
    tl.store(ids + row * TOP_K + choice, chosen, choice < TOP_K)
    tl.store(weights + row * TOP_K + choice, tl.where(sound, scores * scale, float("nan")), choice < TOP_K)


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
        seen, count = (
            tl.where(live, pooled_rows(pages, ranges, blocks, live, scratch, first, RATIO), seen),
            count + pooled,
        )
    tl.store(lists + row * width + at, seen, at < width)
    tl.store(counts + 3 * row + at, tl.where(at == 2, count, 0), at < 3)
