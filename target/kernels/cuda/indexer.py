"""The indexer, which selects the positions that sparse attention reads."""

import triton
import triton.language as tl

from target.kernels.cuda.keys import PAGE, placed, pooled_rows, slots_of
from target.kernels.cuda.linear import product
from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.rows import finite_or_nan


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
        tl.store(ranks + row.to(tl.int64) * pages_row * (PAGE // RATIO) + positions, bits, live)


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
    selection, ranks = selection + row * top_k, ranks + row.to(tl.int64) * ranks_row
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
