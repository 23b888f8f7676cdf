"""MLA's attention. The heads share their keys, and a key is its own value, so a program reads each only once.

A row's keys are dealt out to a fixed number of splits, as in ../attention.py. The splits are few, as each reads the
queries and writes a result of the size of a hundred keys. Where the heads leave room in a tile, rows share it too.
"""

import triton
import triton.language as tl

from target.kernels.cuda.attention import LOWEST, factor, weigh, without_nan
from target.kernels.cuda.keys import bounds_of, placed, sharers, slots_of
from target.kernels.cuda.linear import product
from target.kernels.cuda.overlap import prefetch, take_turn
from target.kernels.cuda.rows import put

AT_ONCE = tl.constexpr(256)  # keys whose slots are found together, so that their reads wait for no page table


@triton.jit(do_not_specialize=["pages_row", "width", "count"])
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
    count: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Attends over one split of one row, and of any that share it. Writes means, top scores and total weights."""
    take_turn()
    split, row, member = tl.program_id(0), tl.program_id(2), tl.program_id(1) * MEMBERS + tl.arange(0, MEMBERS)
    own, rows, mine, alone = ranges + row * ranges_row, row, member < HEADS, True
    if ROWS > 1:
        held = tl.minimum(count - row // ROWS * ROWS, ROWS)
        rows = row // ROWS * ROWS + tl.minimum(member // HEADS, held - 1)
        mates, alone = sharers(ranges, ranges_row, selection, width, rows, row, split, SPLITS, SPAN, True)
        if tl.min(tl.where(mates, rows, count), 0) != row:
            return
        mine = mates & (member < held * HEADS)
    start, stop = bounds_of(ranges + rows * ranges_row, None if selection is None else selection + rows * width, width)
    if ROWS > 1:
        starts, stops, last = start[:, None], stop[:, None], tl.max(tl.where(mine, stop, 0), 0)
        start, least, stop = tl.min(tl.where(mine, start, last), 0), tl.min(tl.where(mine, stop, last), 0), last
    DIM: tl.constexpr = RANK + ROPE
    SPANS: tl.constexpr = AT_ONCE // SPAN
    main = tl.arange(0, max(16, triton.next_power_of_2(RANK)))[None, :]
    end = RANK + tl.arange(0, max(16, triton.next_power_of_2(ROPE)))[None, :]
    pair, mine = (rows * HEADS + member % HEADS)[:, None], mine[:, None]
    q_main = factor(q + pair * DIM + main, mine & (main < RANK), PRECISION)
    q_end = factor(q + pair * DIM + end, mine & (end < DIM), PRECISION)
    pages += tl.load(own) * pages_row

    top, total = tl.full((MEMBERS,), LOWEST, tl.float32), tl.zeros((MEMBERS,), tl.float32)
    weighted, lanes = tl.zeros(q_main.shape, tl.float32), tl.arange(0, AT_ONCE)
    for first in tl.range(split * SPAN, stop, SPLITS * AT_ONCE, num_stages=1, disable_licm=True):
        n = first + lanes // SPAN * (SPLITS * SPAN) + lanes % SPAN
        wanted, positions = (n >= start) & (n < stop), n
        if selection is not None:
            positions = tl.where(alone, tl.load(selection + row * width + n, wanted & alone, 0).to(tl.int32), n)
        found = tl.where(wanted, slots_of(pages, placed(positions, own), wanted), -1).to(tl.int32)
        for line in tl.static_range(0, DIM, 64):
            prefetch(pool + found.to(tl.int64) * DIM + line, found >= 0)
        for span in tl.range(tl.minimum(SPANS, tl.cdiv(stop - first, SPLITS * SPAN)), disable_licm=True):
            slots = tl.sum(tl.reshape(tl.where(lanes // SPAN == span, found, 0), (SPANS, SPAN)), 0)
            keys, live = pool + slots[:, None].to(tl.int64) * DIM, slots[:, None] >= 0
            latents = factor(keys + main, live & (main < RANK), PRECISION)
            ends = factor(keys + end, live & (end < DIM), PRECISION)
            visible = slots[None, :] >= 0
            if ROWS > 1:
                corner = first + span * SPLITS * SPAN
                latents, flaws = without_nan(latents, corner + SPAN > least)
                visible = (corner + tl.arange(0, SPAN) >= starts) & (corner + tl.arange(0, SPAN) < stops)
            scores = product(q_end, tl.trans(ends), tl.zeros((MEMBERS, SPAN), tl.float32), PRECISION)
            scores = product(q_main, tl.trans(latents), scores, PRECISION)
            # The branch hides from Triton that one product feeds another, or each half of the warps would compute all.
            if scale != 1:
                scores *= scale
            scores = tl.where(visible, scores + flaws if ROWS > 1 else scores, -float("inf"))
            top, total, weighted = weigh(top, total, weighted, scores, latents, PRECISION)
    place, share = pair * SPLITS + split, tl.where(total == 0, 0, 1 / total)[:, None]
    put(parts + place * RANK + main, weighted * share, mine & (main < RANK))
    tl.store(totals + 2 * place, top[:, None], mine)
    tl.store(totals + 2 * place + 1, total[:, None], mine)
