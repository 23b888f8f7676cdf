"""DSpine's two formats, Tencent's and speculators', for reading and for writing."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from drafter.constants import MOST_SHORTLIST
from drafter.dspark.formats import FORMAT_VERSION, check_backbone, from_json
from drafter.dspark.keys import gather, listed_taps
from drafter.dspine.config import CODEBOOK, RELEASED, DSpineConfig
from target.base.errors import UserError
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes

SIZE_KEYS = "transfer_dim", "message_dim", "transition_top_k"  # speculators'
SIZE_DEFAULTS = 1024, 512, 16
SPECULATORS_CODEBOOK = "transfer_embeddings"
SPECULATORS_SWITCHES = {"block_causal_attention": True, "known_anchor_injection": True}

# The rest is Tencent's. Its switches stand for variants that it has neither published nor serves.
SIZES, REFINE, SECOND = "selected_prefix_code_bridge", "selected_prefix_last_write_refine", "code_bridge_second_pass"
SWITCHES = {
    "draft_block_causal": True,
    "selected_prefix_terminal": False,
    "selected_prefix_feature_writes": True,
    "selected_prefix_feature_write_mode": "independent",
}
UNUSED = {
    "selected_prefix_feature_next_token_rows": (False,),
    "selected_prefix_feature_reliability": (),
    "selected_prefix_terminal_residual_rank": (0,),
}
LAYERS = "selected_prefix_feature_layers"
BRIDGE = "selected_prefix_bridge."
READS, WRITES, TERMINAL = (BRIDGE + name for name in ("early_read_weights", "feature_write_weights", "out.weight"))
VERSIONS = "draft_block_causal_version", "last_write_refine_version"
VERSIONS_OF_BRIDGE = f"{BRIDGE}independent_write_version", f"{BRIDGE}terminal_disabled_version"


def is_dspine(config: Config) -> bool:
    named = "DSpineDraftModel" in config.items("architectures", str, [])
    return named or config.values.get("speculators_model_type") == "dspine" or SIZES in config.section("dflash_config")


def read_json_config(config: Config) -> DSpineConfig:
    check_backbone(config)
    keys, speculators = gather(config), "speculators_model_type" in config
    fixed = {"is_causal": True, "sample_from_anchor": False, "markov_rank": 0, "enable_confidence_head": False}
    for key, value in (fixed | {"draft_vocab_size": keys.size("vocab_size")}).items():
        keys.require(key, value)
    if speculators:
        for key, wanted in (SPECULATORS_SWITCHES | {"speculators_model_type": "dspine"}).items():
            config.require(key, wanted)
        code, message, candidates = map(config.size, SIZE_KEYS, SIZE_DEFAULTS)
    else:
        config.require("model_type", "qwen3")
        code, message, candidates = released_sizes(config, keys.size("num_hidden_layers"))
    if candidates > min(keys.size("vocab_size"), MOST_SHORTLIST):
        raise config.error(
            f"DSpine's {candidates} candidates must be at most {MOST_SHORTLIST}, and within the vocabulary. "
            "Correct the config."
        )
    taps = listed_taps(config, "aux_hidden_state_layer_ids" if speculators else "target_layer_ids")
    keys = Config({"sliding_window_non_causal": False} | without_masks(keys), keys.path)
    layers = from_json("speculators" if speculators else RELEASED, config, keys, taps, anchor_first=False)
    masks = tuple(replace(mask, causal=True) for mask in layers.masks)
    return DSpineConfig.around(replace(layers, masks=masks), code, message, candidates)


def without_masks(keys: Config) -> dict[str, Any]:
    """Leaves out the keys that choose between causal layers and others, as all of DSpine's are causal."""
    return {key: value for key, value in keys.values.items() if key not in ("is_causal", "sliding_window_non_causal")}


def part_of(config: Config, key: str) -> Config:
    return Config(config.section(key).values, config.path, f"{config.prefix}{key}.")


def released_sizes(config: Config, depth: int) -> tuple[int, int, int]:
    own = part_of(config, "dflash_config")
    sizes, refine, second = part_of(own, SIZES), part_of(own, REFINE), part_of(config, SECOND)
    code, message = sizes.size("code_size"), sizes.size("rank")
    for key, value in SWITCHES.items():
        own.get(key, type(value))  # a missing switch means another variant
        own.require(key, value)
    for key, neutral in UNUSED.items():
        own.require(key, *neutral)
    if (layers := own.items(LAYERS, int, count=depth)) != [*range(1, depth + 1)]:
        raise own.error(f"'{LAYERS}' is {layers}. Only a DSpine that injects after every layer is supported.")
    refine.require("kind", "exact_sender")
    refine.require("version", 1)
    second.require("mode", "serial_table")
    second.require("first_exact", depth - 1)
    candidates = (second if second.values else refine).size("head_topk")
    if refine.size("head_topk", candidates) != candidates:
        raise config.error(f"'{SECOND}' and '{REFINE}' give different values for 'head_topk'. Correct one.")
    return code, message, candidates


