import subprocess

import pytest

from spec import Run
from target.kernels.cpu.ops import CpuKernels
from tests.files import tiny
from tests.support import llama_cpp_prefix

pytestmark = pytest.mark.slow

pytest.importorskip("triton")
QUICK = "task=selftest", "device=cpu", "selftest.only=[tanh]", "selftest.architectures=[]"


def test_it_checks_times_interprets_and_compiles(cli, tmp_path, capsys):
    assert cli(*QUICK[:2], "selftest.only=[iq2_xs,route]", "selftest.architectures=[sm_90]", "out=o") is None
    summary, printed = Run(tmp_path / "o").summary, capsys.readouterr().out
    native, interpreted = summary["back_ends"]
    assert native["cases"][0]["bandwidth_share"] > 0 and interpreted["kernels"] == "interpreted triton"
    assert {entry["kernel"] for entry in summary["compiled"]["sm_90"]} >= {"multiply", "route"}
    assert all(text in printed for text in ("iq2_xs dense", "GB/s", "sm_90: ", "nothing below has run on one"))


def test_a_wrong_kernel_fails_it(cli, monkeypatch, capsys):
    monkeypatch.setattr(CpuKernels, "tanh", lambda self, x, cap: x)
    assert "1 checks failed" in cli(*QUICK) and "from its reference kernel" in capsys.readouterr().out
    assert "sm_90" in cli("task=selftest", "selftest.architectures=[sm_9]")


def test_log_probabilities_that_llama_cpp_saved(cli, tmp_path):
    model, programs = tiny("glm-tiny-bf16.gguf"), llama_cpp_prefix() / "bin"
    (tmp_path / "text").write_text("When the rain stops, count the 25 cats. " * 12)
    line = [programs / "llama-perplexity", "-m", model, "-f", "text", "-c", "32", "-b", "32", "-t", "1"]
    subprocess.run([*line, "--kl-divergence-base", "saved"], check=True, capture_output=True)
    assert cli(*QUICK, f"target.path={model}", "selftest.logprobs=saved", "out=o") is None
    found = Run(tmp_path / "o").summary["logprobs"]
    assert found["tokens"] >= 60 and found["same_top"] > 0.9 and abs(found["divergence"]) < 0.02
    assert "1 checks failed" in cli(*QUICK, f"target.path={tiny('glm-tiny-q2k.gguf')}", "selftest.logprobs=saved")
    assert "llama-perplexity" in cli(*QUICK, "selftest.logprobs=text")
