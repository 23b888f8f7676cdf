"""Hands a model its weights, in the form that its kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from target.checkpoint.scales import ScaledWeight
from target.checkpoint.weight import Weight, read
from target.kernels.matrix import TO_BF16, Matrix, Repack, Stack
from target.kernels.ops import Kernels


@dataclass(frozen=True)
class Loader:
    """A checkpoint's tensors under a name prefix, which `loader / name` extends."""

    tensors: Mapping[str, Weight | Tensor]
    kernels: Kernels
    quant: str = "none"
    repack: Repack = True  # whether matrices may be copied into a faster layout
    prefix: str = ""
    keeps_floats: bool = False  # whether inputs stay in float32 on their way through bfloat16 weights
    hosts_embedding: bool = False  # whether a GPU reads the tokens' embeddings from the host's memory

    def __truediv__(self, name: str | int) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return read(self.tensors[self.prefix + name])

    @property
    def unrounded(self) -> "Loader":
        """A loader that adds no rounding, for the small matrices that make choices, such as routers."""
        return replace(self, quant="none", keeps_floats=True)

    def weight(self, name: str) -> Weight | Tensor:
        return self.tensors[f"{self.prefix}{name}.weight"]

    def vector(self, name: str) -> Tensor:
        return self.kernels.put(self[name].to(self.kernels.dtype))

    def bias(self, *names: str) -> Tensor | None:
        return torch.cat([self.vector(f"{name}.bias") for name in names]) if f"{names[0]}.bias" in self else None

    def table(self, name: str) -> Matrix:
        """Loads a lookup table. It keeps its stored form, as a step reads only a few rows."""
        weight = self.weight(name)  # only products apply a matrix's factor
        table = self.kernels.join([[weight.read() if isinstance(weight, ScaledWeight) else weight]], "none", False)
        return self.kernels.hosted(table) if self.hosts_embedding and name.endswith("embed_tokens") else table

    def matrix(self, *names: str) -> Matrix:
        """Loads the named matrices with their rows end to end, so that one product serves them all."""
        return self.join(*([self.weight(name)] for name in names))

    def join(self, *stacks: Stack) -> Matrix:
        matrix = self.kernels.join(stacks, self.quant, self.repack)
        return tuple(
            replace(part, rounding=0) if self.keeps_floats and part.rounding == TO_BF16 else part for part in matrix
        )
