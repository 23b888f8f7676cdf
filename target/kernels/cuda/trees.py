"""Growing a draft tree, and moving its kept rows. reference/trees.py defines what each operation computes."""

import triton
import triton.language as tl

from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.sample import waiting_time
from target.kernels.reference import trees
from target.step.batch import RANGES

NO_CHANCE, PLAIN_SHARE, SURE = map(tl.constexpr, (trees.NO_CHANCE, trees.PLAIN_SHARE, trees.SURE))
SET = tl.constexpr(RANGES)
FIELDS = tl.constexpr(len(trees.Node._fields))


@triton.jit
def move(
    pool: tl.tensor,
    pool_row: tl.tensor,
    pool_head: tl.tensor,
    moves: tl.tensor,
    moves_row: tl.tensor,
    dim: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program has some columns of one head through all the moves, which so keep their order."""
    take_turn()
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pool += tl.program_id(0) * pool_head + at
    for n in range(1, 1 + tl.load(moves).to(tl.int32)):
        row = tl.load(pool + tl.load(moves + n * moves_row) * pool_row, at < dim)
        tl.debug_barrier()
        tl.store(pool + tl.load(moves + n * moves_row + 1) * pool_row, row, at < dim)


@triton.jit
def column_of(token: tl.tensor, ids: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    column = token.to(tl.int32)
    if ids is not None:
        lanes, found = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, n, BLOCK):
            found = tl.where(tl.load(ids + first + lanes, first + lanes < n, -1) == token, first + lanes, found)
        column = tl.max(found, 0)
    return column


@triton.jit
def children(
    chances: tl.tensor,
    tokens: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    filters_row: tl.tensor,
    keys: tl.tensor,
    keys_row: tl.tensor,
    ids: tl.tensor,
    sampled: tl.tensor,
    sampled_row: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    """Each lane keeps the best of its own logits. Only the lane that gives up its best reads its others again."""
    take_turn()
    row, lanes, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, COUNT)
    logits += row * logits_row
    tops, places = tl.full((BLOCK,), -float("inf"), tl.float32), lanes
    for first in range(0, n, BLOCK):
        values = tl.load(logits + first + lanes, first + lanes < n, -float("inf"))
        places, tops = tl.where(values > tops, first + lanes, places), tl.where(values > tops, values, tops)
    top, sums = tl.max(tops, 0), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, n, BLOCK):
        sums += tl.exp(tl.load(logits + first + lanes, first + lanes < n, -float("inf")) - top)
    best, columns = tl.full((COUNT,), -float("inf"), tl.float32), tl.zeros((COUNT,), tl.int32)
    for rank in range(count):
        value = tl.max(tops, 0)
        place = tl.min(tl.where(tops == value, tl.minimum(places, n - 1), n - 1), 0)
        best, columns = tl.where(ranks == rank, value, best), tl.where(ranks == rank, place, columns)
        own = place % BLOCK + BLOCK * tl.arange(0, TURNS)
        rest = tl.load(logits + own, own < n, -float("inf"))
        rest = tl.where((rest < value) | ((rest == value) & (own > place)), rest, -float("inf"))
        following = tl.max(rest, 0)
        tops = tl.where(lanes == place % BLOCK, following, tops)
        places = tl.where(lanes == place % BLOCK, tl.min(tl.where(rest == following, own, n), 0), places)
    found = columns.to(tl.int64) if ids is None else tl.load(ids + columns)
    if sampled is not None:
        token = tl.load(sampled + row * sampled_row)
        if tl.max(((found == token) & (ranks < count)).to(tl.int32), 0) == 0:
            last = ranks == count - 1
            best = tl.where(last, tl.load(logits + column_of(token, ids, n, BLOCK)), best)
            found = tl.where(last, token, found)
    logs = best - top - tl.log(tl.sum(sums, 0))
    if filters is not None:
        temperature = tl.load(filters + row * filters_row)
        if temperature > 0:
            noisy = logs - temperature * tl.log(waiting_time(tl.load(keys + row * keys_row), found))
            plain = tl.exp(logs)
            others = tl.log(tl.maximum(1 - tl.sum(plain, 0), SURE))
            peak = tl.maximum(tl.max(noisy, 0), others)
            weights = tl.exp(noisy - peak)
            logs = tl.log(
                plain * PLAIN_SHARE + weights * (1 - PLAIN_SHARE) / (tl.sum(weights, 0) + tl.exp(others - peak))
            )
    tl.store(chances + row * count + ranks, tl.where(logs > NO_CHANCE, logs, NO_CHANCE), ranks < count)
    tl.store(tokens + row * count + ranks, found, ranks < count)


@triton.jit
def calibrated(chance: tl.tensor, calibration: tl.tensor) -> tl.tensor:
    z = tl.load(calibration) * (chance - tl.log(tl.maximum(1 - tl.exp(chance), SURE))) + tl.load(calibration + 1)
    return tl.minimum(z, 0) - tl.log(1 + tl.exp(-tl.abs(z)))


@triton.jit
def beam(
    out: tl.tensor,
    links: tl.tensor,
    finished: tl.tensor,
    scores: tl.tensor,
    above: tl.tensor,
    chances: tl.tensor,
    tokens: tl.tensor,
    ranges: tl.tensor,
    calibration: tl.tensor,
    PARENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BEAM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    take_turn()
    CHILDREN: tl.constexpr = PARENTS * WIDTH
    line, at = tl.program_id(0), tl.arange(0, max(32, triton.next_power_of_2(CHILDREN)))
    live, column = at < CHILDREN, tl.arange(0, triton.next_power_of_2(COLUMNS))
    score = calibrated(tl.load(chances + line * CHILDREN + at, live, 0), calibration + 2 * line)
    score += tl.load(scores + line * PARENTS + at // WIDTH, live, 0)
    for n in tl.static_range(BEAM):
        top, row = tl.max(tl.where(live, score, -float("inf")), 0), line * BEAM + n
        best = tl.min(tl.where(live & (score == top), at, CHILDREN - 1), 0)
        live, parent = live & (at != best), line * PARENTS + best // WIDTH
        tl.store(out + row, top)
        tl.store(links + 3 * row, tl.load(tokens + line * CHILDREN + best))
        tl.store(links + 3 * row + 1, parent)
        tl.store(links + 3 * row + 2, best)
        fork, path = tl.load(above + parent * COLUMNS + 3), tl.load(above + parent * COLUMNS + 4)
        stop, place = tl.load(ranges + row * COLUMNS + 2), tl.load(ranges + row * COLUMNS + 3)
        path = tl.where(place == stop - 1, 0, path | tl.full((), 1, tl.int64) << tl.maximum(place - fork - 1, 0))
        own = tl.load(ranges + row * COLUMNS + column, column < COLUMNS)
        own = tl.where(column % SET == 3, tl.where(place == stop - 1, stop, fork), own)
        tl.store(finished + row * COLUMNS + column, tl.where(column % SET == 4, path, own), column < COLUMNS)


@triton.jit(do_not_specialize=["held", "k", "last_row", "keys_row"])
def pick(
    frontier: tl.tensor,
    links: tl.tensor,
    last: tl.tensor,
    last_row: tl.tensor,
    chances: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    keys_row: tl.tensor,
    calibration: tl.tensor,
    held: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    take_turn()
    line, at = tl.program_id(0), tl.arange(0, NODES)
    last, number = last + line * last_row, (held - 1) // width
    old, new = at < held, (at >= held) & (at < held + width)
    chance = tl.where(old, tl.load(last + at * FIELDS + 1, old, 0), tl.load(chances + line * width + at - held, new, 0))
    score = tl.load(last) + calibrated(chance, calibration + 2 * line)
    score = tl.where(old, tl.load(last + at * FIELDS, old, 0), score)
    token = tl.load(tokens + line * width + at - held, new, 0).to(tl.float32) + tl.load(last + at * FIELDS + 2, old, 0)
    parent = tl.where(old, tl.load(last + at * FIELDS + 3, old, 0), number.to(tl.float32))
    below = tl.where(new, tl.where(tl.load(last + 4) < k, tl.load(last + 4) + 1, 0), 0)
    depth = below + tl.load(last + at * FIELDS + 4, old, 0)

    ranked = tl.where((at > 0) & (depth > 0), score, -float("inf"))
    is_best = at == tl.min(tl.where((at > 0) & (ranked == tl.max(ranked, 0)), at, NODES), 0)
    frontier += (line * (held + width) + at) * FIELDS
    live = at < held + width
    store_field(frontier, score, score, is_best, at, live)
    store_field(frontier + 1, chance, chance, is_best, at, live)
    best_token = store_field(frontier + 2, token, token, is_best, at, live).to(tl.int64)
    best_parent = store_field(frontier + 3, parent, parent, is_best, at, live).to(tl.int64)
    best_depth = store_field(frontier + 4, depth, tl.where(is_best, 0, depth), is_best, at, live).to(tl.int64)
    row = tl.minimum(best_depth, k - 1)
    tl.store(links + 4 * line, best_token)
    tl.store(links + 4 * line + 1, line * k + row)
    tl.store(links + 4 * line + 2, tl.load(keys + line * keys_row + row))
    tl.store(links + 4 * line + 3, line * (number + 1) + best_parent)


@triton.jit
def store_field(
    out: tl.tensor, values: tl.tensor, kept: tl.tensor, is_best: tl.tensor, at: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Stores one field of a frontier, with the best node's first, and returns that."""
    best = tl.sum(tl.where(is_best, values, 0), 0)
    tl.store(out, tl.where(at == 0, best, kept), live)
    return best
