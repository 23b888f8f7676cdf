"""The config.json of each drafter format: DeepSpec, speculators, z-lab and SpecForge; and GGUF's keys."""

import re
from dataclasses import replace
from typing import Any

from drafter.dspark.config import AttentionMask, DSparkConfig
from target.checkpoint.config import Config
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint
from target.models.gqa import Heads
from target.models.rotary import rope_settings

FORMAT_VERSION = 1  # of the `spec` section, which only drafters trained here have
# Drafters that go by the same name, and are built on other layers.
OTHER_BACKBONES = re.compile(r"(Gemma|Glm|Lfm|Ling|Deepseek).*(DSpark|DFlash)", re.IGNORECASE)
# Keys that change the arithmetic and bring no tensor of their own, with the values that change nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["is_neox_style", "rope_is_neox_style"], (True,)),
    **dict.fromkeys(["logit_scale", "output_multiplier", "partial_rotary_factor"], (1,)),
    **dict.fromkeys(["embedding_scale", "input_embedding_scale", "attention_value_scale"], (1,)),
    **dict.fromkeys(["final_logit_softcapping", "attn_logit_softcapping"], (0,)),
    **dict.fromkeys(["use_swa", "attention_sink_bias"], (False,)),
}


def read_config(checkpoint: Checkpoint) -> DSparkConfig:
    if isinstance(checkpoint, GgufCheckpoint) and checkpoint.layout == "dflash":
        return dflash_gguf(checkpoint)
    return read_json_config(checkpoint.config)


def read_json_config(config: Config) -> DSparkConfig:
    """Reads a config.json of any format. `architectures` does not tell the formats apart, so their own keys do."""
    check_backbone(config)
    if "speculators_model_type" in config:
        return speculators(config)
    if "dflash_config" in config:
        return z_lab(config)
    if "target_layer_ids" in config:
        return deepspec(config)
    raise config.error("this is not a DSpark or DFlash drafter. Give one in a format that docs/drafters.md lists.")


def check_backbone(config: Config) -> None:
    named = [name for name in config.items("architectures", str, []) if OTHER_BACKBONES.match(name)]
    if "dspark_block_size" in config:
        named.append("DeepSeek-V4's built-in drafter (dspark_block_size)")
    drafts = any(key in config for key in ("speculators_model_type", "dflash_config", "target_layer_ids"))
    if drafts and "kv_lora_rank" in config.section("transformer_layer_config").values | config.values:
        named.append("a drafter with latent attention (kv_lora_rank)")
    if named:
        raise config.error(f"{named[0]} has another backbone, which is not supported. Use one with Qwen3-style layers.")


def dflash_gguf(checkpoint: GgufCheckpoint) -> DSparkConfig:
    """Reads a `dflash` GGUF file's config, with the heads that its tensors show.

    Sliding layers come from speculators' files, so they get that format's attention mask.
    """
    keys, backbone, shapes = checkpoint.metadata.under("dflash."), checkpoint.config, checkpoint.weights
    for key, neutral in NEUTRAL.items():
        keys.require(key, *neutral)
    for key, plain in (("attention.value_scale", 1), ("hidden_activation", "silu"), ("hyper_connection.count", 0)):
        keys.require(key, plain)
    keys.require("attention.scale")
    markov, confidence = shapes.get("markov_head.markov_w1.weight"), shapes.get("confidence_head.proj.weight")
    if confidence and len(confidence.shape) == 1:  # llama.cpp's tools drop an axis of length 1
        shapes["confidence_head.proj.weight"] = replace(confidence, shape=(1, *confidence.shape))
    top = {
        "block_size": keys.size("block_size"),
        "mask_token_id": checkpoint.metadata.size("tokenizer.ggml.mask_token_id", least=0),
        "markov_rank": markov.shape[-1] if markov else 0,
        "draft_vocab_size": shapes["d2t"].shape[0] if "d2t" in shapes else None,
        "enable_confidence_head": confidence is not None,
        "confidence_head_with_markov": confidence is not None and confidence.shape[-1] > backbone.size("hidden_size"),
    }
    anchor_first = markov is not None and keys.get("sample_from_anchor", bool, True)
    config = assemble(
        "GGUF", Config(top, keys.path), backbone, keys.items("target_layers", int), anchor_first, AttentionMask()
    )
    window, depth = keys.size("attention.sliding_window", 0, least=0), len(config.masks)
    slides = keys.items("attention.sliding_window_pattern", bool, [True] * depth, depth) if window else [False] * depth
    masks = (
        AttentionMask(window if sliding else None, keys.get("attention.causal", bool, sliding)) for sliding in slides
    )
    return replace(config, masks=tuple(masks), mapping="ids")


def deepspec(config: Config) -> DSparkConfig:
    config.require("model_type", "qwen3")
    taps = [layer + 1 for layer in config.items("target_layer_ids", int)]
    return assemble(
        "DeepSpec", config, config, taps, anchor_first=True, sliding=AttentionMask(causal=True, trailing=True)
    )


