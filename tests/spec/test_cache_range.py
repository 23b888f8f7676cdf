"""Keys and values beyond a 16-bit cache's range: the right text, or an error that names cache.dtype."""

import random

import pytest
import torch
from safetensors.torch import load_file

from spec import Engine, Fixed, Run, Sampling, UserError
from spec.cli.settings import Settings
from spec.loading.options import TargetSettings
from spec.server.settings import ServerSettings
from spec.tasks.prefixes import prefix_folder, save_prefixes
from spec.tasks.serve import load_for_serving
from tests.deepseek import tiny_v4
from tests.files import tiny
from tests.support import PAIR, altered, forward, save_model, slow

RARE, BIG = 9, 2.0**24
PROMPT = random.Random(0).choices(range(10, 250), k=70)
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True}
# A family, the weights that write a part of its cache, and those that undo their scale.
PAIRS = [
    ("Llama", "v_proj", "o_proj"),
    ("Llama", "k_proj", "q_proj"),
    ("Qwen3", "k_norm", "q_norm"),
    ("glm", "kv_a_layernorm", "kv_b_proj"),
    ("glm", "indexer.k_norm", None),
]


@pytest.fixture(scope="module")
def models(llama, glm, tmp_path_factory):
    save_model(qwen := tmp_path_factory.mktemp("qwen"), "Qwen3")
    return {"Llama": llama, "Qwen3": qwen, "glm": glm}


def rescaled(source, folder, writer, reader, factor):
    """The same function, as the factor is a power of two."""
    factors = {f".self_attn.{writer}.": factor, f".self_attn.{reader}.": 1 / factor}
    weights = load_file(source / "model.safetensors")
    changed = {name: weight * by for name, weight in weights.items() for part, by in factors.items() if part in name}
    assert changed
    return altered(source, folder, tensors=changed)


def text(path, **options):
    return Engine.load(path, None, **options).generate(PROMPT, **OPTIONS).token_ids


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("family, writer, reader", PAIRS)
def test_values_too_large_fail_the_request(models, tmp_path, family, writer, reader, kernels):
    path = rescaled(models[family], tmp_path / "m", writer, reader, BIG)
    with pytest.raises(UserError, match=r"cache\.dtype=f32"):
        text(path, kernels=kernels)
    assert text(path, kernels=kernels, cache_dtype="f32") == text(models[family], kernels=kernels, cache_dtype="f32")


@pytest.mark.parametrize("family, writer, reader", PAIRS)
def test_values_too_small_get_a_wider_cache(models, tmp_path, family, writer, reader):
    path = rescaled(models[family], tmp_path / "m", writer, reader, 1 / BIG)
    assert text(path) == text(models[family], cache_dtype="f32")
    assert text(path, cache_dtype="bf16") == text(models[family], cache_dtype="bf16")
    with pytest.raises(UserError, match=r"cache\.dtype=f16 would change the text"):
        text(path, cache_dtype="f16")


def test_one_small_value_is_enough_and_an_idle_one_is_harmless(llama, tmp_path):
    weights = load_file(llama / "model.safetensors")
    v, o = (f"model.layers.2.self_attn.{part}_proj.weight" for part in "vo")
    weights[v][5] /= BIG
    idle = Engine.load(altered(llama, tmp_path / "idle", tensors={v: weights[v]}), None)
    assert idle.cache.layers[0][0].dtype == torch.float16 and idle.generate(PROMPT, **OPTIONS).finish_reason == "length"
    weights[o][:, [5, 24 + 5]] *= BIG  # the two query heads of its group
    needed = altered(llama, tmp_path / "needed", tensors={v: weights[v], o: weights[o]})
    ours, exact = Engine.load(needed, None), Engine.load(llama, None, cache_dtype="f32")
    assert torch.equal(forward(ours.target, PROMPT)[0], forward(exact.target, PROMPT)[0])


@pytest.mark.slow
def test_trained_and_golden_models_keep_sixteen_bits():
    for path in (PAIR / "target", tiny("glm-tiny-q2k.gguf"), tiny_v4(), tiny_v4("v4-tiny.gguf")):
        assert Engine.load(path, None).cache.layers[0][0].dtype == torch.float16


