"""Sizes from a model's path or hub id, through its config or its GGUF header."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from experiments.forecast.configs import from_config
from experiments.forecast.sizes import Cached, Sizes, merged
from target.base.files import read_json
from target.checkpoint.config import Config
from target.checkpoint.hub import hub_id
from target.checkpoint.remote import locate_headers, optional_file
from target.checkpoint.shards import read_shards
from target.checkpoint.weight import Weight
from target.models.footprint import FLOAT

V4_BLOCK = 5
MODELOPT = "hf_quant_config.json"  # where ModelOpt's older releases describe their quantization


def read_sizes(path: str, setting: str, stored: bool = True) -> Sizes:
    """Unless `stored`, a config's quantization is left unread."""
    if (file := locate_headers(path, setting)).suffix.lower() != ".json":
        return from_gguf(file)
    values = read_json(file)
    if "modelopt" in str(values.get("quantization_config", "modelopt")) and "config_groups" not in str(values):
        beside = optional_file(repo, MODELOPT) if (repo := hub_id(path)) else file.with_name(MODELOPT)
        if beside and beside.exists():
            values["quantization_config"] = Config(read_json(beside), beside).get("quantization", dict)
    return from_config(Config(values, file), stored)


def by_layer(keys: Config, key: str, layer: int, default: int | None = None) -> int:
    """Returns a size that a hybrid model may list for each layer."""
    if isinstance(listed := keys.values.get(key), list):
        return int(listed[layer]) if layer < len(listed) and isinstance(listed[layer], int) else 0
    return keys.size(key, default, least=0)


def cached_in(keys: Config, layer: int, tensors: Mapping[str, Weight]) -> Iterator[Cached]:
    """Yields the rows that a layer keeps. A recurrent one, or one that is only an MLP, has none."""
    attends = any(name.startswith(("attn_k", "attn_qkv")) for name in tensors)
    if not attends or ("ssm_out.weight" in tensors and "attn_output.weight" not in tensors):
        return
    heads = by_layer(keys, "attention.head_count", layer) or 1
    dim = keys.size("attention.key_length", max(keys.size("embedding_length") // heads, 1))
    seen, window = (
        keys.size(f"attention.{key}", 0, least=0) or math.inf for key in ("indexer.top_k", "sliding_window")
    )
    ratio = by_layer(keys, "attention.compress_ratios", layer, 0)
    if "attention.compress_ratios" in keys:
        yield Cached(dim, 2 * heads * dim, window)
        yield from [Cached(dim, 2 * heads * dim, seen=seen if ratio == 4 else math.inf, stride=ratio)] * bool(ratio)
    elif "attention.kv_lora_rank" in keys:
        yield Cached(dim, heads * (dim + keys.size("attention.kv_lora_rank")), seen=seen)
    else:
        pattern = keys.values.get("attention.sliding_window_pattern")
        slides = isinstance(pattern, list) and any(pattern[layer : layer + 1])
        dim = keys.size("attention.key_length_swa", dim) if slides else dim
        values = 2 * dim * by_layer(keys, "attention.head_count_kv", layer, heads)
        yield Cached(values, 2 * heads * dim, window if slides else math.inf)
    if any(name.startswith("indexer") for name in tensors):
        index_heads, index_dim = (keys.size(f"attention.indexer.{key}") for key in ("head_count", "key_length"))
        yield Cached(index_dim, index_heads * index_dim, stride=ratio or 1)


def count_and_bits(weights: list[Weight]) -> tuple[int, float]:
    count = sum(math.prod(weight.shape) for weight in weights)
    return count, 8 * sum(weight.size for weight in weights) / max(count, 1)


def from_gguf(path: Path) -> Sizes:
    metadata, weights = read_shards(path, whole=False)
    keys = Config(metadata, path).under(Config(metadata, path).get("general.architecture", str) + ".")
    blocks: dict[int, dict[str, Weight]] = {}
    for name, weight in weights.items():
        if at := re.match(r"blk\.(\d+)\.(.*)", name):
            blocks.setdefault(int(at[1]), {})[at[2]] = weight
    layers = [tensors for _, tensors in sorted(blocks.items()) if not any("nextn" in name for name in tensors)]
    table = weights.get("token_embd.weight")
    if (head := weights.get("output.weight") or table) is None or not layers:
        raise keys.error("it has no output head or no layers, so it is not a language model. Give a target's file.")
    named = [(name, weight) for tensors in layers for name, weight in tensors.items() if "tid2eid" not in name]
    recurrent = sum(tensors["ssm_out.weight"].shape[-1] for tensors in layers if "ssm_out.weight" in tensors)
    sizes = Sizes(
        keys.size("embedding_length"),
        head.rows,
        tuple(any("_exps" in name for name in tensors) for tensors in layers),
        *count_and_bits([head, *(weight for name, weight in named if "_exps" not in name)]),
        count_and_bits([head])[1],
        count_and_bits([table])[1] if table and table is not head else 0,
        *count_and_bits([weight for name, weight in named if "_exps" in name]),
        cached=merged(row for layer, tensors in enumerate(layers) for row in cached_in(keys, layer, tensors)),
        state=FLOAT * recurrent * keys.size("ssm.state_size", 0, least=0),
        drafter="mtp" if len(layers) < len(blocks) else None,
    )
    # DeepSeek V4's drafters are in files of their own, and its ratios go on with one for each of their layers.
    stages = len(keys.get("attention.compress_ratios", list, [])) - len(layers)
    if not sizes.routed:
        return replace(sizes, expert_bits=Sizes.expert_bits)
    if stages == 1:
        sizes = replace(sizes, drafter="mtp")
    elif stages > 1:
        sizes = replace(sizes, drafter="dspark", drafter_depth=stages, block=V4_BLOCK)
    experts, top_k = keys.size("expert_count"), keys.size("expert_used_count")
    return replace(sizes, experts=experts, top_k=min(top_k, experts))
