"""The kernels that training differentiates through, in float32 or in mixed precision."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from target.kernels.matrix import Matrix, Part, Repack, Stack
from target.kernels.ops import Kernels


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether the device multiplies bfloat16 itself. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class TrainingKernels(Kernels):
    """The reference operations with fewer passes over memory. The parameters stay in float32, and are cast here."""

    def join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        parts = [cast(Tensor, stack[0]).to(self.device, self.dtype) for stack in stacks]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return (Part(joined.shape[0], joined.shape[1], 0, joined[None]),)

    def linear(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Tensor:
        weight = cast(Tensor, matrix[0].copy).squeeze(0)
        return F.linear(x, weight) if add is None else torch.addmm(add, x, weight.T)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.is_cuda:
            return F.rms_norm(x, weight.shape, weight, eps)
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight

    def angles(self, positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
        """bfloat16 cannot hold a position, so the angles are worked out in float32."""
        return Kernels().angles(positions, frequencies, gain).to(self.dtype)

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        cos, sin = angles[:, :1], angles[:, 1:]
        return torch.addcmul(x * torch.cat([cos, cos], -1), x.roll(x.shape[-1] // 2, -1), torch.cat([-sin, sin], -1))

    def convolve(self, x: Tensor, base: Tensor, delta: Tensor, slots: int, add: Tensor | None = None) -> Tensor:
        groups = delta.shape[2]
        rows = x.view(-1, slots, groups, x.shape[1] // groups)
        out = None if add is None else add.view_as(rows)
        for tap, (own, changes) in enumerate(zip(base.unbind(), delta.unbind(1), strict=True)):
            weights = own.view(groups, -1) + changes.reshape(-1, slots, groups, 1)
            earlier = F.pad(rows, (0, 0, 0, 0, tap, 0))[:, :slots] if tap else rows
            out = earlier * weights if out is None else torch.addcmul(out, earlier, weights)
        return cast(Tensor, out).view_as(x)
