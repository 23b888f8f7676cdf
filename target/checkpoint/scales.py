"""The `.scale` tensors of a GGUF file, which multiply a matrix, or each expert of a stack. NVFP4 files have them."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.weight import Weight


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
    return ScaledWeight(*weight.fields, factors=tuple(factors))


def without_factor(weight: Weight | Tensor) -> tuple[Weight | Tensor, float]:
    """Returns a matrix as it is stored, and the factor that its products need."""
    if not isinstance(weight, ScaledWeight):
        return weight, 1.0
    return Weight(*weight.fields), weight.factors[0]


def with_scales(stored: dict[str, Weight], metadata: Config, own: Container[str] = ()) -> dict[str, Weight]:
    """Folds each scale into its weight, but for those that a layer has as its `own` tensors.

    An `.input_scale` is for 4-bit activations, which are never used here.
    """
    weights = dict(stored)
    for name, weight in stored.items():
        stem = name.removesuffix(".weight")
        weights.pop(f"{stem}.input_scale", None)
        if f"{stem.rpartition('.')[2]}.scale" in own or not (scale := weights.pop(f"{stem}.scale", None)):
            continue
        counts = (1, weight.shape[0]) if "_exps" in name and len(weight.shape) == 3 else (1,)
        if scale.shape not in [(count,) for count in counts] or not (factors := scale.read().float()).isfinite().all():
            raise metadata.error(f"{stem}.scale should be one finite number for each matrix. Fetch the file again.")
        if (factors != 1).any():
            weights[name] = scaled(weight, factors.tolist())
    return weights
