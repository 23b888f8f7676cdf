"""The presets of Qwen3.5, Gemma 4 and GLM-5.3-Flash, against the figures that are published for their files."""

import json
import logging
import math
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from safetensors.torch import save_file

from drafter.dspark.published import PUBLISHED
from drafter.formats import read_json_config
from drafter.settings import DrafterSettings
from drafter.target_view import SIZE_KEYS
from experiments.forecast.headers import read_sizes
from spec import Engine, Run, UserError
from spec.loading.options import Preset, TargetSettings, conf_folder, presets
from spec.loading.recognition import match_of
from spec.loading.resolve import match_for, resolve
from spec.policy.base import Fixed
from target.checkpoint.config import Config
from target.models.load import open_checkpoint
from tests.support import slow

FAMILIES = Path(__file__).parents[1] / "golden" / "families"
# The text model's parameters, with no MTP layer, and the bytes of the drafter's file with their precision.
COUNTS = {
    "qwen3_5_4b": (4_205_751_296, 2 * 634_425_856, 0),
    "qwen3_5_9b": (8_953_803_264, 2_583_816_465, 2e4),
    "qwen3_6_27b": (26_895_998_464, 3.46e9, 5e6),
    "qwen3_8_27b": (26_895_998_464, 3_848_817_896, 2e4),
    "qwen3_6_35b_a3b": (34_660_610_688, 1_052_513_456, 2e4),
    "gemma4_26b_a4b": (25_233_141_790, 0.80 * 2**30, 5e6),
    "gemma4_31b": (30_697_345_340, 2.86 * 2**30, 5e6),
    "glm_5_3_flash": (313_326_811_966, 2_342_169_800, 2e4),
    "qwen3_5_27b": (26_895_998_464, None, 0),
    "qwen3_5_35b_a3b": (34_660_610_688, None, 0),
    "gemma4_e4b": (7_463_013_376 + 42, None, 0),  # and a scalar for each layer
}
LAYERS = {"model_type": "qwen3", "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LAYERS |= {"use_sliding_window": True, "sliding_window": 2048, "rms_norm_eps": 1e-6, "max_position_embeddings": 262144}
QWEN = LAYERS | {"vocab_size": 248320, "rope_parameters": {"rope_theta": 10000000, "rope_type": "default"}}
SELECTOR = {"block_size": 8, "conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": 256, "selector_top_k": 16}


def z_lab(hidden, width, sliding, full, target_depth, keys, **own):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": sliding + full}
    kinds = {"layer_types": ["sliding_attention"] * sliding + ["full_attention"] * full}
    name = "DFlashDraftModel" if full else "DFlash2DraftModel"
    return keys | sizes | kinds | {"architectures": [name], "num_target_layers": target_depth, "dflash_config": own}


GEMMA = LAYERS | {"vocab_size": 262144, "rope_theta": 1000000, "rope_scaling": None, "block_size": 16}
GEMMA |= {"final_logit_softcapping": 30.0, "tie_word_embeddings": True, "num_attention_heads": 64}
GLM = LAYERS | {"vocab_size": 154880, "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}}
GLM |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 1048576, "is_causal": False}
# The keys of four drafters' config.json, one of each kind.
CONFIGS = {
    "qwen3_8_27b": z_lab(
        5120,
        17408,
        5,
        0,
        64,
        QWEN | {"is_causal": False},
        mask_token_id=248070,
        target_layer_ids=[5, 19, 33, 47, 61],
        **SELECTOR,
    ),
    "qwen3_5_35b_a3b": z_lab(
        2048,
        6144,
        5,
        1,
        40,
        QWEN | {"sliding_window": 4096},
        block_size=16,
        mask_token_id=248077,
        target_layer_ids=[1, 6, 11, 16, 22, 27, 32, 37],
    ),
    "gemma4_31b": z_lab(5376, 10752, 4, 1, 60, GEMMA, mask_token_id=4, target_layer_ids=[1, 12, 23, 35, 46, 57]),
    "glm_5_3_flash": z_lab(
        4096, 12288, 5, 0, 45, GLM, mask_token_id=154856, target_layer_ids=[5, 14, 24, 33, 42], **SELECTOR
    ),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_preset_has_the_published_weights(name):
    parameters, size, precision = COUNTS[name]
    resolved = resolve(TargetSettings(name, presets()[name]), DrafterSettings(), planned=True)
    assert sum(map(math.prod, resolved.architecture.shapes().values())) == parameters
    if size:
        assert sum(weight.size for weight in resolved.drafter.weights.values()) == pytest.approx(size, abs=precision)


@pytest.mark.parametrize("name", [name if name == "qwen3_8_27b" else slow(name) for name in COUNTS])
def test_a_preset_is_planned_offline(cli, name):
    assert cli("task=plan", f"target={name}", "hardware=h200", "hardware.count=4", "out=o") is None
    summary, preset = Run("o").summary, presets()[name]
    assert summary["fits"] and summary["settings"]["target"]["preset"] == asdict(preset)
    planned = sum(device["bytes"]["target weights"] for device in summary["devices"]) / 1e9
    assert 0.9 * preset.gigabytes < planned < preset.gigabytes  # which has the towers and the MTP layer too


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_is_read_without_a_warning(name, caplog):
    preset = presets()[name]
    with caplog.at_level(logging.WARNING):
        config = read_json_config(Config(CONFIGS[name], Path()), preset.shape[1])
    assert config == replace(PUBLISHED[preset.drafter], target_depth=preset.shape[1]) and not caplog.records


def test_only_gemmas_drafters_take_its_scale_for_granted():
    def scale(**changes):
        return read_json_config(Config(CONFIGS["gemma4_31b"] | changes, Path()), 60).embedding_scale

    assert scale() == pytest.approx(73.32, abs=0.01)
    assert scale(input_embedding_scale=1.0) == scale(final_logit_softcapping=None) == scale(vocab_size=248320) == 1


@pytest.mark.parametrize(
    "family, kind", [("gemma4", "gemma4_31b"), slow("qwen3_5", "qwen3_8_27b"), slow("glm5_next", "glm_5_3_flash")]
)
def test_such_a_drafter_borrows_from_a_nested_target(family, kind, tmp_path):
    folder, prompt = FAMILIES / family / "hf", [5, 9, 30, 41, 7]
    text = json.loads((folder / "config.json").read_text())["text_config"]
    sizes = {"hidden_size": text["hidden_size"], "vocab_size": text["vocab_size"], "intermediate_size": 64}
    own = CONFIGS[kind]["dflash_config"] | {"mask_token_id": 4, "target_layer_ids": [0, 2]}
    values = CONFIGS[kind] | sizes | {"num_attention_heads": 8, "head_dim": 16, "dflash_config": own}
    (tmp_path / "config.json").write_text(
        json.dumps(values := values | {"num_target_layers": text["num_hidden_layers"]})
    )
    shapes, seeded = read_json_config(Config(values, tmp_path), 0).shapes(), torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=seeded) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    drafted, plain = (
        Engine.load(folder, drafter, policy=Fixed()).generate(prompt, max_new_tokens=12, ignore_eos=True)
        for drafter in (str(tmp_path), None)
    )
    assert drafted.tokens == plain.tokens
    corrected = resolve(TargetSettings(path=str(folder)), DrafterSettings(path=str(tmp_path), input_embedding_scale=8))
    assert corrected.drafter.config.embedding_scale == 8 and len(corrected.drafter.borrowed) == 2


@pytest.mark.parametrize(
    "family, name",
    [
        ("qwen3_5", "qwen3_8_27b"),
        ("qwen3_5_moe", "qwen3_6_35b_a3b"),
        ("gemma4_moe", "gemma4_26b_a4b"),
        ("glm5_next", "glm_5_3_flash"),
    ],
)
def test_both_formats_are_recognised_by_a_presets_keys(family, name, monkeypatch):
    """The preset is given the tiny model's values, from its own config.json."""
    text, real = json.loads((FAMILIES / family / "hf/config.json").read_text())["text_config"], presets()[name]
    text["rope_theta"] = text.get("rope_parameters", {}).get("rope_theta")
    sizes, traits = ({key: text[key] for key in keys} for keys in (real.sizes, real.traits))
    tiny = replace(real, shape=[text[key] for key in SIZE_KEYS], sizes=sizes, traits=traits)
    monkeypatch.setattr("spec.loading.recognition.presets", lambda: {name: tiny})
    for path in (FAMILIES / family / file for file in ("hf", "model.gguf")):
        assert match_for(TargetSettings(path=str(path)), open_checkpoint(path)).preset == tiny
        assert match_of(read_sizes(str(path), "").config, str(path)).preset == tiny


@pytest.mark.parametrize("file", ["hf", "model.gguf"])
def test_with_no_known_drafter_an_mtp_layer_drafts(file):
    qwen, gemma = (TargetSettings(path=str(FAMILIES / family / file)) for family in ("qwen3_5", "gemma4"))
    mtp, lookup = (type(resolve(qwen, DrafterSettings(kind)).drafter) for kind in ("mtp", "ngram"))
    assert type(resolve(qwen, DrafterSettings(), or_lookup=True).drafter) is mtp
    assert type(resolve(qwen, DrafterSettings(), planned=True).drafter) is mtp
    assert type(resolve(gemma, DrafterSettings(), or_lookup=True).drafter) is lookup
    assert Engine.load(qwen.path).drafter.name == "MTP"
    with pytest.raises(UserError, match=r"No drafter is known.*drafter=mtp"):
        resolve(qwen, DrafterSettings())  # as a benchmark with drafter=dspark does


def test_presets_are_read_as_hydra_reads_them():
    with initialize_config_dir(str(conf_folder()), version_base="1.3"):
        for name, preset in presets().items():
            assert Preset(**OmegaConf.to_container(compose(f"target/{name}").target.preset)) == preset
