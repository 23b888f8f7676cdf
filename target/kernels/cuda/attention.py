"""Attention over a paged KV cache. Lengths come from `ranges` on the device, never from the host.

Positions are dealt out to a fixed number of splits, a hand at a time, and the splits' sums are folded in order. A tile
holds the heads of several rows, and those of one request share each read of their keys. A key that a row cannot see
adds an exact zero to its sums. So a row has the same bits alone, in a chain, in a tree and in a prompt.

MLA's rows share keys only where their heads leave room in a tile, so GLM-5.2's 64 heads do not. Its prefill takes two
launches for every 128 rows, as a program has no registers to spare for walking the splits.
"""

import triton
import triton.language as tl

from target.kernels.cuda.keys import bounds_of, placed, sharers, slots_of, stops_of
from target.kernels.cuda.linear import product
from target.kernels.cuda.overlap import prefetch, take_turn
from target.kernels.cuda.rows import put

LOWEST = tl.constexpr(-1e30)


@triton.jit
def factor(p: tl.tensor, live: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.load(p, live, 0.0).to(tl.bfloat16 if PRECISION == "bf16" else tl.float32)


@triton.jit
def without_nan(values: tl.tensor, doubted: tl.tensor) -> tuple:
    """A later row's value may be NaN, which a weight of zero would not hide. So the NaN moves to that key's score."""
    flaws = tl.zeros((values.shape[0],), tl.float32)
    if doubted:
        flaws = tl.where(tl.min((values == values).to(tl.int32), 1) == 1, 0.0, float("nan"))
        values = tl.where(values == values, values, tl.zeros_like(values))
    return values, flaws[None, :]


@triton.jit
def scores_of(
    query: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    live: tl.tensor,
    dim: tl.tensor,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`query` is the first piece of the queries at q, which is all of most.

    The loop ends at `dim`, which is no constant. Unrolled, it would hold every piece at once, and spill.
    """
    at, scores = tl.arange(0, query.shape[1])[None, :], tl.zeros((query.shape[0], keys.shape[0]), tl.float32)
    scores = product(query, tl.trans(factor(keys + at, live & (at < DIM), PRECISION)), scores, PRECISION)
    for piece in tl.range(query.shape[1], dim if query.shape[1] < DIM else 0, query.shape[1], disable_licm=True):
        key = factor(keys + piece + at, live & (piece + at < DIM), PRECISION)
        scores = product(factor(q + piece + at, piece + at < DIM, PRECISION), tl.trans(key), scores, PRECISION)
    return scores


@triton.jit
def weigh(
    top: tl.tensor, total: tl.tensor, weighted: tl.tensor, scores: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr
) -> tuple:
    """Adds a span of keys to the top score, the total weight and the weighted sum."""
    higher = tl.maximum(top, tl.max(scores, 1))
    kept, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
    return (
        higher,
        tl.fma(total, kept, tl.sum(weights, 1)),
        product(weights, values, weighted * kept[:, None], PRECISION),
    )


@triton.jit
def fold(
    top: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    own_top: tl.tensor,
    own_total: tl.tensor,
    own: tl.tensor,
    MEANS: tl.constexpr,
) -> tuple:
    """Adds a split's result, which is a weighted sum or else its mean. An empty split changes no bit."""
    higher = tl.maximum(top, own_top)
    kept, share = tl.exp(top - higher), tl.exp(own_top - higher)
    weighted = tl.fma(weighted, kept[:, None], own * (share * own_total if MEANS else share)[:, None])
    return higher, tl.fma(total, kept, own_total * share), weighted


@triton.jit
def share_of(top: tl.tensor, total: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Returns what turns a weighted sum into its mean."""
    if sinks is not None:
        total = tl.where(total == 0, total, total + tl.exp(tl.load(sinks + head) - top))
    return 1 / total


@triton.jit
def spans_before(end: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr, SPANS: tl.constexpr) -> tl.tensor:
    """Counts the split's own among the first `end` spans. A hand has SPANS."""
    return end // (SPLITS * SPANS) * SPANS + tl.minimum(tl.maximum(end % (SPLITS * SPANS) - split * SPANS, 0), SPANS)


@triton.jit
def fetch_hand(
    keys: tl.tensor,
    keys_row: tl.tensor,
    values: tl.tensor,
    values_row: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    DIM: tl.constexpr,
    VALUE: tl.constexpr,
    HAND: tl.constexpr,
) -> None:
    """Prefetches a hand's keys and values, so that only its first span waits for the memory."""
    n = first + tl.arange(0, HAND)
    slots = slots_of(pages, n, n < stop)
    for line in tl.static_range(0, DIM, 64):
        prefetch(keys + slots * keys_row + line, n < stop)
    for line in tl.static_range(0, VALUE, 64):
        prefetch(values + slots * values_row + line, n < stop)


@triton.jit(do_not_specialize=["pages_row", "width", "count", "crew", "apart"])
def attend(
    parts: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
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
    count: tl.tensor,
    crew: tl.tensor,
    apart: tl.tensor,
    dim: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLITS: tl.constexpr,
    HAND: tl.constexpr,
    SPAN: tl.constexpr,
    PIECE: tl.constexpr,
    VALUES: tl.constexpr,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
    TREES: tl.constexpr,
) -> None:
    """A `crew` of programs serves a tile: ROWS rows, MEMBERS of their heads that share a key, and VALUES outputs.

    A job is one split of one row, and the first of the rows that share it does it for all. It writes the weighted sums
    [rows, heads, splits, value], and beside them the top score and the total weight. If `apart` is 1 and not SPLITS, a
    job walks all the splits and writes the means. That is no constant, so that narrow and wide steps run the same code.
    """
    take_turn()
    TILES: tl.constexpr = (ROWS * GROUP + MEMBERS - 1) // MEMBERS
    SPANS: tl.constexpr = HAND // SPAN
    kv, member = tl.program_id(2) // TILES, tl.program_id(2) % TILES * MEMBERS + tl.arange(0, MEMBERS)
    first, columns = tl.program_id(0) // crew * ROWS, tl.program_id(1) * VALUES + tl.arange(0, VALUES)[None, :]
    held = tl.minimum(count - first, ROWS)
    rows, head = first + tl.minimum(member // GROUP, held - 1), kv * GROUP + member % GROUP
    keys, values, at = keys + kv * keys_head, values + kv * values_head, tl.arange(0, PIECE)[None, :]
    chosen = None if selection is None else selection + rows * width
    dealt = tl.minimum(tl.cdiv(tl.max(stops_of(ranges + rows * ranges_row, chosen, width), 0), HAND), apart)
    for job in tl.range(tl.program_id(0) % crew, held * dealt, crew, disable_licm=True):
        row, opening = first + job // dealt, (job + job // dealt) % dealt  # so that a split's jobs go to many programs
        mates, alone = rows == row, True
        if pages is not None:  # or else the selection holds slots
            mates, alone = sharers(ranges, ranges_row, selection, width, rows, row, opening, apart, HAND, TREES)
        if tl.min(tl.where(mates, rows, count), 0) == row:
            starts, stops = bounds_of(ranges + rows * ranges_row, chosen, width)
            stop = tl.max(tl.where(mates, stops, 0), 0)
            start, least = tl.min(tl.where(mates, starts, stop), 0), tl.min(tl.where(mates, stops, stop), 0)
            own, asked = ranges + row * ranges_row, q + (tl.maximum(rows, row) * q_row + head * q_head)[:, None]
            query = factor(asked + at, at < DIM, PRECISION)
            top, total = tl.full((MEMBERS,), LOWEST, tl.float32), tl.zeros((MEMBERS,), tl.float32)
            end = tl.maximum(tl.minimum(tl.cdiv(stop, HAND), SPLITS), opening + 1)
            for split in tl.range(opening, end, apart, disable_licm=True):
                peak, weight = tl.full((MEMBERS,), LOWEST, tl.float32), tl.zeros((MEMBERS,), tl.float32)
                part = tl.zeros((MEMBERS, VALUES), tl.float32)
                begin = spans_before(start // SPAN, split, SPLITS, SPANS)
                for span in tl.range(begin, spans_before(tl.cdiv(stop, SPAN), split, SPLITS, SPANS), disable_licm=True):
                    corner = (span // SPANS * SPLITS + split) * HAND + span % SPANS * SPAN
                    if selection is None:  # noqa: SIM102, as only this is known when compiling
                        if span % SPANS == 0:
                            fetch_hand(
                                keys,
                                keys_row,
                                values,
                                values_row,
                                pages + tl.load(own) * pages_row,
                                corner,
                                stop,
                                DIM,
                                VALUE,
                                HAND,
                            )
                    n = corner + tl.arange(0, SPAN)
                    live, positions = (n >= start) & (n < stop), n
                    if selection is not None:
                        positions = tl.where(alone, tl.load(selection + row * width + n, live & alone, 0), n)
                    if TREES:
                        positions = placed(positions, own)
                    slots = positions if pages is None else slots_of(pages + tl.load(own) * pages_row, positions, live)
                    slots, live = slots[:, None], live[:, None]
                    seen = factor(values + slots * values_row + columns, live & (columns < VALUE), PRECISION)
                    seen, flaws = without_nan(seen, corner + SPAN > least)
                    scores = scores_of(query, asked, keys + slots * keys_row, live, dim, DIM, PRECISION) * scale + flaws
                    scores = tl.where(
                        (n[None, :] >= starts[:, None]) & (n[None, :] < stops[:, None]), scores, -float("inf")
                    )
                    peak, weight, part = weigh(peak, weight, part, scores, seen, PRECISION)
                # No peak is infinite. Asking keeps the compiler from holding all these addresses through the loops.
                mine = mates & (member < held * GROUP) & (peak != -float("inf"))
                place = tl.where(mine, (rows * HEADS + head) * apart + opening, -1)
                sums, wanted = parts + (place[:, None] * VALUE + columns), (place >= 0)[:, None] & (columns < VALUE)
                weighted = tl.load(sums, wanted & (split > opening), 0.0)  # as the registers hold only one sum
                top, total, weighted = fold(top, total, weighted, peak, weight, part, False)
                if apart > 1:
                    tl.store(totals + 2 * place, top, (place >= 0) & (tl.program_id(1) == 0))
                    tl.store(totals + 2 * place + 1, total, (place >= 0) & (tl.program_id(1) == 0))
                share = tl.where((apart == 1) & (split == end - 1), share_of(top, total, sinks, head), 1.0)
                tl.store(sums, weighted * share[:, None], wanted)
                tl.debug_barrier()


@triton.jit(do_not_specialize=["pairs", "width"])
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    ranges: tl.tensor,
    ranges_row: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    pairs: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    SPLITS: tl.constexpr,
    HAND: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    MEANS: tl.constexpr,
) -> None:
    """Folds those of a row's splits that were dealt a key."""
    take_turn()
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    columns, own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.minimum(pair, pairs - 1) // HEADS
    stops = tl.where(pair < pairs, stops_of(ranges + own * ranges_row, selection, width), 0)
    top, total = tl.full((PAIRS,), LOWEST, tl.float32), tl.zeros((PAIRS,), tl.float32)
    weighted = tl.zeros((PAIRS, BLOCK), tl.float32)
    for split in tl.static_range(SPLITS):
        place, live = pair * SPLITS + split, split * HAND < stops
        part = tl.load(parts + place[:, None] * VALUE + columns, live[:, None] & (columns < VALUE), 0.0).to(tl.float32)
        peak, weight = tl.load(totals + 2 * place, live, LOWEST), tl.load(totals + 2 * place + 1, live, 0)
        top, total, weighted = fold(top, total, weighted, peak, weight, part, MEANS)
    wanted = (pair < pairs)[:, None] & (columns < VALUE)
    put(out + pair[:, None] * VALUE + columns, weighted * share_of(top, total, sinks, pair % HEADS)[:, None], wanted)
