import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from experiments.llama_cpp import FLASH, Build, LlamaCpp, PeerDrafter
from experiments.peer_servers import server_command
from experiments.rivals import Passes, Rival, Rivals, Text, Timed, against_best, contenders
from experiments.tune.engines import Draft, Method
from spec import Run, Sampling, UserError
from spec.cli.peer import PeerSettings
from spec.prompts.records import Job
from tests.deepseek import tiny_v4
from tests.files import Hole, tiny, write_gguf
from tests.support import GOLDEN, PAIR, RELEASES, llama_cpp_prefix

MODEL = "glm-tiny-q2k.gguf"
IK = os.environ.get("SPEC_IK_LLAMA_CPP")  # a build of the fork, which the tests then run too


def write_speller(cli, folder):
    """Writes m.gguf, a tiny GLM that prefers letters, as llama-server fails on a reply that is not UTF-8."""
    source = shutil.copytree(tiny(), folder / "speller", copy_function=shutil.copyfile)
    tensors, vocab = (
        load_file(source / "model.safetensors"),
        Tokenizer.from_file(f"{source}/tokenizer.json").get_vocab(),
    )
    letters = [id for token, id in vocab.items() if token.isascii() and token.isalpha()]
    head = tensors["lm_head.weight"]
    tensors["lm_head.weight"] = torch.zeros_like(head).index_copy(0, torch.tensor(letters), head[letters])
    save_file(tensors, source / "model.safetensors")
    assert cli("task=convert", f"target.path={source}", f"out={folder / 'm.gguf'}") is None


@pytest.mark.slow
def test_both_engines_are_timed_on_one_file(cli, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    options = "drafter=mtp", "prompt_ids=[1,2,3]", "max_new_tokens=6", "ignore_eos=true", "threads=1", "out=o"
    builds = f"peer.build=[{llama_cpp_prefix()},{llama_cpp_prefix()}]"
    assert cli("task=peer", builds, "target.path=m.gguf", *options) is None
    summary = json.loads((tmp_path / "o" / "summary.json").read_text())
    measures = {"decode", "prefill", *(f"verify {n}" for n in range(1, 9)), "speculation, against its plain decode"}
    assert set(summary["ratios"]) == measures and summary["identical"]
    assert {label.split()[0] for label in summary["peer_trial"]} == {*summary["peers"]} and len(summary["peers"]) == 2
    for row in summary["ratios"].values():
        assert row["peer_tps"] == pytest.approx(max(max(speeds.values()) for speeds in row["tps_by_peer"].values()))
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
            self.worker = self.worker or self._start()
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
    with closing(LlamaCpp(*Build.all_in([llama_cpp_prefix()]), tmp_path / "m.gguf", 64, 1)) as peer:
        for setting in FLASH:
            peer.run(setting, 0, [([1, 2], False)])
        peer.log.seek(0)
        assert [line.split()[-1] for line in peer.log if "flash_attn " in line] == ["enabled", "disabled"]


@pytest.mark.slow
def test_llama_cpp_speculates_with_a_small_model(cli, tmp_path, monkeypatch):
    """The drafter is a copy of the target, so its drafts are right."""
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)
    write_speller(cli, tmp_path)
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


@pytest.mark.slow
def test_a_drafter_that_no_peer_can_run_is_refused(cli, monkeypatch):
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    write_gguf(Path("broken.gguf"), "llama", {}, {"blk.0.attn_q.weight": Hole("F32", (4,))})
    line = "target.path=m.gguf", "peer.drafter=broken.gguf", "drafter=none", "prompt_ids=[1]", "max_new_tokens=3"
    assert "ended before it was ready" in cli("task=peer", f"peer.build={llama_cpp_prefix()}", *line, "ignore_eos=true")


@pytest.mark.slow
@pytest.mark.parametrize("folder", [llama_cpp_prefix, *[lambda: Path(IK)] * bool(IK)])
def test_a_blank_cache_holds_its_rows(cli, tmp_path, folder):
    """The worker refuses a position that its cache does not hold."""
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    (build,) = Build.all_in([folder()])
    model = RELEASES / "gemma4_moe" / "model.gguf" if build.is_ik else tmp_path / "m.gguf"  # its GLM has fixed widths
    with closing(LlamaCpp(build, model, 128, 1, blank=100)) as peer:
        for setting in build.settings():
            assert len(peer.run(setting, 100, [([1, 2], False), ([3], True)])) == 2
        peer.release(setting)
        assert peer.run(FLASH[0], 103, [([4], False)])
        with pytest.raises(UserError, match="did not go back to position 101"):
            peer.run(setting, 101, [([1], False)])


