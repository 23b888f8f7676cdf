"""What lies between a router's logits and its experts: choosing them, scheduling them, and rounding their inputs."""

import triton
import triton.language as tl

from target.kernels.cuda.fused.consumers import activate
from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.router import ROUTED, route
from target.kernels.cuda.unpack import RUN

RUNS = tl.constexpr(4)  # runs of a row that one program rounds
WHOLE = tl.constexpr(1.5 * 2**23)  # adding this rounds a small float to a whole number


@triton.jit
def round_inputs(
    levels: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    runs: tl.tensor,
    program: tl.tensor = None,
) -> None:
    """Rounds runs of inputs to 8 bits, in the order of experts.cu. One that is not finite gets a NaN for its scale."""
    take_turn()
    place, blocks = tl.program_id(0) if program is None else program, (runs + RUNS - 1) // RUNS
    row, run, at = place // blocks, place % blocks * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, RUN)[None, :]
    values = tl.load(x + row * x_row + run * RUN + at, run < runs, 0)
    peak = tl.max(tl.where(values == values, tl.abs(values), float("inf")), 1)[:, None]
    scale = tl.where(peak < float("inf"), tl.div_rn(peak, 127.0), float("nan"))
    level = tl.where(scale > 1e-30, values * tl.div_rn(1.0, scale) + WHOLE - WHOLE, 0)
    order = at & 0xC7 | (at & 0x18) << 1 | (at & 0x20) >> 2
    tl.store(levels + (row * runs + run) * RUN + order, level.to(tl.int8), run < runs)
    tl.store(scales + row * runs + run, scale, run < runs)


@triton.jit(do_not_specialize=["count", "first", "held"])
def dispatch(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    tokens_row: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCORE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    tiles: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    SIZE: tl.constexpr,
    levels: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    runs: tl.tensor,
    inner: tl.tensor,
    shared: tl.tensor,
    shared_row: tl.tensor,
    shared_segment: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first programs route, the next round x if there are `levels`, and the rest activate any shared expert."""
    program = tl.program_id(0) - (count + ROUTED - 1) // ROUTED
    rounding = count * ((runs + RUNS - 1) // RUNS)
    if program < 0:
        route(
            ids, weights, logits, bias, table, tokens, tokens_row, scale, count,
            EXPERTS, TOP_K, NORMALISE, SCORE, GROUPS, KEPT, tiles, first, held, SIZE,
        )  # fmt: skip
    elif program < rounding:
        if levels is not None:
            round_inputs(levels, scales, x, x_row, runs, program)
    elif inner is not None:
        activate(inner, shared, shared_row, shared_segment, width, limit, SEGMENTS, BLOCK, program - rounding)
