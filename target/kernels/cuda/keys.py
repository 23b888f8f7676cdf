"""Where a row's keys lie in a paged KV cache, and which rows of a step read the same ones."""

import triton
import triton.language as tl

from target.kernels.cuda.overlap import take_turn
from target.step.batch import PAGE_SIZE, SCRATCH_ROWS

PAGE, SCRATCH = tl.constexpr(PAGE_SIZE), tl.constexpr(SCRATCH_ROWS)


@triton.jit
def slots_of(pages: tl.tensor, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pages + positions // PAGE, live, 0) * PAGE + positions % PAGE


@triton.jit
def placed(positions: tl.tensor, ranges: tl.tensor) -> tl.tensor:
    """Returns where a row finds these positions. Only a tree's row has any that lie elsewhere."""
    places, position, path = positions, tl.load(ranges + 3).to(positions.dtype), tl.load(ranges + 4)
    place = position + 1
    if path != 0:
        path = tl.where(tl.max(positions, 0) < position, 0, path)
    while path != 0:
        taken = (path & 1).to(positions.dtype)
        places = tl.where((positions == position) & (taken == 1), place, places)
        position, place, path = position + taken, place + 1, path >> 1
    return places


@triton.jit
def pooled_rows(
    pages: tl.tensor,
    ranges: tl.tensor,
    numbers: tl.tensor,
    live: tl.tensor,
    scratch: tl.tensor,
    first: tl.tensor,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """Returns where a row finds these pooled rows. Those that a node of its branch finished are in scratch rows."""
    ends = (numbers + 1) * RATIO - 1
    places, lasting = placed(ends, ranges), first + slots_of(pages, numbers * RATIO, live) // RATIO
    return tl.where(places == ends, lasting, scratch + tl.load(ranges) * SCRATCH + places % SCRATCH)


@triton.jit
def stops_of(ranges: tl.tensor, selection: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Returns where rows' keys end: at a position, or at a place in their selection."""
    stops = tl.load(ranges + 2).to(tl.int32)
    return stops if selection is None else tl.minimum(stops, width)


@triton.jit
def bounds_of(ranges: tl.tensor, selection: tl.tensor, width: tl.tensor) -> tuple:
    """Returns where rows' keys start and end. A row that has selected nothing has none."""
    stops = stops_of(ranges, selection, width)
    if selection is None:
        return tl.load(ranges + 1).to(tl.int32), stops
    else:
        return stops * 0, tl.where(tl.load(selection) < 0, 0, stops)


@triton.jit
def reads_alone(
    ranges: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    HAND: tl.constexpr,
    TREES: tl.constexpr,
) -> tl.tensor:
    """Says whether rows find other keys in this split than their request has at those positions.

    That is so where the split holds a row's branch, and wherever its selection, which rises, leaves a position out.
    """
    last = stops_of(ranges, selection, width) - 1
    alone = last < 0
    if selection is not None:
        alone |= (tl.load(selection) != 0) | (tl.load(selection + tl.maximum(last, 0)) != last)
    if TREES:
        fork = tl.load(ranges + 3).to(tl.int32) // HAND
        alone |= (tl.load(ranges + 4) != 0) & ((split + splits - fork % splits) % splits <= last // HAND - fork)
    return alone


@triton.jit
def sharers(
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    HAND: tl.constexpr,
    TREES: tl.constexpr,
) -> tuple:
    """Returns which of the `rows` read this split together with `row`, and whether that reads it alone."""
    theirs, own = ranges + rows * ranges_row, ranges + row * ranges_row
    if selection is None:
        apart = reads_alone(theirs, None, width, split, splits, HAND, TREES)
        alone = reads_alone(own, None, width, split, splits, HAND, TREES)
    else:
        apart = reads_alone(theirs, selection + rows * width, width, split, splits, HAND, TREES)
        alone = reads_alone(own, selection + row * width, width, split, splits, HAND, TREES)
    return (rows == row) | (~apart & ~alone & (tl.load(theirs) == tl.load(own))), alone


@triton.jit
def slide(out: tl.tensor, ranges: tl.tensor, ranges_row: tl.tensor, window: tl.tensor, COLUMNS: tl.constexpr) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.arange(0, 8)
    ranges += row * ranges_row
    start = tl.maximum(tl.load(ranges + 2) - window, 0)
    tl.store(out + row * COLUMNS + at, tl.where(at == 1, start, tl.load(ranges + at, at < COLUMNS, 0)), at < COLUMNS)