@pytest.mark.slow
def test_deepseek_v4s_cache():
    """Its one vector is both key and value, so no scale keeps the function."""
    engine = Engine.load(tiny_v4(), None)
    expected = engine.generate(PROMPT, **OPTIONS).token_ids
    compressed = next(layer.attention for layer in engine.target.layers if layer.attention.compressors)
    for weight in (compressed.norms[1], compressed.compressors[0].norm.weight):
        weight *= BIG
        with pytest.raises(UserError, match=r"cache\.dtype=f32"):
            engine.generate(PROMPT[::-1], **OPTIONS)
        weight /= BIG
        assert engine.generate(PROMPT, **OPTIONS).token_ids == expected


@pytest.fixture(scope="module")
def one_loud_token(llama, tmp_path_factory):
    """Only RARE has a first feature, which layer 0's values magnify."""
    weights, names = load_file(llama / "model.safetensors"), ("embed_tokens", "layers.0.self_attn.v_proj")
    table, values = (weights[f"model.{name}.weight"] for name in names)
    table[:, 0], values[:, 0] = torch.arange(len(table)) == RARE, 1e6
    return altered(llama, tmp_path_factory.mktemp("loud") / "m", tensors=weights)


@pytest.mark.parametrize("kernels", ["auto", slow("triton"), slow("triton_unfused")])
def test_other_requests_go_on(one_loud_token, kernels):
    engine = Engine.load(one_loud_token, None, kernels=kernels, batch_size=2)
    sampling = Sampling(max_new_tokens=2, ignore_eos=True)
    bad, good = engine.add([1, RARE, 3], sampling), engine.add([1, 2, 3], sampling)
    with pytest.raises(UserError, match=r"cache\.dtype"):
        engine.step()
    engine.step()
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert good.token_ids == engine.generate([1, 2, 3], max_new_tokens=2, ignore_eos=True).token_ids


def test_a_bad_page_is_neither_shared_nor_saved(one_loud_token, tmp_path, monkeypatch):
    """The rare token is in the third page, and the prompt goes on for two more chunks."""
    monkeypatch.setattr("target.state.disk.LEAST_TOKENS", 16)
    server = ServerSettings(cache_dir=str(tmp_path), requests=1)
    settings = Settings(task="serve", target=TargetSettings(path=str(one_loud_token)), server=server, prefill_chunk=16)
    settings.drafter.name = "ngram"
    with prefix_folder(settings, None) as files:
        save_prefixes(engine := load_for_serving(settings), settings, files)
        before = len(engine.store.pages.page_of)
        with pytest.raises(UserError, match=r"cache\.dtype"):
            engine.generate([*PROMPT[:40], RARE, *PROMPT[40:]], **OPTIONS)
        files.flush()
        assert len(engine.store.pages.page_of) - before == len(files.sizes) == 2
        again = engine.generate(PROMPT, **OPTIONS)
    assert again.shared == 32 and again.token_ids == text(one_loud_token)


def test_the_command_line_fails_and_hidden_states_do(cli, one_loud_token):
    line = f"target.path={one_loud_token}", "drafter=none", f"prompt_ids=[1,{RARE}]", "max_new_tokens=4"
    assert "cache.dtype=f32" in cli(*line, "out=f16")
    assert cli(*line, "cache.dtype=f32", "out=f32") is None and len(Run("f32").generations["token_ids"][0]) == 4
    with pytest.raises(UserError, match=r"cache\.dtype"):
        Engine.load(one_loud_token, None).hidden_states([1, RARE], [1])


@pytest.mark.parametrize("rule", ["match", "ratio", "block"])
def test_a_drafter_that_overflows_only_drafts_badly(llama, tmp_path, rule):
    loud = rescaled(llama, tmp_path / "loud", "v_proj", "o_proj", BIG)
    engine = Engine.load(llama, "model", drafter_path=loud, policy=Fixed(3))
    assert engine.generate(PROMPT, **OPTIONS, rule=rule).token_ids == text(llama)
    assert len(set(engine.generate(PROMPT, **OPTIONS, rule=rule, temperature=1, seed=0).token_ids)) > 6
