"""Hands a model its weights, in the form that its kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from target.kernels.reference import Kernels, Matrix


@dataclass(frozen=True)
class Loader:
    tensors: Mapping[str, Tensor]
    kernels: Kernels
    quant: str = "none"
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def vector(self, name: str) -> Tensor:
        return self[name].to(self.kernels.dtype)

    def table(self, name: str) -> Tensor:
        """Rows to look up. They are never quantized, as a step reads only a few."""
        table = self[f"{name}.weight"]
        return table if table.dtype == torch.bfloat16 else table.to(self.kernels.dtype)

    def joined(self, *names: str) -> Tensor:
        """The named matrices' rows end to end, so that one product serves them all."""
        parts = [self[f"{name}.weight"] for name in names]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def matrix(self, *names: str) -> Matrix:
        return self.pack(self.joined(*names))

    def bias(self, *names: str) -> Tensor | None:
        return torch.cat([self.vector(f"{name}.bias") for name in names]) if f"{names[0]}.bias" in self else None

    def pack(self, weight: Tensor) -> Matrix:
        return self.kernels.pack(weight, self.quant)
