"""Operations that treat each row alone. A tensor comes as its address and its row and head strides."""

import triton
import triton.language as tl

from target.kernels.cuda.overlap import COMPILED, take_turn


@triton.jit
def finite_or_nan(x: tl.tensor) -> tl.tensor:
    """An infinity becomes a NaN, which no later step can turn into a number."""
    return tl.where(tl.abs(x) < float("inf"), x, float("nan"))


@triton.constexpr_function
def halvings(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def tree_sum(x: tl.tensor) -> tl.tensor:
    """Sums each row of x to [rows, 1], half onto half. The order of `tl.sum` depends on how threads share a row."""
    for _ in tl.static_range(halvings(x.shape[1])):
        x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return x


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    if limit is not None:
        gate, up = finite_or_nan(gate), finite_or_nan(up)
        gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def put(out: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """Stores float32 as the nearest of the type of `out`. The interpreter would truncate it to bfloat16."""
    if not COMPILED and out.dtype.element_ty == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FC0)
        x = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(out, x, live)


@triton.jit
def cache(pool: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """Stores keys or values. One that would round to infinity in the pool's type becomes NaN."""
    if pool.dtype.element_ty == tl.float32:
        x = finite_or_nan(x)
    else:
        limit = 65520.0 if pool.dtype.element_ty == tl.float16 else 3.39617752923046e38
        x = tl.where(tl.abs(x) < limit, x, float("nan"))
    put(pool, x, live)


@triton.jit
def each(
    out: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    a: tl.tensor,
    a_row: tl.tensor,
    a_head: tl.tensor,
    b: tl.tensor,
    b_row: tl.tensor,
    b_head: tl.tensor,
    c: tl.tensor,
    c_row: tl.tensor,
    c_head: tl.tensor,
    heads: tl.tensor,
    dim: tl.tensor,
    factor: tl.tensor,
    OP: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Runs the elementwise OP. b holds row ids, of a for `take` and of out for `store`. A STEP of 0 repeats a."""
    take_turn()
    row, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, source, place = at < dim, row, row
    if OP == "take":
        source = tl.load(b + row * b_row)
    if OP == "store":
        place = tl.load(b + row * b_row)
    if OP == "zeros":
        x = tl.zeros((BLOCK,), out.dtype.element_ty)
    else:
        x = tl.load(a + source * a_row + head * a_head + at * STEP, live, 0)
    if OP == "scale":
        x *= factor
    if OP == "tanh":
        x = (2 * tl.sigmoid(2 * finite_or_nan(x) / factor) - 1) * factor
    if OP == "sigmoid_gate" or (OP == "silu_gate" or OP == "gelu_gate"):
        x = finite_or_nan(x)
        share = tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x) if OP == "gelu_gate" else x)
        x = (share if OP == "sigmoid_gate" else x * share) * tl.load(b + row * b_row + head * b_head + at, live, 0)
    if OP == "add" or (OP == "swiglu" or OP == "blend"):
        y = tl.load(b + row * b_row + head * b_head + at, live, 0)
        if OP == "add":
            x += y
        elif OP == "swiglu":
            x = swiglu(x, y, factor)
        elif c is None:
            x = tl.sigmoid(x) * y
        else:
            x = tl.sigmoid(x) * y + (1 - tl.sigmoid(x)) * tl.load(c + row * c_row + head * c_head + at, live, 0)
    if OP == "store":
        cache(out + place * out_row + head * out_head + at, x, live)
    else:
        tl.store(out + place * out_row + head * out_head + at, x, live)


@triton.jit
def norm(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    heads: tl.tensor,
    dim: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Computes an RMS norm, or a layer norm if there is a bias."""
    take_turn()
    pair, at = tl.program_id(0), tl.arange(0, BLOCK)
    live = at < dim
    values = tl.load(x + pair // heads * x_row + pair % heads * x_head + at, live, 0)
    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 0) / dim, 0)
    values = values * tl.rsqrt(finite_or_nan(tl.sum(values * values, 0)) / dim + eps) * tl.load(weight + at, live, 0)
    if bias is not None:
        values += tl.load(bias + at, live, 0)
    tl.store(out + pair * dim + at, values, live)


@triton.jit
def cos_and_sin(angle: tl.tensor) -> tuple:
    """The library's sine keeps a table on the stack. Whole turns come off in 64 bits instead, before a series."""
    wide, turn = angle.to(tl.float64), tl.full(angle.shape, 6.283185307179586, tl.float64)
    rest = wide - turn * tl.floor(wide / turn + 0.5)
    cos, sin = turn * 0 + 1, turn * 0 + 1
    for n in tl.static_range(22, 0, -2):
        cos, sin = 1 - cos * rest * rest / (n * (n - 1)), 1 - sin * rest * rest / (n * (n + 1))
    return cos.to(tl.float32), (sin * rest).to(tl.float32)


@triton.jit
def angles(
    out: tl.tensor,
    positions: tl.tensor,
    positions_row: tl.tensor,
    frequencies: tl.tensor,
    pairs: tl.tensor,
    gain: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    angle = tl.load(positions + row * positions_row).to(tl.float32) * tl.load(frequencies + at, at < pairs, 0)
    cos, sin = cos_and_sin(angle)
    tl.store(out + 2 * row * pairs + at, cos * gain, at < pairs)
    tl.store(out + (2 * row + 1) * pairs + at, sin * gain, at < pairs)


@triton.jit
def rotation(angles: tl.tensor, at: tl.tensor, pairs: tl.tensor, INTERLEAVED: tl.constexpr) -> tuple:
    """Returns what multiplies element `at` of a head, what multiplies its partner, and where the partner is."""
    if INTERLEAVED:
        pair, second, partner = at // 2, at % 2 == 1, at ^ 1
    else:
        pair, second, partner = at % pairs, at >= pairs, (at + pairs) % (2 * pairs)
    sin = tl.load(angles + pairs + pair, at < 2 * pairs, 0)
    return tl.load(angles + pair, at < 2 * pairs, 1), tl.where(second, sin, -sin), partner


@triton.jit(do_not_specialize=["slots"])
def convolve(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    base: tl.tensor,
    delta: tl.tensor,
    delta_row: tl.tensor,
    delta_tap: tl.tensor,
    add: tl.tensor,
    add_row: tl.tensor,
    dim: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32) if add is None else tl.load(add + row * add_row + at, at < dim, 0)
    for tap in tl.static_range(TAPS):
        live = at < tl.where(row % slots >= tap, dim, 0)
        change = tl.load(delta + row * delta_row + tap * delta_tap + at // group, live, 0)
        total += (tl.load(base + tap * dim + at, live, 0) + change) * tl.load(x + (row - tap) * x_row + at, live, 0)
    tl.store(out + row * dim + at, total, at < dim)
