"""The model families that run on our kernels.

A new family is a file and a row here. To be read from GGUF it also needs its layout in `target/checkpoint/`.
"""

from typing import NamedTuple

from target.checkpoint.config import Config
from target.models.architecture import Architecture
from target.models.deepseek_v3 import DeepSeekV3, DeepSeekV32
from target.models.deepseek_v4 import DeepSeekV4
from target.models.gemma4 import Gemma4
from target.models.glm import Glm
from target.models.glm5 import Glm5
from target.models.glm_gguf import Conversion
from target.models.granite import GraniteMoe
from target.models.llama import Llama
from target.models.qwen import Qwen2, Qwen3, Qwen3Moe
from target.models.qwen3_5 import Qwen35, Qwen35Moe


class Family(NamedTuple):
    """What the engine can do with one `model_type`."""

    architecture: type[Architecture]
    falls_back: bool = False  # whether a checkpoint with a feature that we lack runs in transformers instead
    conversion: type[Conversion] | None = None  # writes its safetensors as GGUF


FAMILIES = {
    "glm_moe_dsa": Family(Glm, conversion=Conversion),
    "glm5_next": Family(Glm5, falls_back=True),
    "deepseek_v4": Family(DeepSeekV4),
    "deepseek_v32": Family(DeepSeekV32, falls_back=True),
    "deepseek_v3": Family(DeepSeekV3, falls_back=True),
    "llama": Family(Llama),
    "qwen2": Family(Qwen2, falls_back=True),
    "qwen3": Family(Qwen3),
    "qwen3_moe": Family(Qwen3Moe, falls_back=True),
    "qwen3_5": Family(Qwen35, falls_back=True),
    "qwen3_5_moe": Family(Qwen35Moe, falls_back=True),
    "gemma4": Family(Gemma4, falls_back=True),
    "granitemoe": Family(GraniteMoe, falls_back=True),
}


def family_of(config: Config) -> Family | None:
    return FAMILIES.get(config.get("model_type", str, ""))
