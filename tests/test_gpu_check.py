"""The GPU check, as far as it goes with no GPU."""

import getpass
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest

from experiments.gpu_check import command, runner
from experiments.gpu_check.stages import Stage
from target.kernels.cuda.tuning import Table
from tests.gpu_check.stages import STAGES
from tests.gpu_check.wheels import TRAVELLING, with_dependencies
from tests.support import ROOT

pytest.importorskip("triton")


def check(*arguments, cwd=ROOT, python=(sys.executable,), **variables):
    line = [*python, "-m", "tests.gpu_check", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)


def lines_of(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def endings(out):
    return {line["stage"]: (line["status"], " ".join(line["reasons"])) for line in lines_of(out) if "status" in line}


@pytest.fixture
def tree(tmp_path):
    for name in ("conf", "drafter", "experiments", "spec", "target", "tests"):
        shutil.copytree(ROOT / name, tmp_path / "tree" / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "tree")
    return tmp_path / "tree"


def without(folder, names):
    """A Python that has this one's packages, except for those."""
    from importlib import metadata

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    hidden = {file.parts[0] for name in (*names, "spec") for file in metadata.files(name)}
    for entry in metadata.distribution("pytest").locate_file("").iterdir():
        if entry.name not in hidden:
            (site / entry.name).symlink_to(entry)
    return [folder / "bin" / "python"]


def plant(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1
    file.write_text(text.replace(old, new))


def stages_of(tmp_path, monkeypatch, *arguments, **stages):
    """Runs stages that only sleep or skip, and returns the exit status."""
    (tmp_path / "own_stages.py").write_text(OWN_STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["check", "--rehearse", "--out", str(tmp_path), *arguments])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    stages = {name: stage._replace(function=f"own_stages:{stage.function}") for name, stage in stages.items()}
    with pytest.raises(SystemExit) as stop:
        command.check(command.parser_for("check", stages), stages)
    return stop.value.code


OWN_STAGES = """
import getpass, pathlib, platform, time
from experiments.gpu_check.stage import Skipped
def quick(setup):
    setup.note(began=time.time())
    setup.check("nothing", lambda: time.sleep(0.3))
    setup.note(ended=time.time())
def endless(setup):
    setup.check("the long wait", lambda: time.sleep(99))
def needless(setup):
    raise Skipped("it needs two GPUs")
def telling(setup):
    place = f"{getpass.getuser()} on {platform.node()}, in {pathlib.Path.home()}/x and {setup.results.out}"
    setup.check("a file", lambda: pathlib.Path("/srv/private/model.gguf").read_text())
    setup.note(headline=f"100 t/s at K=3 for {place}, by https://mirror.example.org/a and 10.1.2.3")
"""


def test_a_stage_that_does_not_apply_is_no_failure(tmp_path, monkeypatch):
    stages = dict(a=Stage("needless", background=True), b=Stage("quick", after="a"), c=Stage("quick"))
    assert stages_of(tmp_path, monkeypatch, **stages) == 0
    assert {name: status for name, (status, _) in endings(tmp_path).items()} == dict(
        a="skipped", b="skipped", c="passed"
    )


@pytest.mark.slow
def test_the_check_ends_in_time_and_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    began = time.monotonic()
    assert (
        stages_of(tmp_path, monkeypatch, "--minutes=0.1", a=Stage("quick"), b=Stage("endless"), c=Stage("quick")) == 2
    )
    assert time.monotonic() - began < 30 and "python -m check b c" in capsys.readouterr().out
    assert endings(tmp_path)["b"] == ("unfinished", "its time ran out, in or after the long wait")


@pytest.mark.slow
def test_a_silent_stage_has_hung(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SILENT_SECONDS", 0.5)
    assert stages_of(tmp_path, monkeypatch, a=Stage("endless"), b=Stage("quick")) == 1
    assert "hung" in endings(tmp_path)["a"][1] and endings(tmp_path)["b"][0] == "passed"


@pytest.mark.parametrize("gib, together", [(11, "a"), (23, "abc"), (139, "abcd")])
def test_stages_run_together_only_as_far_as_they_fit(tmp_path, monkeypatch, gib, together):
    monkeypatch.setattr(runner, "cores", lambda: 16)
    stages = dict(a=Stage("", 5), b=Stage("", 9), c=Stage("", 8), d=Stage("", 5), timed=Stage(""))
    own = runner.Runner(stages, Namespace(out=tmp_path, rehearse=False, minutes=None), tmp_path, [])
    own.results.append("versions", free_bytes=gib << 30)
    while name := own._next():
        own.running[own.waiting.pop(own.waiting.index(name))] = None
    assert "".join(own.running) == together and own.deadline - time.time() < 590


def test_the_report_names_no_path_host_or_user(tmp_path, monkeypatch):
    (out := tmp_path / "my secret plans").mkdir()
    assert stages_of(out, monkeypatch, a=Stage("telling")) == 1
    text = (out / "report.json").read_text()
    private = "secret", "private", "mirror", "10.1.2", str(ROOT), str(Path.home()), platform.node(), getpass.getuser()
    assert [word for word in private if re.search(rf"(?<!\w){re.escape(word)}\b", text)] == []
    assert "100 t/s at K=3" in text and "FileNotFoundError" in text and "experiments/gpu_check/stage.py" in text


def test_other_tiles_must_win_by_a_margin():
    from experiments.gpu_check.tuning import best_of

    entries = [{"seconds": {1: 1.0}}, {"rejected": "wrong"}, {"seconds": {1: 0.97}}, {"seconds": {1: 0.9}}]
    assert best_of(entries[:3]) is entries[0] and best_of(entries) is entries[3]


@pytest.mark.slow
def test_with_no_gpu_nothing_passes(tmp_path):
    result = check("versions", "--out", tmp_path)
    assert result.returncode == 2 and "0 passed, 0 failed, 1 not run" in result.stdout
    assert "finds no" in endings(tmp_path)["versions"][1]
    assert "no stage version" in check("version").stderr


@pytest.mark.slow
def test_the_counts():
    found = json.loads(check("--count").stdout.splitlines()[-1])
    instructions = found["instructions_per_weight"]
    assert found["launches_per_layer"] == found["launches_for_four_rows"] == 16
    assert 1.5 < instructions["iq2_xxs"] <= 2.4 and 1.5 < instructions["iq3_xxs"] <= 2.8
    assert min(found["least_programs"].values()) >= 100 and found["reads_of_a_bf16_weight"] == 8
    assert all(1 <= read <= 1.25 for name, read in found["keys_read_for_eight_rows"].items() if "Qwen3" in name)
    assert found["keys_read_for_eight_rows"]["MLA with 16 heads, a chain"] == 2
    assert found["attention_launches_in_a_chunk"]["Qwen3-8B bf16"] == 1
    assert 20 < min(found["launches_in_a_v4_layer"].values()) < max(found["launches_in_a_v4_layer"].values()) <= 30
    assert set(found["qwen3_layers_on_the_cpu"].values()) == {0}
    assert not any(found["spilled_bytes"].values()) and 1 < found["attention_bytes_over_keys"] <= 2


@pytest.mark.slow
def test_planted_faults_are_named_and_later_stages_run(tree, tmp_path):
    cuda = tree / "target/kernels/cuda"
    plant(cuda / "rows.py", "2 * tl.sigmoid(2 * finite_or_nan(x)", "2 * tl.sigmoid(finite_or_nan(x)")
    plant(cuda / "rows.py", "x = swiglu(x, y, factor)", "x = swiglu(x, y, factor) * (1 + 1e-6 * tl.num_programs(0))")
    plant(
        cuda / "fused/consumers.py",
        "swiglu(gate, up, limit),",
        "swiglu(gate, up, limit) * (1 + 2e-3 * (tl.num_programs(0) > 3)),",
    )
    plant(
        tree / "spec/selftest/kernels.py",
        "        return FLUSH_BYTES / min(",
        "        while True: pass\n        return min(",
    )
    python = without(tmp_path / "python", ["matplotlib"])
    assert check("--rehearse", "versions", "--limit=10", "--out", tmp_path, cwd=tree).returncode == 2
    result = check("--rehearse", "references,invariance", "pair", "offload", "--out", tmp_path, cwd=tree, python=python)
    found = endings(tmp_path)
    assert found["versions"][0] == "unfinished" and "bandwidth" in found["versions"][1]
    assert "tanh: at 17 rows" in found["references"][1] and "swiglu: a row's bits depend" in found["references"][1]
    assert found["invariance"][0] == "failed" and "step of 2 rows differ" in result.stdout
    assert found["pair"] == ("not run", "it needs the package matplotlib") and found["offload"] == ("passed", "")
    assert result.returncode == 1 and "in bandwidth" in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
def test_a_rehearsal_needs_only_the_tree_and_the_pack(tree, tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tree, check=True)
    shutil.copy(ROOT / ".gitignore", tree)
    packing = check("--pack", cwd=tree, SPEC_SHARED=str(tmp_path / "none"))
    assert packing.returncode == 0, packing.stderr
    lacking = set(with_dependencies(TRAVELLING)) - {"pyyaml", "packaging", "typing-extensions"}
    bare = {"HF_HOME": str(tmp_path / "hub"), "SPEC_SHARED": str(tmp_path / "none"), "PIP_NO_INDEX": "1"}
    result = check(
        "--rehearse", "--out", tmp_path / "o", cwd=tree, python=without(tmp_path / "python", lacking), **bare
    )
    assert endings(tmp_path / "o") == dict.fromkeys(STAGES, ("passed", "")), result.stdout
    assert result.returncode == 0 and len(result.stdout.splitlines()) < 60
    assert {line["kind"] for line in lines_of(tmp_path / "o")} == {"rehearsal"}
    assert sorted(os.listdir(tmp_path / "o")) == [
        "log.txt",
        "report.json",
        "results.jsonl",
        "tuning.json",
        "verdict.txt",
    ]
    tuned = set(Table.model_validate_json((tmp_path / "o" / "tuning.json").read_text()).changes())
    assert not re.search(r"/(tmp|home|root|usr)\b", (tmp_path / "o" / "report.json").read_text())
    assert tuned > {"attention 2x1x48", "add_norm", "dispatch", "index", "sample", "iq2_xxs 4x512x256"}
