"""Stages that run the real command lines."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

from target.parallel.network import PRIVATE_TORCHRUN
from tests.gpu_check.stage import NotRun
from tests.gpu_check.stages import ROOT

PAIR = ROOT / "tests/golden/drafter/e2e_deepspec"


def run(setup, name, *arguments, launcher=()):
    """Returns the run's folder."""
    out = setup.scratch / f"{setup.name}-{name}"
    line = [sys.executable, *launcher, "-m", "spec.run", *map(str, arguments), f"out={out}"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        errors = []
        for said in process.stderr:
            errors.append(said)
            print(said, end="")
    if lacking := re.search(r"ModuleNotFoundError: No module named '(\w+)", "".join(errors)):
        raise ModuleNotFoundError(name=lacking[1])
    if process.returncode:
        raise RuntimeError(next((said for said in errors if said.startswith("Error")), "".join(errors[-1:])))
    return out


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def target_problem(setup, target):
    if not target["tuned_kernels"]:
        return "a kernel gave way to its reference kernel, as log.txt says"
    if not setup.rehearsal and not all(device.startswith("cuda") for device in target["devices"]):
        return f"it ran on {target['devices']}"
    return " ".join(target["caveats"])


def sweep(setup, name, *arguments):
    brief = setup.sized([], ["max_new_tokens=4", "repeats=1", "sweep.speeds=[50]"])
    out = run(setup, name, "+experiment=glm_dspark", f"device={setup.device}", "ignore_eos=true", *arguments, *brief)
    summary = summary_of(out)
    if not (out / "report.html").exists():
        raise RuntimeError("it wrote no report")
    return summary, target_problem(setup, summary["target"]) or (not summary["identical"] and "the text differs")


def pair(setup):
    """The main job on the tiny trained pair, whose drafts are often accepted."""

    def problem():
        summary, found = sweep(
            setup, "run", f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1,2]"
        )
        setup.note(accepted_length=summary["accepted_length"])
        return found

    setup.check("the main job on the tiny pair", problem)


def job(setup):
    """Drafts for random weights are rejected, so this gives costs and no speedup."""
    from tests.gpu_check.serving import random_smollm2

    def problem():
        models = f"target.path={random_smollm2(setup)}", "target.quant=q8_0", "drafter.quant=q8_0"
        summary, found = sweep(setup, "run", *models, *setup.sized([], ["prompt_ids=[1,2]"]))
        figures = {name: summary[name] for name in ("baseline_tps", "prefill_tps", "verify_costs", "round_seconds")}
        setup.note(
            **figures, headline=f"SmolLM2-135M's shapes, random weights: {summary['baseline_tps']:.0f} t/s plain"
        )
        return found

    setup.check("the main job in SmolLM2's shapes", problem)


def training(setup):
    """Each method must learn on the device in mixed precision, and DSpark about as on the CPU in float32."""
    prompts = setup.scratch / "training.jsonl"
    prompts.write_text("".join(json.dumps({"prompt_ids": [n % 48, n // 48, 7]}) + "\n" for n in range(60)))
    recipe = f"steps={setup.sized(60, 12)} conversations=60 answer_tokens=16 batch=4 layers=1 head_dim=8 mlp=32"
    line = "task=train", f"target.path={PAIR / 'target'}", f"prompts={prompts}"
    line += tuple(f"train.{setting}" for setting in recipe.split())
    on_device = f"device={setup.device}", f"train.device={setup.device}", "train.precision=bf16"

    def problem(method, states):
        out = run(setup, method, *line, f"train.method={method}", *on_device, f"train.states={states}")
        summary, first = summary_of(out), json.loads((out / "log.jsonl").read_text().splitlines()[0])
        setup.note(**{method: {key: summary[key] for key in ("loss", "accepted_length", "training_seconds")}})
        if not (setup.rehearsal or summary["training_device"].startswith("cuda")):
            return f"it trained on {summary['training_device']}"
        if not summary["loss"] < first["loss"]:
            return f"its loss went from {first['loss']} to {summary['loss']}"
        if setup.rehearsal or method != "dspark":
            return None
        exact = run(setup, f"{method}-cpu", *line, f"train.method={method}", "device=cpu", "train.precision=f32")
        theirs = summary_of(exact)["loss"]
        return abs(summary["loss"] / theirs - 1) > 0.1 and f"its loss is {summary['loss']}, and the CPU's {theirs}"

    runs = ("dspark", "computed"), ("dflash2", "disk"), ("dspine", "disk"), ("eagle3", "disk")
    for method, states in setup.sized(runs, runs[:1]):
        setup.check(f"training {method}", partial(problem, method, states))


def gpus(setup):
    import torch

    from tests.gpu_check.model import across_two

    if not setup.rehearsal and torch.cuda.device_count() < 2:
        raise NotRun("it needs two GPUs")
    golden = json.loads((setup.golden() / "expected.json").read_text())
    prompt, expected = (
        golden["prompts"]["crossing"]["ids"],
        golden["weights"]["q2k"]["crossing"]["sparse"]["transformers"],
    )

    def ranks(split):
        torchrun = "-m", "torch.distributed.run", *flags, "--nproc-per-node=2"
        model = (
            f"target.path={setup.golden() / 'glm-tiny-q2k.gguf'}",
            "target.dtype=float32",
            "drafter=mtp",
            "prefill_chunk=16",
        )
        text = f"prompt_ids={prompt}", f"max_new_tokens={len(expected)}", "ignore_eos=true"
        where = f"device={setup.sized('cuda', 'cpu')}", f"split={split}"
        out = run(setup, split, *model, *text, *where, launcher=torchrun)
        tokens = json.loads((out / "generations.jsonl").read_text())["token_ids"]
        return target_problem(setup, summary_of(out)["target"]) or (tokens != expected and "the golden tokens differ")

    variable, _, *flags = PRIVATE_TORCHRUN.split()
    os.environ.update([variable.split("=")])
    setup.check("layers on two GPUs", lambda: across_two(setup))
    for split in ("layers", "heads"):
        setup.check(f"two ranks, split={split}", lambda split=split: ranks(split))


class Reporter:
    """A pytest plugin."""

    def __init__(self, setup):
        self.setup = setup

    def pytest_runtest_logstart(self, nodeid):
        self.setup.starting(nodeid.partition("::")[2])

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            problem = None if report.passed else (crash.message if crash else str(report.longrepr))[:300]
            self.setup.note(check=report.nodeid.partition("::")[2], problem=problem)


def tests(setup):
    import pytest
    import safetensors  # noqa: F401

    import spec  # noqa: F401, so that a missing package is named here, and not inside pytest

    setup.golden()
    os.environ |= {"SPEC_GPU": setup.sized("1", "rehearse"), "SPEC_NO_SKIPS": "1"}
    options = setup.sized(["--numprocesses=6"] * bool(find_spec("xdist")), ["-k", "not offloading"])
    code = pytest.main(["tests/test_gpu.py", "-q", "-p", "no:cacheprovider", *options], [Reporter(setup)])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {code!r}")
