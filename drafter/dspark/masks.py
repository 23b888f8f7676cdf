"""Each layer's attention mask, from a drafter's config.json or GGUF keys."""

from dataclasses import replace

from drafter.dspark.config import AttentionMask
from drafter.dspark.keys import sections_of, warn
from target.checkpoint.config import Config

QWEN_FULL_LAYERS = 28  # transformers' default for `max_window_layers`


def json_masks(name: str, config: Config, keys: Config) -> tuple[AttentionMask, ...]:
    """Returns the masks of a drafter in the named format. `keys` are those that were gathered from its `config`."""
    slides = sliding_layers(keys)
    window = read_window(config, keys) if any(slides) else None
    if name == "speculators" and any(slides) and "sliding_window_non_causal" not in keys and "is_causal" not in keys:
        warn(config, "'sliding_window_non_causal' is missing, and vLLM may take it for true. This takes it for false.")
    causal, trailing = not keys.get("sliding_window_non_causal", bool, False), name != "speculators"
    symmetric = trailing and window is not None and window < keys.size("block_size")
    masks = tuple(AttentionMask(window, causal, trailing, symmetric) if slid else AttentionMask() for slid in slides)
    if "is_causal" not in keys:
        return masks
    stated = tuple(replace(mask, causal=keys.get("is_causal", bool)) for mask in masks)
    if stated != masks and (name in ("speculators", "DeepSpec") or "sliding_window_non_causal" in keys):
        warn(
            config,
            "'is_causal' or 'causal' sets every layer's mask, as in vLLM. It overrules 'sliding_window_non_causal', "
            "and the speculators and DeepSpec trainers do not read it.",
        )
    return stated


def sliding_layers(keys: Config) -> list[bool]:
    depth = keys.size("num_hidden_layers")
    if "layer_types" in keys:
        return keys.flags("layer_types", "sliding_attention", "full_attention", depth)
    if not (keys.get("use_sliding_window", bool, False) and "sliding_window" in keys):
        return [False] * depth
    slides = [layer >= keys.size("max_window_layers", QWEN_FULL_LAYERS, least=0) for layer in range(depth)]
    warn(
        keys,
        "'use_sliding_window' comes with no 'layer_types'. As in transformers, only the layers from "
        f"'max_window_layers' on slide, which is {sum(slides)} of {depth}.",
    )
    return slides


def read_window(config: Config, keys: Config) -> int | None:
    """Qwen's config classes drop `sliding_window` unless `use_sliding_window` is set. Readers of the JSON keep it."""
    if keys.get("use_sliding_window", bool, False):
        return keys.size("sliding_window")
    qwen = config.section("transformer_layer_config").get("model_type", str, "qwen3").startswith("qwen")
    kept = "sliding_window" in keys and (not qwen or any("swa_window_size" in part for part in sections_of(config)))
    warn(
        config,
        "'layer_types' has sliding layers, but 'use_sliding_window' is not true, and other programs differ on that. "
        f"Here they have {'a' if kept else 'no'} window. Set it, with 'sliding_window', if they were trained with one.",
    )
    return keys.size("sliding_window") if kept else None


def gguf_masks(metadata: Config, depth: int) -> tuple[AttentionMask, ...]:
    """Follows llama.cpp: one key makes every layer causal, and a window ends at each slot.

    Files that our first release wrote have neither that key nor `general.type`, and have speculators' masks.
    """
    keys = metadata.under("dflash.")
    window = keys.size("attention.sliding_window", 0, least=0)
    slides = keys.items("attention.sliding_window_pattern", bool, [True] * depth, depth) if window else [False] * depth
    if "attention.causal" not in keys and "general.type" not in metadata:
        return tuple(AttentionMask(window, causal=True) if slid else AttentionMask() for slid in slides)
    if any(slides) and "attention.causal" not in keys:
        warn(
            metadata,
            "'dflash.attention.causal' is missing, so its sliding layers are not causal, as in llama.cpp. "
            "If they were trained so, set drafter.sliding_window_non_causal=false.",
        )
    causal = keys.get("attention.causal", bool, False)
    return tuple(AttentionMask(window, causal, True) if slid else AttentionMask(causal=causal) for slid in slides)
