"""Kernels that add up a product's segments as they read them, and then norm, rotate, activate or cache the rows.

A `Sum` comes as its segments with their row and segment strides, then what it adds, with that row's stride. A wide
step has one segment and a narrow step has several, so they are different programs. For both to give the same bits,
every sum has its order written out, and they are compiled with no multiply-add but those that are asked for.
"""

import triton
import triton.language as tl

from target.kernels.cuda.overlap import take_turn
from target.kernels.cuda.rows import cache, finite_or_nan, put, rotation, swiglu, tree_sum

STATE_BLOCK = tl.constexpr(1024)


@triton.jit
def summed(
    x: tl.tensor,
    x_row: tl.tensor,
    x_segment: tl.tensor,
    add: tl.tensor,
    add_row: tl.tensor,
    row: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> tl.tensor:
    total = tl.load(x + row * x_row + at, live, 0)
    for segment in tl.static_range(1, SEGMENTS):
        total += tl.load(x + row * x_row + segment * x_segment + at, live, 0)
    if add is not None:
        total += tl.load(add + row * add_row + at, live, 0)
    return total


@triton.jit
def mixed(
    total: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    at: tl.tensor,
    dim: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    for k in tl.static_range(TOP_K):
        output = tl.load(experts + (row * TOP_K + k) * dim + at, at < dim, 0)
        total = tl.fma(output, tl.load(weights + row * TOP_K + k), total)
    return total


@triton.jit
def inverse_rms(x: tl.tensor, dim: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(finite_or_nan(tree_sum(x * x)) / dim + eps)


@triton.jit
def add_norm(
    out: tl.tensor,
    normed: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_segment: tl.tensor,
    add: tl.tensor,
    add_row: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    weight: tl.tensor,
    dim: tl.tensor,
    eps: tl.tensor,
    SEGMENTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes a row's total, with any experts mixed in, and its RMS norm. Either may be left out."""
    take_turn()
    row, at = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    live = at < dim
    total = mixed(
        summed(x, x_row, x_segment, add, add_row, row, at, live, SEGMENTS), experts, weights, row, at, dim, TOP_K
    )
    if out is not None:
        tl.store(out + row * dim + at, total, live)
    if normed is not None:
        total = tl.where(live, total, 0)
        put(normed + row * dim + at, total * inverse_rms(total, dim, eps) * tl.load(weight + at, live, 0), live)


@triton.jit
def activate(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_segment: tl.tensor,
    dim: tl.tensor,
    limit: tl.tensor,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    program: tl.tensor = None,
) -> None:
    """Computes SwiGLU. A kernel that calls this names the `program`."""
    take_turn()
    place, blocks = tl.program_id(0) if program is None else program, (dim + BLOCK - 1) // BLOCK
    row, at = place // blocks, place % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = summed(x, x_row, x_segment, None, 0, row, at, at < dim, SEGMENTS)
    up = summed(x, x_row, x_segment, None, 0, row, dim + at, at < dim, SEGMENTS)
    put(out + row * dim + at, swiglu(gate, up, limit), at < dim)


@triton.jit
def heads(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_segment: tl.tensor,
    add: tl.tensor,
    add_row: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    pairs: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    slots_row: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Norms and rotates GQA's queries and keys, and caches its keys and values. The three lie end to end."""
    take_turn()
    row, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    at = tl.arange(0, BLOCK)[None, :]
    live, is_query, is_value = (head < QUERIES + 2 * KEYS) & (at < DIM), head < QUERIES, head >= QUERIES + KEYS
    cos, sin, partner = rotation(angles + 2 * row * pairs, at, pairs, INTERLEAVED)
    plain = summed(x, x_row, x_segment, add, add_row, row, head * DIM + at, live, SEGMENTS)
    other = summed(x, x_row, x_segment, add, add_row, row, head * DIM + partner, live & (at < 2 * pairs), SEGMENTS)
    own = plain
    if q_weight is not None:
        scale, inside = inverse_rms(plain, DIM, eps), at < DIM
        own = plain * scale * tl.where(is_query, tl.load(q_weight + at, inside, 0), tl.load(k_weight + at, inside, 0))
        beside = tl.where(is_query, tl.load(q_weight + partner, inside, 0), tl.load(k_weight + partner, inside, 0))
        other = other * scale * beside
    result = tl.where(is_value, plain, own * cos + other * sin)
    tl.store(out + (row * (QUERIES + 2 * KEYS) + head) * DIM + at, result, live)
    if keys is not None:
        place = (tl.load(slots + row * slots_row) * KEYS + head - QUERIES) * DIM + at
        cache(keys + place, result, live & ~is_query & ~is_value)
        cache(values + place - KEYS * DIM, result, live & is_value)


@triton.jit
def rotated_head(
    x: tl.tensor,
    x_segment: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> tuple:
    """Norms the heads at x [heads, 1] if there is a weight, and rotates the pairs from their element FIRST on."""
    at = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    turned = tl.where(at < FIRST, 2 * PAIRS, at - FIRST)
    cos, sin, partner = rotation(angles, turned, PAIRS, INTERLEAVED)
    own = summed(x, 0, x_segment, None, 0, 0, at, live & (at < DIM), SEGMENTS)
    other = summed(x, 0, x_segment, None, 0, 0, FIRST + partner, live & (turned < 2 * PAIRS), SEGMENTS)
    if weight is not None:
        scale = inverse_rms(own, DIM, eps)
        own = own * scale * tl.load(weight + at, at < DIM, 0)
        other = other * scale * tl.load(weight + FIRST + partner, turned < 2 * PAIRS, 0)
    return at, tl.fma(own, cos, other * sin)


@triton.jit
def rope(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    x_segment: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    take_turn()
    row, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    x, angles, live = x + row * x_row + head * x_head, angles + 2 * row * PAIRS, head < heads
    at, values = rotated_head(x, x_segment, weight, eps, angles, live, DIM, FIRST, PAIRS, INTERLEAVED, SEGMENTS)
    tl.store(out + (row * heads + head) * DIM + at, values, live & (at < DIM))


@triton.jit
def normed_run(
    x: tl.tensor,
    x_row: tl.tensor,
    x_segment: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    row: tl.tensor,
    DIM: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> tuple:
    at = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    total = summed(x, x_row, x_segment, None, 0, row, at, at < DIM, SEGMENTS)
    return at, total * inverse_rms(total, DIM, eps) * tl.load(weight + at, at < DIM, 0)


@triton.jit
def rotated_run(
    x: tl.tensor,
    x_row: tl.tensor,
    x_segment: tl.tensor,
    angles: tl.tensor,
    row: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> tuple:
    at = tl.arange(0, triton.next_power_of_2(2 * PAIRS))[None, :]
    cos, sin, partner = rotation(angles + 2 * row * PAIRS, at, PAIRS, INTERLEAVED)
    own = summed(x, x_row, x_segment, None, 0, row, at, at < 2 * PAIRS, SEGMENTS)
    other = summed(x, x_row, x_segment, None, 0, row, partner, at < 2 * PAIRS, SEGMENTS)
    return at, tl.fma(own, cos, other * sin)


@triton.jit
def latents(
    out: tl.tensor,
    x: tl.tensor,
    x_row: tl.tensor,
    x_segment: tl.tensor,
    q_weight: tl.tensor,
    kv_weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    slots_row: tl.tensor,
    states: tl.tensor,
    state_slots: tl.tensor,
    STATES: tl.constexpr,
    WHOLE: tl.constexpr,
    Q_RANK: tl.constexpr,
    KV_RANK: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """A row's programs norm MLA's query latent, cache its latent and its key, and then each copy a block of states.

    If the norm covers the WHOLE of a cache row, one program does the latent and the key.
    """
    take_turn()
    row, job = tl.program_id(0), tl.program_id(1)
    WIDTH: tl.constexpr = KV_RANK + 2 * PAIRS
    pool += tl.load(slots + row * slots_row) * WIDTH
    if job == 0:
        q_at, query = normed_run(x, x_row, x_segment, q_weight, eps, row, Q_RANK, SEGMENTS)
        put(out + row * Q_RANK + q_at, query, q_at < Q_RANK)
    elif job > 2:
        if states is not None:
            block = (job - 3) * STATE_BLOCK + tl.arange(0, STATE_BLOCK)
            values = summed(x + Q_RANK + WIDTH, x_row, x_segment, None, 0, row, block, block < STATES, SEGMENTS)
            cache(states + tl.load(state_slots + row) * STATES + block, values, block < STATES)
    elif WHOLE:
        if job == 1:
            own, turns = x + row * x_row + Q_RANK, angles + 2 * row * PAIRS
            each, both = rotated_head(
                own, x_segment, kv_weight, eps, turns, True, WIDTH, KV_RANK, PAIRS, INTERLEAVED, SEGMENTS
            )
            cache(pool + each, both, each < WIDTH)
    elif job == 1:
        kv_at, latent = normed_run(x + Q_RANK, x_row, x_segment, kv_weight, eps, row, KV_RANK, SEGMENTS)
        cache(pool + kv_at, latent, kv_at < KV_RANK)
    else:
        at, key = rotated_run(x + Q_RANK + KV_RANK, x_row, x_segment, angles, row, PAIRS, INTERLEAVED, SEGMENTS)
        cache(pool + KV_RANK + at, key, at < 2 * PAIRS)
