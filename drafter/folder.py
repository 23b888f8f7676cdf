"""Writes a drafter as a folder that vLLM loads too, in speculators' format where that can hold it.

vLLM needs a reduced vocabulary's rows of the target's head, and runs neither `gated` nor `rnn` heads. A drafter with
z-lab's scales or windows gets a flat config, and a DSpine in Tencent's format keeps that format. vLLM reads both, and
speculators reads neither.
"""

from pathlib import Path
from typing import Any

import torch

from drafter.config import HEAD, TrainedConfig
from drafter.contents import Contents
from drafter.dspark.config import DSparkConfig
from drafter.dspark.export import NARROWER, beyond_gguf
from drafter.dspark.formats import FORMAT_VERSION, SCALE_KEYS, dflash2_keys
from drafter.dspine.config import RELEASED, DSpineConfig
from drafter.dspine.formats import released_keys, speculators_keys, stored_tensors
from drafter.eagle3.config import Eagle3Config
from drafter.eagle3.formats import SWITCHES, TAPS
from target.base.files import atomic, write_json
from target.base.tensor_files import save_tensors
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import WEIGHTS, Checkpoint
from target.models.architecture import EMBEDDING, Architecture, stored_ends

VERIFIER, NORM = "verifier", "model.norm.weight"


def layer_keys(config: TrainedConfig, windows: list[int | None], target: Architecture) -> dict[str, Any]:
    heads, window = config.heads, config.window or None
    return {
        "model_type": "qwen3" if heads.normed else "llama",
        "vocab_size": config.vocab,
        "hidden_size": config.hidden,
        "intermediate_size": config.width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": heads.queries,
        "num_key_value_heads": heads.keys,
        "head_dim": heads.dim,
        "hidden_act": "silu",
        "attention_bias": heads.biased,
        "rms_norm_eps": config.eps,
        "max_position_embeddings": target.context if config.chained else config.context,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.theta} | config.scaling,
        "layer_types": ["sliding_attention" if own else "full_attention" for own in windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
    }


def block_keys(config: DSparkConfig) -> dict[str, Any]:
    keys = {"block_size": config.slots, "sample_from_anchor": config.anchor_first, "mask_token_id": config.mask_token}
    keys["sliding_window_non_causal"] = not any(mask.causal for mask in config.masks)
    if config.shortlist:
        return keys | dflash2_keys(config)
    if not (config.markov or config.confidence):
        return keys
    return keys | {
        "markov_rank": config.rank,
        "markov_head_type": config.markov or "vanilla",
        "enable_confidence_head": config.confidence,
        "confidence_head_with_markov": config.confidence_with_markov,
    }


def scales_of(config: DSparkConfig) -> dict[str, float]:
    values = zip(SCALE_KEYS, (config.embedding_scale, config.logit_scale, config.logit_cap), (1, 1, 0), strict=True)
    return {key: value for key, value, neutral in values if value != neutral}


def needs_z_lab(config: TrainedConfig) -> bool:
    """speculators' format has no scales, and no window that ends at each slot. Tencent's is z-lab's with more keys."""
    if config.format == RELEASED:
        return True
    return isinstance(config, DSparkConfig) and bool(scales_of(config) or any(mask.trailing for mask in config.masks))


def config_json(config: TrainedConfig, target: Architecture, verifier: dict[str, Any]) -> dict[str, Any]:
    common = {"dtype": "bfloat16", "num_target_layers": target.depth, "draft_vocab_size": config.draft_vocab}
    if isinstance(config, Eagle3Config):
        kind, name, layers = "eagle3", "Eagle3DraftModel", layer_keys(config, [*config.windows], target)
        own = {key: getattr(config, key) for key in SWITCHES} | {TAPS: list(config.taps)}
        own["target_hidden_size"] = None if config.tap_width == config.hidden else config.tap_width
    else:
        assert isinstance(config, DSparkConfig)
        layers, own = layer_keys(config, [mask.window for mask in config.masks], target), block_keys(config)
        own |= {"target_hidden_size": config.tap_width} if config.tap_width else {}
        family = "DSpark" if "markov_rank" in own else config.name
        kind, name = family.lower(), f"{family}DraftModel"
        if not config.mixes_masks:  # vLLM looks for this beside the layers' sizes, in either format
            layers["is_causal"] = config.causal
        if needs_z_lab(config):
            own |= scales_of(config) | {"target_layer_ids": [tap - 1 for tap in config.taps]}
            if isinstance(config, DSpineConfig):
                return {"architectures": [name]} | released_keys(config, own) | common | layers
            # vLLM reads a DSpark's keys at the top, and by that name. z-lab and SpecForge read the section.
            top = own | {"architectures": ["Qwen3DSparkModel"]} if family == "DSpark" else {"architectures": [name]}
            return top | {"dflash_config": own} | common | layers
        own["aux_hidden_state_layer_ids"] = list(config.taps)
        own |= speculators_keys(config) if isinstance(config, DSpineConfig) else {}
    method = {"proposal_type": "greedy", "speculative_tokens": config.block}
    method |= {"verifier_accept_k": 1, "accept_tolerance": 0.0}
    about = {"algorithm": kind, "default_proposal_method": "greedy", "proposal_methods": [method], "verifier": verifier}
    top = {"architectures": [name], "speculators_model_type": kind, "speculators_config": about}
    return top | common | own | {"transformer_layer_config": layers}


