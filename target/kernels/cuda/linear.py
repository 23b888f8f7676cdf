"""Products with packed matrices. Up to a tile of input rows share one read of the weights.

Each output is summed in segments whose bounds depend only on the matrix, and the segments are added in order. Each
has a program of its own until the tiles alone fill the GPU, and then one program walks them. The sums are the same.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from target.kernels.cuda.blocks import BAND, weights_in
from target.kernels.cuda.overlap import prefetch, take_turn
from target.kernels.cuda.rows import put
from target.kernels.cuda.unpack import RUN, SHRUNK, unpack_blocks, unpack_floats

# The inputs that Triton gives a thread at a time. Another value gives the same products, but threads exchange weights.
WARP_HAND = tl.constexpr(4 if triton.__version__.startswith(("3.6.", "3.7.")) else 2)
AHEAD = tl.constexpr(2)  # runs that a program prefetches


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns total + a . b, summed in float32. PRECISION is that of the factors: bf16, tf32, tf32x3 or ieee."""
    if PRECISION == "bf16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def dealt(run: tl.tensor, HAND: tl.constexpr) -> tl.tensor:
    """Tensor cores want a row's inputs dealt to four threads HAND at a time, but each has decoded 64 in a row.

    A sum may take its terms in any order, so both factors take that one, and no weight leaves its register.
    """
    return tl.reshape(tl.permute(tl.reshape(run, (run.shape[0], 4, 64 // HAND, HAND)), (0, 2, 1, 3)), run.shape)


@triton.jit
def fetch_run(bands: tl.tensor, first: tl.tensor, stop: tl.tensor, KIND: tl.constexpr, SIZE: tl.constexpr) -> None:
    """Prefetches the run from input `first` of each band, if it starts before `stop`."""
    WEIGHTS: tl.constexpr = weights_in(KIND)
    BYTES: tl.constexpr = BAND * SIZE * (RUN // WEIGHTS)
    at = first // RUN * BYTES + 128 * tl.arange(0, 16 if BYTES < 2400 else 32)[None, :]
    prefetch(bands[:, None] + at, at < tl.minimum(first + RUN, stop) // WEIGHTS * (BAND * SIZE))


@triton.jit(do_not_specialize=["count", "out_segment", "first_group"])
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
    ids: tl.tensor,
    first_group: tl.tensor,
    groups: tl.tensor,
    data: tl.tensor,
    data_group: tl.tensor,
    table: tl.tensor,
    table_group: tl.tensor,
    factors: tl.tensor,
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
    STEP: tl.constexpr,
    column: tl.tensor = None,
    x_segment: tl.tensor = 0,
    X_SEGMENTS: tl.constexpr = 1,
) -> None:
    """out[row, h] = matrix . x[row, h] + add[row]. The matrix is the tile's, or a lone row's ids[h], or the h-th.

    A kernel that calls this may name the `column` of tiles, and give x as segments to be added.
    """
    tile, lanes = tl.program_id(0), tl.arange(0, ROWS)
    if tiles is not None:
        take_turn()
        if tile >= tl.load(tiles):
            return
        group, pairs = tl.load(tiles + 1 + tile * (1 + ROWS)), tl.load(tiles + 2 + tile * (1 + ROWS) + lanes) - 1
        live, row, head = pairs >= 0, pairs // heads, pairs % heads
    else:
        group, row = tile % heads, tile // heads * ROWS + lanes
        live, head = row < count, group + lanes * 0
        if ids is not None:
            take_turn()
            group = (tl.load(ids + tile) - first_group).to(tl.int32)
            if (group < 0) | (group >= groups):
                return
    corner, n = (tl.program_id(1) if column is None else column) * OUTPUTS, tl.arange(0, OUTPUTS)
    columns, start = corner + n, tl.program_id(2) * segment
    stop = inputs if WALK else tl.minimum(start + segment, inputs)
    data += group.to(tl.int64) * data_group
    if table is not None:
        table += group * table_group
    BLOCKS: tl.constexpr = SIZE > 4
    ASSEMBLY: tl.constexpr = PRECISION == "bf16" and is_cuda()
    if BLOCKS:
        # A warp decodes the two bands that it multiplies.
        within = tl.minimum(corner + n % (OUTPUTS // 2) // 8 * 16 + n // (OUTPUTS // 2) * 8 + n % 8, outputs - 1)
        bands = tl.minimum(corner + BAND * tl.arange(0, OUTPUTS // BAND), (outputs - 1) // BAND * BAND)
        bands = data + bands.to(tl.int64) * row_bytes
        for run in tl.static_range(AHEAD):
            fetch_run(bands, start + run * RUN, stop, KIND, SIZE)
    else:
        within, lines = tl.minimum(columns, outputs - 1), start * SIZE + 128 * tl.arange(0, 2 * AHEAD)[None, :]
        prefetch(data + within[:, None].to(tl.int64) * row_bytes + lines, lines < stop * SIZE)
    if tiles is None and ids is None:
        take_turn()
    x += (row * x_row + head * x_head)[:, None]

    WARPS: tl.constexpr = OUTPUTS // 16
    TALL: tl.constexpr = ROWS > 32  # on sm_90, four warps then multiply together and read the inputs in place
    HAND: tl.constexpr = 2 if TALL else WARP_HAND
    SHAPE: tl.constexpr = (WARPS, 16, ROWS) if BLOCKS and not TALL else (OUTPUTS, ROWS)
    total = tl.zeros(SHAPE, tl.float32)
    for opening in range(start, stop, segment):
        part = tl.zeros(SHAPE, tl.float32)
        for first in range(opening, tl.minimum(opening + segment, inputs), STEP):
            at = tl.multiple_of(first, STEP) + tl.arange(0, STEP)[None, :]
            values = tl.load(x + at, live[:, None] & (at < inputs), 0)
            if not (ASSEMBLY and values.dtype == tl.bfloat16):
                values = values.to(tl.float32)
            for later in tl.static_range(1, X_SEGMENTS):
                values += tl.load(x + later * x_segment + at, live[:, None] & (at < inputs), 0)
            if factors is not None:  # on the inputs, so that the segments' sums are the same either way
                values *= tl.load(factors + group)
            if BLOCKS:
                fetch_run(bands, first + AHEAD * RUN, stop, KIND, SIZE)
                weights = unpack_blocks(data, table, within, first, inputs, row_bytes, KIND, SIZE, ASSEMBLY)
                weights = tl.permute(tl.reshape(dealt(weights, HAND), (2, WARPS, 8, RUN)), (1, 0, 2, 3))
                if ASSEMBLY and values.dtype == tl.float32:  # as impure, to narrow them before the threads share them
                    asm: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
                    values = tl.inline_asm_elementwise(asm, "=r,f,f", [values], tl.bfloat16, False, 2)
                if TALL:
                    part = product(tl.reshape(weights, (OUTPUTS, RUN)), tl.trans(dealt(values, HAND)), part, PRECISION)
                else:
                    values = tl.broadcast_to(tl.trans(dealt(values, HAND))[None], (WARPS, RUN, ROWS))
                    part = product(tl.reshape(weights, (WARPS, 16, RUN)), values, part, PRECISION)
            else:
                weights = unpack_floats(data, table, within, first, inputs, KIND, TILE_ROWS, TILE_COLUMNS, STEP)
                part = product(weights, tl.trans(values), part, PRECISION)
        total += part * (1 / SHRUNK) if BLOCKS and ASSEMBLY else part
    total = tl.reshape(total, (OUTPUTS, ROWS))
    written = live[None, :] & (columns < outputs)[:, None]
    if add is not None:
        total += tl.load(add + row[None, :] * add_row + columns[:, None], written, 0)
    out += tl.program_id(2) * out_segment
    put(out + (row * out_row + head * out_head)[None, :] + columns[:, None], total, written)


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
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    pair, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, live = tl.zeros((BLOCK,), tl.float32), columns < outputs
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(parts + segment * parts_segment + pair * outputs + columns, live, 0)
    if add is not None:
        total += tl.load(add + pair // heads * add_row + columns, live, 0)
    put(out + pair // heads * out_row + pair % heads * out_head + columns, total, live)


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
    take_turn()
    row, first = tl.program_id(0), tl.program_id(1) * RUN
    wanted = tl.load(ids + row * ids_row + tl.arange(0, 1))
    if SIZE > 4:
        values = unpack_blocks(data, table, wanted, first, inputs, row_bytes, KIND, SIZE, False)
    else:
        values = unpack_floats(data, table, wanted, first, inputs, KIND, TILE_ROWS, TILE_COLUMNS, RUN.value)
    at = first + tl.arange(0, RUN)[None, :]
    tl.store(out + row * inputs + at, values, at < inputs)
