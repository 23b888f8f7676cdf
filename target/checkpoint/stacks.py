"""Experts that a safetensors file keeps in one stack, presented one by one, under the names that models know."""

import re
from dataclasses import replace

from target.checkpoint.weight import Weight

# Granite's names as published, and every mixture's as transformers holds them. Each maps to the projections in it.
STACKS = {
    "block_sparse_moe.input_linear.weight": ("gate_proj", "up_proj"),
    "block_sparse_moe.output_linear.weight": ("down_proj",),
    **{f"{block}.experts.gate_up_proj": ("gate_proj", "up_proj") for block in ("mlp", "block_sparse_moe")},
    **{f"{block}.experts.down_proj": ("down_proj",) for block in ("mlp", "block_sparse_moe")},
}
ROUTERS = "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"
MOST_EXPERTS = 1 << 12  # a larger stack is left whole, and so is reported as a tensor that no model reads


def unstacked(weights: dict[str, Weight]) -> dict[str, Weight]:
    found = {}
    for name, weight in weights.items():
        layer, part = match.groups() if (match := re.fullmatch(r"(model\.layers\.\d+)\.(.+)", name)) else ("", "")
        projections = STACKS.get(part, ())
        if part in ROUTERS:
            found[f"{layer}.mlp.gate.weight"] = weight
        elif projections and divides(weight, len(projections)):
            experts, rows, inputs = weight.shape
            matrices = iter(
                replace(weight, shape=(experts * len(projections), rows // len(projections), inputs)).unbind()
            )
            found |= {
                f"{layer}.mlp.experts.{n}.{p}.weight": next(matrices) for n in range(experts) for p in projections
            }
        else:
            found[name] = weight
    return found


def divides(weight: Weight, parts: int) -> bool:
    return len(weight.shape) == 3 and 0 < weight.shape[0] <= MOST_EXPERTS and weight.shape[1] % parts == 0
