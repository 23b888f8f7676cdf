"""Attention over a paged KV cache, and the indexer. Lengths come from `ranges` on the device, never from the host.

A row's keys are dealt out to a fixed number of splits, a span at a time, so its sums are batch-invariant.
"""

import triton
import triton.language as tl

from target.kernels.cuda.linear import product
from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.rows import finite_or_nan, put
from target.step.batch import PAGE_SIZE, SCRATCH_ROWS

PAGE, SCRATCH = tl.constexpr(PAGE_SIZE), tl.constexpr(SCRATCH_ROWS)
LOWEST = tl.constexpr(-1e30)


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


@triton.jit(do_not_specialize=["pages_row", "width"])
def attend(
    parts: tl.tensor,
    totals: tl.tensor,
    q: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    keys: tl.tensor,
    keys_row: tl.tensor,
    keys_head: tl.tensor,
    values: tl.tensor,
    values_row: tl.tensor,
    values_head: tl.tensor,
    pages: tl.tensor,
    pages_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    PIECE: tl.constexpr,
    VALUES: tl.constexpr,
    MEMBERS: tl.constexpr,
    TREES: tl.constexpr,
) -> None:
    """Attends over one split of one row, for MEMBERS of the GROUP heads that share a key, and VALUES outputs.

    Writes the weighted sums [rows, heads, splits, value], and beside them the top score and the total weight.
    """
    take_turn()
    row, split = tl.program_id(0), tl.program_id(1) % SPLITS
    TILES: tl.constexpr = (GROUP + MEMBERS - 1) // MEMBERS
    kv, member = tl.program_id(2) // TILES, tl.program_id(2) % TILES * MEMBERS + tl.arange(0, MEMBERS)
    head, columns = kv * GROUP + member, tl.program_id(1) // SPLITS * VALUES + tl.arange(0, VALUES)
    q += row * q_row + head[:, None] * q_head
    keys, values = keys + kv * keys_head, values + kv * values_head + columns[None, :]
    if pages is not None:  # or else the selection holds slots
        pages += tl.load(ranges + row * ranges_row) * pages_row
    start = tl.load(ranges + row * ranges_row + 1).to(tl.int32)
    stop = tl.load(ranges + row * ranges_row + 2).to(tl.int32)
    count = stop - start
    if selection is not None:
        count = tl.where(tl.load(selection + row * width) < 0, 0, tl.minimum(stop, width))

    top, total = tl.full((MEMBERS,), LOWEST, tl.float32), tl.zeros((MEMBERS,), tl.float32)
    weighted = tl.zeros((MEMBERS, VALUES), tl.float32)
    for first in range(split * SPAN, count, SPLITS * SPAN):
        n = first + tl.arange(0, SPAN)
        live = n < count
        positions = start + n if selection is None else tl.load(selection + row * width + n, live, 0)
        if TREES:
            positions = placed(positions, ranges + row * ranges_row)
        slots = positions if pages is None else slots_of(pages, positions, live)
        scores = tl.zeros((MEMBERS, SPAN), tl.float32)
        for piece in tl.static_range(0, DIM, PIECE):
            at = piece + tl.arange(0, PIECE)
            query = tl.load(q + at[None, :], (member < GROUP)[:, None] & (at < DIM)[None, :], 0.0).to(tl.float32)
            key = tl.load(keys + slots[None, :] * keys_row + at[:, None], live[None, :] & (at < DIM)[:, None], 0.0)
            scores = product(query, key.to(tl.float32), scores, PRECISION)
        scores = tl.where(live[None, :], scores * scale, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        kept, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
        seen = tl.load(values + slots[:, None] * values_row, live[:, None] & (columns < VALUE)[None, :], 0.0)
        weighted = product(weights, seen.to(tl.float32), weighted * kept[:, None], PRECISION)
        top, total = higher, total * kept + tl.sum(weights, 1)
    place = (row * HEADS + head) * SPLITS + split
    wanted = (member < GROUP)[:, None] & (columns < VALUE)[None, :]
    tl.store(parts + place[:, None] * VALUE + columns[None, :], weighted, wanted)
    first_columns = member + tl.program_id(1) // SPLITS * GROUP < GROUP
    tl.store(totals + 2 * place, top, first_columns)
    tl.store(totals + 2 * place + 1, total, first_columns)


@triton.jit(do_not_specialize=["pairs"])
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    pairs: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    SPLITS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    MEANS: tl.constexpr = False,
) -> None:
    """Joins a row's splits. Their `parts` are weighted sums, or else MEANS."""
    take_turn()
    pair, columns = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, live = pair[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :], (pair < pairs)[:, None]
    wanted = live & (columns < VALUE)[None, :]
    sums = tl.load(parts + places[:, :, None] * VALUE + columns[None, None, :], wanted[:, None, :], 0.0)
    tops = tl.load(totals + 2 * places, live, 0)
    weights = tl.exp(tops - tl.max(tops, 1)[:, None])
    shares = weights * tl.load(totals + 2 * places + 1, live, 1)
    total = tl.sum(shares, 1)[:, None]
    if sinks is not None:
        sunk = tl.exp(tl.load(sinks + pair % HEADS) - tl.max(tops, 1))[:, None]
        total = tl.where(total == 0, total, total + sunk)
    merged = tl.sum((shares if MEANS else weights)[:, :, None] * sums.to(tl.float32), 1) / total
    put(out + pair[:, None] * VALUE + columns[None, :], merged, wanted)


