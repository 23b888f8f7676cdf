"""task=convert, against llama.cpp's converter, quantizer and engine."""

import errno
import fcntl
import json
import os
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from spec import Engine
from target.checkpoint import writer
from target.checkpoint.quantize import quantize
from target.models.load import open_checkpoint
from tests.files import as_fp8, read_gguf, tiny
from tests.support import altered, fixed_engine, forward


@pytest.fixture
def convert(cli):
    return lambda *options, source=None: cli("task=convert", f"target.path={source or tiny()}", *options)


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.slow
@pytest.mark.parametrize("experts, most", [("q2_k", 0.3), ("q4_k", 0.075), ("q8_0", 0.006)])
def test_a_conversion_has_what_llama_cpps_has(convert, tmp_path, experts, most):
    assert convert(f"convert.experts={experts}", "out=o") is None
    (path,) = (tmp_path / "o").iterdir()
    (_, keys, tensors), (_, their_keys, _) = read_gguf(path), read_gguf(tiny("glm-tiny-q2k.gguf"))
    cosmetic = ("general.", "tokenizer.ggml.padding", "tokenizer.ggml.unknown")
    assert {key: keys.get(key) for key in their_keys if not key.startswith(cosmetic)} == {
        key: value for key, value in their_keys.items() if not key.startswith(cosmetic)
    }
    ours, theirs = open_checkpoint(path), open_checkpoint(tiny("glm-tiny-bf16.gguf"))
    assert set(ours) == set(theirs)
    assert {tensor.kind for name, tensor in tensors.items() if "_exps" in name} == {experts.upper()}
    for name in theirs:
        limit = most if ".experts." in name else 0.007 if ours.weights[name].kind == "q8_0" else 0
        assert error(ours[name], theirs[name].float()) <= limit, name


@pytest.mark.slow
@pytest.mark.parametrize("file", ["glm-tiny-q2k.gguf", "glm-tiny-iq2mix-00001-of-00003.gguf"])
def test_the_quantizer_loses_no_more_than_llama_cpps(file):
    source, theirs = open_checkpoint(tiny("glm-tiny-bf16.gguf")), open_checkpoint(tiny(file))
    for name in (name for name, weight in theirs.weights.items() if weight.kind in ("q2_k", "q4_k")):
        kind, values = theirs.weights[name].kind, source[name].float()
        ours = gguf.dequantize(quantize(values.numpy(), kind), gguf.GGMLQuantizationType[kind.upper()])
        assert error(torch.from_numpy(ours), values) < 1.01 * error(theirs[name], values), name


@pytest.mark.parametrize("kind", ["q2_k", "q4_k"])
def test_the_quantizer_on_awkward_rows(kind):
    rows = np.random.default_rng(0).normal(size=(6, 256)).astype(np.float32)
    rows[0], rows[1], rows[2], rows[3], rows[4, 1:] = 0, 3, -3, np.abs(rows[3]) + 1, 0
    with np.errstate(all="raise", under="ignore"):
        kept = gguf.dequantize(quantize(rows, kind), gguf.GGMLQuantizationType[kind.upper()])
    assert (np.linalg.norm(kept - rows, axis=1) <= [0, 0.1, 0.1, 8, 0.01, 6]).all()


@pytest.mark.slow
def test_fp8_converts_as_its_values_do(convert, tmp_path):
    for parent in ("a", "b"):
        (tmp_path / parent).mkdir()
    as_fp8(tiny(), tmp_path / "a" / "model", tmp_path / "b" / "model")
    for parent in ("a", "b"):
        (tmp_path / parent / "model" / "chat_template.jinja").write_text("[gMASK]{{ messages[0].content }}")
        assert convert(f"out={parent}.gguf", source=tmp_path / parent / "model") is None
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert fixed_engine(tmp_path / "a.gguf", "mtp").tokenizer.chat("a")[0] == 308


