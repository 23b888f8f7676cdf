"""Sizes from a model's path or hub id, through its config or its GGUF header."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from drafter.target_view import SIZE_KEYS
from experiments.forecast.configs import from_config
from experiments.forecast.sizes import Cached, Recurrence, Sizes, last_cut, merged
from target.base.files import read_json
from target.checkpoint.config import Config
from target.checkpoint.hub_ids import hub_id
from target.checkpoint.remote import locate_headers, optional_file
from target.checkpoint.shards import read_shards
from target.checkpoint.weight import Weight

V4_BLOCK = 5
KDA = "ssm_conv1d_v.weight"  # which marks a layer of Kimi Delta Attention
UNREAD = "attn_k", "attn_v"  # by a layer that shares another's cache, though a file may have them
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


def recurrence_in(keys: Config, tensors: Mapping[str, Weight]) -> Recurrence:
    """A convolution has a row of taps for each channel. A delta rule logs those, a strength and its decays."""
    taps = [weight for name, weight in tensors.items() if re.fullmatch(r"ssm_conv1d\w*\.weight", name)]
    channels, history = sum(each.rows for each in taps), sum(each.rows * (each.shape[-1] - 1) for each in taps)
    gates = sum(math.prod(tensors[name].shape) for name in ("ssm_a", "ssm_dt.bias") if name in tensors)
    if KDA in tensors:
        return Recurrence(tensors[KDA].rows * keys.size("kda.head_dim"), history, channels + gates)
    if "ssm_out.weight" not in tensors:
        return Recurrence()
    matrices = tensors["ssm_out.weight"].shape[-1] * keys.size("ssm.state_size", 0, least=0)
    return Recurrence(matrices) if "ssm_in.weight" in tensors else Recurrence(matrices, history, channels + gates)


def cached_in(keys: Config, layer: int, tensors: Mapping[str, Weight], shared: bool) -> Iterator[Cached]:
    """Yields the rows that a layer reads. A recurrent one, or one that is only an MLP, has none."""
    attends = shared or any(name.startswith(("attn_k", "attn_qkv")) for name in tensors)
    if not attends or KDA in tensors or ("ssm_out.weight" in tensors and "attn_output.weight" not in tensors):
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
        yield Cached(values, 2 * heads * dim, window if slides else math.inf, shared=shared)
    if any(name.startswith("indexer") for name in tensors):
        index_heads, index_dim = (keys.size(f"attention.indexer.{key}") for key in ("head_count", "key_length"))
        yield Cached(index_dim, index_heads * index_dim, stride=ratio or keys.size("attention.indexer.kpool", 1))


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
    caching = len(layers) - keys.size("attention.shared_kv_layers", 0, least=0)
    named = [
        (name, weight)
        for layer, tensors in enumerate(layers)
        for name, weight in tensors.items()
        if "tid2eid" not in name and not (layer >= caching and name.startswith(UNREAD))
    ]
    named += [item for item in weights.items() if item[0].startswith("per_layer_model_proj")]
    rows = [[*cached_in(keys, layer, tensors, layer >= caching)] for layer, tensors in enumerate(layers)]
    own_tables = count_and_bits([weight for name, weight in weights.items() if name.startswith("per_layer_token")])
    shape = dict(zip(SIZE_KEYS, (keys.size("embedding_length"), len(layers), head.rows), strict=True))
    sizes = Sizes(
        keys.size("embedding_length"),
        head.rows,
        tuple(any("_exps" in name for name in tensors) for tensors in layers),
        *count_and_bits([head, *(weight for name, weight in named if "_exps" not in name)]),
        count_and_bits([head])[1],
        count_and_bits([table])[1] if table and table is not head else 0,
        *count_and_bits([weight for name, weight in named if "_exps" in name]),
        cached=merged(row for own in rows for row in own),
        recurrence=Recurrence.of(recurrence_in(keys, tensors) for tensors in layers),
        layer_tables=own_tables[0],
        layer_table_bits=own_tables[1],
        last_cut=last_cut(rows),
        config=Config(metadata | shape, path),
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
