import json

import pytest

from experiments.llama_cpp import SPECULATOR, LlamaCpp
from spec import UserError
from tests.files import tiny
from tests.support import PAIR, llama_cpp_prefix

MODEL = "glm-tiny-q2k.gguf"


def test_both_engines_are_timed_on_one_file(cli, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    options = "drafter=mtp", "prompt_ids=[1,2,3]", "max_new_tokens=6", "ignore_eos=true", "threads=1", "out=o"
    assert cli("task=peer", f"peer.build={llama_cpp_prefix()}", "target.path=m.gguf", *options) is None
    summary = json.loads((tmp_path / "o" / "summary.json").read_text())
    measures = {"decode", "prefill", *(f"verify {n}" for n in range(1, 9)), "speculation, against its plain decode"}
    assert set(summary["ratios"]) == measures and summary["identical"]
    for row in summary["ratios"].values():
        assert row["low"] <= row["ratio"] == pytest.approx(row["our_tps"] / row["peer_tps"])
    assert 0 < summary["step_bytes"] < (tmp_path / "m.gguf").stat().st_size
    assert "of the measured memory bandwidth" in capsys.readouterr().out


def test_mistakes(cli, tmp_path):
    build, model = f"peer.build={llama_cpp_prefix()}", f"target.path={tiny(MODEL)}"
    (tmp_path / "libllama.so").write_text("no library")
    assert "needs peer.build" in cli("task=peer", model)
    assert "holds no libllama" in cli("task=peer", model, "peer.build=nowhere")
    assert ".gguf file" in cli("task=peer", build, f"target.path={PAIR / 'target'}")
    assert "llama.cpp cannot run" in cli("task=peer", model, "peer.build=.", "drafter=none", "prompt_ids=[1]", "out=o")
    assert not (tmp_path / "o").exists()


def test_its_speculation_is_read_from_its_log(tmp_path):
    (tmp_path / "libllama.so").touch()
    peer, program = LlamaCpp(tmp_path, tmp_path / "model", 64, 1), tmp_path / SPECULATOR
    peer.close()
    program.write_text("#!/bin/sh\nprintf 'I decoded   21 tokens in    0.250 seconds\\nI n_accept  = 9\\n' >&2\n")
    program.chmod(0o755)
    assert peer.speculate(tmp_path / "drafter", "Hi", 20, 2) == (21, 0.25, 9)
    program.write_text("#!/bin/sh\necho 'GGML_ASSERT(d2t) failed' >&2; exit 1\n")
    with pytest.raises(UserError, match=r"peer\.drafter=.*GGML_ASSERT"):
        peer.speculate(tmp_path / "drafter", "Hi", 20, 2)
