"""Projections that a file keeps in one matrix, presented apart, under the names that models know."""

from collections.abc import Mapping
from dataclasses import replace

from target.checkpoint.weight import Weight

# The projections whose rows lie end to end in each. A GGUF file may keep a dense gate in its `up` matrix.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("gate_proj", "up_proj"),
}


def unfuse(weights: dict[str, Weight], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Splits each weight or bias that is just as large as the parts that `shapes` wants and the file lacks."""
    for name, weight in list(weights.items()):
        stem, _, ending = name.rpartition(".")
        parent, _, module = stem.rpartition(".")
        parts = [f"{parent}.{part}.{ending}" for part in FUSED.get(module, ())]
        if (
            not parts
            or weight.scales
            or any(part not in shapes or (part in weights and part != name) for part in parts)
        ):
            continue
        if weight.shape == (sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:]):
            offset = weights.pop(name).offset
            for part in parts:
                weights[part] = replace(weight, offset=offset, shape=shapes[part])
                offset += weights[part].size
