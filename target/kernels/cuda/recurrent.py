"""Recurrent layers. A program takes some channels, or some columns of a head, of one text through all its rows.

A commit runs rows again from the log. So nothing is specialised on where the inputs lie, and both run one binary.
"""

import triton
import triton.language as tl

from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.rows import finite_or_nan
from target.kernels.reference import recurrent

UNIT_EPS = tl.constexpr(recurrent.UNIT_EPS)


@triton.jit
def place_of(position: tl.tensor, ranges: tl.tensor) -> tl.tensor:
    """Returns where a row finds one of its positions."""
    fork, path = tl.load(ranges + 3), tl.load(ranges + 4)
    left = tl.where(path != 0, tl.maximum(position - fork + 1, 0), 0)
    place = tl.where(left > 0, fork, position)
    while left > 0:
        place, left, path = place + 1, left - (path & 1), path >> 1
    return place


@triton.jit
def input_at(
    position: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    before: tl.tensor,
    history_tap: tl.tensor,
    left: tl.tensor,
) -> tl.tensor:
    """`x` points at the run's first row, and `before` just past its history. `left` counts channels to the end."""
    new = tl.load(x + (place_of(position, own) - start) * x_row, left > tl.where(position >= start, 0, 1 << 30), 0)
    held = left > tl.where((position < start) & (start > 0), 0, 1 << 30)
    return tl.where(held, tl.load(before + (position - start) * history_tap, held, 0), new)


@triton.jit(do_not_specialize=["x", "x_row", "ranges", "ranges_row", "count"])
def short_convolution(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    history_slot: tl.tensor,
    history_tap: tl.tensor,
    table: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    table, at = table + 4 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, stop, target, live = tl.load(table), tl.minimum(tl.load(table + 1), count), tl.load(table + 3), at < CHANNELS
    if first < stop:
        start, inputs = tl.load(ranges + first * ranges_row + 2) - 1, x + first * x_row + at
        before = history + tl.load(table + 2) * history_slot + (TAPS - 1) * history_tap + at
        for row in range(first, stop):
            own, total = ranges + row * ranges_row, tl.zeros((BLOCK,), tl.float32)
            for tap in tl.static_range(TAPS):
                value = input_at(
                    tl.load(own + 2) - TAPS + tap, own, start, inputs, x_row, before, history_tap, CHANNELS - at
                )
                total += value * tl.load(weight + tap * CHANNELS + at, live, 0)
            tl.store(out + row * CHANNELS + at, total * tl.sigmoid(total), live)
        if target >= 0:
            last = ranges + (stop - 1) * ranges_row
            for tap in tl.static_range(1, TAPS):
                kept = input_at(
                    tl.load(last + 2) - TAPS + tap, last, start, inputs, x_row, before, history_tap, CHANNELS - at
                )
                tl.debug_barrier()
                tl.store(history + target * history_slot + (tap - 1) * history_tap + at, kept, live)


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(finite_or_nan(tl.sum(x * x, 0)) + UNIT_EPS)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # whose series stands in where adding 1 would lose its digits
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(x > 0, x, 0) + rest


@triton.jit(do_not_specialize=["gates", "gates_row", "ranges", "ranges_row", "count", "first_head"])
def delta_rule(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    gates: tl.tensor,
    gates_row: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    states_slot: tl.tensor,
    states_head: tl.tensor,
    table: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    count: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    REPEAT: tl.constexpr,
    first_head: tl.tensor,
    FLOOR: tl.constexpr,
    HEADS: tl.constexpr,
    DECAYS: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    take_turn()
    table, head = table + 4 * tl.program_id(0), tl.program_id(1)
    first, stop, target = tl.load(table), tl.minimum(tl.load(table + 1), count), tl.load(table + 3)
    if first < stop:
        at, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        live, wanted = at < DIM, columns < VALUE
        cells, inside = (
            states + head * states_head + at[:, None] * VALUE + columns[None, :],
            live[:, None] & wanted[None, :],
        )
        queries, channels = x + (first_head + head) // REPEAT % KEYS * DIM + at, at % DECAYS
        rates = tl.load(decay + 2 * head * DECAYS + channels)
        biases = tl.load(decay + (2 * head + 1) * DECAYS + channels)
        start = tl.load(ranges + first * ranges_row + 2) - 1
        state, last = tl.zeros((ROWS, COLUMNS), tl.float32), start * 0 - 1  # `last` is the place that it has reached
        for row in range(first, stop):
            own = ranges + row * ranges_row
            end = tl.load(own + 2)
            place = place_of(end - 1, own)
            begin = tl.where(place == last, end, tl.where(place_of(end - 2, own) == last, end - 1, start))
            if begin == start:
                state = tl.load(
                    cells + tl.load(table + 2) * states_slot,
                    (at < tl.where(start > 0, DIM, 0))[:, None] & wanted[None, :],
                    0,
                )
            for position in range(begin, end):
                token = first + place_of(position, own) - start
                key = unit(tl.load(queries + token * x_row + KEYS * DIM, live, 0))
                value = tl.load(x + token * x_row + 2 * KEYS * DIM + head * VALUE + columns, wanted, 0)
                strength = tl.sigmoid(finite_or_nan(tl.load(gates + token * gates_row + head)))
                drive = finite_or_nan(tl.load(gates + token * gates_row + HEADS + head * DECAYS + channels)) + biases
                state *= tl.exp(FLOOR * tl.sigmoid(rates * drive) if FLOOR != 0 else -rates * softplus(drive))[:, None]
                state += key[:, None] * (strength * (value - tl.sum(state * key[:, None], 0)))[None, :]
            query = unit(tl.load(queries + row * x_row, live, 0)) * DIM**-0.5
            tl.store(out + (row * HEADS + head) * VALUE + columns, tl.sum(state * query[:, None], 0), wanted)
            last = place
        if target >= 0:
            tl.debug_barrier()
            tl.store(cells + target * states_slot, state, inside)
