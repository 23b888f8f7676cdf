"""Products with packed matrices. Up to a tile of input rows share one read of the weights.

Each output is summed in segments whose bounds depend only on the matrix, and the segments are added in order. A few
rows give each segment a program of its own, to fill the card; many rows walk them in one. The sums are the same.
"""

import triton
import triton.language as tl

from target.kernels.cuda.blocks import RUN, unpack


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a . b, summed in float32. PRECISION is that of the factors: bf16, tf32 or ieee."""
    if PRECISION == "bf16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["pairs", "first", "groups"])
def schedule(
    tiles: tl.tensor,
    ids: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    groups: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Gathers the (row, choice) pairs that chose each matrix into tiles. Every ROWS-th such pair opens one.

    `tiles` comes as zeros, and becomes their count, then for each its matrix and its pairs plus one.
    """
    pair, everyone = tl.program_id(0), tl.arange(0, PAIRS)
    mine = tl.load(ids + pair)
    same = tl.load(ids + everyone, everyone < pairs, -1) == mine
    before = tl.sum((same & (everyone < pair)).to(tl.int32), 0)
    if (before % ROWS == 0) & (mine >= first) & (mine < first + groups):
        tile = tiles + 1 + tl.atomic_add(tiles, 1) * (1 + ROWS)
        place = tl.cumsum(same.to(tl.int32), 0) - 1 - before
        tl.store(tile, (mine - first).to(tl.int32))
        tl.store(tile + 1 + place, everyone + 1, same & (place >= 0) & (place < ROWS))


@triton.jit(do_not_specialize=["count", "out_segment"])
def multiply(
    out: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    out_segment: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    add: tl.tensor,
    add_row: tl.tensor,
    tiles: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    table_group: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    segment: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """out[row, h] = matrix . x[row, h] + add[row]. The matrix is the tile's, or without `tiles` the h-th."""
    tile, lanes = tl.program_id(0), tl.arange(0, ROWS)
    if tiles is not None:
        if tile >= tl.load(tiles):
            return
        group, pairs = tl.load(tiles + 1 + tile * (1 + ROWS)), tl.load(tiles + 2 + tile * (1 + ROWS) + lanes) - 1
        live, row, head = pairs >= 0, pairs // heads, pairs % heads
    else:
        group, row = tile % heads, tile // heads * ROWS + lanes
        live, head = row < count, group + lanes * 0
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    within = tl.minimum(columns, outputs - 1)
    data += group.to(tl.int64) * outputs * row_bytes
    if table is not None:
        table += group * table_group
    x += (row * x_row + head * x_head)[None, :]

    total, start = tl.zeros((OUTPUTS, ROWS), tl.float32), tl.program_id(2) * segment
    for opening in range(start, inputs if WALK else start + 1, segment):
        part = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for first in range(opening, tl.minimum(opening + segment, inputs), RUN):
            at = tl.multiple_of(first, RUN) + tl.arange(0, RUN)[:, None]
            weights = unpack(data, table, within, first, inputs, row_bytes, KIND, SIZE, TILE_ROWS, TILE_COLUMNS)
            part = product(weights, tl.load(x + at, live[None, :] & (at < inputs), 0), part, PRECISION)
        total += part
    written = live[None, :] & (columns < outputs)[:, None]
    if add is not None:
        total += tl.load(add + row[None, :] * add_row + columns[:, None], written, 0)
    out += tl.program_id(2) * out_segment
    tl.store(out + (row * out_row + head * out_head)[None, :] + columns[:, None], total, written)


@triton.jit(do_not_specialize=["parts_segment"])
def add_segments(
    out: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    parts: tl.tensor,
    parts_segment: tl.tensor,
    add: tl.tensor,
    add_row: tl.tensor,
    heads: tl.tensor,
    outputs: tl.tensor,
    segments: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pair, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, live = tl.zeros((BLOCK,), tl.float32), columns < outputs
    for segment in range(segments):
        total += tl.load(parts + segment * parts_segment + pair * outputs + columns, live, 0)
    if add is not None:
        total += tl.load(add + pair // heads * add_row + columns, live, 0)
    tl.store(out + pair // heads * out_row + pair % heads * out_head + columns, total, live)


@triton.jit
def look_up(
    out: tl.tensor,
    ids: tl.tensor,
    ids_row: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row, first = tl.program_id(0), tl.program_id(1) * RUN
    wanted = tl.load(ids + row * ids_row + tl.arange(0, 1))
    values = unpack(data, table, wanted, first, inputs, row_bytes, KIND, SIZE, TILE_ROWS, TILE_COLUMNS)
    at = first + tl.arange(0, RUN)[None, :]
    tl.store(out + row * inputs + at, values, at < inputs)
