"""The GGUF keys of Gemma 4. Those that end in `_swa` describe its sliding layers."""

from typing import Any

from target.checkpoint.config import Config
from target.checkpoint.translations import rope_of
from target.checkpoint.weight import Weight

EXPERTS = {
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


def by_layer(keys: Config, key: str, depth: int) -> list[int]:
    return keys.items(key, int, count=depth) if isinstance(keys.values.get(key), list) else [keys.size(key)] * depth


def one_of(keys: Config, key: str, values: list[int], default: int) -> int:
    if len({*values}) > 1:
        raise keys.error(f"'{keys.prefix}{key}' differs between layers of one kind, which is not supported.")
    return values[0] if values else default


def translated(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """`rope_freqs` stops the global layers' slow pairs, by dividing their frequencies by 1e30."""
    depth, shared = keys.size("block_count", most=1 << 10), keys.size("attention.shared_kv_layers", 0, least=0)
    slides = [bool(flag) for flag in keys.get("attention.sliding_window_pattern", list)]
    if len(slides) != depth:
        raise keys.error(f"'{keys.prefix}attention.sliding_window_pattern' should list {depth} layers. Correct it.")
    counts, widths = (by_layer(keys, key, depth) for key in ("attention.head_count_kv", "feed_forward_length"))
    sliding, whole = (
        one_of(
            keys, "attention.head_count_kv", [n for n, slide in zip(counts, slides, strict=True) if slide == kind], 1
        )
        for kind in (True, False)
    )
    dim, whole_dim = keys.size("attention.key_length_swa"), keys.size("attention.key_length")
    for ending, size in (("_swa", dim), ("", whole_dim)):
        keys.require(f"attention.value_length{ending}", size)
        keys.require(f"rope.dimension_count{ending}", size)
    own = {"head_dim": whole_dim, "num_key_value_heads": whole}
    experts = {ours: keys.size(theirs) for ours, theirs in EXPERTS.items()} if keys.values.get("expert_count") else {}
    ropes = {
        "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", float, 1e4)},
        "full_attention": rope_of(keys, stored),
    }
    return experts | {
        "model_type": "gemma4",
        "gguf": {},
        "max_position_embeddings": keys.size("context_length"),
        "layer_types": ["sliding_attention" if slide else "full_attention" for slide in slides],
        "per_layer_config": {str(layer): own for layer, slide in enumerate(slides) if not slide},
        "num_key_value_heads": sliding,
        "head_dim": dim,
        "rope_parameters": ropes,
        "sliding_window": keys.size("attention.sliding_window"),
        "attention_k_eq_v": False in slides and f"blk.{slides.index(False)}.attn_v.weight" not in stored,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
        "enable_moe_block": bool(experts),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0),
    }