def write_verifier(folder: Path, checkpoint: Checkpoint, target: Architecture) -> None:
    """Writes what speculators reads from a target, which it cannot take from a GGUF file."""
    tensors = {name: checkpoint[name].bfloat16() for name in (f"{EMBEDDING}.weight", HEAD, NORM) if name in checkpoint}
    save_tensors(folder / WEIGHTS, tensors, {"format": "pt"})
    sizes = {"hidden_size": target.hidden, "num_hidden_layers": target.depth, "vocab_size": target.vocab}
    write_json(folder / "config.json", {"model_type": "llama", "num_attention_heads": 1} | sizes)


def with_head_rows(drafter: Contents, checkpoint: Checkpoint, target: Architecture) -> Contents:
    """Gives a reduced vocabulary its rows of the target's head, as vLLM borrows only a whole one."""
    config, tensors, ids = drafter
    if config.draft_vocab == config.vocab or HEAD in tensors:
        return drafter
    return drafter._replace(tensors=tensors | {HEAD: stored_ends(checkpoint, target)[1].read_rows(ids.numpy())})


def write_folder(
    folder: Path,
    drafter: Contents,
    checkpoint: Checkpoint,
    target: Architecture,
    source: str,
    about: dict[str, Any],
    located: bool = True,
) -> None:
    """`source` names the target, and `about` goes in the config's `spec` section.

    If `located`, the config says where a local target is, which speculators' own loader needs.
    """
    config, tensors, ids = drafter
    tensors = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    if isinstance(config, DSpineConfig):
        tensors = stored_tensors(config, tensors, needs_z_lab(config))
    if config.draft_vocab < config.vocab:
        listed = torch.zeros(config.vocab, dtype=torch.bool).index_fill(0, ids, True)
        tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": listed}
    packed = located and isinstance(checkpoint, GgufCheckpoint)
    local = folder / VERIFIER if packed else Path(source).expanduser()
    name = str(local.resolve()) if packed or (located and local.exists()) else source
    verifier: dict[str, Any] = {"name_or_path": name}
    verifier["architectures"] = checkpoint.config.items("architectures", str, [])
    with atomic(folder) as partial:
        head = {"head": config.own_head} if isinstance(config, DSparkConfig) and config.own_head else {}
        own = {"spec": {"format_version": FORMAT_VERSION} | about | head}
        write_json(partial / "config.json", config_json(config, target, verifier) | own)
        save_tensors(partial / WEIGHTS, tensors, {"format": "pt"})
        if packed:
            write_verifier(partial / VERIFIER, checkpoint, target)


def obstacles(config: TrainedConfig, target: Architecture, portable: bool = True) -> dict[str, str]:
    """Returns a sentence for each other program that cannot run this drafter."""
    shared = {"a tap of the last layer, which they see after the final norm": target.depth in config.taps}
    vllm = {"a reduced vocabulary with train.portable=false": not portable and config.draft_vocab < config.vocab}
    speculators = {"z-lab's scales or windows": needs_z_lab(config)}
    by_pair = "gguf_gain" in config.scaling or "short_factor" in config.scaling
    scaled = {"RoPE as a GGUF file scales it": config.format == "GGUF" and by_pair}
    gguf = ["EAGLE-3, which task=convert does not write as GGUF"]
    if isinstance(config, DSparkConfig):
        shared["a head of your own"] = bool(config.own_head)
        vllm[f"a {config.markov} Markov head"] = config.markov in ("gated", "rnn")
        vllm["causal layers beside others in speculators' format"] = config.mixes_masks and not needs_z_lab(config)
        vllm["scales outside DFlash2"] = bool(scales_of(config)) and not config.shortlist
        speculators["causal layers with no window"] = any(mask.causal and not mask.window for mask in config.masks)
        speculators[NARROWER] = bool(config.tap_width)
        gguf = beyond_gguf(config)
    if isinstance(config, DSpineConfig):
        speculators = {"DSpine in Tencent's format": needs_z_lab(config), NARROWER: bool(config.tap_width)}
        vllm["codes that are wider than the layers"] = config.code > config.hidden
    asked = {"vLLM": vllm | scaled, "speculators": speculators | scaled, "llama.cpp": dict.fromkeys(gguf, True)}
    lacking = {name: [feature for feature, present in (shared | own).items() if present] for name, own in asked.items()}
    return {name: f"{name} cannot run {' or '.join(features)}." for name, features in lacking.items() if features}
