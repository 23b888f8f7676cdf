"""The config.json of each drafter format: DeepSpec, speculators, z-lab and SpecForge; and GGUF's keys.

DeepSpec's and z-lab's `target_layer_ids` are one less than the taps. DeepSpec is anchor-first, speculators fills in,
and z-lab and GGUF fill in unless there is a Markov head. A `block_size` of B gives B drafts anchor-first, and B - 1
fill-in.

z-lab's drafters for Gemma 4 state its soft cap, but not that its embeddings are multiplied by the square root of the
hidden size. A drafter with Gemma's vocabulary and a soft cap gets that scale, as in z-lab's patch for vLLM, unless it
gives `input_embedding_scale`. Programs differ on this, so the doctor tries both.
"""

import re
from dataclasses import replace
from typing import Any

from drafter.constants import MOST_SHORTLIST
from drafter.dspark.config import AttentionMask, DSparkConfig
from drafter.dspark.keys import NEUTRAL, SPELLINGS, gather, listed_taps, sections_of, warn
from drafter.dspark.masks import gguf_masks, json_masks
from target.base.constants import MOST_LAYERS
from target.checkpoint.config import Config
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint
from target.layers.gqa import Heads
from target.layers.rotary import context_of, read_rotary, rope_settings

FORMAT_VERSION = 1  # of the `spec` section, which only drafters trained here have
# Drafters that go by the same name, and are built on other layers.
OTHER_BACKBONES = re.compile(
    r"(?=.*(DSpark|DFlash|DSpine))"
    r"(?=.*(Gemma|Glm|Lfm|Ling|Deepseek|V41|Cohere|Laguna|K3|MuseSpark|Mistral|MiniMax|Ernie))"
    r"|.*(XPress|LiLiCorr)",
    re.IGNORECASE,
)
DFLASH2_KEYS = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
GEMMA_VOCAB = 262144
SCALE_KEYS = "input_embedding_scale", "output_multiplier", "final_logit_softcapping"  # z-lab's names
GGUF_SCALE_KEYS = "embedding_scale", "logit_scale", "final_logit_softcapping"
SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dspark": {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True},
    "dflash2": dict(zip(DFLASH2_KEYS, (2, 16, 256, 16), strict=True)) | {"sliding_window_non_causal": True},
}
FORMAT_KEYS = "speculators_model_type", "dflash_config", "target_layer_ids"  # any of which marks a drafter


def read_config(checkpoint: Checkpoint) -> DSparkConfig:
    if isinstance(checkpoint, GgufCheckpoint) and checkpoint.layout == "dflash":
        return dflash_gguf(checkpoint)
    own = checkpoint.config.section("spec")
    own.require("format_version", FORMAT_VERSION)
    return replace(read_json_config(checkpoint.config), own_head=own.get("head", dict, {}))


def is_z_lab(config: Config) -> bool:
    named = {"DFlashDraftModel", "DFlash2DraftModel"} & {*config.items("architectures", str, [])}
    return "dflash_config" in config or bool(named)


def read_json_config(config: Config) -> DSparkConfig:
    """Reads a config.json of any format. `architectures` does not tell the formats apart, so their own keys do."""
    check_backbone(config)
    if "speculators_model_type" in config:
        return speculators(config)
    if is_z_lab(config):
        return z_lab(config)
    if "target_layer_ids" in config:
        return deepspec(config)
    raise config.error(
        "this is not a DSpark, DFlash or EAGLE-3 drafter. Give one in a format that docs/drafters.md lists, "
        "or add drafter=model if it is a small language model."
    )


def check_backbone(config: Config) -> None:
    named = [name for name in config.items("architectures", str, []) if OTHER_BACKBONES.match(name)]
    if "dspark_block_size" in config:
        named.append("DeepSeek-V4's built-in drafter (dspark_block_size)")
    drafts = any(key in config for key in FORMAT_KEYS)
    if drafts and "kv_lora_rank" in config.section("transformer_layer_config").values | config.values:
        named.append("a drafter with latent attention (kv_lora_rank)")
    if named:
        raise config.error(f"{named[0]} has another backbone, which is not supported. Use one with Qwen3-style layers.")


