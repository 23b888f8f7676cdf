"""Filters and keyed sampling, a program for each row. target/step/sampling.py describes the noise."""

import triton
import triton.language as tl

from target.kernels.cuda.overlap import take_turn
from target.step import penalties

LEVEL, BIAS, FACTOR, OFFSET, GAP = map(tl.constexpr, range(penalties.LEVEL, penalties.FIELDS))


@triton.jit
def argmax(logits: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr, start: tl.tensor = 0) -> tuple:
    """Returns the top logit, and the first index that has it. Here and below, only those from `start` count."""
    lanes = tl.arange(0, BLOCK)
    tops, places = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(start, n, BLOCK):
        values = tl.load(logits + first + lanes, first + lanes < n, -float("inf"))
        places, tops = tl.where(values > tops, first + lanes, places), tl.where(values > tops, values, tops)
    top = tl.max(tops, 0)
    return top, tl.min(tl.where(tops == top, places, n - 1), 0)


@triton.jit
def weights_at(logits: tl.tensor, at: tl.tensor, n: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((tl.load(logits + at, at < n, -float("inf")) - top) / temperature)


@triton.jit
def measure(
    logits: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    BLOCK: tl.constexpr,
    start: tl.tensor = 0,
) -> tuple:
    """Returns the number and the sum of the weights that reach `floor`, which is given as a float's bits."""
    count, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(start, n, BLOCK):
        weights = weights_at(logits, first + tl.arange(0, BLOCK), n, top, temperature)
        kept = weights.to(tl.int32, bitcast=True) >= floor
        count, mass = count + kept.to(tl.float32), mass + tl.where(kept, weights, 0)
    return tl.sum(count, 0), tl.sum(mass, 0)


@triton.jit
def top_k_floor(logits: tl.tensor, n: tl.tensor, top: tl.tensor, filters: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the highest floor that k weights reach, by bisection."""
    floor, top_k = tl.full((), 0, tl.int32), tl.load(filters + 1)
    if (top_k > 0) & (top_k < n):
        for step in range(30):
            trial = floor | (0x20000000 >> step)
            count, _mass = measure(logits, n, top, tl.load(filters), trial, BLOCK)
            floor = tl.where(count >= top_k, trial, floor)
    return floor


@triton.jit
def waiting_time(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Returns -log(u) of each token's uniform number. Near 1, where the winners are, a series keeps its precision."""
    z = key.to(tl.uint64, bitcast=True) + (tokens + 1).to(tl.uint64) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    z = (z ^ z >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ z >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    z = ((z ^ z >> 31) >> 12).to(tl.int64)
    u, v = (z.to(tl.float32) + 0.5) * 2.0**-52, ((0xFFFFFFFFFFFFF - z).to(tl.float32) + 0.5) * 2.0**-52
    return tl.where(v < 0.03, v * (1 + v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v / 5)))), -tl.log(u))


