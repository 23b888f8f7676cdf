"""A target gets a preset's drafter only if nothing says that it is another model of that shape."""

import json
from pathlib import Path

import pytest

from spec import UserError
from spec.loading.options import presets
from spec.loading.recognition import match_of
from target.checkpoint.config import Config
from tests.support import altered, fixed_engine, shared


def config_of(name, **changes):
    if name == "glm_5_2":
        return Config(json.loads(shared("golden/glm-5.2/config.json").read_text()) | changes, Path())
    preset = presets()[name]
    return Config(preset.sizes | preset.traits | {"model_type": preset.model_type} | changes, Path())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zai-org/GLM-5.2-FP8", "glm52", "glm5", "GLM-5.2-4bit", "model"])
def test_glm_5_2_is_recognised(name):
    assert match_of(config_of("glm_5_2"), name).preset.label == "GLM-5.2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset, changes, name, difference",
    [
        ("glm_5_2", {"max_position_embeddings": 202752}, "m", "'max_position_embeddings' is 202752"),
        ("glm_5_2", {"rope_parameters": {"rope_theta": 1e6}}, "m", "'rope_theta' is 1000000"),
        ("glm_5_2", {"n_routed_experts": 168}, "m", "'n_routed_experts' is 168"),
        ("glm_5_2", {}, "zai-org/GLM-5.3", "called zai-org/GLM-5.3"),
        ("glm_5_2", {"general.name": "Glm 5.3"}, "m", "called Glm 5.3"),
        ("qwen3_8b", {"eos_token_id": 151643}, "m", "'eos_token_id' is 151643"),
        ("smollm2", {"eos_token_id": None, "tokenizer.ggml.eos_token_id": 0}, "m", "'eos_token_id' is 0"),
    ],
)
def test_another_model_of_the_same_shape_is_not(preset, changes, name, difference):
    match = match_of(config_of(preset, **changes), name)
    assert match.preset.drafter is None and difference in match.difference


@pytest.mark.parametrize(
    "preset, name, keys, label",
    [
        ("qwen3_8_27b", "Qwen/Qwen3.8-27B-FP8", {}, "Qwen3.8-27B"),
        ("qwen3_8_27b", "unsloth/Qwen3.6-27B-GGUF:Q4_K_M", {}, "Qwen3.6-27B"),
        ("qwen3_8_27b", "/qwen3.8/Qwen3.5-27B-Q8_0.gguf", {}, "Qwen3.5-27B"),
        ("qwen3_8_27b", "qwen38_27b", {}, "Qwen3.8-27B"),
        ("qwen3_8_27b", "model.gguf", {"general.name": "Qwen3.6 27B"}, "Qwen3.6-27B"),
        ("qwen3_8_27b", "model", {}, ""),
        ("qwen3_8_27b", "Ternary-Bonsai-27B", {}, ""),
        ("qwen3_8_27b", "Qwen3.9-27B", {}, ""),
        ("qwen3_8_27b", "Qwen3.8-27B.gguf", {"general.name": "Qwen3.6 27B"}, ""),
        ("qwen3_8_27b", "Qwen3.8-27B", {"intermediate_size": 12288}, ""),
        ("qwen3_5_35b_a3b", "Qwen3.6-35B-A3B", {}, "Qwen3.6-35B-A3B"),
        ("qwen3_5_35b_a3b", "Qwen3.5-35B-A3B", {}, "Qwen3.5-35B-A3B"),
        ("qwen3_5_35b_a3b", "Qwen3.5-35B-A3B-Base", {}, ""),
        ("qwen3_5_9b", "model", {}, "Qwen3.5-9B"),
        ("qwen3_5_9b", "Qwen3.8-9B", {}, ""),
        ("gemma4_26b_a4b", "m.gguf", {"general.name": "Gemma 4 26B A4B It"}, "Gemma-4-26B-A4B"),
        ("gemma4_26b_a4b", "google/gemma-4-26B-A4B", {}, ""),
        ("gemma4_31b", "gemma-4-31B_q4_0-it.gguf", {}, "Gemma-4-31B"),
        ("gemma4_31b", "gemma-4-31B-4bit", {}, ""),
        ("glm_5_3_flash", "zai-org/GLM-5.3-Flash-BF16", {}, "GLM-5.3-Flash"),
        ("glm_5_3_flash", "GLM-5.4-Flash", {}, ""),
    ],
)
def test_a_name_chooses_among_releases_of_one_shape(preset, name, keys, label):
    match = match_of(config_of(preset, **keys), name)
    assert match.preset.label == label and (label or presets()[preset].drafter in match.doubt)


def test_a_snapshot_goes_by_its_repository():
    folder = Path("/hub/models--Qwen--Qwen3.6-27B/snapshots/6a9e13b")
    assert (
        match_of(Config(config_of("qwen3_5_27b").values, folder / "config.json"), str(folder)).preset.label
        == "Qwen3.6-27B"
    )


@pytest.mark.hub
def test_smollm2_keeps_its_drafter_and_its_base_model_does_not(smollm2, tmp_path):
    assert match_of(Config(json.loads((smollm2 / "config.json").read_text()), smollm2), "m").preset.drafter == "shipped"
    with pytest.raises(UserError, match=r"No drafter is known.*SmolLM2-135M's shape, but its 'eos_token_id' is 0"):
        fixed_engine(altered(smollm2, tmp_path / "base", {"eos_token_id": 0}), "dspark")
