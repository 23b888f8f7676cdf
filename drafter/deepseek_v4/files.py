"""Finds a V4 drafter's tensors, in a release or in llama.cpp's or ds4's GGUF file, and gives them a release's names.

ds4's layouts follow its source and descriptions, and no file that it wrote has been read.
"""

import re
from dataclasses import replace
from pathlib import Path

from target.checkpoint.config import Config
from target.checkpoint.deepseek_v4 import MIXES, NAMES, refuse_v4_1
from target.checkpoint.gguf import named
from target.checkpoint.hf import Checkpoint
from target.checkpoint.narrow import narrow
from target.checkpoint.shards import Header, read_shards
from target.checkpoint.weight import Weight
from target.models.load import open_checkpoint

# llama.cpp's tensors outside the layers, which belong to the first stage or the last.
FIRST = {
    "fc.weight": "main_proj.weight",
    "enc.output_norm.weight": "main_norm.weight",
    "token_embd.weight": "nextn.embed_tokens.weight",
    "output.weight": "nextn.shared_head_head.weight",
}
LAST = {
    "output_norm.weight": "norm.weight",
    "conf_proj.weight": "confidence_head.proj.weight",
    **{f"markov_w{n}.weight": f"markov_head.markov_w{n}.weight" for n in (1, 2)},
    **{f"output_hc_{mix}.weight": f"hc_head_{mix}.weight" for mix in MIXES},
}
NEXTN = {
    "nextn.enorm.weight": "enorm.weight",
    "nextn.hnorm.weight": "hnorm.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}


def holds_v4_layers(header: Header) -> bool:
    return any(name.endswith(".hc_attn_fn.weight") for name in header.weights)


def open_drafter(path: Path) -> Checkpoint:
    """Opens a drafter's files of any kind. Only V4's GGUF files need a reader of their own."""
    if path.is_file() and holds_v4_layers(header := read_shards(path)):
        return DrafterFile(path, header)
    return open_checkpoint(path)


def by_stage(stored: dict[str, Weight]) -> dict[str, Weight]:
    """Returns the tensors as `blk.STAGE.*`."""
    layers = {name: found for name in stored if (found := re.fullmatch(r"(?:blk|mtp)\.(\d+)\.(.+)", name))}
    numbers = sorted({int(found[1]) for found in layers.values()})
    staged = {f"blk.0.{ours}": stored[name] for name, ours in FIRST.items() if name in stored}
    staged |= {f"blk.{len(numbers) - 1}.{ours}": stored[name] for name, ours in LAST.items() if name in stored}
    for name, found in layers.items():
        stage, weight = f"blk.{numbers.index(int(found[1]))}", stored[name]
        if found[2] != "nextn.eh_proj.weight":
            staged[f"{stage}.{NEXTN.get(found[2], found[2])}"] = weight
        elif len(weight.shape) == 2:
            half = weight.shape[1] // 2
            staged |= {
                f"{stage}.{part}_proj.weight": narrow(weight, 1, range(n * half, (n + 1) * half))
                for n, part in enumerate("eh")
            }
    return staged


class DrafterFile(Checkpoint):
    """A GGUF file of a V4 drafter. Its config has a release's keys for DSpark, if it is one."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.metadata = path, Config(header.metadata, path)
        refuse_v4_1(self.metadata)
        self.weights = named(by_stage(header.weights), replace(NAMES, layers="mtp"))
        for name, weight in self.weights.items():
            if "confidence_head" in name and len(weight.shape) == 1:  # its one row may be stored as a vector
                self.weights[name] = replace(weight, shape=(1, *weight.shape))
        self.config = Config(self._dspark_keys() if "mtp.0.main_proj.weight" in self else {}, path)

    def _dspark_keys(self) -> dict[str, object]:
        if "dflash.block_size" in self.metadata:
            keys, noise = self.metadata.under("dflash."), self.metadata.size("tokenizer.ggml.mask_token_id", least=0)
            layers = [tap - 1 for tap in keys.items("target_layers", int)]
        else:
            keys = self.metadata.under("dspark.")
            noise, layers = keys.size("noise_token_id", least=0), keys.items("target_layer_ids", int)
        return {
            "dspark_block_size": keys.size("block_size"),
            "dspark_noise_token_id": noise,
            "dspark_target_layer_ids": layers,
        }

    @property
    def label(self) -> str:
        return self.path.stem
