import json
from contextlib import closing

import pytest

from experiments.llama_cpp import SETTINGS, SPECULATOR, LlamaCpp, PeerDrafter
from spec import Run, UserError
from tests.deepseek import tiny_v4
from tests.files import Hole, tiny, write_gguf
from tests.support import GOLDEN, PAIR, llama_cpp_prefix

MODEL = "glm-tiny-q2k.gguf"


@pytest.mark.slow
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
    said = "of our probe of the memory" if summary["bandwidth_share"] > 1 else "of the measured memory bandwidth"
    assert said in capsys.readouterr().out


@pytest.mark.slow
def test_mistakes(cli, tmp_path):
    build, model = f"peer.build={llama_cpp_prefix()}", f"target.path={tiny(MODEL)}"
    (tmp_path / "libllama.so").write_text("no library")
    assert "needs peer.build" in cli("task=peer", model)
    assert "holds no libllama" in cli("task=peer", model, "peer.build=nowhere")
    assert ".gguf file" in cli("task=peer", build, f"target.path={PAIR / 'target'}")
    assert "llama.cpp cannot run" in cli("task=peer", model, "peer.build=.", "drafter=none", "prompt_ids=[1]", "out=o")
    assert "is not a .gguf file" in cli("task=peer", build, model, f"peer.drafter={PAIR}")
    assert not (tmp_path / "o").exists()


@pytest.mark.slow
def test_llama_cpp_gets_its_faster_setting_in_each_measure(cli, monkeypatch, capsys):
    def seconds(self, setting, position, passes):
        """Flash attention is faster only from four rows on."""
        return [1 if (len(tokens) >= 4) == (setting == "-fa on") else 2 for tokens, _ in passes]

    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(LlamaCpp, "run", seconds)
    line = "drafter=none", "prompt_ids=[1,2,3,4,5]", "max_new_tokens=4", "ignore_eos=true", "repeats=1", "out=o"
    assert cli("task=peer", f"peer.build={llama_cpp_prefix()}", f"target.path={tiny(MODEL)}", *line) is None
    found = {measure: (row["peer_setting"], row["peer_tps"]) for measure, row in Run("o").summary["ratios"].items()}
    verifying = {f"verify {n}": ("-fa on" if n >= 4 else "-fa off", n) for n in range(1, 9)}
    assert found == {"decode": ("-fa off", 1), "prefill": ("-fa on", 5), **verifying}
    assert "-fa off" in capsys.readouterr().out


@pytest.mark.slow
def test_a_setting_that_crashes_llama_cpp_is_left_out(cli, monkeypatch, caplog):
    def run(self, setting, *passes, own=LlamaCpp.run):
        if setting == "-fa on":
            self.worker.kill()
        return own(self, setting, *passes)

    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(LlamaCpp, "run", run)
    line = "target.path=m.gguf", "drafter=none", "prompt_ids=[1]", "max_new_tokens=3", "ignore_eos=true", "threads=1"
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    assert cli("task=peer", f"peer.build={llama_cpp_prefix()}", *line, "repeats=2", "out=o") is None
    assert {setting for row in Run("o").summary["ratios"].values() for setting in row["peer_tps_by_setting"]} == {
        "-fa off"
    }
    assert caplog.text.count("it crashed") == 1


@pytest.mark.slow
def test_each_setting_reaches_llama_cpp(cli, tmp_path):
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    with closing(LlamaCpp(llama_cpp_prefix(), tmp_path / "m.gguf", 64, 1)) as peer:
        for setting in SETTINGS:
            peer.run(setting, 0, [([1, 2], False)])
        peer.log.seek(0)
        assert [line.split()[-1] for line in peer.log if "flash_attn " in line] == ["enabled", "disabled"]


@pytest.mark.slow
def test_llama_cpp_speculates_with_a_small_model(cli, tmp_path, monkeypatch):
    """The drafter is a copy of the target, so its drafts are right."""
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    (tmp_path / "small.gguf").write_bytes((tmp_path / "m.gguf").read_bytes())
    line = "peer.drafter=small.gguf", "drafter=mtp", "prompt=Hello", "max_new_tokens=9", "ignore_eos=true", "repeats=1"
    assert (
        cli("task=peer", f"peer.build={llama_cpp_prefix()}", "target.path=m.gguf", *line, "threads=1", "out=o") is None
    )
    summary = Run("o").summary
    assert summary["peer_spec_type"] == "draft-simple" and 2 < summary["peer_accepted_length"] <= 3
    speeds = summary["ratios"]["speculation"]
    assert speeds["peer_tps"] == pytest.approx(max(speeds["peer_tps_by_setting"].values()))


@pytest.mark.slow
def test_each_kind_of_drafter_gets_its_spec_type(tmp_path):
    def written(layout, *names):
        return write_gguf(tmp_path / f"{layout}.gguf", layout, {}, dict.fromkeys(names, Hole("F32", (4,))))

    files = [
        (GOLDEN.with_name("released") / "drafter.gguf", "dspark"),
        (tiny_v4("v4-tiny-dspark.gguf"), "dspark"),
        (tiny_v4("v4-tiny-mtp.gguf"), "mtp"),
        (tiny(MODEL), "mtp"),  # the target's own layer
        (tiny("glm-tiny-bf16.gguf"), "simple"),  # another whole model, though it has an MTP layer
        (written("dflash", "fc.weight"), "dflash"),
        (written("eagle3", "fc.weight"), "eagle3"),
        (written("llama", "blk.0.attn_q.weight"), "simple"),
        (written("gemma4-assistant", "blk.0.attn_q.weight", "nextn.pre_projection.weight"), "mtp"),
    ]
    assert [PeerDrafter.read(path, tiny(MODEL), 2).kind for path, _ in files] == [f"draft-{kind}" for _, kind in files]


def test_its_speculation_is_read_from_its_log(tmp_path, monkeypatch):
    (tmp_path / "libllama.so").touch()
    peer, program = LlamaCpp(tmp_path, tmp_path / "model", 64, 1), tmp_path / SPECULATOR
    peer.close()

    def speculate(script):
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return peer.speculate("-fa off", PeerDrafter(tmp_path / "drafter", "draft-dflash", 2), "Hi", 20, False)

    log = "printf 'I decoded   21 tokens in    0.250 seconds\\nI n_drafted = {}\\nI n_accept  = {}\\n' >&2"
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "ngram-mod")
    assert speculate(f'echo "$@" $LLAMA_ARG_SPEC_TYPE > {tmp_path}/line; {log.format(20, 9)}') == (21, 0.25, 9)
    line = (tmp_path / "line").read_text()
    assert "-fa off" in line and "--spec-type draft-dflash" in line and "ngram" not in line
    assert speculate(f"mkdir {tmp_path}/once 2>&- || {log.format(20, 8)}").accepted == 8  # its first log is lost
    with pytest.raises(UserError, match="drafted nothing"):
        speculate(log.format(0, 0))
    with pytest.raises(UserError, match=r"peer\.drafter=.* as draft-dflash.*GGML_ASSERT"):
        speculate("echo 'GGML_ASSERT(d2t) failed' >&2; exit 1")
