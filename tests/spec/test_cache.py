"""cache.dtype, from the settings to the pools and the plan."""

import pytest
import torch

from spec import Engine, Fixed, Run, UserError
from tests.support import PAIR, forward

PATHS = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"


@pytest.mark.parametrize(
    "options, dtype",
    [
        ({}, torch.float16),
        ({"cache_dtype": "bf16"}, torch.bfloat16),
        ({"cache_dtype": "f32"}, torch.float32),
        ({"dtype": "float32"}, torch.float32),
    ],
)
def test_both_models_cache_in_the_type_and_the_text_is_the_baselines(options, dtype):
    engine = Engine.load(PAIR / "target", PAIR, policy=Fixed(5), **options)
    assert {pool.dtype for pools in (*engine.cache.layers, *engine.drafter.cache.layers) for pool in pools} == {dtype}
    sampling = {"max_new_tokens": 60, "ignore_eos": True, "temperature": 1, "seed": 2}
    plain = Engine.load(PAIR / "target", None, **options).generate([1, 2, 3], **sampling)
    assert engine.generate([1, 2, 3], **sampling).tokens == plain.tokens


@pytest.mark.parametrize("cache, most", [("f16", 0.003), ("bf16", 0.03)])
def test_sixteen_bits_move_the_logits_little(llama, cache, most):
    ours, exact = (forward(Engine.load(llama, None, cache_dtype=c).target, range(60))[0] for c in (cache, "f32"))
    assert 0 < (ours - exact).norm() / exact.norm() < most


def test_the_plan_counts_the_cache_as_stored(cli):
    for name in ("auto", "bf16", "f32"):
        assert cli("task=plan", *PATHS, f"cache.dtype={name}", f"out={name}") is None
    auto, bf16, f32 = (Run(name).summary["devices"][0]["bytes"] for name in ("auto", "bf16", "f32"))
    assert auto == bf16 and all(f32[part] == 2 * auto[part] for part in ("target cache", "drafter cache"))


def test_bad_settings_are_named(cli, llama):
    assert "cache.dtype" in cli(*PATHS, "cache.dtype=int8")
    assert "Drop one" in cli(*PATHS, "cache.dtype=f16", "target.dtype=float32")
    assert "Drop cache.dtype" in cli(*PATHS, "cache.dtype=f16", "target.adapter=true")
    with pytest.raises(UserError, match=r"cache\.dtype"):
        Engine.load(llama, None, cache_dtype="half")
