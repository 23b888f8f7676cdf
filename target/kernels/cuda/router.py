"""What lies between a router's logits and its experts: choosing them, scheduling them, and rounding their inputs."""

import triton
import triton.language as tl

from target.kernels.cuda.fused.consumers import activate
from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.rows import tree_sum
from target.kernels.cuda.unpack import RUN

ROUTED = tl.constexpr(8)  # rows that one program routes. It also schedules a step of no more than these.
RUNS = tl.constexpr(4)  # runs of a row that one program rounds
WHOLE = tl.constexpr(1.5 * 2**23)  # adding this rounds a small float to a whole number


@triton.jit
def round_inputs(
    levels: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    runs: tl.tensor,
    program: tl.tensor = None,
) -> None:
    """Rounds runs of inputs to 8 bits, in the order of experts.cu. One that is not finite gets a NaN for its scale."""
    take_turn()
    place, blocks = tl.program_id(0) if program is None else program, (runs + RUNS - 1) // RUNS
    row, run, at = place // blocks, place % blocks * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, RUN)[None, :]
    values = tl.load(x + row * x_row + run * RUN + at, run < runs, 0)
    peak = tl.max(tl.where(values == values, tl.abs(values), float("inf")), 1)[:, None]
    scale = tl.where(peak < float("inf"), tl.div_rn(peak, 127.0), float("nan"))
    level = tl.where(scale > 1e-30, values * tl.div_rn(1.0, scale) + WHOLE - WHOLE, 0)
    order = at & 0xC7 | (at & 0x18) << 1 | (at & 0x20) >> 2
    tl.store(levels + (row * runs + run) * RUN + order, level.to(tl.int8), run < runs)
    tl.store(scales + row * runs + run, scale, run < runs)


@triton.jit
def scores_of(logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """A series takes over the softplus where 1 + e^x would round away a small e^x."""
    if SCORE == "softmax":
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tree_sum(scores)
    elif SCORE == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))
        rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.where(logits > 0, logits, 0) + rest)
    return scores


