"""A checkpoint that is known only by its config, so that its memory can be planned before a download."""

import re

from target.checkpoint.config import Config
from target.checkpoint.deepseek_v4 import has_v4_tensors, released_kind
from target.checkpoint.hf import Checkpoint, Shapes, check_quantization
from target.checkpoint.weight import File, Weight

KINDS = {"float32": "f32", "float16": "f16"}
# What FP8 releases quantize.
SCALED = re.compile(r"\.(self_attn|linear_attn|mlp)\.(?!.*(conv1d|in_proj_[ab])).*(?<!gate)(?<!weights_proj)\.weight")


class Outline(Checkpoint):
    """Tensors of these shapes, in the types that the config declares. None can be read."""

    def __init__(self, config: Config, shapes: Shapes) -> None:
        check_quantization(config)
        self.path, self.config, self.weights = config.path.parent, config, {}
        kind = KINDS.get(config.get("dtype", str, config.get("torch_dtype", str, "")), "bf16")
        tile = config.section("quantization_config").items("weight_block_size", int, [128, 128], count=2)
        source, fp8 = File(config.path), "quantization_config" in config and min(tile) > 0
        v4 = has_v4_tensors(config)
        for name, shape in shapes.items():
            kda = f"{name.rsplit('.', 2)[0]}.A_log" in shapes and ".self_attn." in name  # which stays in floats
            own = released_kind(name, config) if v4 else "fp8" if fp8 and SCALED.search(name) and not kda else None
            if own != "fp8":
                self.weights[name] = Weight(source, 0, own or kind, shape)
            elif fp8 and len(shape) == 2:
                scales = Weight(source, 0, "e8m0" if v4 else "f32", (-(-shape[0] // tile[0]), -(-shape[1] // tile[1])))
                self.weights[name] = Weight(source, 0, "fp8", shape, scales, (tile[0], tile[1]))
            else:
                self.weights[name] = Weight(source, 0, kind, shape)