def released_keys(config: DSpineConfig, section: dict[str, Any]) -> dict[str, Any]:
    """Returns what Tencent's config has beside the layers' sizes. `section` has DFlash's own keys."""
    own = {
        SIZES: {"code_size": config.code, "rank": config.message, "eps": 1e-6},
        REFINE: {"kind": "exact_sender", "version": 1, "head_topk": config.candidates, "weight": 1.0},
        LAYERS: [*range(1, config.depth + 1)],
        "selected_prefix_decode_mode": "serial",
    }
    second = {"mode": "serial_table", "first_exact": config.depth - 1, "head_topk": config.candidates}
    return {"block_size": config.slots, SECOND: second, "dflash_config": section | SWITCHES | own}


def speculators_keys(config: DSpineConfig) -> dict[str, Any]:
    return dict(zip(SIZE_KEYS, (config.code, config.message, config.candidates), strict=True)) | SPECULATORS_SWITCHES


def released_names(depth: int) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Returns our names for Tencent's tensors, and for the matrices in each of its stacks."""
    reads, writes = ([f"injection.{kind}.{layer}.weight" for layer in range(depth)] for kind in ("readouts", "writes"))
    single = {
        "codebook": CODEBOOK,
        "read_weight": reads[-1],
        "gate.weight": "injection.receiver_gate.weight",
        "gate.bias": "injection.gate_bias",
        "predecessor_gate.weight": "injection.predecessor_gate.weight",
        "prev.weight": "injection.message.weight",
    }
    return {BRIDGE + theirs: ours for theirs, ours in single.items()}, {READS: reads[:-1], WRITES: writes}


def released_shapes(config: DSpineConfig) -> Shapes:
    shapes, (single, _) = config.shapes(), released_names(config.depth)
    return {theirs: shapes[ours] for theirs, ours in single.items()} | {
        READS: (config.depth - 1, config.code, config.hidden),
        WRITES: (config.depth, config.hidden, config.message),
        TERMINAL: (config.code, config.message),
    }


def read_config(checkpoint: Checkpoint) -> DSpineConfig:
    """Also gives the checkpoint's tensors our names, with no copy."""
    checkpoint.config.section("spec").require("format_version", FORMAT_VERSION)
    config, weights = read_json_config(checkpoint.config), checkpoint.weights
    for name in (name for name in (*VERSIONS, *VERSIONS_OF_BRIDGE) if name in weights):
        if weights.pop(name).read().flatten().tolist() != [1]:
            raise UserError(f"{checkpoint.path}: {name} is not 1, the only version of DSpine that is supported.")
    if SPECULATORS_CODEBOOK in weights:
        weights[CODEBOOK] = weights.pop(SPECULATORS_CODEBOOK)
    if any(name.startswith(BRIDGE) for name in weights):
        checkpoint.expect(released_shapes(config), spare=lambda name: not name.startswith(BRIDGE))
        if weights.pop(TERMINAL).read().any():
            raise UserError(f"{checkpoint.path}: {TERMINAL} is not zero. A terminal correction is not supported.")
        single, stacks = released_names(config.depth)
        weights |= {ours: weights.pop(theirs) for theirs, ours in single.items()}
        for theirs, names in stacks.items():
            stack = weights.pop(theirs)
            weights |= zip(names, stack.unbind() if names else [], strict=True)
    return config


def stored_tensors(config: DSpineConfig, tensors: dict[str, Tensor], released: bool) -> dict[str, Tensor]:
    """Returns the tensors as a file holds them, in Tencent's format or else in speculators'."""
    rest, (single, stacks) = dict(tensors), released_names(config.depth)
    if not released:
        rest[SPECULATORS_CODEBOOK] = rest.pop(CODEBOOK)
        return rest
    own = {name: torch.zeros(shape, dtype=rest[CODEBOOK].dtype) for name, shape in released_shapes(config).items()}
    own |= {theirs: rest.pop(ours) for theirs, ours in single.items()}
    own |= {theirs: torch.stack([*map(rest.pop, names)]) for theirs, names in stacks.items() if names}
    return rest | own | {name: torch.tensor(1) for name in (*VERSIONS, *VERSIONS_OF_BRIDGE)}
