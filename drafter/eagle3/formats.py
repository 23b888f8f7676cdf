"""The config.json of each EAGLE-3 format: the original, SpecForge, speculators and DeepSpec; and GGUF's keys."""

import sys
from collections.abc import Container
from dataclasses import replace
from typing import Any

from drafter.constants import LONGEST_BLOCK
from drafter.dspark.formats import FORMAT_KEYS, FORMAT_VERSION, check_depth, common_fields
from drafter.dspark.keys import first_of, gather, listed_taps, warn
from drafter.dspark.masks import read_window, sliding_layers
from drafter.eagle3.config import Eagle3Config
from target.checkpoint.config import Config
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint

USUAL_BLOCK, USUAL_THETA = 3, 10_000.0
SWITCHES = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
HEAD_NORMS = {"llama": False, "qwen3": True}  # by the layers' type
TAPS = "eagle_aux_hidden_state_layer_ids"
OLD_LAYER, FIRST_LAYER = "midlayer.", "layers.0."


def is_eagle3(config: Config) -> bool:
    """This is asked before DSpark's keys are, as DeepSpec gives both kinds `target_layer_ids`."""
    if "speculators_model_type" in config:
        return "eagle" in config.get("speculators_model_type", str)
    named = any("eagle" in name.lower() for name in config.items("architectures", str, []))
    flat = ("draft_vocab_size" in config or "eagle_config" in config) and not any(key in config for key in FORMAT_KEYS)
    return named or "ttt_length" in config or (flat and "block_size" not in config)


def holds_eagle3(checkpoint: Checkpoint) -> bool:
    if isinstance(checkpoint, GgufCheckpoint):
        return checkpoint.layout == "eagle3"
    return is_eagle3(checkpoint.config) or any(
        f"{layer}hidden_norm.weight" in checkpoint for layer in (OLD_LAYER, FIRST_LAYER)
    )


def read_config(checkpoint: Checkpoint, target_depth: int) -> Eagle3Config:
    """Also gives the first layer's tensors the names that most formats have."""
    if isinstance(checkpoint, GgufCheckpoint):
        return from_gguf(checkpoint)
    for name in [name for name in checkpoint.weights if name.startswith(OLD_LAYER)]:
        checkpoint.weights[FIRST_LAYER + name.removeprefix(OLD_LAYER)] = checkpoint.weights.pop(name)
    return read_json_config(checkpoint.config, target_depth, checkpoint)


def read_json_config(config: Config, target_depth: int, tensors: Container[str] = ()) -> Eagle3Config:
    config.require("speculators_model_type", "eagle3")
    config.section("spec").require("format_version", FORMAT_VERSION)
    layers = config.section("transformer_layer_config") if "speculators_model_type" in config else config
    check_backbone(config, layers)
    keys, normed = gather(config, *SWITCHES), HEAD_NORMS[layers.get("model_type", str, "llama")]
    if "speculators_model_type" in config:
        name, taps = "speculators", listed_taps(config, TAPS)
        methods = config.section("speculators_config").items("proposal_methods", dict, [])
        block = Config(methods[0] if methods else {}, config.path).size("speculative_tokens", USUAL_BLOCK)
        if "norm_before_residual" not in keys:
            warn(config, "'norm_before_residual' is missing, and vLLM takes it for true. This takes it for false.")
    elif "ttt_length" in config and "target_layer_ids" in config:
        name, taps, block = "DeepSpec", listed_taps(config, "target_layer_ids"), config.size("ttt_length")
        keys.values["num_hidden_layers"] = config.size("draft_num_hidden_layers", keys.size("num_hidden_layers"))
    else:
        name, taps, block = "SpecForge" if "eagle_config" in config else "original", flat_taps(config), USUAL_BLOCK
        normed = f"{FIRST_LAYER}self_attn.q_norm.weight" in tensors
        if keys.get("norm_output", bool, False):
            warn(
                config,
                "'norm_output' is followed, as in vLLM. If SpecForge trained this, try drafter.norm_output=false.",
            )
    check_depth(keys)
    slides = sliding_layers(keys)
    window = read_window(config, keys) if any(slides) else None
    windows = tuple(window if slid else None for slid in slides)
    return assemble(name, keys, taps or [2, target_depth // 2, target_depth - 3], normed, windows, block)


def check_backbone(config: Config, layers: Config) -> None:
    name = next(iter(config.items("architectures", str, [])), "This EAGLE drafter")
    if "kv_lora_rank" in layers or "deepseek" in name.lower():
        raise config.error(f"{name} has latent attention, which is not supported. Use one with Llama or Qwen3 layers.")
    if "peagle" in name.lower() or ("eagle" in name.lower() and "eagle3" not in name.lower() and name.isidentifier()):
        raise config.error(f"{name} is not EAGLE-3, and is not supported. Give a drafter that docs/drafters.md lists.")
    layers.require("model_type", *HEAD_NORMS)
    layers.require("mlp_bias", False)


def flat_taps(config: Config) -> list[int] | None:
    """SpecForge's nested key counts layers, and the top-level key that vLLM reads counts taps."""
    nested = [layer + 1 for layer in config.section("eagle_config").items(TAPS, int, [])]
    found = {f"eagle_config.{TAPS}": nested, TAPS: config.items(TAPS, int, [])}
    taps: list[int] | None = first_of(config, {key: taps for key, taps in found.items() if taps})
    return taps


def from_gguf(checkpoint: GgufCheckpoint) -> Eagle3Config:
    own, backbone = checkpoint.metadata.under("eagle3."), checkpoint.config
    own.require("block_count", 1)
    own.require("logit_scale", 1)
    top = {key: own.get(key, bool, False) for key in SWITCHES[:2]} | {
        "target_hidden_size": own.size("target_hidden_size", backbone.size("hidden_size")),
        "draft_vocab_size": checkpoint.weights["d2t"].shape[0] if "d2t" in checkpoint else None,
    }
    keys, taps = Config(backbone.values | top, own.path), own.items("target_layers", int)
    return replace(assemble("GGUF", keys, taps, False, (None,), USUAL_BLOCK), mapping="ids")


def assemble(
    name: str, keys: Config, taps: list[int], normed: bool, windows: tuple[int | None, ...], block: int
) -> Eagle3Config:
    """A config's `max_position_embeddings` is no limit, as many keep the 2,048 of their training."""
    switches: dict[str, Any] = {key: keys.get(key, bool, False) for key in SWITCHES}
    if switches["fc_norm"] and switches["norm_before_fc"]:
        raise keys.error("'fc_norm' and 'norm_before_fc' exclude each other. Correct one.")
    if not any("rope_theta" in part for part in (keys, keys.section("rope_parameters"), keys.section("rope_scaling"))):
        keys = Config(keys.values | {"rope_theta": USUAL_THETA}, keys.path)
    fields = common_fields(name, keys, taps, normed) | switches
    fields["context"] = sys.maxsize
    return Eagle3Config(
        **fields,
        windows=windows,
        usual_block=min(block, LONGEST_BLOCK),
        tap_width=keys.size("target_hidden_size", keys.size("hidden_size")),
    )