def z_lab(config: Config) -> DSparkConfig:
    config.require("model_type", "qwen3")
    merged = Config(config.values | config.section("dflash_config").values, config.path)
    merged.require("projector_type", "dspark")
    if "target_layer_ids" in merged:
        layers = merged.items("target_layer_ids", int)
    else:
        count, depth = config.size("num_hidden_layers"), config.size("num_target_layers")
        layers = [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)] if count > 1 else [depth // 2]
    sliding = AttentionMask(causal=merged.get("causal", bool, True), trailing=True)
    specforge = "projector_type" in merged  # its DSpark shares this format, and predicts from the anchor's slot
    name = "SpecForge" if specforge else "z-lab"
    return assemble(name, merged, merged, [layer + 1 for layer in layers], anchor_first=specforge, sliding=sliding)


def speculators(config: Config) -> DSparkConfig:
    config.require("speculators_model_type", "dspark", "dflash")
    config.section("spec").require("format_version", FORMAT_VERSION)
    if config.get("speculators_model_type", str) == "dspark":
        defaults = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}
        config = Config(defaults | config.values, config.path)
    return assemble(
        "speculators",
        config,
        config.section("transformer_layer_config"),
        config.items("aux_hidden_state_layer_ids", int),
        anchor_first=config.get("sample_from_anchor", bool, False),  # files from before the key are all fill-in
        sliding=AttentionMask(causal=not config.get("sliding_window_non_causal", bool, False)),
    )


def assemble(
    name: str, top: Config, backbone: Config, taps: list[int], anchor_first: bool, sliding: AttentionMask
) -> DSparkConfig:
    rope = rope_settings(backbone)
    rope.require("rope_type", "default")
    backbone.require("hidden_act", "silu")
    for section in (top, backbone, rope):
        for key, neutral in NEUTRAL.items():
            section.require(key, *neutral)
    top.require("markov_head_type", "vanilla", "gated", "rnn")
    if not taps or min(taps) < 0:
        raise top.error(
            f"the target layers give taps {taps}, but a drafter needs one or more, from 0 up. Correct them."
        )
    vocab, rank = backbone.size("vocab_size"), top.size("markov_rank", 0, least=0)
    config = DSparkConfig(
        format=name,
        heads=Heads.read(backbone, normed=True),
        width=backbone.size("intermediate_size"),
        masks=read_masks(backbone, sliding),
        eps=backbone.get("rms_norm_eps", float),
        theta=rope.get("rope_theta", float),
        context=backbone.size("max_position_embeddings"),
        vocab=vocab,
        draft_vocab=top.size("draft_vocab_size", vocab),
        taps=tuple(taps),
        target_depth=top.size("num_target_layers") if "num_target_layers" in top else None,
        slots=top.size("block_size", least=1 if anchor_first else 2),
        anchor_first=anchor_first,
        mask_token=top.size("mask_token_id", least=0),
        markov=top.get("markov_head_type", str, "vanilla") if rank else None,
        rank=rank,
        confidence=top.get("enable_confidence_head", bool, False),
        confidence_with_markov=bool(rank) and top.get("confidence_head_with_markov", bool, False),
    )
    if config.mask_token >= vocab or config.draft_vocab > vocab:
        raise top.error(f"'mask_token_id' or 'draft_vocab_size' lies beyond the vocabulary of {vocab}. Correct it.")
    return config


def read_masks(config: Config, sliding: AttentionMask) -> tuple[AttentionMask, ...]:
    depth = config.size("num_hidden_layers")
    if "layer_types" not in config:
        return (AttentionMask(),) * depth
    window = config.size("sliding_window") if config.get("use_sliding_window", bool, False) else None
    windowed = AttentionMask(window, sliding.causal, sliding.trailing)
    kinds = config.flags("layer_types", "sliding_attention", "full_attention", depth)
    return tuple(windowed if slides else AttentionMask() for slides in kinds)


def as_speculators(
    config: DSparkConfig, target: str, architectures: list[str], training: dict[str, Any]
) -> dict[str, Any]:
    """Returns the config.json of a drafter trained here, whose layers are all alike."""
    heads, mask = config.heads, config.masks[0]
    method = {
        "proposal_type": "greedy",
        "speculative_tokens": config.block,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [method],
            "verifier": {"name_or_path": target, "architectures": architectures},
        },
        "dtype": "bfloat16",
        "aux_hidden_state_layer_ids": list(config.taps),
        "num_target_layers": config.target_depth,
        "block_size": config.slots,
        "sample_from_anchor": config.anchor_first,
        "sliding_window_non_causal": not mask.causal,
        "mask_token_id": config.mask_token,
        "draft_vocab_size": config.draft_vocab,
        "markov_rank": config.rank,
        "markov_head_type": config.markov or "vanilla",
        "enable_confidence_head": config.confidence,
        "confidence_head_with_markov": config.confidence_with_markov,
        "transformer_layer_config": {
            "model_type": "qwen3",
            "vocab_size": config.vocab,
            "hidden_size": config.hidden,
            "intermediate_size": config.width,
            "num_hidden_layers": len(config.masks),
            "num_attention_heads": heads.queries,
            "num_key_value_heads": heads.keys,
            "head_dim": heads.dim,
            "hidden_act": "silu",
            "attention_bias": heads.biased,
            "rms_norm_eps": config.eps,
            "max_position_embeddings": config.context,
            "rope_parameters": {"rope_type": "default", "rope_theta": config.theta},
            "layer_types": ["sliding_attention" if mask.window else "full_attention"] * len(config.masks),
            "use_sliding_window": mask.window is not None,
            "sliding_window": mask.window,
        },
        "spec": {"format_version": FORMAT_VERSION, "training": training},
    }
