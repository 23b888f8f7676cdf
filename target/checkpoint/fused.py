"""Projections that a file keeps in one matrix, presented apart, under the names that models know."""

from collections.abc import Mapping
from itertools import accumulate

from target.checkpoint.narrow import narrow
from target.checkpoint.weight import Weight

# The projections whose rows lie end to end in each. A GGUF file may keep a dense gate in its `up` matrix.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkv": ("in_proj_qk", "in_proj_v"),
    "in_proj_qkvz": ("in_proj_qk", "in_proj_v", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "conv1d": ("conv1d_qk", "conv1d_v"),
}


def unfuse(weights: dict[str, Weight], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Splits each weight or bias that is just as large as the parts that `shapes` wants and the file lacks."""
    for name, weight in list(weights.items()):
        stem, _, ending = name.rpartition(".")
        parent, _, module = stem.rpartition(".")
        parts = [f"{parent}.{part}.{ending}" for part in FUSED.get(module, ())]
        if not parts or any(part not in shapes or (part in weights and part != name) for part in parts):
            continue
        if weight.shape == (sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:]):
            del weights[name]
            for part, stop in zip(parts, accumulate(shapes[part][0] for part in parts), strict=True):
                weights[part] = narrow(weight, 0, range(stop - shapes[part][0], stop))
