"""The GGUF keys of the families with recurrent layers: Qwen3.5 and GLM-5.3-Flash."""

from dataclasses import replace
from typing import Any

from target.checkpoint.config import Config
from target.checkpoint.deepseek_v4 import activation_limit
from target.checkpoint.translations import any_glm, latent_layers, mtp_layers
from target.checkpoint.weight import DerivedWeight, Weight

# config.json's keys, and GGUF's
QWEN = {
    "max_position_embeddings": "context_length",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
QWEN_EXPERTS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
GLM = {
    "linear_num_heads": "attention.head_count",
    "linear_head_dim": "kda.head_dim",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "index_kpool": "attention.indexer.kpool",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
}


def restore_rates(stored: dict[str, Weight]) -> None:
    """A file holds -exp(A_log)."""
    for name, weight in stored.items():
        if name.endswith(".ssm_a"):
            stored[name] = DerivedWeight(
                *replace(weight, shape=(weight.rows * weight.shape[-1],)).fields, lambda values: (-values).log()
            )


def layer_types(recurrent: list[Any]) -> list[str]:
    return ["linear_attention" if recurs else "full_attention" for recurs in recurrent]


def any_qwen(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    restore_rates(stored)
    config: dict[str, Any] = {ours: keys.size(theirs) for ours, theirs in QWEN.items()} | mtp_layers(keys)
    keys.require("attention.value_length", config["head_dim"])
    if "attention.recurrent_layers" in keys:
        config["layer_types"] = layer_types(keys.get("attention.recurrent_layers", list)[: config["num_hidden_layers"]])
    return config | {
        "gguf": {"tiled": True},
        "full_attention_interval": keys.size("full_attention_interval", 4),
        "linear_value_head_dim": keys.size("ssm.inner_size") // config["linear_num_value_heads"],
        "partial_rotary_factor": keys.size("rope.dimension_count") / config["head_dim"],
    }


def qwen35(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    return any_qwen(keys, stored) | {"model_type": "qwen3_5", "intermediate_size": keys.size("feed_forward_length")}


def qwen35_moe(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    keys.require("expert_weights_scale", 0, 1)
    experts = {ours: keys.size(theirs) for ours, theirs in QWEN_EXPERTS.items()}
    return any_qwen(keys, stored) | experts | {"model_type": "qwen3_5_moe"}


def glm5(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """A recurrent layer has no key-value heads."""
    restore_rates(stored)
    keys.require("rope.dimension_count", 0)
    config = (
        any_glm(keys, rotates=False) | latent_layers(keys) | {ours: keys.size(theirs) for ours, theirs in GLM.items()}
    )
    depth = config["num_hidden_layers"]
    if "attention.indexer.types" in keys:
        config["indexer_types"] = [
            "full" if own else "shared" for own in keys.get("attention.indexer.types", list)[:depth]
        ]
    if rates := next((weight for name, weight in stored.items() if name.endswith(".ssm_a")), None):
        config["linear_num_heads"] = rates.shape[0]
    return config | {
        "model_type": "glm5_next",
        "layer_types": layer_types([not heads for heads in keys.items("attention.head_count_kv", int)[:depth]]),
        "linear_lower_bound": keys.get("kda.gate_lower_bound", float, 0.0),
        "index_kpool_always_select_tail": keys.get("attention.indexer.kpool_select_tail", bool, True),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
        "swiglu_limit": activation_limit(keys),
    }
