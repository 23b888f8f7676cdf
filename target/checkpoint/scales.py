"""The `.scale` tensors of a GGUF file, which multiply a matrix, or each expert of a stack. NVFP4 files have them."""

import mmap
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.kinds import QUANTIZED
from target.checkpoint.weight import File, Weight
from target.kernels.matrix import NATIVE


@dataclass(frozen=True, eq=False)
class ScaledWeight(Weight):
    """A weight whose values are multiplied as they are decoded, by one factor or by one for each matrix of a stack."""

    factors: tuple[float, ...] = (1.0,)

    def unbind(self) -> list[Weight]:
        factors = np.resize(self.factors, self.shape[0]).tolist()
        return [scaled(matrix, [factor]) for matrix, factor in zip(super().unbind(), factors, strict=True)]

    def read_rows(self, ids: np.ndarray) -> Tensor:
        factors = torch.tensor(self.factors)[ids * len(self.factors) // self.rows]
        return super().read_rows(ids).float() * factors[:, None]


def scaled(weight: Weight, factors: list[float]) -> ScaledWeight:
    return ScaledWeight(weight.source, weight.offset, weight.kind, weight.shape, factors=tuple(factors))


class Expanded(File):
    """A scaled weight's values in float32, which are worked out on first use."""

    def __init__(self, weight: ScaledWeight) -> None:
        assert isinstance(weight.source, File)
        super().__init__(weight.source.path)
        self.weight = weight

    @cached_property
    def memory(self) -> mmap.mmap:
        memory = mmap.mmap(-1, replace(self.weight, kind="f32").size)
        for piece in self.weight.pieces():
            memory.write(piece.numpy().data)
        self.weight.release()
        return memory


def with_scales(stored: dict[str, Weight], metadata: Config) -> dict[str, Weight]:
    """Folds each scale into its weight. An `.input_scale` is for 4-bit activations, which are never used here."""
    weights = dict(stored)
    for name, weight in stored.items():
        stem = name.removesuffix(".weight")
        weights.pop(f"{stem}.input_scale", None)
        if not (scale := weights.pop(f"{stem}.scale", None)):
            continue
        counts = (1, weight.shape[0]) if "_exps" in name and len(weight.shape) == 3 else (1,)
        if scale.shape not in [(count,) for count in counts] or not (factors := scale.read().float()).isfinite().all():
            raise metadata.error(f"{stem}.scale should be one finite number for each matrix. Fetch the file again.")
        if (factors != 1).any():
            product = scaled(weight, factors.tolist())
            decoded = weight.kind in QUANTIZED - NATIVE  # a tuned kernel would read the bytes, and miss the factors
            weights[name] = product if decoded else Weight(Expanded(product), 0, "f32", weight.shape)
    return weights