@triton.jit(do_not_specialize=["pages_row", "scratch", "first"])
def score(
    ranks: tl.tensor,
    q: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    keys_row: tl.tensor,
    pages: tl.tensor,
    pages_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    heads: tl.tensor,
    dim: tl.tensor,
    top_k: tl.tensor,
    scratch: tl.tensor,
    first: tl.tensor,
    PRECISION: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    TREES: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    """Writes the indexer's scores as unsigned integers that sort the same way, with all ones for any not finite.

    It skips a row that keeps every key.
    """
    take_turn()
    row, positions = tl.program_id(1), tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    stop = tl.load(ranges + row * ranges_row + 2) // RATIO
    if (stop > top_k) & (tl.program_id(0) * SPAN < stop):
        live, head, at = positions < stop, tl.arange(0, HEADS), tl.arange(0, DIM)
        ranges += row * ranges_row
        pages += tl.load(ranges) * pages_row
        if RATIO > 1:
            slots = pooled_rows(pages, ranges, positions, live, scratch, first, RATIO)
        else:
            slots = slots_of(pages, placed(positions, ranges) if TREES else positions, live)
        query = tl.load(
            q + row * q_row + head[:, None] * q_head + at[None, :], (head < heads)[:, None] & (at < dim)[None, :], 0
        )
        key = tl.load(keys + slots[None, :] * keys_row + at[:, None], live[None, :] & (at < dim)[:, None], 0.0).to(
            tl.float32
        )
        matches = finite_or_nan(product(query, key, tl.zeros((HEADS, SPAN), tl.float32), PRECISION))
        matches = tl.where(matches < 0, 0, matches)
        total = tl.sum(matches * tl.load(weights + row * heads + head, head < heads, 0)[:, None], 0)
        bits = tl.where(total == 0, 0, total.to(tl.int32, bitcast=True))  # the two zeros tie
        bits = tl.where(tl.abs(total) < float("inf"), bits ^ (bits >> 31 | -0x80000000), -1)
        tl.store(ranks + row * pages_row * (PAGE // RATIO) + positions, bits, live)


@triton.jit(do_not_specialize=["ranks_row"])
def select(
    selection: tl.tensor,
    ranks: tl.tensor,
    ranks_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    top_k: tl.tensor,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    """A radix selection finds the k-th rank a byte at a time. Those above it and the first ties are then written."""
    take_turn()
    row, lanes, bins = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 256)
    stop = tl.load(ranges + row * ranges_row + 2).to(tl.int32) // RATIO
    selection, ranks = selection + row * top_k, ranks + row * ranks_row
    if stop <= top_k:
        for first in range(0, top_k, BLOCK):
            tl.store(
                selection + first + lanes, tl.where(first + lanes < stop, first + lanes, -1), first + lanes < top_k
            )
    else:
        cutoff, ties = tl.full((), 0, tl.int64), top_k + stop * 0
        spoilt = tl.zeros((BLOCK,), tl.int1)
        for shift in tl.static_range(24, -8, -8):
            counts = tl.zeros((256,), tl.int32)
            for first in range(0, stop, BLOCK):
                rank = tl.load(ranks + first + lanes, first + lanes < stop, 0).to(tl.uint32, bitcast=True).to(tl.int64)
                if shift == 0:
                    spoilt |= rank == 0xFFFFFFFF
                fits = (first + lanes < stop) & (rank >> (shift + 8) == cutoff)
                # What does not fit is counted in the lowest bin, whose own count decides nothing.
                counts += tl.histogram(tl.where(fits, rank >> shift & 255, 0).to(tl.int32), 256)
            digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, bins, 0), 0)
            cutoff, ties = cutoff << 8 | digit, ties - tl.sum(tl.where(bins > digit, counts, 0), 0)
        written, nothing = stop * 0, tl.max(spoilt.to(tl.int32), 0) == 1
        for first in range(0, stop, BLOCK):
            live = first + lanes < stop
            rank = tl.load(ranks + first + lanes, live, 0).to(tl.uint32, bitcast=True).to(tl.int64)
            tie = (live & (rank == cutoff)).to(tl.int32)
            kept = (live & (rank > cutoff)) | ((tie == 1) & (tl.cumsum(tie, 0) <= ties))
            tl.store(
                selection + written + tl.cumsum(kept.to(tl.int32), 0) - 1, tl.where(nothing, -1, first + lanes), kept
            )
            written, ties = written + tl.sum(kept.to(tl.int32), 0), ties - tl.sum(tie, 0)


@triton.jit
def extend(
    out: tl.tensor,
    selection: tl.tensor,
    positions: tl.tensor,
    positions_row: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row * positions_row)
    count = tl.minimum(position, width)
    earlier = tl.load(selection + row * width + at, at < count, -1)
    tl.store(out + row * (width + 1) + at, tl.where(at == count, position, earlier), at <= width)


@triton.jit
def slide(out: tl.tensor, ranges: tl.tensor, ranges_row: tl.tensor, window: tl.tensor, COLUMNS: tl.constexpr) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.arange(0, 8)
    ranges += row * ranges_row
    start = tl.maximum(tl.load(ranges + 2) - window, 0)
    tl.store(out + row * COLUMNS + at, tl.where(at == 1, start, tl.load(ranges + at, at < COLUMNS, 0)), at < COLUMNS)


@triton.jit
def unpool(
    out: tl.tensor,
    counts: tl.tensor,
    selection: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    pools: tl.tensor,
    COLUMNS: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ranges += row * ranges_row
    stop, width = tl.load(ranges + 2), (pools + 1) * RATIO - 1
    pooled = tl.minimum(stop // RATIO, pools) * RATIO
    count = pooled + stop % RATIO
    members = tl.maximum(tl.load(selection + row * pools + at // RATIO, at < pooled, 0) * RATIO + at % RATIO, -1)
    tl.store(
        out + row * width + at, tl.where(at < pooled, members, tl.where(at < count, stop - count + at, -1)), at < width
    )
    tl.store(counts + row * COLUMNS + at, tl.where(at == 2, count, tl.load(ranges + at, at < COLUMNS, 0)), at < COLUMNS)
