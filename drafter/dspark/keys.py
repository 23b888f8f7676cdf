"""Every key of a drafter's config.json that z-lab, DeepSpec, speculators, vLLM, SGLang or llama.cpp acts on.

They look in different sections and under different names. Here each key is found in any, and is read, refused or named
in a warning. A key that only brings tensors needs no entry, as an unused tensor is refused.
"""

import logging
from typing import Any

from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub_ids import MASK_EMBEDDING

log = logging.getLogger(__name__)

LAYER_KEYS = """
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size
    attention_bias hidden_act rms_norm_eps max_position_embeddings original_max_position_embeddings rope_theta
    rope_parameters rope_scaling layer_types use_sliding_window sliding_window max_window_layers
""".split()
DRAFT_KEYS = """
    block_size mask_token_id draft_vocab_size num_target_layers target_hidden_size projector_type sample_from_anchor
    is_causal sliding_window_non_causal markov_rank markov_head_type enable_confidence_head confidence_head_with_markov
""".split()
# The names of one key, in the order in which they overrule each other.
SPELLINGS = {
    "is_causal": ("is_causal", "causal"),
    "sliding_window": ("swa_window_size", "sliding_window"),
    "sample_from_anchor": ("sample_from_anchor", "dspark_bonus_anchor"),
    "mask_token_id": ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id"),
    "markov_rank": ("markov_rank", "dspark_markov_rank"),
    "markov_head_type": ("markov_head_type", "dspark_markov_head_type"),
}
# The keys that list the taps, and what must be added to their entries.
TAP_KEYS = {
    "target_layer_ids": 1,
    "aux_hidden_state_layer_ids": 0,
    "eagle_aux_hidden_state_layer_ids": 0,
    "dspark_target_layer_ids": 1,
    "layer_ids": 0,
}
# Keys for arithmetic that the engine lacks, with the values that change nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["is_neox_style", "rope_is_neox_style", "use_aux_hidden_state"], (True,)),
    **dict.fromkeys(["logit_scale", "output_multiplier", "partial_rotary_factor"], (1,)),
    **dict.fromkeys(["embedding_scale", "input_embedding_scale", "attention_value_scale"], (1,)),
    **dict.fromkeys(["final_logit_softcapping", "attn_logit_softcapping"], (0,)),
    **dict.fromkeys(["conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"], (0,)),
    **dict.fromkeys(["use_swa", "attention_sink_bias", "add_swa_attention_sink_bias", "use_gemma_norm"], (False,)),
    **dict.fromkeys(["use_hc", "use_attn_output_gate", "mtp_t1_residual"], (False,)),
    **dict.fromkeys(["clip_attn_output", "clip_mlp_output", "corrector", "layer_fusion"], ()),
    "attention_mode": ("gqa", "mha"),
    "conditional_head": ("gru",),
    "context_kv": ("shared",),
    "layer_fusion_tap_norm": ("none",),
}
# Keys that one engine applies as an option of its own, or only to other backbones.
LEFT_OUT = """
    dspark_draft_topk shift_label pure_draft_prefix_len zero_centered_gamma swiglu_limit swiglu_alpha gating text_config
""".split()
# Keys that say whether the file holds a tensor.
HOLDS = {
    "has_embed_tokens": "embed_tokens.weight",
    "has_lm_head": "lm_head.weight",
    "has_own_lm_head": "lm_head.weight",
}


def warn(config: Config, problem: str) -> None:
    log.warning("%s: %s", config.path, problem)


def sections_of(config: Config, layers_first: bool = False) -> list[Config]:
    """Returns the parts of a config that hold keys. Earlier ones overrule later ones."""
    dspark, dflash, eagle, layers = (
        Config(config.section(name).values, config.path, f"{name}.")
        for name in ("dspark_config", "dflash_config", "eagle_config", "transformer_layer_config")
    )
    if "speculators_model_type" not in config:
        return [dspark, dflash, config, eagle, layers]
    return [layers, config, dspark, dflash, eagle] if layers_first else [config, layers, dspark, dflash, eagle]


def first_of(config: Config, found: dict[str, Any]) -> Any:
    """Returns the first of the values that several keys give to one thing, or None. Any that differ get a warning."""
    first = next(iter(found), "")
    for name, value in found.items():
        if value != found[first]:
            warn(config, f"'{first}' and '{name}' disagree, and other programs follow either. This follows '{first}'.")
    return found.get(first)


def gather(config: Config, *also: str) -> Config:
    """Returns the keys that are read, each under one name, after the checks on all the others.

    `also` are those that only this kind of drafter has.
    """
    for section in sections_of(config):
        for key in (key for key in NEUTRAL if key not in also):
            Config(section.values, config.path).require(key, *NEUTRAL[key])
        for mode in section.items("attention_modes", str, []):
            Config({"attention_modes": mode}, config.path).require("attention_modes", *NEUTRAL["attention_mode"])
        for key in filter(section.values.get, LEFT_OUT):
            warn(config, f"'{section.prefix}{key}' has no effect here, so drafts may differ from vLLM's or SGLang's.")
    values = {}
    for key in (*LAYER_KEYS, *DRAFT_KEYS, *also):
        found = {
            section.prefix + name: not section.get(name, bool)
            if name == "dspark_bonus_anchor"
            else section.values[name]
            for name in SPELLINGS.get(key, (key,))
            for section in sections_of(config, key in LAYER_KEYS)
            if name in section
        }
        if found:
            values[key] = first_of(config, found)
    return Config(values, config.path)


def listed_taps(config: Config, own_key: str) -> list[int] | None:
    """Returns the taps, by the format's own key if it is there."""
    found = {
        section.prefix + key: [layer + TAP_KEYS[key] for layer in section.items(key, int)]
        for key in (own_key, *TAP_KEYS)
        for section in sections_of(config)
        if key in section
    }
    taps: list[int] | None = first_of(config, found)
    return taps


def check_contents(checkpoint: Checkpoint) -> None:
    """Compares what the config says of the embedding and head with what the folder holds."""
    config = checkpoint.config
    for section in sections_of(config):
        for key, tensor in HOLDS.items():
            if section.get(key, bool, False) and tensor not in checkpoint:
                raise config.error(f"'{key}' is true, but {tensor} is missing. Take config and weights from one model.")
            if not section.get(key, bool, True) and tensor in checkpoint:
                warn(
                    config, f"'{key}' is false, but the file's {tensor} is used. drafter.borrow=true uses the target's."
                )
    if (checkpoint.path / MASK_EMBEDDING).exists():
        warn(config, f"{MASK_EMBEDDING} is a pickle, so it is not read. Without it, fewer drafts will pass.")
