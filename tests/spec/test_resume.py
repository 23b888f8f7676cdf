"""Nothing is lost to Ctrl-C, a kill or a full disk, and two runs do not spoil each other."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spec import Engine, Run
from spec.engine.loop import Loop
from spec.loading.options import Preset
from spec.results.journal import Journal
from target.base.files import locked
from target.models import standin
from tests.serving import eventually
from tests.support import PAIR, ROOT

COMMON = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompts=p.jsonl", "max_new_tokens=12"
COMMON += "temperature=1", "policy=fixed", "repeats=1"


def write_prompts(folder, count):
    (folder / "p.jsonl").write_text("".join(json.dumps({"prompt_ids": [1, n % 48]}) + "\n" for n in range(count)))


def texts(folder):
    return Run(folder).generations[["prompt_ids", "token_ids", "seed"]].to_numpy().tolist()


def interrupted(cli, monkeypatch, *arguments, at):
    """Ctrl-C comes as the prompt [1, at] starts. Returns the prompts that were run, for later calls too."""
    seen, add = [], Loop.add

    def watched(self, ids, sampling):
        if ids[1] == at and "Ctrl-C" not in seen:
            seen.append("Ctrl-C")
            raise KeyboardInterrupt
        seen.append(ids[1])
        return add(self, ids, sampling)

    monkeypatch.setattr(Loop, "add", watched)
    assert cli(*arguments) == 130
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("task", ["generate", "bench", "sweep"])
def test_ctrl_c(cli, monkeypatch, tmp_path, caplog, task):
    write_prompts(tmp_path, 5)
    line = *COMMON, f"task={task}", "sweep.speeds=[900]", "out=o"
    seen = interrupted(cli, monkeypatch, *line, at=3)
    kept, before = (tmp_path / "o" / "generations.jsonl").read_bytes(), len(seen)
    assert kept.count(b"\n") == 3 and "run the same command with out=o" in caplog.text
    assert "`top_k` differs" in cli(*line, "top_k=3")
    with locked(tmp_path / "o"):
        assert "in use by a running job" in cli(*line)
    write_prompts(tmp_path, 6)
    assert "the prompts have changed" in cli(*line)
    write_prompts(tmp_path, 5)

    assert cli(*line) is None
    assert seen[before:].count(2) == (task == "sweep")  # its untimed pass had not begun
    assert (tmp_path / "o" / "generations.jsonl").read_bytes().startswith(kept)
    assert cli(*COMMON, f"seed={Run('o').summary['settings']['seed']}", "out=whole") is None
    assert texts("o") == texts("whole") and Run("o").summary.get("trials", 5) == 5
    assert "already in use" in cli(*line) and not (tmp_path / "o" / "unfinished.jsonl").exists()


@pytest.mark.slow
def test_a_sweep_begun_by_a_release_that_found_no_k_ends_at_its_own(cli, monkeypatch, tmp_path):
    write_prompts(tmp_path, 3)
    line = COMMON[0], "drafter=model", f"drafter.path={PAIR / 'target'}", *COMMON[2:4], "task=sweep", "repeats=1"
    line += "sweep.speeds=[900]", "out=o"
    interrupted(cli, monkeypatch, *line, "policy=fixed", at=2)
    stored = json.loads((path := tmp_path / "o" / "settings.json").read_text())
    del stored["settings"]["sweep"]["most_k"], stored["settings"]["cache"]
    path.write_text(json.dumps(stored))
    assert cli(*line) is None
    assert Run("o").summary["k"] == 4 and not Run("o").summary["modelled_speedup_by_k"]


@pytest.mark.slow
def test_a_presets_k_and_packing_do_not_change_a_run_begun_without_them(cli, monkeypatch, tmp_path, caplog):
    def publish(**more):
        preset = Preset(model_type="qwen3", shape=[32, 6, 48], drafter=str(PAIR), **more)
        monkeypatch.setattr("spec.loading.recognition.presets", lambda: {"pair": preset, "glm_standin": Preset()})

    write_prompts(tmp_path, 3)
    line = COMMON[0], *COMMON[2:], "task=bench"
    publish()
    interrupted(cli, monkeypatch, *line, "out=o", at=2)
    stored = json.loads((path := tmp_path / "o" / "settings.json").read_text())
    del stored["settings"]["target"]["preset"]["drafter_quant"]
    path.write_text(json.dumps(stored))
    publish(k=1, drafter_quant="q8_0")
    assert cli(*line, "out=o") is None and "packed to q8_0" not in caplog.text
    assert cli(*line, "out=new") is None and "packed to q8_0" in caplog.text
    assert Run("o").summary["k"] > Run("new").summary["k"] == 1


def test_a_gpu_that_breaks_leaves_the_finished_prompts(cli, monkeypatch, tmp_path, caplog):
    def step(self, *arguments, own=Engine.step):
        if any(request.prompt_ids == [1, 2] for request in self.running):
            raise RuntimeError("CUDA error: unspecified launch failure\nSearch for the cause.")
        return own(self, *arguments)

    write_prompts(tmp_path, 4)
    with monkeypatch.context() as broken:
        broken.setattr(Engine, "step", step)
        assert "The GPU has failed (CUDA error: unspecified launch failure)" in cli(*COMMON, "out=o")
    assert "is kept" in caplog.text and (tmp_path / "o" / "generations.jsonl").read_text().count("\n") == 2
    assert cli(*COMMON, "out=o") is None and len(texts("o")) == 4


@pytest.mark.slow
def test_a_trace_resumes(cli, monkeypatch, tmp_path):
    write_prompts(tmp_path, 3)
    interrupted(cli, monkeypatch, *COMMON, "task=replay", "seed=1", "out=o", at=2)
    assert cli(*COMMON, "task=replay", "seed=1", "out=o") is cli(*COMMON, "task=replay", "seed=1", "out=w") is None
    ours, whole = (json.loads((tmp_path / name / "trace.json").read_text())["texts"] for name in "ow")
    assert ours == whole


@pytest.mark.slow
def test_a_multirun_goes_on_from_its_unfinished_job(cli, monkeypatch, tmp_path):
    line = "--multirun", *COMMON[:2], "prompt_ids=[1,2],[1,3],[1,4]", "out=o"
    seen = interrupted(cli, monkeypatch, *line, at=3)
    assert cli(*line) is None and seen == [2, "Ctrl-C", 3, 4]
    assert (tmp_path / "o" / "runs.csv").read_text().count("\n") == 4 and "already in use" in cli(*line)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_process_that_dies(cli, tmp_path, fault):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    write_prompts(tmp_path, 150)
    assert cli(*COMMON, "seed=1", "out=whole") is None
    line, file = (
        [sys.executable, "-B", "-m", "spec.run", *COMMON, "seed=1", "out=o"],
        tmp_path / "o" / "generations.jsonl",
    )
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(line, preexec_fn=small_disk if fault == "full disk" else None, **options) as process:
        if fault == "kill":
            eventually(lambda: file.exists() and file.stat().st_size, seconds=100)
            process.kill()
        errors = process.communicate()[1]
    if fault == "kill":
        file.write_bytes(file.read_bytes() + b'{"prompt_ids": [1,')
        (tmp_path / "o" / ".partial-01234567-summary.json").write_text("{")
    else:
        assert b"free space" in errors and b"Traceback" not in errors and file.read_bytes().endswith(b"}\n")
    assert process.returncode and cli(*COMMON, "seed=1", "out=o") is None
    assert texts("o") == texts("whole") and len(os.listdir("o")) == 3


def test_an_unfinished_run_of_a_release_still_resumes(tmp_path):
    """Never regenerate this journal: it stands for those that users have."""
    (tmp_path / "unfinished.jsonl").write_text('{"format_version": 1, "facts": {"a": "b"}}\n["answer 0", "Hi"]\n')
    (journal := Journal(tmp_path)).begin({"a": "b", "newer": "c"})
    assert journal.once("answer 0", lambda: "other") == "Hi"


def test_two_first_runs_build_the_stand_in_once(monkeypatch, tmp_path, llama):
    both, builds = threading.Barrier(2), []

    def build(source, folder):
        builds.append(folder.mkdir())
        threading.Event().wait(0.2)
        (folder / "whole").touch()

    monkeypatch.setenv("SPEC_CACHE", str(tmp_path))
    monkeypatch.setattr(standin, "locate", lambda *_: llama)
    monkeypatch.setattr(standin, "build", build)
    (tmp_path / ".partial-01234567-glm-standin-v1").mkdir()  # as a killed build leaves it
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: (both.wait(), (standin.standin_folder() / "whole").exists())[1], range(2)))
    assert found == [True, True] and len(builds) == 1 and os.listdir(tmp_path) == ["glm-standin-v1"]


@pytest.mark.hub
def test_once_set_up_it_needs_no_network(cli, monkeypatch, smollm2):
    tried = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: tried.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: tried.append(address))
    assert cli("target=smollm2", "max_new_tokens=2") is None and not tried
