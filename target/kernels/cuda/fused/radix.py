"""Selects from, and samples from, a long row with many programs. Each has one of its CHUNKS chunks.

The k-th largest is found a byte at a time. A launch counts one byte's values in each chunk, and later launches read
those counts [rows, 4 bytes, chunks, 256]. So no program waits for another, and there are no atomics.
"""

import triton
import triton.language as tl

from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.sample import argmax, in_nucleus, measure, race

# What sampling notes of each chunk, as [rows, notes, chunks]. Floats are kept as their bits.
PEAK, PEAK_AT, RECORD, RECORD_AT, RECORD_WEIGHT, MASS, ABOVE, NOTES = map(tl.constexpr, range(8))


@triton.jit
def chunk_of(n: tl.tensor, CHUNKS: tl.constexpr) -> tuple:
    size = (n + 16 * CHUNKS - 1) // (16 * CHUNKS) * 16
    return tl.program_id(0) * size, tl.minimum(tl.program_id(0) * size + size, n)


@triton.jit
def ranks_at(values: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Returns unsigned numbers that sort as the values do. The indexer's scores are such already."""
    bits = tl.load(values + at, live, 0).to(tl.int32, bitcast=True)
    if values.dtype.element_ty == tl.float32:
        bits ^= bits >> 31 | -0x80000000
    return bits.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def cutoff_of(counts: tl.tensor, k: tl.tensor, BYTES: tl.constexpr, CHUNKS: tl.constexpr) -> tuple:
    """Returns the k-th rank's first BYTES, how many ties are wanted, and by chunk the ranks above and the ties.

    Masses serve as well as counts, and k is then the mass that is wanted.
    """
    chunks, bins = tl.arange(0, CHUNKS)[:, None], tl.arange(0, 256)
    cutoff, above = tl.full((), 0, tl.int64), tl.zeros((CHUNKS,), counts.dtype.element_ty)
    ties = above
    for byte in tl.static_range(BYTES):
        each = tl.load(counts + ((tl.program_id(1) * 4 + byte) * CHUNKS + chunks) * 256 + bins[None, :])
        digit = tl.max(tl.where(tl.cumsum(tl.sum(each, 0), 0, reverse=True) >= k, bins, 0), 0)
        larger = tl.sum(tl.where(bins[None, :] > digit, each, 0), 1)
        ties = tl.sum(tl.where(bins[None, :] == digit, each, 0), 1)
        cutoff, k, above = cutoff << 8 | digit, k - tl.sum(larger, 0), above + larger
    return cutoff, k, above, ties


@triton.jit
def count_byte(
    counts: tl.tensor,
    values: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BYTE: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Counts one byte, among the chunk's ranks that begin as the k-th does. Returns its largest rank."""
    start, stop = chunk_of(n, CHUNKS)
    cutoff, _k, _above, _ties = cutoff_of(counts, k, BYTE, CHUNKS)
    bins, found, largest = tl.arange(0, 256), tl.zeros((256,), tl.int32), tl.full((), 0, tl.int64)
    for first in range(start, stop, BLOCK):
        at = first + tl.arange(0, BLOCK)
        rank = ranks_at(values, at, at < stop)
        fits = (at < stop) & (rank >> (32 - 8 * BYTE) == cutoff)
        found += tl.histogram(tl.where(fits, rank >> (24 - 8 * BYTE) & 255, 0).to(tl.int32), 256)
        found -= tl.where(bins == 0, BLOCK - tl.sum(fits.to(tl.int32), 0), 0)
        largest = tl.maximum(largest, tl.max(rank, 0))
    tl.store(counts + ((tl.program_id(1) * 4 + BYTE) * CHUNKS + tl.program_id(0)) * 256 + bins, found)
    return largest


@triton.jit(do_not_specialize=["ranks_row"])
def count_ranks(
    counts: tl.tensor,
    spoilt: tl.tensor,
    ranks: tl.tensor,
    ranks_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    top_k: tl.tensor,
    BYTE: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(1)
    stop = tl.load(ranges + row * ranges_row + 2).to(tl.int32)
    if stop > top_k:
        largest = count_byte(counts, ranks + row.to(tl.int64) * ranks_row, stop, top_k, BYTE, CHUNKS, BLOCK)
        if BYTE == 0:
            tl.store(spoilt + row * CHUNKS + tl.program_id(0), (largest == 0xFFFFFFFF).to(tl.int32))


@triton.jit(do_not_specialize=["ranks_row"])
def write_selection(
    selection: tl.tensor,
    counts: tl.tensor,
    spoilt: tl.tensor,
    ranks: tl.tensor,
    ranks_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    top_k: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes a chunk's positions that are above the cutoff or among its first ties, after the earlier chunks'."""
    take_turn()
    row, lanes, chunks = tl.program_id(1), tl.arange(0, BLOCK), tl.arange(0, CHUNKS)
    n = tl.load(ranges + row * ranges_row + 2).to(tl.int32)
    selection += row * top_k
    if n <= top_k:
        for first in range(tl.program_id(0) * BLOCK, top_k, CHUNKS * BLOCK):
            tl.store(selection + first + lanes, tl.where(first + lanes < n, first + lanes, -1), first + lanes < top_k)
    else:
        start, stop = chunk_of(n, CHUNKS)
        cutoff, wanted, above, ties = cutoff_of(counts, top_k, 4, CHUNKS)
        taken = tl.minimum(tl.sum(tl.where(chunks < tl.program_id(0), ties, 0), 0), wanted)
        written, wanted = tl.sum(tl.where(chunks < tl.program_id(0), above, 0), 0) + taken, wanted - taken
        nothing = tl.max(tl.load(spoilt + row * CHUNKS + chunks), 0) == 1
        for first in range(start, stop, BLOCK):
            at = first + lanes
            rank = ranks_at(ranks + row.to(tl.int64) * ranks_row, at, at < stop)
            tie = ((at < stop) & (rank == cutoff)).to(tl.int32)
            kept = ((at < stop) & (rank > cutoff)) | ((tie == 1) & (tl.cumsum(tie, 0) <= wanted))
            tl.store(selection + written + tl.cumsum(kept.to(tl.int32), 0) - 1, tl.where(nothing, -1, at), kept)
            written, wanted = written + tl.sum(kept.to(tl.int32), 0), wanted - tl.sum(tie, 0)


@triton.jit
def note(notes: tl.tensor, value: tl.tensor, NAME: tl.constexpr, CHUNKS: tl.constexpr) -> None:
    tl.store(notes + (tl.program_id(1) * NOTES + NAME) * CHUNKS + tl.program_id(0), value.to(tl.int32, bitcast=True))


@triton.jit
def noted(notes: tl.tensor, NAME: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tensor:
    bits = tl.load(notes + (tl.program_id(1) * NOTES + NAME) * CHUNKS + tl.arange(0, CHUNKS))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def winner(notes: tl.tensor, NAME: tl.constexpr, BESIDE: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tensor:
    """Returns the note BESIDE of the first chunk whose note NAME is the largest."""
    values = noted(notes, NAME, CHUNKS)
    chunk = tl.min(tl.where(values == tl.max(values, 0), tl.arange(0, CHUNKS), CHUNKS - 1), 0)
    return tl.load(notes + (tl.program_id(1) * NOTES + BESIDE) * CHUNKS + chunk)


@triton.jit
def has_top_k(filters: tl.tensor, n: tl.tensor) -> tl.tensor:
    return (tl.load(filters) > 0) & (tl.load(filters + 1) > 0) & (tl.load(filters + 1) < n)


@triton.jit
def count_logits(
    counts: tl.tensor,
    notes: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    n: tl.tensor,
    BYTE: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first byte's launch also finds each chunk's peak, which is all that a greedy row needs."""
    take_turn()
    logits, filters = logits + tl.program_id(1) * logits_row, filters + 3 * tl.program_id(1)
    if BYTE == 0:
        start, stop = chunk_of(n, CHUNKS)
        peak, at = argmax(logits, stop, 4 * BLOCK, start)
        note(notes, peak, PEAK, CHUNKS)
        note(notes, at, PEAK_AT, CHUNKS)
    if has_top_k(filters, n):
        count_byte(counts, logits, n, tl.load(filters + 1).to(tl.int32), BYTE, CHUNKS, BLOCK)


@triton.jit
def top_and_floor(notes: tl.tensor, counts: tl.tensor, filters: tl.tensor, n: tl.tensor, CHUNKS: tl.constexpr) -> tuple:
    """Returns the top logit, and the bits of the least weight among the top k."""
    top, floor = tl.max(noted(notes, PEAK, CHUNKS), 0), tl.full((), 0, tl.int32)
    if has_top_k(filters, n):
        cutoff, _k, _above, _ties = cutoff_of(counts, tl.load(filters + 1).to(tl.int32), 4, CHUNKS)
        rank = cutoff.to(tl.int32)
        least = (rank ^ (~rank >> 31 | -0x80000000)).to(tl.float32, bitcast=True)
        floor = tl.exp((least - top) / tl.load(filters)).to(tl.int32, bitcast=True)
    return top, floor


@triton.jit
def race_chunks(
    notes: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    keys_row: tl.tensor,
    ids: tl.tensor,
    n: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds each chunk's Gumbel maximum and its mass, among the top k."""
    take_turn()
    logits, filters = logits + tl.program_id(1) * logits_row, filters + 3 * tl.program_id(1)
    temperature = tl.load(filters)
    if temperature > 0:
        start, stop = chunk_of(n, CHUNKS)
        top, floor = top_and_floor(notes, counts, filters, n, CHUNKS)
        at, bits, record = race(
            logits, stop, top, temperature, floor, tl.load(keys + tl.program_id(1) * keys_row), ids, BLOCK, start
        )
        _count, mass = measure(logits, stop, top, temperature, floor, BLOCK, start)
        note(notes, record, RECORD, CHUNKS)
        note(notes, at, RECORD_AT, CHUNKS)
        note(notes, bits, RECORD_WEIGHT, CHUNKS)
        note(notes, mass, MASS, CHUNKS)


@triton.jit
def weigh_chunks(
    notes: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    n: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For top-p, finds each chunk's mass above the winner's weight."""
    take_turn()
    logits, filters = logits + tl.program_id(1) * logits_row, filters + 3 * tl.program_id(1)
    if (tl.load(filters) > 0) & (tl.load(filters + 2) < 1):
        start, stop = chunk_of(n, CHUNKS)
        top, bits = tl.max(noted(notes, PEAK, CHUNKS), 0), winner(notes, RECORD, RECORD_WEIGHT, CHUNKS)
        _count, above = measure(logits, stop, top, tl.load(filters), bits + 1, BLOCK, start)
        note(notes, above, ABOVE, CHUNKS)


@triton.jit
def choose_token(
    out: tl.tensor,
    notes: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    keys_row: tl.tensor,
    ids: tl.tensor,
    n: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes the winner. One outside the nucleus, whose chance is at most 1 - p, makes this program search alone."""
    take_turn()
    row = tl.program_id(1)
    logits, filters = logits + row * logits_row, filters + 3 * row
    temperature, top_p, best = tl.load(filters), tl.load(filters + 2), winner(notes, PEAK, PEAK_AT, CHUNKS)
    if temperature > 0:
        best = winner(notes, RECORD, RECORD_AT, CHUNKS)
        if top_p < 1:
            top, bits = tl.max(noted(notes, PEAK, CHUNKS), 0), winner(notes, RECORD, RECORD_WEIGHT, CHUNKS)
            above, nucleus = tl.sum(noted(notes, ABOVE, CHUNKS), 0), top_p * tl.sum(noted(notes, MASS, CHUNKS), 0)
            best = in_nucleus(
                logits, n, top, temperature, tl.load(keys + row * keys_row), ids, best, bits, above, nucleus, BLOCK
            )
    tl.store(out + row, best.to(tl.int64) if ids is None else tl.load(ids + best))