@pytest.mark.slow
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_conversion_looks_unfinished_and_resumes(convert, tmp_path, monkeypatch, fault):
    assert convert("out=whole.gguf") is None
    writes, write_at = [], writer.write_at

    def failing(file, data, offset):
        writes.append(offset)
        write_at(file, b"\xff" * len(data) if len(writes) == 120 else data, offset)
        if len(writes) == 120:
            raise fault

    monkeypatch.setattr(writer, "write_at", failing)
    outcome = convert("out=o/model.gguf")
    assert outcome == 130 if isinstance(fault, KeyboardInterrupt) else "No space left" in outcome
    assert not list(tmp_path.glob("o/*.gguf")) and (tmp_path / "o/model.gguf.partial").read_bytes()[:4] != b"GGUF"
    assert "other settings" in convert("out=o/model.gguf", "convert.experts=q2_k")
    with (tmp_path / "o/model.gguf.partial").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another conversion" in convert("out=o/model.gguf")
    assert convert("out=o/model.gguf") is None
    assert len(writes) < len(set(writes)) + 8
    assert [file.read_bytes() for file in (tmp_path / "o").iterdir()] == [(tmp_path / "whole.gguf").read_bytes()]


@pytest.mark.slow
def test_a_tokenizer_with_no_merges_converts(convert, tmp_path):
    file = altered(tiny(), tmp_path / "model") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["merges"] = []
    file.write_text(json.dumps(tokenizer))
    assert convert("out=o.gguf", source=file.parent) is None
    ours, theirs = (Engine.load(path, None).tokenizer for path in (tmp_path / "o.gguf", file.parent))
    assert ours.encode("the river") == theirs.encode("the river")


@pytest.mark.slow
def test_what_cannot_be_converted_is_named_first(convert, cli, tmp_path, monkeypatch, llama):
    (tmp_path / "mine.gguf").write_text("mine")
    assert "never overwritten" in convert("out=mine.gguf") and (tmp_path / "mine.gguf").read_text() == "mine"
    assert "q2_k, q4_k, q8_0" in convert("convert.experts=iq2_xxs")
    assert "convert.experts" in convert("target.quant=q8_0")
    assert "takes a GLM-5.2 in safetensors" in convert(source=llama)
    assert "takes a GLM-5.2 in safetensors" in convert(source=tiny("glm-tiny-q2k.gguf"))
    assert "target.path" in cli("task=convert")
    folder = altered(tiny(), tmp_path / "scaled", {"rope_parameters": {"rope_type": "linear", "factor": 2}})
    assert "scaled rotary" in convert(source=folder)
    (altered(tiny(), tmp_path / "bare") / "tokenizer.json").unlink()
    assert "no tokenizer.json" in convert(source=tmp_path / "bare")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
        assert "Free some space" in convert("out=o")
    assert not list(tmp_path.rglob("*.partial*"))
    broken = altered(tiny(), tmp_path / "nan", tensors={"model.norm.weight": torch.full((256,), torch.nan)})
    assert "output_norm.weight holds NaN" in convert("out=o", source=broken)


@pytest.mark.slow
@pytest.mark.parametrize("experts", ["q2_k", "q4_k", "q8_0"])
def test_llama_cpp_loads_it_and_agrees(convert, tmp_path, llama_cpp, experts):
    assert convert(f"convert.experts={experts}", "out=model.gguf") is None
    path, text = tmp_path / "model.gguf", json.loads(tiny("expected.json").read_text())["prompts"]["long"]["text"]
    tokens, logits = llama_cpp(path, f"[gMASK]{text}<think>", widen=True)
    engine = Engine.load(path, None, dtype="float32")
    assert engine.tokenizer.encode(f"[gMASK]{text}<think>") == tokens
    # Builds from before mid-2026 ignore the indexer, so they hold the true model only up to its top-k.
    rows = len(tokens) if os.environ.get("SPEC_LLAMA_CPP_INDEXES") else 32
    torch.testing.assert_close(forward(engine.target, tokens)[0][:rows], logits[:rows], atol=1e-3, rtol=0)
    _, stored = llama_cpp(path, f"[gMASK]{text}<think>", widen=False)
    ours, _ = forward(Engine.load(path, None).target, tokens)
    assert ((ours - stored)[:rows].norm(dim=1) / stored[:rows].norm(dim=1)).median() < 0.15