@triton.jit
def race(
    logits: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    key: tl.tensor,
    ids: tl.tensor,
    BLOCK: tl.constexpr,
    start: tl.tensor = 0,
) -> tuple:
    """Returns the index, the weight's bits and the score of the Gumbel maximum among the weights that reach `floor`."""
    records, places = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    held = tl.zeros((BLOCK,), tl.int32)
    for first in range(start, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        weights = weights_at(logits, at, n, top, temperature)
        bits = weights.to(tl.int32, bitcast=True)
        speeds = weights / waiting_time(key, at.to(tl.int64) if ids is None else tl.load(ids + at, at < n, 0))
        faster = (bits >= floor) & (speeds > records)
        records = tl.where(faster, speeds, records)
        places = tl.where(faster, at, places)
        held = tl.where(faster, bits, held)
    place = tl.min(tl.where(records == tl.max(records, 0), places, n - 1), 0)
    return place, tl.max(tl.where(places == place, held, 0), 0), tl.max(records, 0)


@triton.jit
def in_nucleus(
    logits: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    ids: tl.tensor,
    best: tl.tensor,
    bits: tl.tensor,
    above: tl.tensor,
    nucleus: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Top-p needs no cutoff: a winner with the nucleus's mass `above` it rules out all that weigh no more."""
    while (above >= nucleus) & (above > 0):
        best, bits, _record = race(logits, n, top, temperature, bits + 1, key, ids, BLOCK)
        _count, above = measure(logits, n, top, temperature, bits + 1, BLOCK)
    return best


@triton.jit
def sample(
    out: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    keys_row: tl.tensor,
    ids: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0)
    logits, filters = logits + row * logits_row, filters + 3 * row
    top, best = argmax(logits, n, 4 * BLOCK)
    temperature, top_p, key = tl.load(filters), tl.load(filters + 2), tl.load(keys + row * keys_row)
    if temperature > 0:
        floor = top_k_floor(logits, n, top, filters, BLOCK)
        best, bits, _ = race(logits, n, top, temperature, floor, key, ids, BLOCK)
        if top_p < 1:
            _, total = measure(logits, n, top, temperature, floor, BLOCK)
            _, above = measure(logits, n, top, temperature, bits + 1, BLOCK)
            best = in_nucleus(logits, n, top, temperature, key, ids, best, bits, above, top_p * total, BLOCK)
    tl.store(out + row, best.to(tl.int64) if ids is None else tl.load(ids + best))


@triton.jit
def finite(
    out: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    sampled: tl.tensor,
    sampled_row: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, sizes = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        bits = tl.load(logits + row * logits_row + at, at < n, 0).to(tl.int32, bitcast=True)
        sizes = tl.maximum(sizes, bits & 0x7FFFFFFF)
    tl.store(out + row, tl.where(tl.max(sizes, 0) < 0x7F800000, tl.load(sampled + row * sampled_row), -1))


@triton.jit
def lower(
    at: tl.tensor, live: tl.tensor, bias: tl.tensor, level: tl.tensor, table: tl.tensor, field: tl.tensor
) -> None:
    value, level = tl.load(at, live, 0) + bias, level.to(tl.int32)
    factor = tl.load(table + FACTOR * field + level, live, 1)
    value = tl.where(value > 0, tl.div_rn(value, factor), value * factor)
    tl.store(at, value - tl.load(table + OFFSET * field + level, live, 0), live)


@triton.jit(do_not_specialize=["each", "size", "table_row", "field"])
def penalise(
    logits: tl.tensor,
    logits_row: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    field: tl.tensor,
    paths: tl.tensor,
    paths_row: tl.tensor,
    each: tl.tensor,
    n: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """The tokens that the table lists come first, and then the drafts that it does not, each where it first appears."""
    take_turn()
    row, steps = tl.program_id(0), tl.arange(0, WIDTH)
    logits, table = logits + row * logits_row, table + row // each * table_row
    path = tl.load(paths + row * paths_row + steps, steps < width, 0).to(tl.int32)
    path = tl.where(steps < tl.min(tl.where(path == 0, steps, WIDTH), 0), path, -1)
    listed = tl.zeros((WIDTH,), tl.int32)
    for first in range(0, size, BLOCK):
        at = first + tl.arange(0, BLOCK)
        numbers, level = (
            tl.load(table + at, at < size, 0).to(tl.int32),
            tl.load(table + LEVEL * field + at, at < size, 0),
        )
        same = (numbers[:, None] == path[None, :]).to(tl.int32)
        times, bias = tl.sum(same, 1).to(tl.float32), tl.load(table + BIAS * field + at, at < size, 0)
        listed += tl.sum(same, 0)
        level = tl.where(times > 0, tl.maximum(level, 1) + times, level)
        lower(logits + numbers - 1, (numbers > 0) & (numbers <= n), bias, level, table, field)
    alike = path[:, None] == path[None, :]
    fresh = (listed == 0) & (tl.min(tl.where(alike, steps[None, :], WIDTH), 1) == steps) & (path > 0) & (path <= n)
    lower(logits + path - 1, fresh, 0.0, 1 + tl.sum(alike.to(tl.int32), 1), table, field)
    gap = tl.load(table + GAP * field)
    if gap > -float("inf"):
        tl.debug_barrier()
        top, _ = argmax(logits, n, ROW_BLOCK)
        for start in range(0, n, ROW_BLOCK):
            columns = start + tl.arange(0, ROW_BLOCK)
            values = tl.load(logits + columns, columns < n, 0)
            tl.store(logits + columns, tl.where(values < top + gap, -float("inf"), values), columns < n)


@triton.jit
def rescore(
    out: tl.tensor,
    tokens: tl.tensor,
    logits: tl.tensor,
    successors: tl.tensor,
    gates: tl.tensor,
    gates_row: tl.tensor,
    previous: tl.tensor,
    vocab: tl.tensor,
    count: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program fills one block of the vocabulary, and scores only the tokens that fall in it."""
    take_turn()
    row, at, r = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, RANK)
    scores = tl.full((BLOCK,), -float("inf"), tl.float32)
    query = tl.load(gates + row * gates_row + r, r < rank, 0) * tl.load(previous + row * rank + r, r < rank, 0)
    for n in range(count):
        listed = row * count + n
        token = tl.load(tokens + listed)
        if token // BLOCK == tl.program_id(1):
            score = tl.load(logits + listed) + tl.sum(query * tl.load(successors + listed * rank + r, r < rank, 0), 0)
            scores = tl.where(at == token, score, scores)
    tl.store(out + row * vocab + at, scores, at < vocab)
