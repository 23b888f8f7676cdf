"""The reference kernels that treat each row alone."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
}


def nan_unless_finite(x: Tensor, test: Tensor) -> Tensor:
    return x.where(test.isfinite(), torch.nan)


class RowKernels:
    """The part of `Kernels` that lies between products."""

    dtype: torch.dtype

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        """Writes x into the slots. A value that the pool's type cannot hold becomes NaN, which fails its request.

        An infinity would not do, as a key that scores minus infinity is only passed over.
        """
        rounded = x.to(pool.dtype)
        pool[slots] = nan_unless_finite(rounded, rounded)

    def copy(self, out: Tensor, x: Tensor) -> Tensor:
        return out.copy_(x)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenates along the last axis."""
        return torch.cat(list(parts), -1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """A row whose squares overflow becomes NaN, and not zero. So it does in `layer_norm`."""
        squares = x.square().mean(-1, keepdim=True)
        return x * nan_unless_finite(torch.rsqrt(squares + eps), squares) * weight

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return nan_unless_finite(F.layer_norm(x, weight.shape, weight, bias, eps), x.square().sum(-1, keepdim=True))

    def angles(self, positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
        """Returns the rotary cosines and sines as [rows, 2, pairs]."""
        angle = positions[:, None].to(self.dtype) * frequencies
        return torch.stack([angle.cos(), angle.sin()], 1) * gain

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        """Rotates the leading pairs of x [rows, heads, dim]: neighbours if interleaved, else one from each half."""
        cos, sin = angles[:, :1], angles[:, 1:]
        rotated, rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
        a, b = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, -1)
        pair = [a * cos - b * sin, b * cos + a * sin]
        return torch.cat([torch.stack(pair, -1).flatten(-2), rest] if interleaved else [*pair, rest], -1)

    def swiglu(self, x: Tensor, limit: float = 0) -> Tensor:
        """Returns silu(gate) * value, where the last axis of x holds the gate and then the value.

        A `limit` bounds the gate from above, and the value on both sides.
        """
        gate, up = (nan_unless_finite(x, x) if limit else x).chunk(2, -1)
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) if limit else F.silu(gate) * up

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
        """Returns sigmoid(gate) * x + (1 - sigmoid(gate)) * other, where `other` defaults to zero."""
        share = gate.sigmoid()
        return share * x if other is None else share * x + (1 - share) * other

    def gate(self, function: str, gate: Tensor, x: Tensor) -> Tensor:
        """Returns x times one of the GATES of `gate`, which may have a single value for all of the last axis."""
        return GATES[function](nan_unless_finite(gate, gate)) * x

    def tanh(self, x: Tensor, cap: float = 1.0) -> Tensor:
        """Returns cap * tanh(x / cap). An infinity becomes NaN."""
        return (nan_unless_finite(x, x) / cap).tanh() * cap

    def convolve(self, x: Tensor, base: Tensor, delta: Tensor, slots: int, add: Tensor | None = None) -> Tensor:
        """Convolves each block of `slots` rows causally. Row s weighs row s - t by base[t] + delta[s, t].

        `delta` is [rows, taps, groups], with one value for each group of channels.
        """
        weights = base + delta.repeat_interleave(x.shape[1] // delta.shape[2], 2)
        out, slot = x * weights[:, 0], torch.arange(len(x), device=x.device)[:, None] % slots
        for tap in range(1, len(base)):
            out = out + torch.where(slot >= tap, x.roll(tap, 0) * weights[:, tap], 0)
        return out if add is None else out + add
