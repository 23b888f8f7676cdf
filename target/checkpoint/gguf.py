"""A GGUF file, presented as the Hugging Face folder that it was made from: the same config keys and tensor names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from target.checkpoint import deepseek_v4, gemma4, hybrids
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.checkpoint.names import EXPERTS, NAMES, Names
from target.checkpoint.nested import plain_shapes
from target.checkpoint.scales import with_scales
from target.checkpoint.shard_names import SHARD
from target.checkpoint.shards import read_shards
from target.checkpoint.translations import common, deepseek_v3, glm, granite_moe, llama, port, qwen2, qwen3, qwen3_moe
from target.checkpoint.weight import Weight

IN_TRANSFORMERS = "Other language models run in transformers, which needs their safetensors in place of GGUF."


class GgufCheckpoint(Checkpoint):
    """A GGUF model. Its config's `gguf` section says where the file's matrices differ from the original's."""

    def __init__(self, path: Path) -> None:
        metadata, stored = read_shards(path)
        self.path, self.metadata = path, Config(metadata, path)
        deepseek_v4.refuse_v4_1(self.metadata)
        if "mtp.0.attn_norm.weight" in stored or "dflash.hyper_connection.count" in self.metadata:
            raise self.metadata.error("this is a drafter for DeepSeek V4. Give it as drafter.path, beside that target.")
        self.metadata.require("general.architecture", *NAMES, remedy=IN_TRANSFORMERS)
        self.layout = self.metadata.get("general.architecture", str)
        self.names, keys = NAMES[self.layout], self.metadata.under(f"{self.layout}.")
        translate = TRANSLATIONS[self.layout]
        if is_v4(self.metadata):
            self.names, translate = deepseek_v4.NAMES, deepseek_v4.translated
            keys = replace(keys, values={"rope.scaling.type": "yarn"} | keys.values)  # which ds4 takes for granted
        self.config = Config(common(keys, stored, self.metadata) | translate(keys, stored), path)
        if self.config.values["rope_parameters"].get("rope_type") != "yarn":
            stored.pop("rope_freqs.weight", None)  # which the config now holds
        self.weights = plain_shapes(named(with_scales(stored, self.metadata, self.names.layer), self.names))
        if "kv_lora_rank" in self.config:
            self.weights |= named(optional_tensors(stored), self.names)

    @property
    def label(self) -> str:
        return match[1] if (match := SHARD.fullmatch(self.path.name)) else self.path.stem

    def stored_name(self, name: str) -> str:
        return self.names.to_gguf(name)


def is_v4(metadata: Config) -> bool:
    """The ds4 port's GLM has the same architecture name, and one stream."""
    return (
        metadata.values.get("general.architecture") == "deepseek4"
        and metadata.values.get("deepseek4.hyper_connection.count") != 1
    )


def named(stored: dict[str, Weight], names: Names) -> dict[str, Weight]:
    """Returns the tensors under Hugging Face's names, with each expert apart."""
    weights: dict[str, Weight] = {}
    for name, weight in stored.items():
        layer, _, part = name.removeprefix("blk.").partition(".")
        if part in EXPERTS and len(weight.shape) == 3:
            prefix = f"{names.layers}.{layer}.mlp.experts"
            weights |= {f"{prefix}.{n}.{EXPERTS[part]}": expert for n, expert in enumerate(weight.unbind())}
        else:
            weights[names.from_gguf(name)] = weight
    return weights


def optional_tensors(stored: dict[str, Weight]) -> dict[str, Weight]:
    """Returns what llama.cpp uses where a file of GLM or DeepSeek V3 has no router's bias, or no MTP's final norm."""
    found = {}
    for name, weight in stored.items():
        if name.endswith(".ffn_gate_inp.weight"):
            found[name.replace("ffn_gate_inp.weight", "exp_probs_b.bias")] = Weight.of(torch.zeros(weight.shape[0]))
        elif name.endswith(".nextn.eh_proj.weight") and "output_norm.weight" in stored:
            found[name.replace("eh_proj", "shared_head_norm")] = stored["output_norm.weight"]
    return {name: weight for name, weight in found.items() if name not in stored}


# By `general.architecture`.
TRANSLATIONS: dict[str, Callable[[Config, dict[str, Weight]], dict[str, Any]]] = {
    "glm-dsa": glm,
    "deepseek4": port,
    "deepseek2": deepseek_v3,
    "deepseek32": partial(deepseek_v3, indexed=True),
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3_moe,
    "qwen35": hybrids.qwen35,
    "qwen35moe": hybrids.qwen35_moe,
    "glm5-next": hybrids.glm5,
    "glm5next": hybrids.glm5,
    "gemma4": gemma4.translated,
    "granitemoe": granite_moe,
    "dflash": qwen3,
    "eagle3": llama,
}
