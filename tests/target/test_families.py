"""Qwen2, Qwen3-MoE and Granite's mixture, against transformers and llama.cpp."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from spec import Engine, Fixed, UserError
from target.models.adapter import Adapted
from tests.files import altered_gguf, as_gguf, read_gguf, tiny
from tests.support import GRANITE, QWEN3_MOE, Scripted, altered, fixed_engine, forward, open_target, save_model

TOKENS = random.Random(0).choices(range(256), k=40)
FAMILIES = [("Qwen2", {}), ("Qwen3Moe", QWEN3_MOE), ("GraniteMoe", GRANITE)]
VARIANTS = [
    ("Qwen2", {"tie_word_embeddings": True}),
    ("Qwen3Moe", QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ("Qwen3Moe", QWEN3_MOE | {"decoder_sparse_step": 2}),
    ("GraniteMoe", GRANITE | {"attention_bias": True, "tie_word_embeddings": True}),
]


def expected(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens]), output_hidden_states=True)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("family, overrides", FAMILIES + VARIANTS)
def test_logits_and_taps_are_transformers(tmp_path, family, overrides, kernels):
    theirs = expected(save_model(tmp_path, family, **overrides))
    logits, taps = forward(open_target(tmp_path, kernels), TOKENS, taps=[2, 0], chunk=6)
    torch.testing.assert_close(logits, theirs.logits[0], atol=3e-4, rtol=0)
    torch.testing.assert_close(taps, torch.cat([theirs.hidden_states[t][0] for t in (2, 0)], 1), atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("family, overrides", FAMILIES[1:])
def test_experts_stacked_as_transformers_holds_them(tmp_path, family, overrides):
    model = save_model(tmp_path, family, **overrides)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.testing.assert_close(forward(open_target(tmp_path), TOKENS)[0], expected(model).logits[0], atol=3e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family, overrides", FAMILIES)
def test_a_gguf_file_agrees_with_transformers_and_llama_cpp(tmp_path, llama_cpp, family, overrides):
    overrides = overrides | ({"head_dim": 16} if family == "Qwen2" else {})  # llama.cpp's heads fill the hidden size
    model = save_model(tmp_path / "hf", family, vocab_size=320, **overrides)
    borrowed = {key: value for key, value in read_gguf(tiny("glm-tiny-q2k.gguf"))[1].items() if "tokenizer" in key}
    path = altered_gguf(as_gguf(model, tmp_path / "bare.gguf"), tmp_path / "model.gguf", borrowed)
    tokens, logits = llama_cpp(path, "The river runs to the sea.", widen=False)
    ours = forward(Engine.load(path, None, dtype="float32").target, tokens)[0]
    torch.testing.assert_close(ours, expected(model, tokens).logits[0], atol=3e-4, rtol=0)
    torch.testing.assert_close(ours, logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family, overrides", FAMILIES)
def test_drafts_leave_the_text_alone(tmp_path, family, overrides):
    save_model(tmp_path, family, **overrides)
    sampling = {"max_new_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 3}
    plain = Engine.load(tmp_path, None, quant="q8_0", threads=1).generate([1, 2], **sampling)
    drafted = fixed_engine(tmp_path, Scripted(plain.tokens, 5, 3), quant="q8_0", threads=3).generate([1, 2], **sampling)
    assert drafted.tokens == plain.tokens and drafted.rounds[0].accepted == 3


def test_granite_on_the_gpu_kernels(tmp_path):
    pytest.importorskip("triton")
    theirs = expected(save_model(tmp_path, "GraniteMoe", num_hidden_layers=1, **GRANITE), TOKENS[:3])
    target = Engine.load(tmp_path, None, kernels="triton", device="cpu", dtype="float32").target
    torch.testing.assert_close(forward(target, TOKENS[:3])[0], theirs.logits[0], atol=3e-4, rtol=0)
    assert target.kernels.tried["scale"] and not target.kernels.without


def test_distinct_experts_are_those_that_transformers_chooses(tmp_path):
    model = save_model(tmp_path, "Qwen3Moe", **QWEN3_MOE)
    engine, sampling = fixed_engine(tmp_path, "ngram", dtype="float32"), {"max_new_tokens": 20, "ignore_eos": True}
    counts = engine.bench([TOKENS[:5]], repeats=1, **sampling)["distinct_experts"]
    tokens = engine.generate(TOKENS[:5], **sampling).tokens[:-1]
    with torch.no_grad():
        routers = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    chosen = [logits[5:].topk(3).indices for logits in routers]
    assert list(counts) == [str(width) for width in range(1, 17)]
    for width in (1, 2, 5, 16):
        windows = [len(ids[at : at + width].unique()) for ids in chosen for at in range(len(ids) - width + 1)]
        assert counts[str(width)] == pytest.approx(sum(windows) / len(windows))


def test_only_a_mixture_reports_distinct_experts(glm, llama):
    mixture, dense = (fixed_engine(path, "ngram").bench([[1, 2]], repeats=1, max_new_tokens=4) for path in (glm, llama))
    assert mixture["distinct_experts"]["1"] == 3 and "distinct_experts" not in dense


def test_a_feature_that_the_engine_lacks_still_runs_in_transformers(tmp_path, caplog):
    model = save_model(tmp_path, "Qwen2", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    engine = Engine.load(tmp_path, "ngram", policy=Fixed(2))
    assert isinstance(engine.target, Adapted) and "'dynamic', which is not supported" in caplog.text
    assert engine.generate(TOKENS, max_new_tokens=1).token_ids == [int(expected(model).logits[0, -1].argmax())]
    with pytest.raises(UserError, match="'dynamic', which is not supported"):
        Engine.load(tmp_path, None, quant="q8_0")


@pytest.mark.parametrize(
    "config, message",
    [
        ({"logits_scaling": 0}, "'logits_scaling' is 0.0, and should be above 0"),
        ({"num_local_experts": 2}, "'num_local_experts' is 2, and should be 3 or more"),
        ({"num_local_experts": 7}, "missing: .*experts.6"),
        ({"num_local_experts": 10**9}, "exceeds the number of tensors"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, config, message):
    save_model(tmp_path / "sound", "GraniteMoe", **GRANITE)
    with pytest.raises(UserError, match=message):
        Engine.load(altered(tmp_path / "sound", tmp_path / "model", config), None)


@pytest.mark.parametrize(
    "target, drafter", [("granite_moe", "n-gram"), pytest.param("smollm2_1_7b", "small model", marks=pytest.mark.hub)]
)
def test_a_preset_without_dspark_has_another_usual_drafter(tmp_path, monkeypatch, cli, target, drafter):
    save_model(folder := tmp_path / "model", "Llama")
    for module in ("spec.loading.resolve", "drafter.registry"):
        monkeypatch.setattr(f"{module}.locate", lambda *_: folder)
    assert cli(f"target={target}", "prompt_ids=[1]", "max_new_tokens=3", "out=o") is None
    assert json.loads((tmp_path / "o" / "summary.json").read_text())["drafter"]["name"] == drafter
