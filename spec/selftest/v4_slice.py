"""A few layers of DeepSeek V4 Flash in ds4's 2-bit types, with random weights."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spec.loading.options import presets
from spec.selftest.random_model import RandomCheckpoint
from target.checkpoint.config import Config
from target.checkpoint.synthetic import random_weight
from target.checkpoint.weight import Weight
from target.models.deepseek_v4 import DeepSeekV4

FLASH = presets()["deepseek_v4_flash"].config
SLICE = {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1, "n_routed_experts": 64}
SLICE |= {"dspark_target_layer_ids": [1, 2, 3]}


def ds4_kind(name: str) -> str:
    if ".experts." in name:
        return "q2_k" if "down" in name else "iq2_xxs"
    small = "compressor" in name or name.endswith(("fn", "mlp.gate.weight", "embed_tokens.weight"))
    return "f16" if small else "q8_0"


class V4Slice(RandomCheckpoint):
    """Experts of one shape have the same bytes, which loading copies. With `drafter`, it has one DSpark stage."""

    architecture: DeepSeekV4

    def __init__(self, changes: dict[str, Any], drafter: bool = False, header_only: bool = False) -> None:
        self.path, self.config, self.header_only = Path("slice"), Config(FLASH | changes, Path("slice")), header_only
        self.architecture = v4 = DeepSeekV4(self.config)
        taps, rank = (self.config.values[f"dspark_{key}"] for key in ("target_layer_ids", "markov_rank"))
        shapes = v4.shapes() | (v4.dspark_shapes(1, len(taps), rank) if drafter else {})
        self.distinct, self.made = v4.depth, cache(random_weight)
        self.weights = {name: self._random(name, shape, seed) for seed, (name, shape) in enumerate(shapes.items())}

    def _random(self, name: str, shape: tuple[int, ...], seed: int) -> Weight:
        rng, experts = np.random.default_rng(seed), self.config.size("n_routed_experts")
        if name.endswith("tid2eid"):
            table = rng.random((shape[0], experts)).argsort()[:, : shape[1]]
            return Weight.of(torch.from_numpy(table.astype(np.int32)))
        if len(shape) == 1 or name.endswith("position_bias"):
            return Weight.of(
                torch.ones(shape) if "norm" in name else torch.from_numpy(rng.normal(0, 0.05, shape)).float()
            )
        return self.made(ds4_kind(name), shape, 0 if ".experts." in name else seed, self.header_only)
