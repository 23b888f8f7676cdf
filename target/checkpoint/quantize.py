"""Quantizes floats to GGUF's blocks. The `gguf` package writes every type here but Q2_K and Q4_K."""

import gguf
import numpy as np

from target.base.errors import UserError
from target.checkpoint.kinds import GGML, dequantize

BLOCK = 256
LARGEST_HALF = 65504  # every type holds values up to this
BATCH = 1 << 17  # values that are fitted together, which fit in a core's cache
# For each top level, the tries at a group's grid: how many steps it leaves out below the least value and above the
# greatest. Leaving some out clips the extremes, and makes the steps finer.
MARGINS = {
    3: [(0, 0), (0.3, 0.3), (0.7, 0.7), (0.1, 0.7), (0.7, 0.1)],
    15: [(below, above) for below in (-0.25, 0.1, 0.45) for above in (-0.25, 0.1, 0.45)] + [(0, 0.85), (0.85, 0)],
}


def quantize(rows: np.ndarray, kind: str, name: str = "A tensor") -> np.ndarray:
    """Quantizes float32 [rows, values] to the bytes of that type, and refuses values that it cannot hold."""
    with np.errstate(all="ignore"):
        data, peak = encode(rows, kind), np.abs(rows).max()
        if peak <= LARGEST_HALF or (np.isfinite(peak) and np.isfinite(dequantize(data, kind)).all()):
            return data
    raise UserError(f"{name} holds {peak:.3g}, which {kind.upper()} cannot store. Fetch the weights again.")


def encode(rows: np.ndarray, kind: str) -> np.ndarray:
    if kind not in ("q2_k", "q4_k"):
        return gguf.quantize(rows, GGML[kind]).view(np.uint8).reshape(len(rows), -1)
    values, pack = rows.reshape(-1), q2_k if kind == "q2_k" else q4_k
    blocks = [pack(values[first : first + BATCH]) for first in range(0, len(values), BATCH)]
    return np.concatenate(blocks).reshape(len(rows), -1)


def divide(a: np.ndarray | float, b: np.ndarray) -> np.ndarray:
    return np.divide(a, b, out=np.zeros_like(b), where=b > 1e-30)


def levels(x: np.ndarray, scale: np.ndarray, base: np.ndarray, top: int) -> np.ndarray:
    q = x + base
    q *= divide(1, scale)
    return np.rint(q, out=q).clip(0, top, out=q)


def fit(x: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's scale and base (neither negative) for which scale * level - base is closest to x."""
    count, low, sum_x = len(x), np.minimum(x.min(0), 0), x.sum(0)
    span = x.max(0) - low
    best = np.full_like(low, -np.inf), span / top, -low
    for below, above in MARGINS[top]:
        step = span / (top + below + above)
        q = levels(x, step, -low - step * below, top)
        sum_q, sum_qq, sum_qx = q.sum(0), np.einsum("ij,ij->j", q, q), np.einsum("ij,ij->j", q, x)
        scale = divide(count * sum_qx - sum_q * sum_x, count * sum_qq - sum_q * sum_q)
        base = (scale * sum_q - sum_x) / count
        scale, base = np.where(base < 0, divide(sum_qx, sum_qq), scale), np.maximum(base, 0)
        explained = scale * sum_qx - base * sum_x  # a least-squares fit leaves the sum of x * x, less this
        better = explained > best[0]
        best = np.maximum(explained, best[0]), np.where(better, scale, best[1]), np.where(better, base, best[2])
    return np.maximum(best[1], 0), best[2]


def two_levels(values: np.ndarray, group: int, top: int, top_scale: int) -> tuple[np.ndarray, ...]:
    """Returns each value's level, each group's integer scale and base, and each block's two 16-bit units as bytes."""
    x = np.ascontiguousarray(values.reshape(-1, group).T)
    fitted = np.stack(fit(x, top)).reshape(2, -1, BLOCK // group)
    units = (fitted.max(2, keepdims=True) / top_scale).astype(np.float16)
    whole = np.rint(fitted * divide(1, units.astype(np.float32))).clip(0, top_scale)
    scale, base = (whole * units).reshape(2, -1)
    q = levels(x, scale, base, top).astype(np.uint8).T.reshape(-1, BLOCK)
    return q, *whole.astype(np.uint8), np.concatenate(list(units), 1).view(np.uint8)


def q2_k(values: np.ndarray) -> np.ndarray:
    q, scales, bases, units = two_levels(values, 16, 3, 15)
    q = q.reshape(-1, 2, 4, 32)
    packed = q[:, :, 0] | q[:, :, 1] << 2 | q[:, :, 2] << 4 | q[:, :, 3] << 6
    return np.concatenate([scales | bases << 4, packed.reshape(-1, 64), units], 1)


def q4_k(values: np.ndarray) -> np.ndarray:
    q, scales, bases, units = two_levels(values, 32, 15, 63)
    q = q.reshape(-1, 4, 2, 32)
    # The first four groups keep their six bits together, and lend their spare two to the last four.
    first = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (scales, bases)]
    last = scales[:, 4:] & 15 | bases[:, 4:] << 4
    return np.concatenate([units, *first, last, (q[:, :, 0] | q[:, :, 1] << 4).reshape(-1, 128)], 1)
