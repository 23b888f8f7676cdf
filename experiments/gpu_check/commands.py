"""Stages that run the real command lines."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from experiments.gpu_check.folders import random_smollm2, small_llama
from experiments.gpu_check.model import across_two
from experiments.gpu_check.stage import Setup, Skipped
from target.base.files import cache_folder
from target.parallel.network import PRIVATE_TORCHRUN

Summary = dict[str, Any]


def own_cache(setup: Setup) -> Path:
    """Returns a cache with only the user's compiled kernels, so that their drafters and choices stay as they are."""
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    if not (folder := setup.scratch / f"{setup.name}-cache").exists():
        folder.mkdir()
        (folder / "kernels").symlink_to(kernels)
    return folder


def run(setup: Setup, name: str, *arguments: object, launcher: Sequence[str] = ()) -> Path:
    """Returns the run's folder."""
    out = setup.scratch / f"{setup.name}-{name}"
    line = [sys.executable, *launcher, "-m", "spec.run", *map(str, arguments), f"out={out}"]
    environment = os.environ | {"SPEC_CACHE": str(own_cache(setup))}
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, errors="replace", env=environment) as process:
        errors = []
        for said in process.stderr or ():
            errors.append(said)
            print(said, end="")
    if lacking := re.search(r"ModuleNotFoundError: No module named '(\w+)", "".join(errors)):
        raise ModuleNotFoundError(name=lacking[1])
    if process.returncode:
        raise RuntimeError(next((said for said in errors if said.startswith("Error")), "".join(errors[-1:])))
    return out


def summary_of(out: Path) -> Summary:
    return dict(json.loads((out / "summary.json").read_text()))


def target_problem(setup: Setup, target: Summary) -> str:
    if not target["tuned_kernels"]:
        return "a kernel gave way to its reference kernel, as log.txt says"
    if not setup.rehearsal and not all(device.startswith("cuda") for device in target["devices"]):
        return f"it ran on {target['devices']}"
    return " ".join(target["caveats"])


def sweep(setup: Setup, name: str, *arguments: str) -> tuple[Summary, str | None]:
    brief = setup.sized(["sweep.slow_speed=null"], ["max_new_tokens=4", "repeats=1", "sweep.speeds=[50]"])
    out = run(setup, name, "+experiment=glm_dspark", f"device={setup.device}", *arguments, *brief)
    summary = summary_of(out)
    if not (out / "report.html").exists():
        raise RuntimeError("it wrote no report")
    return summary, target_problem(setup, summary["target"]) or (None if summary["identical"] else "the text differs")


def job(setup: Setup) -> None:
    """Drafts for random weights are rejected, so this gives costs and no speedup."""

    def problem() -> str | None:
        models = f"target.path={random_smollm2(setup)}", "target.quant=q8_0", "drafter.quant=q8_0", "ignore_eos=true"
        summary, found = sweep(setup, "run", *models, *setup.sized([], ["prompt_ids=[1,2]"]))
        figures = {name: summary[name] for name in ("baseline_tps", "prefill_tps", "verify_costs", "round_seconds")}
        setup.note(
            **figures, headline=f"SmolLM2-135M's shapes, random weights: {summary['baseline_tps']:.0f} t/s plain"
        )
        return found

    setup.check("the main job in SmolLM2's shapes", problem)


def training(setup: Setup) -> None:
    """Each method must learn on the device in mixed precision, and DSpark about as on the CPU in float32."""
    prompts = setup.scratch / "training.jsonl"
    prompts.write_text("".join(json.dumps({"prompt_ids": [n % 48, n // 48, 7]}) + "\n" for n in range(60)))
    recipe = f"steps={setup.sized(60, 12)} conversations=60 answer_tokens=16 batch=4 layers=1 head_dim=8 mlp=32"
    line: tuple[str, ...] = "task=train", f"target.path={small_llama(setup)}", f"prompts={prompts}"
    line += tuple(f"train.{setting}" for setting in recipe.split())
    on_device = f"device={setup.device}", f"train.device={setup.device}", "train.precision=bf16"

    def problem(method: str, states: str) -> object:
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


def tasks(setup: Setup) -> None:
    """Trains a drafter and adapts it, which needs no download, and then tunes the target with it."""
    prompts, model = setup.scratch / "tasks.jsonl", (f"target.path={small_llama(setup)}", f"device={setup.device}")
    prompts.write_text("".join(json.dumps({"prompt": f"Count on from {7 * n}."}) + "\n" for n in range(24)))

    def adapted() -> object:
        recipe = "train.steps=4", "train.conversations=24", "train.answer_tokens=16", "train.batch=2"
        line = *model, f"prompts={prompts}", *recipe
        trained = run(setup, "train", "task=train", *line, "train.layers=1") / "drafter"
        source = f"adapt.source={trained}", f"adapt.source_target={small_llama(setup)}"
        summary = summary_of(run(setup, "adapt", "task=adapt", *line, *source))
        return not (setup.rehearsal or summary["training_device"].startswith("cuda")) and "it trained on the CPU"

    def tuned() -> object:
        brief = f"tune.minutes={setup.sized(0.5, 0.05)}", "max_new_tokens=16", "ignore_eos=true"
        summary = summary_of(run(setup, "tune", "task=tune", *model, f"prompts={prompts}", *brief))
        failed = [f"{row['setting']}: {row['failure']}" for row in summary["rows"] if row.get("failure")]
        if not any("DSpark" in row["setting"] for row in summary["rows"]):
            failed.append("it did not try the adapted drafter")
        return "; ".join(failed) or target_problem(setup, summary["target"])

    if setup.check("task=adapt", adapted):
        setup.check("task=tune", tuned)


def gpus(setup: Setup) -> None:
    if not setup.rehearsal and torch.cuda.device_count() < 2:
        raise Skipped("it needs two GPUs")
    model = f"target.path={small_llama(setup)}", "target.dtype=float32", "drafter=ngram", "prefill_chunk=16"
    text = f"prompt_ids={[*range(40)]}", "max_new_tokens=16", "ignore_eos=true"

    def tokens_in(out: Path) -> object:
        return json.loads((out / "generations.jsonl").read_text())["token_ids"]

    expected = tokens_in(run(setup, "alone", *model, *text, "device=cpu"))

    def ranks(split: str) -> object:
        torchrun = "-m", "torch.distributed.run", *flags, "--nproc-per-node=2"
        out = run(
            setup, split, *model, *text, f"device={setup.sized('cuda', 'cpu')}", f"split={split}", launcher=torchrun
        )
        return target_problem(setup, summary_of(out)["target"]) or (
            tokens_in(out) != expected and "the CPU's text differs"
        )

    variable, _, *flags = PRIVATE_TORCHRUN.split()
    os.environ.update([variable.partition("=")[::2]])
    setup.check("layers on two GPUs", lambda: across_two(setup))
    for split in ("layers", "heads"):
        setup.check(f"two ranks, split={split}", partial(ranks, split))
