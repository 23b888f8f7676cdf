"""Launches in which a product runs beside other work on the same rows. Each program does one job or the other."""

import triton
import triton.language as tl

from target.kernels.cuda.fused.consumers import rotated_run, tree_sum
from target.kernels.cuda.linear import multiply
from target.kernels.cuda.overlap import prefetch, take_turn
from target.kernels.cuda.rows import put

SCORED = tl.constexpr(2)  # experts that one program scores
LANES = tl.constexpr(512)  # running sums that a score is kept in


@triton.jit(do_not_specialize=["count"])
def router(
    logits: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    column: tl.tensor = None,
) -> None:
    """Scores some experts for a tile of rows, in float32 and without tensor cores, so that many programs share it."""
    expert = (tl.program_id(1) if column is None else column) * SCORED + tl.arange(0, SCORED)[:, None]
    typed = weights.to(tl.pointer_type(tl.float32 if TYPE == "f32" else tl.float16 if TYPE == "f16" else tl.bfloat16))
    typed += tl.minimum(expert, EXPERTS - 1) * INPUTS
    lines = 32 * tl.arange(0, triton.next_power_of_2((INPUTS + 31) // 32))[None, :]
    prefetch(typed + lines, (lines < INPUTS) & (expert < EXPERTS))
    take_turn()
    for row in range(tl.program_id(0) * ROWS, tl.minimum(tl.program_id(0) * ROWS + ROWS, count)):
        sums = tl.zeros((SCORED, LANES), tl.float32)
        for first in tl.static_range(0, INPUTS, LANES):
            at = first + tl.arange(0, LANES)[None, :]
            values = tl.load(x + row * x_row + at, at < INPUTS, 0)
            sums = tl.fma(tl.load(typed + at, at < INPUTS, 0).to(tl.float32), values, sums)
        tl.store(logits + row * EXPERTS + expert, tree_sum(sums), expert < EXPERTS)


@triton.jit(do_not_specialize=["count"])
def project(
    out: tl.tensor,
    out_row: tl.tensor,
    out_segment: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    count: tl.tensor,
    segment: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    outputs: tl.tensor,
    row_bytes: tl.tensor,
    next_data: tl.tensor,
    next_table: tl.tensor,
    next_outputs: tl.tensor,
    next_row_bytes: tl.tensor,
    logits: tl.tensor,
    weights: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    NEXT_KIND: tl.constexpr,
    NEXT_SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TYPE: tl.constexpr,
    INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Multiplies x by a matrix, by the next if there is one, and by a router's `weights` if there are any."""
    column, columns = tl.program_id(1), (outputs + OUTPUTS - 1) // OUTPUTS
    ends = columns + (next_outputs + OUTPUTS - 1) // OUTPUTS
    if column < columns:
        multiply(
            out, out_row, 0, out_segment, x, x_row, 0, None, 0, None, None, 0, 1, data, 0, table, 0, factors,
            count, 1, outputs, INPUTS, row_bytes, segment,
            KIND, SIZE, TILE_ROWS, TILE_COLUMNS, PRECISION, WALK, ROWS, OUTPUTS, STEP,
        )  # fmt: skip
    elif column < ends:
        if next_data is not None:
            multiply(
                out + outputs, out_row, 0, out_segment, x, x_row, 0, None, 0, None, None, 0, 1, next_data, 0,
                next_table, 0, None, count, 1, next_outputs, INPUTS, next_row_bytes, segment,
                NEXT_KIND, NEXT_SIZE, 0, 0, PRECISION, WALK, ROWS, OUTPUTS, STEP, column - columns,
            )  # fmt: skip
    elif weights is not None:
        scored = (column - ends) * tl.num_programs(2) + tl.program_id(2)
        router(logits, x, x_row, weights, count, EXPERTS, INPUTS, TYPE, ROWS, scored)


@triton.jit(do_not_specialize=["count"])
def absorb(
    out: tl.tensor,
    q: tl.tensor,
    q_row: tl.tensor,
    q_segment: tl.tensor,
    angles: tl.tensor,
    count: tl.tensor,
    data: tl.tensor,
    data_group: tl.tensor,
    table: tl.tensor,
    table_group: tl.tensor,
    factors: tl.tensor,
    row_bytes: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Multiplies each head of MLA's queries by its key matrix. The last column of programs rotates the heads' ends."""
    WIDTH: tl.constexpr = RANK + 2 * PAIRS
    HEAD: tl.constexpr = INPUTS + 2 * PAIRS
    if tl.program_id(1) < tl.num_programs(1) - 1:
        multiply(
            out, HEADS * WIDTH, WIDTH, 0, q, q_row, HEAD, None, 0, None, None, 0, HEADS, data, data_group,
            table, table_group, factors, count, HEADS, RANK, INPUTS, row_bytes, (INPUTS + 255) // 256 * 256,
            KIND, SIZE, TILE_ROWS, TILE_COLUMNS, PRECISION, True, ROWS, OUTPUTS, STEP, None, q_segment, SEGMENTS,
        )  # fmt: skip
    else:
        take_turn()
        head, row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)[:, None]
        ends, last = q + head * HEAD + INPUTS, tl.minimum(row, count - 1)
        at, rotated = rotated_run(ends, q_row, q_segment, angles, last, PAIRS, INTERLEAVED, SEGMENTS)
        put(out + (row * HEADS + head) * WIDTH + RANK + at, rotated, (row < count) & (at < 2 * PAIRS))