@triton.jit
def first_best(ranks: tl.tensor, free: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Returns the first of each row's largest ranks that are free, as [rows, 1]."""
    top = tl.max(tl.where(free, ranks, -float("inf")), 1)[:, None]
    return tl.min(tl.where(free & (ranks == top), at, at.shape[1]), 1)[:, None]


@triton.jit
def in_best_groups(
    ranks: tl.tensor, at: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    group, sums, kept = at // SIZE, tl.zeros(ranks.shape, tl.float32), tl.full(ranks.shape, 0, tl.int1)
    for number in range(GROUPS):
        best = at == first_best(ranks, group == number, at)
        best |= at == first_best(ranks, (group == number) & ~best, at)
        sums = tl.where(group == number, tl.sum(tl.where(best, ranks, 0), 1)[:, None], sums)
    for _ in range(KEPT):
        kept |= group == first_best(sums, (group < GROUPS) & ~kept, at) // SIZE
    return kept


@triton.jit(do_not_specialize=["count", "first", "held"])
def route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    tokens_row: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCORE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    tiles: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    SIZE: tl.constexpr,
    levels: tl.tensor = None,
    scales: tl.tensor = None,
    x: tl.tensor = None,
    x_row: tl.tensor = 0,
    runs: tl.tensor = 0,
    inner: tl.tensor = None,
    shared: tl.tensor = None,
    shared_row: tl.tensor = 0,
    shared_segment: tl.tensor = 0,
    width: tl.tensor = 0,
    limit: tl.tensor = None,
    SEGMENTS: tl.constexpr = 0,
    BLOCK: tl.constexpr = 1,
) -> None:
    """The first programs route, the next round x if there are `levels`, and the rest activate any shared expert.

    Given `tiles`, one program routes the whole step, so an expert needs one tile, with a place for each row.
    """
    program, rounding = tl.program_id(0) - (count + ROUTED - 1) // ROUTED, count * ((runs + RUNS - 1) // RUNS)
    if program >= 0:
        if program < rounding:
            if levels is not None:
                round_inputs(levels, scales, x, x_row, runs, program)
        elif inner is not None:
            activate(inner, shared, shared_row, shared_segment, width, limit, SEGMENTS, BLOCK, program - rounding)
        return
    take_turn()
    lane, at = tl.arange(0, ROUTED)[:, None], tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    row, known = tl.program_id(0) * ROUTED + lane, at < EXPERTS
    logits += tl.minimum(row, count - 1) * EXPERTS
    ranks = tl.load(logits + at, known, -float("inf"))
    offsets = 0.0 if bias is None else tl.load(bias + at, known, 0)
    sizes = tl.where(known, ranks + offsets, 0).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    sound = tl.max(sizes, 1)[:, None] < 0x7F800000
    if table is None:
        scores, place, free = scores_of(ranks, SCORE), tl.full(ranks.shape, -1, tl.int32), known
        if SCORE != "softmax":
            ranks = scores + offsets
        ranks = tl.where(sound, ranks, 0)
        if KEPT < GROUPS:
            free = in_best_groups(ranks, at, EXPERTS // GROUPS, GROUPS, KEPT)
        for k in range(TOP_K):
            place = tl.where(at == first_best(ranks, free & (place < 0), at), k, place)
    else:  # the columns are now a row's choices
        choice = tl.arange(0, triton.next_power_of_2(TOP_K + 1))[None, :]
        at = tl.load(table + tl.load(tokens + row * tokens_row, row < count, 0) * TOP_K + choice, choice < TOP_K, 0)
        scores, place = scores_of(tl.load(logits + at), SCORE), tl.where(choice < TOP_K, choice, -1)
    if NORMALISE:
        scores = scores / (tree_sum(tl.where(place >= 0, scores, 0)) + 1e-20)
    chosen, pair = (place >= 0) & (row < count), row * TOP_K + place
    tl.store(ids + pair, at.to(tl.int64), chosen)
    tl.store(weights + pair, tl.where(sound, scores * scale, float("nan")), chosen)
    if tiles is not None:
        used = tl.max((chosen & (at >= first) & (at < first + held)).to(tl.int32), 0)
        tile, wanted = tiles + 1 + (tl.cumsum(used, 0) - 1)[None, :] * (1 + SIZE), used[None, :] == 1
        tl.store(tiles, tl.sum(used, 0))
        tl.store(tile, at - first, wanted)
        for start in tl.static_range(0, SIZE, ROUTED):
            tl.store(tile + 1 + start + lane, tl.where(chosen & (start == 0), pair + 1, 0), wanted)


@triton.jit(do_not_specialize=["pairs", "first"])
def schedule(
    tiles: tl.tensor,
    ids: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gathers one expert's pairs into tiles, in two passes over the ids. The first finds where its tiles start."""
    take_turn()
    mine, bins, lanes = first + tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, BLOCK)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for start in range(0, pairs, BLOCK):
        held = tl.load(ids + start + lanes, start + lanes < pairs, -1).to(tl.int32) - first
        earlier = (held >= 0) & (held < tl.program_id(0))
        counts += tl.histogram(tl.where(earlier, held, 0), EXPERTS) - tl.where(
            bins == 0, tl.sum(1 - earlier.to(tl.int32), 0), 0
        )
    before = tl.sum((counts + SIZE - 1) // SIZE, 0)
    own, placed = tiles + 1 + before * (1 + SIZE), before * 0
    for start in range(0, pairs, BLOCK):
        same = tl.load(ids + start + lanes, start + lanes < pairs, -1) == mine
        place = placed + tl.cumsum(same.to(tl.int32), 0) - 1
        tl.store(own + place // SIZE * (1 + SIZE), tl.program_id(0), same & (place % SIZE == 0))
        tl.store(own + place // SIZE * (1 + SIZE) + 1 + place % SIZE, start + lanes + 1, same)
        placed += tl.sum(same.to(tl.int32), 0)
    spare = tl.arange(0, SIZE)
    tl.store(own + placed // SIZE * (1 + SIZE) + 1 + spare, 0, spare > (placed + SIZE - 1) % SIZE)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(tiles, before + (placed + SIZE - 1) // SIZE)
