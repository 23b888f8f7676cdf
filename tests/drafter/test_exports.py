"""An exported folder is the same drafter in vLLM, by vLLM's rules for reading a config, which are restated here.

They are from its `speculators/algos.py`, `qwen3_dflash.py`, `qwen3_dflash2.py` and `qwen3_dspark.py`.
"""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from drafter.dspark.config import AttentionMask
from drafter.dspark.formats import read_json_config
from drafter.folder import config_json, obstacles
from target.checkpoint.config import Config
from tests.support import GOLDEN, methods

TARGET = SimpleNamespace(depth=40, context=512)
SELECTOR = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
HEADS = "markov_rank", "enable_confidence_head", "confidence_head_with_markov"
CASES = [GOLDEN / name for name in ("deepspec_dflash", "deepspec_vanilla", "e2e_zlab", "speculators_sliding")]
CASES += [methods(f"dflash2_{name}") for name in ("zlab", "zlab_scaled", "speculators")]


def flattened(config, passes_causal):
    """vLLM keeps the layers' section of a speculators config, and adds keys. Versions differ on DSpark's masks."""
    if not (kind := config.get("speculators_model_type")):
        return config
    flat = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
    section = {"target_layer_ids": [tap - 1 for tap in config["aux_hidden_state_layer_ids"]]}
    section |= {key: config[key] for key in ("mask_token_id", "sample_from_anchor", *SELECTOR) if key in config}
    causal = {"causal": not config.get("sliding_window_non_causal", True)}
    if kind != "dspark":
        name = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}[kind]
        return flat | {"architectures": [name], "dflash_config": section | causal}
    flat |= section | {key: config[key] for key in HEADS if key in config} | {"architectures": ["Qwen3DSparkModel"]}
    return flat | ({"dflash_config": causal} if passes_causal else {})


def in_vllm(flat):
    section = flat.get("dflash_config", {})
    sliding = [kind == "sliding_attention" for kind in flat["layer_types"]]
    stated = flat.get("is_causal", section.get("causal"))
    name = {"Qwen3DSparkModel": "DSpark", "DFlashDraftModel": "DFlash", "DFlash2DraftModel": "DFlash2"}
    own = flat if (name := name[flat["architectures"][0]]) == "DSpark" else section
    scales = section if name == "DFlash2" else {}
    return {
        "name": name,
        "masks": [(flat["sliding_window"] if s else None, s if stated is None else stated) for s in sliding],
        "slots": (own["mask_token_id"], own["sample_from_anchor"], flat["draft_vocab_size"]),
        "taps": tuple(layer + 1 for layer in own["target_layer_ids"]),
        "heads": tuple(flat[key] for key in HEADS) if name == "DSpark" else (0, False, False),
        "selector": tuple(section.get(key, 0) for key in SELECTOR),
        "scales": (scales.get("input_embedding_scale", 1), scales.get("output_multiplier", 1)),
        "cap": scales.get("final_logit_softcapping", 0),
    }


def here(config):
    return {
        "name": config.name,
        "masks": [(mask.window, mask.causal) for mask in config.masks],
        "slots": (config.mask_token, config.anchor_first, config.draft_vocab),
        "taps": config.taps,
        "heads": (config.rank, config.confidence, config.confidence_with_markov),
        "selector": (config.conv_taps, config.conv_group, config.selector_rank, config.shortlist),
        "scales": (config.embedding_scale, config.logit_scale),
        "cap": config.logit_cap,
    }


def variants(config):
    """The drafter as it is, and with each arrangement of masks that some format can hold."""
    yield config
    for trailing in (False, True):
        for slides in ([False] * config.depth, [True] * config.depth, [n == 0 for n in range(config.depth)]):
            for causal in (False, True, None):
                masks = [
                    AttentionMask(64 if s else None, s if causal is None else causal, s and trailing) for s in slides
                ]
                if trailing or config.logit_scale == 1 or not any(slides):
                    yield replace(config, masks=tuple(masks))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_vllm_and_this_engine_read_the_drafter_that_was_exported(case):
    for config in variants(read_json_config(Config(json.loads((case / "config.json").read_text()), case))):
        written = config_json(config, TARGET, {})
        again = read_json_config(Config(written, Path("exported")))
        assert replace(again, format=config.format, target_depth=config.target_depth) == config
        agrees = all(in_vllm(flattened(written, passes)) == here(config) for passes in (False, True))
        # One switch sets all the layers of a speculators config there, so only this cannot be written.
        unwritable = "speculators_model_type" in written and len({mask.causal for mask in config.masks}) > 1
        assert agrees != unwritable and ("vLLM" in obstacles(config, TARGET)) == unwritable


def test_the_command_keeps_a_drafter_that_is_not_causal(cli):
    case = methods("dflash2_zlab")
    line = f"target.path={case / 'target'}", f"drafter.path={case}", "convert.drafter=speculators", "out=d"
    assert cli("task=convert", *line) is None
    assert in_vllm(json.loads(Path("d/config.json").read_text()))["masks"] == [(6, False)] * 3
