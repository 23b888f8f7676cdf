"""DeepSeek V4's golden cases, and its real layers with random weights.

python -m tests.deepseek FILE writes a slice of Flash in ds4's 2-bit types, which llama.cpp reads too.
"""

import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from spec.loading.options import presets
from target.checkpoint.config import Config
from target.checkpoint.deepseek_v4 import NAMES, SIZES
from target.checkpoint.hf import Checkpoint
from target.checkpoint.synthetic import random_weight
from target.checkpoint.weight import Weight
from target.models.deepseek_v4 import DeepSeekV4
from tests.files import Packed, write_gguf
from tests.support import shared

FLASH = presets()["deepseek_v4_flash"].config
SLICE = {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1, "n_routed_experts": 64}
SLICE |= {"dspark_target_layer_ids": [1, 2, 3]}


def tiny_v4(name="hf"):
    return shared(f"golden/v4-tiny/{name}")


@functools.cache
def golden():
    return json.loads(tiny_v4("expected.json").read_text()), load_file(tiny_v4("expected.safetensors"))


def copy_of(folder, *overlays, **config):
    """A writable copy of the tiny release. With the overlay `mtp` it is the preview."""
    folder.mkdir()
    for file in (file for name in ("hf", *overlays) for file in tiny_v4(name).iterdir()):
        shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def ds4_kind(name):
    if ".experts." in name:
        return "q2_k" if "down" in name else "iq2_xxs"
    small = "compressor" in name or name.endswith(("fn", "mlp.gate.weight", "embed_tokens.weight"))
    return "f16" if small else "q8_0"


class V4Slice(Checkpoint):
    """Random weights in ds4's 2-bit types. Experts of one shape have the same bytes, which loading copies."""

    def __init__(self, changes, drafter=False):
        self.path, self.config = Path("slice"), Config(FLASH | changes, Path("slice"))
        self.architecture = v4 = DeepSeekV4(self.config)
        taps, rank = (self.config.values[f"dspark_{key}"] for key in ("target_layer_ids", "markov_rank"))
        shapes = v4.shapes() | (v4.dspark_shapes(1, len(taps), rank) if drafter else {})
        self.weights = {name: self._random(name, shape, seed) for seed, (name, shape) in enumerate(shapes.items())}

    def _random(self, name, shape, seed):
        rng, experts = np.random.default_rng(seed), self.architecture.experts.routed
        if name.endswith("tid2eid"):
            return Weight.of(
                torch.from_numpy(rng.random((shape[0], experts)).argsort()[:, : shape[1]].astype(np.int32))
            )
        if len(shape) == 1 or name.endswith("position_bias"):
            return Weight.of(
                torch.ones(shape) if "norm" in name else torch.from_numpy(rng.normal(0, 0.05, shape)).float()
            )
        return like(ds4_kind(name), shape) if ".experts." in name else random_weight(ds4_kind(name), shape, seed)

    def write(self, path):
        values, stacks = self.config.values, {}
        for name, weight in self.weights.items():
            stacks.setdefault(NAMES.to_gguf(name), []).append(weight)
        keys = {f".{theirs}": values[ours] for ours, theirs in SIZES.items()} | {
            **{".block_count": (depth := values["num_hidden_layers"]), ".embedding_length": values["hidden_size"]},
            **{".attention.head_count": values["num_attention_heads"], ".attention.head_count_kv": 1},
            **{".attention.value_length": values["head_dim"], ".attention.layer_norm_rms_epsilon": 1e-6},
            **{".attention.compress_ratios": values["compress_ratios"], ".attention.compress_rope_freq_base": 160000.0},
            **{".rope.freq_base": 1e4, ".rope.scaling.type": "yarn", ".rope.scaling.factor": 16.0},
            **{".rope.scaling.original_context_length": 65536, ".hyper_connection.epsilon": 1e-6},
            **{".expert_gating_func": 4, ".expert_shared_count": 1, ".expert_weights_scale": 1.5},
            **{".expert_weights_norm": True, ".swiglu_clamp_exp": [10.0] * depth, ".vocab_size": values["vocab_size"]},
            **{".hash_layer_count": values["num_hash_layers"], "tokenizer.ggml.model": "none"},
        }
        return write_gguf(path, "deepseek4", keys, {name: stacked(name, own) for name, own in stacks.items()})


like = functools.cache(random_weight)


def stacked(name, weights):
    shape = (len(weights), *weights[0].shape) if "_exps" in name else weights[0].shape
    return Packed(weights[0].kind.upper(), shape, lambda: np.stack([weight.bytes for weight in weights]))


if __name__ == "__main__":
    V4Slice(SLICE).write(Path(sys.argv[1]))
