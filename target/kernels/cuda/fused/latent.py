"""MLA's attention. The heads share their keys, and a key is its own value, so a program reads each only once.

A row's keys are dealt out to a fixed number of splits, as in ../attention.py. The splits are few, as each reads the
queries and writes a result of the size of a hundred keys.
"""

import triton
import triton.language as tl

from target.kernels.cuda.attention import LOWEST, placed, slots_of
from target.kernels.cuda.linear import product
from target.kernels.cuda.overlap import prefetch, take_turn
from target.kernels.cuda.rows import put

AT_ONCE = tl.constexpr(256)  # keys whose slots are found together, so that their reads wait for no page table


@triton.jit
def factor(p: tl.tensor, live: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.load(p, live, 0.0).to(tl.bfloat16 if PRECISION == "bf16" else tl.float32)


@triton.jit(do_not_specialize=["pages_row", "width"])
def attend_latents(
    parts: tl.tensor,
    totals: tl.tensor,
    q: tl.tensor,
    pool: tl.tensor,
    pages: tl.tensor,
    pages_row: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    """Attends over one split of one row, for MEMBERS heads. Writes their means, top scores and total weights."""
    take_turn()
    split, row, head = tl.program_id(0), tl.program_id(2), tl.program_id(1) * MEMBERS + tl.arange(0, MEMBERS)[:, None]
    DIM: tl.constexpr = RANK + ROPE
    SPANS: tl.constexpr = AT_ONCE // SPAN
    main = tl.arange(0, max(16, triton.next_power_of_2(RANK)))[None, :]
    end = RANK + tl.arange(0, max(16, triton.next_power_of_2(ROPE)))[None, :]
    q += (row * HEADS + head) * DIM
    q_main = factor(q + main, (head < HEADS) & (main < RANK), PRECISION)
    q_end = factor(q + end, (head < HEADS) & (end < DIM), PRECISION)
    ranges += row * ranges_row
    pages += tl.load(ranges) * pages_row
    start, stop = tl.load(ranges + 1).to(tl.int32), tl.load(ranges + 2).to(tl.int32)
    count = stop - start
    if selection is not None:
        count = tl.where(tl.load(selection + row * width) < 0, 0, tl.minimum(stop, width))

    top, total = tl.full((MEMBERS,), LOWEST, tl.float32), tl.zeros((MEMBERS,), tl.float32)
    weighted, lanes = tl.zeros(q_main.shape, tl.float32), tl.arange(0, AT_ONCE)
    for first in tl.range(split * SPAN, count, SPLITS * AT_ONCE, num_stages=1, disable_licm=True):
        n = first + lanes // SPAN * (SPLITS * SPAN) + lanes % SPAN
        positions = start + n if selection is None else tl.load(selection + row * width + n, n < count, 0).to(tl.int32)
        found = tl.where(n < count, slots_of(pages, placed(positions, ranges), n < count), -1).to(tl.int32)
        for line in tl.static_range(0, DIM, 64):
            prefetch(pool + found.to(tl.int64) * DIM + line, found >= 0)
        for span in tl.range(tl.minimum(SPANS, tl.cdiv(count - first, SPLITS * SPAN)), disable_licm=True):
            slots = tl.sum(tl.reshape(tl.where(lanes // SPAN == span, found, 0), (SPANS, SPAN)), 0)
            keys, live = pool + slots[:, None].to(tl.int64) * DIM, slots[:, None] >= 0
            latents = factor(keys + main, live & (main < RANK), PRECISION)
            ends = factor(keys + end, live & (end < DIM), PRECISION)
            scores = product(q_end, tl.trans(ends), tl.zeros((MEMBERS, SPAN), tl.float32), PRECISION)
            scores = product(q_main, tl.trans(latents), scores, PRECISION)
            # The branch hides from Triton that one product feeds another, or each half of the warps would compute all.
            if scale != 1:
                scores *= scale
            scores = tl.where(slots[None, :] >= 0, scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            kept, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
            weighted = product(weights, latents, weighted * kept[:, None], PRECISION)
            top, total = higher, total * kept + tl.sum(weights, 1)
    place = (row * HEADS + head) * SPLITS + split
    share = tl.where(total == 0, 0, 1 / total)[:, None]
    put(parts + place * RANK + main, weighted * share, (head < HEADS) & (main < RANK))
    tl.store(totals + 2 * place, top[:, None], head < HEADS)
    tl.store(totals + 2 * place + 1, total[:, None], head < HEADS)
