"""What happens before a GPU's first request, on a modelled GPU and in the interpreter."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from spec import Engine, Run
from spec.engine.precompile import capture_all
from target.step import capture
from target.step.padding import bucket, pad_rows
from tests.files import tiny
from tests.support import PAIR, ROOT, slow

cuda = pytest.importorskip("target.kernels.cuda.ops")


def compiling_python(*arguments, cwd=ROOT, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(ROOT)} | variables
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2500:]
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def modelled(*arguments, cwd=ROOT):
    found, said = compiling_python("-m", "tests.modelled_gpu", *arguments, cwd=cwd)
    assert found["late"] == [] and found["spare_bytes"] < found["cap"] / 4 and "outgrown" not in said
    assert min(found["kernels"], found["trials"], found["replays"]) > 15
    return found, said


@pytest.mark.slow
def test_a_ready_server_compiles_tries_and_captures_nothing():
    assert modelled("server")[0]["pools"] == 5  # the target's two, and the drafter's three


@pytest.mark.slow
@pytest.mark.parametrize(
    "models", ["pair", slow("mtp"), slow("model"), pytest.param("default", marks=[pytest.mark.slow, pytest.mark.hub])]
)
def test_nor_does_the_main_job_once_it_is_timing(tmp_path, models):
    brief = "prompt_ids=[1,2,3]", "max_new_tokens=16", "ignore_eos=true"
    settings = {
        "pair": (f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prefill_chunk=16", *brief),
        "mtp": (f"target.path={tiny()}", "drafter=ngram", *brief),
        "model": (f"target.path={PAIR / 'target'}", "drafter=model", f"drafter.path={PAIR / 'target'}", *brief),
        "default": (),
    }
    _, said = modelled("+experiment=glm_dspark", *settings[models], "sweep.slow_speed=null", "out=o", cwd=tmp_path)
    summary = Run(tmp_path / "o").summary
    assert "Checking the kernels" in said and summary["settings"]["prefill_chunk"] == (16 if models == "pair" else 1024)
    if models == "mtp":  # whose curve needs no second load
        assert len(summary["curves"]) == 2 and said.count("Target: ") == 1


@pytest.mark.slow
def test_nor_does_tuning(tmp_path):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt_ids": [1, n]}) + "\n" for n in range(12)))
    models = f"target.path={PAIR / 'target'}", f"tune.drafters=[{PAIR}]", "prefill_chunk=16", "prompts=p.jsonl"
    modelled("task=tune", *models, "tune.minutes=0.05", "max_new_tokens=16", "ignore_eos=true", "out=o", cwd=tmp_path)
    assert any("DSpark" in row["setting"] and row["speedup"] for row in Run(tmp_path / "o").summary["rows"])


@pytest.mark.slow
def test_kernels_compile_in_other_processes_and_only_once(tmp_path):
    code = """
import json, triton
from target.kernels.checks.examples import SMALL
from target.kernels.checks.cases import all_cases, selected
from target.kernels.checks.compile import absent_kernels, list_cases
from target.kernels.cuda.workers import compile_in_parallel, compile_launch
ops, cases, hits = absent_kernels("sm_90"), selected(all_cases(SMALL), ["add", "rope", "tanh", "store"]), []
listed = list_cases(ops, cases)
broken = json.dumps(["target.kernels.cuda.rows", "each", [], {}])
failed = [compile_in_parallel(some, "sm_90") for some in ({*listed, broken}, listed)]
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
ops.launches = []
for case in cases:
    case.prepare(ops)()
for launch in ops.launches:
    compile_launch(launch, "sm_90")
print(json.dumps([failed, hits]))
"""
    (failed, hits), said = compiling_python("-c", code, TRITON_CACHE_DIR=str(tmp_path))
    assert failed == [1, 0] and hits == [True] * 4 and "Compiling 5 kernels" in said and "Compiling 4" not in said


def test_bits_that_depend_on_the_batch_are_found_on_loading(monkeypatch, caplog):
    def activate(self, *arguments, own=cuda.TritonFusions.activate):
        return self.ops.scale(x := own(self, *arguments), 1 + 1e-5 * (len(x) == 2))

    monkeypatch.setattr(cuda.TritonFusions, "activate", activate)
    engine = Engine.load(PAIR / "target", None, kernels="triton", device="cpu", batch_size=1, prefill_chunk=3)
    engine.target.stages[0].layers[1:] = []
    capture_all(engine)
    assert "step of 2 rows differ" in caplog.text and engine.target.caveats() and engine.target.kernels.tuned


def test_padding_is_slight_and_repeats_the_last_row():
    assert all(rows <= bucket(rows) == bucket(bucket(rows)) <= max(rows + 3, 1.25 * rows) for rows in range(1, 3000))
    assert len({*map(bucket, range(1, 769))}) == 32
    assert pad_rows([np.arange(10)])[0].tolist() == [*range(10), 9, 9]


def test_graphs_that_outgrow_their_cap_all_go(monkeypatch, caplog):
    monkeypatch.setattr(capture, "GRAPH_SPARE_BYTES", 3000)
    ops = cuda.TritonKernels(cuda.torch.device("cpu"))
    step, counts = capture.captured(ops, lambda x: ops.add(x, x)), []
    for rows in (4, 4, 2, 2, 1, 1, 4):
        assert step(np.ones((rows, 256), np.float32)).sum() == 512 * rows
        counts.append(len(step.recordings))
    assert counts == [1, 1, 2, 2, 3, 0, 1] and "outgrown" in caplog.text
