"""DeepSeek V4's tensors, in the release's names and in GGUF's, presented under those of transformers."""

import re
from typing import Any

from target.checkpoint.config import Config
from target.checkpoint.names import SPARSE, TOP, Names, rename, reverse
from target.checkpoint.weight import Weight

MIXES = "fn", "base", "scale"
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
INDEXER = "self_attn.compressor.indexer"
COMPRESSORS = [
    ("attn.compressor", "attn_compressor", "self_attn.compressor"),
    ("attn.indexer.compressor", "indexer_compressor", INDEXER),
]
PARTS = [
    ("wkv", "kv", "kv_proj"),
    ("wgate", "gate", "gate_proj"),
    ("norm", "norm", "kv_norm"),
    ("ape", "ape.weight", "position_bias"),
]
# A layer's tensors: as released, in GGUF, and here.
LAYER = [
    *((f"hc_{part}_{mix}", f"hc_{part}_{mix}.weight", f"{part}_hc.{mix}") for part in ("attn", "ffn") for mix in MIXES),
    *((f"hc_head_{mix}", f"hc_head_{mix}.weight", f"hc_head.{mix}") for mix in MIXES),
    ("attn_norm", "attn_norm", "input_layernorm"),
    ("ffn_norm", "ffn_norm", "post_attention_layernorm"),
    ("attn.wq_a", "attn_q_a", "self_attn.q_a_proj"),
    ("attn.q_norm", "attn_q_a_norm", "self_attn.q_a_norm"),
    ("attn.wq_b", "attn_q_b", "self_attn.q_b_proj"),
    ("attn.wkv", "attn_kv", "self_attn.kv_proj"),
    ("attn.kv_norm", "attn_kv_a_norm", "self_attn.kv_norm"),
    ("attn.attn_sink", "attn_sinks.weight", "self_attn.sinks"),
    ("attn.wo_a", "attn_output_a", "self_attn.o_a_proj"),
    ("attn.wo_b", "attn_output_b", "self_attn.o_b_proj"),
    *((f"{a}.{x}", f"{b}_{y}", f"{c}.{z}") for a, b, c in COMPRESSORS for x, y, z in PARTS),
    ("attn.indexer.wq_b", "indexer.attn_q_b", f"{INDEXER}.q_b_proj"),
    ("attn.indexer.weights_proj", "indexer.proj", f"{INDEXER}.scorer.weights_proj"),
    ("ffn.gate.tid2eid", "ffn_gate_tid2eid.weight", "mlp.gate.tid2eid"),
]
RELEASED = {
    "attn.norm": "self_attn.kv_norm",  # as transformers saves it
    **{released: ours for released, _, ours in LAYER},
    "ffn.gate": "mlp.gate",
    "ffn.gate.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn.shared_experts.{w}": f"mlp.shared_experts.{ours}" for w, ours in PROJECTIONS.items()},
}
RELEASED_TOP = {"embed": "model.embed_tokens", "head": "lm_head", "norm": "model.norm"} | {
    name: f"model.hc_head.{mix}" for mix in MIXES for name in (f"hc_head_{mix}", f"model.hc_head.hc_{mix}")
}
NAMES = Names(
    "model.layers",
    TOP | {f"output_hc_{mix}.weight": f"model.hc_head.{mix}" for mix in MIXES},
    {stored: ours for _, stored, ours in LAYER} | SPARSE,
)
ROOTED = 4  # the value of `expert_gating_func` for sqrt(softplus)
# config.json's keys, and GGUF's
SIZES = {
    "max_position_embeddings": "context_length",
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
FP8 = re.compile(r"(?<!compressor)(?<!indexer)\.(q_a|kv|o_a|o_b|main|e|h)_proj|q_b_proj|shared_experts")


def has_v4_tensors(config: Config) -> bool:
    return "hc_mult" in config and "o_groups" in config


def refuse_v4_1(config: Config) -> None:
    named = str([config.values.get(key) for key in ("model_type", "architectures", "general.architecture")])
    if re.search("deepseek_?v?4_?1", named, re.IGNORECASE):
        raise config.error("this is DeepSeek V4.1, which is another architecture than V4, and is not supported.")


def from_release(name: str) -> str:
    """A scale takes the name that other FP8 checkpoints give it. A name that is transformers' already stays."""
    if not (found := re.fullmatch(r"(?:model\.)?(layers|mtp)\.(\d+)\.(.+)", name)):
        return RELEASED_TOP.get(name) or (
            ours if (ours := rename(short := name.removeprefix("model."), RELEASED_TOP)) != short else name
        )
    if expert := re.fullmatch(r"ffn\.experts\.(\d+)\.(.+)", part := found[3]):
        part = f"mlp.experts.{expert[1]}.{rename(expert[2], PROJECTIONS)}"
    part = re.sub(r"(?<=_proj)\.scale$", ".weight_scale_inv", rename(part, RELEASED))
    return f"{'mtp' if found[1] == 'mtp' else 'model.layers'}.{found[2]}.{part}"


def to_release(name: str) -> str:
    name = name.replace(".weight_scale_inv", ".scale")
    if not (found := re.fullmatch(r"(?:model\.)?(layers|mtp)\.(\d+)\.(.+)", name)):
        return rename(name, {ours: theirs for theirs, ours in reversed(RELEASED_TOP.items())})
    if expert := re.fullmatch(r"mlp\.experts\.(\d+)\.(.+)", found[3]):
        return f"{found[1]}.{found[2]}.ffn.experts.{expert[1]}.{rename(expert[2], reverse(PROJECTIONS))}"
    return f"{found[1]}.{found[2]}.{rename(found[3], reverse(RELEASED))}"


def released_kind(name: str, config: Config) -> str | None:
    """Returns the type that a release has for this tensor, or None if it is the config's usual float."""
    if name.endswith((*MIXES, "position_bias", "sinks", "correction_bias", "tid2eid")):
        return "i64" if name.endswith("tid2eid") else "f32"
    if "quantization_config" not in config:
        return None
    if ".experts." in name:
        return "mxfp4" if config.values.get("expert_dtype") == "fp4" else "fp8"
    return "fp8" if FP8.search(name) else None


def one_limit(keys: Config, key: str, default: list[float] | None = None) -> float:
    limits = [keys.get(key, float)] if isinstance(keys.values.get(key), float) else keys.items(key, float, default)
    if len(set(limits)) != 1:
        raise keys.error(f"'{keys.prefix}{key}' differs between layers, which is not supported.")
    return limits[0]


def activation_limit(keys: Config) -> float:
    limit = one_limit(keys, "swiglu_clamp_exp")
    if one_limit(keys, "swiglu_clamp_shexp", [limit]) != limit:
        raise keys.error("its shared and routed experts have different limits, which is not supported.")
    return limit


def translated(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """A file may declare an MTP layer that it does not hold, so `block_count` is the target's own."""
    if "blk.0.attn_norm.weight" not in stored and any(".nextn." in name for name in stored):
        raise keys.error("this is a drafter, not a target. Give it as drafter.path, with drafter=mtp.")
    keys.require("expert_gating_func", ROOTED)
    return {ours: keys.size(theirs) for ours, theirs in SIZES.items()} | {
        "model_type": "deepseek_v4",
        "rope_theta": keys.get("rope.freq_base", float, 10000.0),
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base", float),
        "compress_ratios": keys.items("attention.compress_ratios", int),
        "num_hash_layers": keys.size("hash_layer_count", least=0),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
        "n_shared_experts": keys.size("expert_shared_count", 1, least=0),
        "routed_scaling_factor": keys.get("expert_weights_scale", float),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, True),
        "swiglu_limit": activation_limit(keys),
    }