def dflash_gguf(checkpoint: GgufCheckpoint) -> DSparkConfig:
    """Reads a `dflash` GGUF file's config, with the heads that its tensors show."""
    keys, backbone, shapes = checkpoint.metadata.under("dflash."), checkpoint.config, checkpoint.weights
    depth, dim = backbone.size("num_hidden_layers"), backbone.size("head_dim")
    check_depth(backbone)
    neutral = NEUTRAL | {
        **dict.fromkeys(["attention.scale", "attention.kv_lora_rank"], ()),
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], (dim,)),
        "attention.value_scale": (1,),
        "attention.rope_pattern": (1, [1] * depth),
        "rope.dimension_sections": ([0] * 4, [dim // 2, 0, 0, 0]),
        "hidden_activation": ("silu",),
    }
    markov, confidence = shapes.get("markov_head.markov_w1.weight"), shapes.get("confidence_head.proj.weight")
    names = {} if markov else dict(zip((*GGUF_SCALE_KEYS, *DFLASH2_KEYS), (*SCALE_KEYS, *DFLASH2_KEYS), strict=True))
    for key in (key for key in neutral if key not in names):
        keys.require(key, *neutral[key])
    if confidence and len(confidence.shape) == 1:  # llama.cpp's tools drop an axis of length 1
        shapes["confidence_head.proj.weight"] = replace(confidence, shape=(1, *confidence.shape))
    if keys.get("has_confidence_head", bool, bool(confidence)) != bool(confidence):
        warn(keys, "'dflash.has_confidence_head' disagrees with the tensors. This follows the tensors.")
    top = {ours: keys.values.get(theirs) for theirs, ours in names.items()} | {
        "block_size": keys.size("block_size"),
        "mask_token_id": checkpoint.metadata.size("tokenizer.ggml.mask_token_id", least=0),
        "markov_rank": markov.shape[-1] if markov else 0,
        "draft_vocab_size": shapes["d2t"].shape[0] if "d2t" in shapes else None,
        "enable_confidence_head": confidence is not None,
        "confidence_head_with_markov": confidence is not None and confidence.shape[-1] > backbone.size("hidden_size"),
    }
    anchor_first = keys.get("sample_from_anchor", bool, markov is not None)
    if anchor_first and not markov:
        warn(keys, "'dflash.sample_from_anchor' is followed here. llama.cpp reads it only beside a Markov head.")
    masks, taps = gguf_masks(checkpoint.metadata, depth), keys.items("target_layers", int)
    return replace(assemble("GGUF", Config(backbone.values | top, keys.path), taps, anchor_first, masks), mapping="ids")


def deepspec(config: Config) -> DSparkConfig:
    config.require("model_type", "qwen3")
    return from_json("DeepSpec", config, gather(config), listed_taps(config, "target_layer_ids"), anchor_first=True)


def z_lab(config: Config) -> DSparkConfig:
    config.require("model_type", "qwen3")
    sections = sections_of(config)
    markov = any(section.values.get(key) for section in sections for key in SPELLINGS["markov_rank"])
    keys = gather(config, *(() if markov else (*DFLASH2_KEYS, *SCALE_KEYS)))
    if (taps := listed_taps(config, "target_layer_ids")) is None:
        count, depth = check_depth(keys), keys.size("num_target_layers")
        layers = [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)] if count > 1 else [depth // 2]
        taps = [layer + 1 for layer in layers]
    # SpecForge's DSpark shares this format, and predicts from the anchor's slot.
    specforge = "projector_type" in keys or keys.size("markov_rank", 0, least=0) > 0
    return from_json("SpecForge" if specforge else "z-lab", config, keys, taps, anchor_first=specforge)


def speculators(config: Config) -> DSparkConfig:
    config.require("speculators_model_type", "dspark", "dflash", "dflash2")
    defaults = SPECULATORS_DEFAULTS.get(config.get("speculators_model_type", str), {})
    keys = Config(defaults | gather(config, *(key for key in DFLASH2_KEYS if key in defaults)).values, config.path)
    taps = listed_taps(config, "aux_hidden_state_layer_ids")
    # Files from before `sample_from_anchor` are all fill-in.
    found = from_json("speculators", config, keys, taps or config.items("aux_hidden_state_layer_ids", int), False)
    for method in config.section("speculators_config").items("proposal_methods", dict, []):
        if (drafts := Config(method, config.path).size("speculative_tokens", 0, least=0)) > found.block:
            warn(
                config, f"'speculative_tokens' is {drafts}, but a block has {found.block}. Check 'sample_from_anchor'."
            )
    return found


def check_depth(keys: Config) -> int:
    if (depth := keys.size("num_hidden_layers")) > MOST_LAYERS:
        raise keys.error(f"'num_hidden_layers' is {depth}, past a drafter's limit of {MOST_LAYERS:,}. Correct it.")
    return depth


def from_json(name: str, config: Config, keys: Config, taps: list[int] | None, anchor_first: bool) -> DSparkConfig:
    """`anchor_first` is the format's layout, for a config that states none."""
    check_depth(keys)
    keys.require("projector_type", "dspark")
    by_layer = keys.section("rope_parameters")
    if "sliding_attention" in by_layer:
        warn(config, "'rope_parameters' differ by layer type. As in speculators, all layers get the sliding layers'.")
        keys = Config(keys.values | {"rope_parameters": by_layer.values["sliding_attention"]}, keys.path)
    masks = json_masks(name, config, keys)
    return assemble(name, keys, taps or [], keys.get("sample_from_anchor", bool, anchor_first), masks)


def common_fields(name: str, keys: Config, taps: list[int], normed: bool) -> dict[str, Any]:
    """Returns the fields of a `TrainedConfig`."""
    rope, heads = rope_settings(keys), Heads.read(keys, normed)
    read_rotary(keys, heads.dim)
    rope.require("rope_dim", heads.dim)
    for key, neutral in NEUTRAL.items():
        rope.require(key, *neutral)
    if "rope_theta" in keys and keys.values["rope_theta"] != rope.values["rope_theta"]:
        warn(keys, "the top level has another 'rope_theta' than the RoPE section. This follows the section.")
    keys.require("hidden_act", "silu")
    if not taps or min(taps) < 0:
        raise keys.error(
            f"the target layers give taps {taps}, but a drafter needs one or more, from 0 up. Correct them."
        )
    vocab, scaled = keys.size("vocab_size"), rope.get("rope_type", str) != "default" or "gguf_gain" in rope
    if keys.size("mask_token_id", 0, least=0) >= vocab or keys.size("draft_vocab_size", vocab) > vocab:
        raise keys.error(f"'mask_token_id' or 'draft_vocab_size' lies beyond the vocabulary of {vocab}. Correct it.")
    return {
        "format": name,
        "heads": heads,
        "width": keys.size("intermediate_size"),
        "eps": keys.get("rms_norm_eps", float),
        "theta": rope.get("rope_theta", float),
        "scaling": {key: value for key, value in rope.values.items() if scaled and key != "rope_theta"},
        "context": context_of(keys),
        "vocab": vocab,
        "draft_vocab": keys.size("draft_vocab_size", vocab),
        "taps": tuple(taps),
        "target_depth": keys.size("num_target_layers") if "num_target_layers" in keys else None,
    }


def assemble(
    name: str, keys: Config, taps: list[int], anchor_first: bool, masks: tuple[AttentionMask, ...]
) -> DSparkConfig:
    keys.require("markov_head_type", "vanilla", "gated", "rnn")
    rank, sizes = keys.size("markov_rank", 0, least=0), [keys.size(key, 0, least=0) for key in DFLASH2_KEYS]
    tap_width = keys.size("target_hidden_size", hidden := keys.size("hidden_size"))
    config = DSparkConfig(
        **common_fields(name, keys, taps, normed=True),
        masks=masks,
        tap_width=None if tap_width == hidden else tap_width,
        slots=keys.size("block_size", least=1 if anchor_first else 2),
        anchor_first=anchor_first,
        mask_token=keys.size("mask_token_id", least=0),
        markov=keys.get("markov_head_type", str, "vanilla") if rank else None,
        rank=rank,
        confidence=keys.get("enable_confidence_head", bool, False),
        confidence_with_markov=bool(rank) and keys.get("confidence_head_with_markov", bool, False),
        embedding_scale=embedding_scale(keys),
        logit_scale=keys.get("output_multiplier", float, 1.0) or 1.0,
        logit_cap=keys.get("final_logit_softcapping", float, 0.0),
        conv_taps=sizes[0],
        conv_group=sizes[1],
        selector_rank=sizes[2],
        shortlist=sizes[3],
    )
    if any(sizes):
        check_dflash2(config, keys, sizes)
    return config


def embedding_scale(keys: Config) -> float:
    """z-lab's drafters for Gemma state its soft cap, and take its embeddings' scale for granted."""
    gemma = keys.size("vocab_size") == GEMMA_VOCAB and keys.values.get("final_logit_softcapping")
    return keys.get("input_embedding_scale", float, keys.size("hidden_size") ** 0.5 if gemma else 1.0)


def dflash2_keys(config: DSparkConfig) -> dict[str, int]:
    sizes = config.conv_taps, config.conv_group, config.selector_rank, config.shortlist
    return dict(zip(DFLASH2_KEYS, sizes, strict=True))


def check_dflash2(config: DSparkConfig, keys: Config, sizes: list[int]) -> None:
    if not all(sizes):
        given, lacking = (DFLASH2_KEYS[[*map(bool, sizes)].index(there)] for there in (True, False))
        raise keys.error(f"'{given}' is DFlash2's, which also needs '{lacking}'. Correct the config.")
    if config.markov or config.draft_vocab < config.vocab:
        raise keys.error("DFlash2 with a Markov head or a reduced vocabulary is not supported. Use one with neither.")
    if config.hidden % config.conv_group or config.shortlist > min(config.vocab, MOST_SHORTLIST):
        raise keys.error(
            f"'conv_group_size' must divide 'hidden_size', and 'selector_top_k' be at most {MOST_SHORTLIST} and within "
            "the vocabulary. Correct them."
        )
