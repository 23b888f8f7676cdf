"""The probabilities of rows after top-k and top-p, by many programs. Top-p's cutoff is found as radix.py finds top-k's.

The bytes are those of the weights, and a byte's values have masses [rows, 4 bytes, chunks, 256] in place of counts.
"""

import triton
import triton.language as tl

from target.kernels.cuda.fused.radix import PEAK, PEAK_AT, chunk_of, cutoff_of, top_and_floor, winner
from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.sample import weights_at


@triton.jit
def whole_mass(masses: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.load(masses + tl.program_id(1) * 4 * CHUNKS * 256 + tl.arange(0, CHUNKS * 256)), 0)


@triton.jit
def weigh_byte(
    masses: tl.tensor,
    notes: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    n: tl.tensor,
    BYTE: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums by one byte the chunk's weights that are among the top k, and begin as the cutoff does."""
    take_turn()
    logits, filters = logits + tl.program_id(1) * logits_row, filters + 3 * tl.program_id(1)
    if (tl.load(filters) > 0) & ((tl.load(filters + 2) < 1) | (BYTE == 0)):
        start, stop = chunk_of(n, CHUNKS)
        top, floor = top_and_floor(notes, counts, filters, n, CHUNKS)
        nucleus = 0.0 if BYTE == 0 else tl.load(filters + 2) * whole_mass(masses, CHUNKS)
        cutoff, _wanted, _above, _ties = cutoff_of(masses, nucleus, BYTE, CHUNKS)
        bins, found = tl.arange(0, 256), tl.zeros((256,), tl.float32)
        for first in range(start, stop, BLOCK):
            weights = weights_at(logits, first + tl.arange(0, BLOCK), stop, top, tl.load(filters))
            bits = weights.to(tl.int32, bitcast=True)
            fits = (bits >= floor) & (bits.to(tl.int64) >> (32 - 8 * BYTE) == cutoff)
            digits = tl.where(fits, bits >> (24 - 8 * BYTE) & 255, -1)
            found += tl.sum(tl.where(digits[:, None] == bins[None, :], weights[:, None], 0), 0)
        tl.store(masses + ((tl.program_id(1) * 4 + BYTE) * CHUNKS + tl.program_id(0)) * 256 + bins, found)


@triton.jit
def write_chances(
    out: tl.tensor,
    masses: tl.tensor,
    notes: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    logits_row: tl.tensor,
    filters: tl.tensor,
    n: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(1)
    start, stop = chunk_of(n, CHUNKS)
    out, logits, filters = out + row * n, logits + row * logits_row, filters + 3 * row
    if tl.load(filters) > 0:
        top, floor = top_and_floor(notes, counts, filters, n, CHUNKS)
        total = whole_mass(masses, CHUNKS)
        if tl.load(filters + 2) < 1:
            cutoff, _wanted, above, ties = cutoff_of(masses, tl.load(filters + 2) * total, 4, CHUNKS)
            floor, total = tl.maximum(floor, cutoff.to(tl.int32)), tl.sum(above + ties, 0)
        for first in range(start, stop, BLOCK):
            at = first + tl.arange(0, BLOCK)
            weights = weights_at(logits, at, stop, top, tl.load(filters))
            tl.store(out + at, tl.where(weights < floor.to(tl.float32, bitcast=True), 0, weights / total), at < stop)
    else:
        best = winner(notes, PEAK, PEAK_AT, CHUNKS)
        for first in range(start, stop, BLOCK):
            at = first + tl.arange(0, BLOCK)
            tl.store(out + at, (at == best).to(tl.float32), at < stop)
