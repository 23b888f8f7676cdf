"""The command line on GLM-5.2's real headers and widths. A run whose memory is watched is a process of its own."""

import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from drafter.dspark.load import inspect
from drafter.dspark.published import PUBLISHED
from drafter.settings import DrafterSettings
from spec import Run
from spec.loading.options import TargetSettings
from spec.loading.resolve import resolve
from target.checkpoint.hf import Checkpoint
from target.models.load import open_checkpoint, read_architecture
from tests import rehearsal
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")

GIB = 1 << 30
H200S = "hardware=h200", "hardware.count=2"


class Watched(NamedTuple):
    code: int
    output: str
    resident: int  # the peak, mapped pages included
    own: int  # the largest sample without them


def watch(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    peaks = {"VmHWM": 0, "RssAnon": 0}
    with (cwd / "output").open("w+") as output:
        line = [sys.executable, "-m", "spec.run", *map(str, arguments)]
        process = subprocess.Popen(line, cwd=cwd, env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            for name, size in re.findall(r"(VmHWM|RssAnon):\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[name] = max(peaks[name], 1024 * int(size))
            time.sleep(0.02)
    return Watched(process.returncode, (cwd / "output").read_text(), *peaks.values())


@pytest.fixture
def scratch(tmp_path):
    """pytest keeps its folders for a while, and these are large."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    yield (paths := rehearsal.unsloth(tmp_path_factory.mktemp("unsloth")))
    shutil.rmtree(paths[0].parent)


def plan(*arguments, cwd):
    run = watch("task=plan", *arguments, "out=plan", cwd=cwd)
    assert run.code == 0 and 1e8 < run.resident < 1e9, run
    return planned(cwd / "plan") | {"output": run.output}


def planned(folder):
    summary = Run(folder).summary
    totals = {
        part: sum(device["bytes"][part] for device in summary["devices"]) for part in summary["devices"][0]["bytes"]
    }
    return summary | totals


@pytest.mark.slow
def test_the_rebuilt_shards_are_the_real_ones_size(shards):
    real = json.loads(rehearsal.real("gguf-ud-iq2_xxs-header.json").read_text())["shards"]
    assert [(path.name, path.stat().st_size) for path in shards[1:]] == [
        (s["file"], s["file_size_bytes"]) for s in real[1:]
    ]
    glm = read_architecture(open_checkpoint(shards[3]))
    assert [n for n, full in enumerate(glm.indexed) if full] == [0, 1, *range(2, 78, 4)]


@pytest.mark.slow
@pytest.mark.parametrize("revision, k", [("current", 8), ("early", 7), ("preview", 7), ("specforge", 7)])
def test_two_bit_glm_and_each_drafter_fit_two_h200s(shards, scratch, cli, revision, k):
    folder = scratch / "drafter"
    rehearsal.specforge(folder) if revision == "specforge" else rehearsal.drafter(folder, *rehearsal.DRAFTERS[revision])
    checkpoint = Checkpoint(folder)
    assert inspect(checkpoint).block == k
    line = f"target.path={shards[2]}", f"drafter.path={folder}", *H200S
    if revision == "current":
        assert (len(checkpoint), sum(math.prod(w.shape) for w in checkpoint.weights.values())) == (42, 3_152_730_753)
        assert inspect(checkpoint) == PUBLISHED["RedHatAI/GLM-5.2-speculator.dspark"]
        found = plan(*line, cwd=scratch)
    else:  # their headers are of the same size, so one watched process is enough
        assert cli("task=plan", *line, "out=plan") is None
        found = planned(scratch / "plan")
    rows = rehearsal.table("gguf-ud-iq2_xxs-tensors.tsv")
    shared = tuple(f"blk.{n}.indexer" for n in range(3, 78) if n % 4 != 2)
    assert found["target weights"] == sum(
        int(row["bytes"]) for row in rows if not row["name"].startswith((*shared, "blk.78."))
    )
    assert found["target cache"] == 95_232 * (8192 + 16)
    twice = sum(weight.size for name, weight in checkpoint.weights.items() if "k_proj" in name or "v_proj" in name)
    borrowed = 535_265_280 * (revision == "specforge")  # the first GPU has the embedding
    stored = (folder / "model.safetensors").stat().st_size
    assert found["drafter weights"] == pytest.approx(stored + twice + borrowed, rel=1e-3)
    assert found["fits"] and all(sum(device["bytes"].values()) <= 133 * GIB for device in found["devices"])
    assert [layer for device in found["devices"] for layer in device["layers"]] == list(range(78))


@pytest.mark.slow
def test_the_usual_drafter_is_packed_and_verifies_three_drafts(shards, monkeypatch):
    monkeypatch.setattr("drafter.registry.cached", lambda _: None)
    target = TargetSettings(path=str(shards[0]))
    usual, named = (resolve(target, DrafterSettings(quant=quant)) for quant in (None, "none"))
    assert (usual.usual_k, usual.drafter.quant, named.drafter.quant) == (3, "q8_0", "none")


@pytest.mark.slow
def test_fp8_says_how_many_gpus_it_needs(scratch):
    folder = rehearsal.safetensors(scratch / "fp8", fp8=True)
    stored = [w for weight in Checkpoint(folder).weights.values() for w in (weight, weight.scales) if w]
    assert (len(stored), sum(weight.size for weight in stored)) == (118_629, 755_617_140_416)
    found = plan(f"target.path={folder}", *H200S, cwd=scratch)
    assert not found["fits"] and "hardware.count=6" in found["remedies"] and "GiB short" in found["output"]
    assert "RedHatAI/GLM-5.2-speculator.dspark (not downloaded" in found["output"]


@pytest.mark.slow
def test_the_write_ups_file(scratch):
    path = rehearsal.port(scratch)
    assert path.stat().st_size / GIB == pytest.approx(252.3, abs=0.1)
    found = plan(f"target.path={path}", *H200S, cwd=scratch)
    assert found["fits"] and "ends at 2,048 tokens" in found["output"]


@pytest.mark.slow
def test_the_main_job_says_at_once_that_it_does_not_fit(shards, scratch, cli, monkeypatch):
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: 128 * GIB)
    message = cli("+experiment=glm_dspark", f"target.path={shards[0]}")
    assert "GLM-5.2-UD-IQ2_XXS: It does not fit" in message and "GiB short" in message and "at most" in message
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: 512 * GIB)
    monkeypatch.setattr("drafter.registry.cached", lambda _: None)
    message = cli("+experiment=glm_dspark", f"target.path={shards[0]}")
    assert re.search(r"RedHatAI/GLM-5\.2-speculator\.dspark\S* is larger than 2 GB", message)
    assert re.search(r"Qwen/Qwen3-8B\S* is larger than 2 GB", cli("+experiment=qwen3_dspark"))
    assert not (scratch / "runs").exists()


@pytest.mark.slow
def test_a_real_width_slice_generates_past_the_top_k(scratch):
    target = rehearsal.two_bit_slice(scratch / "slice.gguf", 12, (0, 3))
    prompt = random.Random(0).choices(range(150_000), k=2040)
    common = f"target.path={target}", f"prompt_ids={prompt}", "max_new_tokens=16", "temperature=3", "seed=1"
    drafting = f"drafter.path={rehearsal.slice_drafter(scratch / 'drafter')}", "drafter.quant=q8_0"
    for name, options in (("plain", ["drafter=none"]), ("dspark", drafting)):
        run = watch(*common, *options, f"out={name}", cwd=scratch)
        assert run.code == 0 and 1e8 < run.own < 3e9 and run.resident < target.stat().st_size + 3e9, run
    plain, drafted = (Run(scratch / name).generations.iloc[0] for name in ("plain", "dspark"))
    assert drafted["token_ids"] == plain["token_ids"] and len(set(plain["token_ids"])) == 16
    assert any(round["accepted"] for round in drafted["rounds"])  # by the noise that drafter and target share


@pytest.mark.slow
def test_real_width_layers_convert_in_little_memory(scratch):
    changes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 8, "num_nextn_predict_layers": 0}
    changes |= {"indexer_types": ["full"], "mlp_layer_types": ["sparse"]}
    source = rehearsal.safetensors(scratch / "bf16", False, changes, shards=2)
    run = watch("task=convert", f"target.path={source}", "convert.experts=q2_k", "out=slice.gguf", cwd=scratch)
    assert run.code == 0 and 1e8 < run.resident < 4e9 < sum(file.stat().st_size for file in source.iterdir()), run
    assert read_architecture(open_checkpoint(scratch / "slice.gguf")).experts.routed == 8
