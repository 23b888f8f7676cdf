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


@pytest.mark.hub
def test_smollm2_keeps_its_drafter_and_its_base_model_does_not(smollm2, tmp_path):
    assert match_of(Config(json.loads((smollm2 / "config.json").read_text()), smollm2), "m").preset.drafter == "shipped"
    with pytest.raises(UserError, match=r"No drafter is known.*SmolLM2-135M's shape, but its 'eos_token_id' is 0"):
        fixed_engine(altered(smollm2, tmp_path / "base", {"eos_token_id": 0}))
