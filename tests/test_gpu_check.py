"""The GPU check, as far as it goes with no GPU."""

import json
import os
import shutil
import subprocess
import sys
from itertools import groupby

import pytest

from target.kernels.cuda.tuning import Table
from tests.gpu_check.stages import STAGES
from tests.gpu_check.wheels import TRAVELLING, with_dependencies
from tests.support import ROOT, shared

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


def test_the_limits_add_up_to_less_than_ten_minutes():
    waves = groupby(STAGES.values(), lambda stage: stage.together or stage)
    assert sum(next(wave).seconds for _, wave in waves) < 595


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
    assert check("--rehearse", "versions", "--limit=10", "--out", tmp_path, cwd=tree).returncode == 1
    result = check("--rehearse", "references,invariance", "pair", "offload", "--out", tmp_path, cwd=tree, python=python)
    found = endings(tmp_path)
    assert found["versions"][0] == "failed" and "hung" in found["versions"][1] and "bandwidth" in found["versions"][1]
    assert "tanh: at 17 rows" in found["references"][1] and "swiglu: a row's bits depend" in found["references"][1]
    assert found["invariance"][0] == "failed" and "step of 2 rows differ" in result.stdout
    assert found["pair"] == ("not run", "it needs the package matplotlib") and found["offload"] == ("passed", "")
    assert result.returncode == 1 and "in bandwidth" in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
@pytest.mark.hub
def test_a_rehearsal_needs_only_the_tree_and_the_pack(tree, tmp_path, smollm2):
    subprocess.run(["git", "init", "-q"], cwd=tree, check=True)
    shutil.copy(ROOT / ".gitignore", tree)
    packing = check("--pack", cwd=tree, SPEC_SHARED=str(shared("golden").parent))
    assert packing.returncode == 0, packing.stderr
    lacking = set(with_dependencies(TRAVELLING)) - {"pyyaml", "packaging", "typing-extensions"}
    bare = {"HF_HOME": str(tmp_path / "hub"), "SPEC_SHARED": str(tmp_path / "none"), "PIP_NO_INDEX": "1"}
    result = check(
        "--rehearse", "--out", tmp_path / "o", cwd=tree, python=without(tmp_path / "python", lacking), **bare
    )
    assert endings(tmp_path / "o") == dict.fromkeys(STAGES, ("passed", "")), result.stdout
    assert result.returncode == 0 and len(result.stdout.splitlines()) < 50
    assert {line["kind"] for line in lines_of(tmp_path / "o")} == {"rehearsal"}
    assert sorted(os.listdir(tmp_path / "o")) == ["log.txt", "results.jsonl", "tuning.json", "verdict.txt"]
    tuned = set(Table.model_validate_json((tmp_path / "o" / "tuning.json").read_text()).changes())
    assert tuned > {"latent_attention", "add_norm", "dispatch", "index", "sample", "iq2_xxs 4x512x256"}