class Scripted(Rival):
    """A rival with set speeds, which counts how many are in memory."""

    def __init__(self, label, speeds, loaded):
        super().__init__(*label.split(" ", 1))
        self.speeds, self.loaded = speeds, loaded

    def time(self, text):
        self.loaded.append(self.loaded[-1] | {self.label})
        if not self.speeds:
            raise UserError("It crashed.\nTry another.")
        return {measure: Timed(rate, 1.0) for measure, rate in self.speeds.items()}

    def close(self):
        self.loaded.append(self.loaded[-1] - {self.label})


def test_each_measure_is_against_the_fastest_setting_of_any_peer():
    speeds = {
        "a slow": {"decode": 5, "prefill": 50},
        "a -fa off": {"decode": 20, "prefill": 60},
        "b broken": {},
        "b -fa on": {"decode": 18, "prefill": 100},
        "b -fa on -rtr": {"decode": 10, "prefill": 200},
        "b third": {"decode": 17, "prefill": 159},
    }
    loaded = [set()]
    with Rivals(Scripted(label, rates, loaded) for label, rates in speeds.items()) as rivals:
        trial = rivals.try_out([None])
        assert trial == {label: rates for label, rates in speeds.items() if rates}
        assert {*rivals.left} == loaded[-1] == {"a -fa off", "b -fa on", "b -fa on -rtr"}
        turns = json.loads(json.dumps([rivals.time(None, number) for number in range(5)]))
    assert rivals.failures == {"b broken": "It crashed."} and max(map(len, loaded)) == 4 and not loaded[-1]
    decode, prefill = (against_best([Timed(40, 1.0)] * 5, turns, [name], 5) for name in ("decode", "prefill"))
    assert (decode["peer"], decode["peer_setting"], decode["ratio"]) == ("a", "-fa off", 2)
    assert (prefill["peer"], prefill["peer_setting"], prefill["ratio"]) == ("b", "-fa on -rtr", 0.2)
    assert decode["tps_by_peer"] == {"a": {"-fa off": 20}, "b": {"-fa on": 18, "-fa on -rtr": 10}}
    assert contenders(trial, ["prefill"]) == {"b -fa on -rtr"}


def test_builds_are_told_apart_by_their_libraries(tmp_path, monkeypatch):
    for name, library, content in (("a", "bin", b""), ("b c", "src", b"llama_set_offload_policy"), ("d", "lib", b"")):
        for folder in {library, "bin"}:
            (tmp_path / name / folder).mkdir(parents=True)
        (tmp_path / name / library / "libllama.so").write_bytes(content)
        (tmp_path / name / "bin" / "llama-server").touch()
    monkeypatch.chdir(tmp_path)
    assert PeerSettings("a").folders == PeerSettings(["a"]).folders == [Path("a")]
    builds = Build.all_in(PeerSettings("[a, 'b c/bin',d]").folders)
    assert [build.name for build in builds] == ["llama.cpp", "ik_llama.cpp", "llama.cpp#2"]
    assert [len(build.settings()) for build in builds] == [2, 4, 2] and "-fa on -dsa -rtr" in builds[1].settings(True)
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "ngram-mod")
    drafts = [Draft(Method("model", "model", 3, "small.gguf"), 3)]
    ours, theirs = (server_command(LlamaCpp(build, Path("m"), 61, 2), "-fa off", drafts).line() for build in builds[:2])
    assert ours.startswith("env -u LLAMA_ARG_SPEC_TYPE") and "-c 64" in ours and "--spec-type draft-simple" in ours
    assert theirs.endswith("--log-disable --model-draft small.gguf --spec-type draft:n_max=3,n_min=0,p_min=0")


def test_repacking_is_left_out_if_its_copy_would_not_fit(monkeypatch):
    monkeypatch.setattr("experiments.rivals.free_host_memory", lambda: 1000)
    library = LlamaCpp(Build("ik_llama.cpp", Path(), Path(), True), RELEASES / "qwen3_5" / "model.gguf", 64, 1)
    with pytest.raises(UserError, match="Repacking the weights takes"):
        Passes(library, "-fa on -rtr").time(Text(Job([1], Sampling(), "")))
    assert not library.worker
