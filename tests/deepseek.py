"""DeepSeek V4's golden cases, and its real layers with random weights.

python -m tests.deepseek FILE writes a slice of Flash in ds4's 2-bit types, which llama.cpp reads too.
"""

import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from spec.selftest.v4_slice import SLICE, V4Slice
from target.checkpoint.deepseek_v4 import NAMES, SIZES
from tests.files import Packed, write_gguf
from tests.support import shared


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


class WrittenSlice(V4Slice):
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


def stacked(name, weights):
    shape = (len(weights), *weights[0].shape) if "_exps" in name else weights[0].shape
    return Packed(weights[0].kind.upper(), shape, lambda: np.stack([weight.bytes for weight in weights]))


if __name__ == "__main__":
    WrittenSlice(SLICE).write(Path(sys.argv[1]))
