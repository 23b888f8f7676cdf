"""The steps that every task takes with its settings."""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from drafter.base import Drafter
from drafter.lookup.drafters import lookup_in
from spec.api import Engine
from spec.bench import metrics
from spec.bench.timing import check_kernels
from spec.bench.verdict import LOSSY_NOTE
from spec.cli.settings import Settings, json_text
from spec.cli.unsuited import check_suited
from spec.cli.unused import warn
from spec.engine.options import EngineOptions
from spec.engine.round import Round
from spec.loading.load import load
from spec.loading.resolve import ResolvedOptions, resolve
from spec.prompts.context import context_for
from spec.prompts.corpus import read_corpus
from spec.prompts.files import read_prompts
from spec.prompts.records import Prompt
from spec.results import folder as results
from spec.tasks.inputs import commits_of
from spec.verify import rule_labels
from target.base.errors import UserError, printable
from target.checkpoint.hf import Checkpoint
from target.machine.devices import find_devices, name_of
from target.models.standin import SOURCE
from target.models.target import Target
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)


def say(text: str, end: str = "\n") -> None:
    """Prints without the control characters by which a model's text could steer a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def out_folder(settings: Settings) -> Path:
    settings.out = settings.out or results.default_out(settings.task)
    return Path(settings.out).expanduser()


def source_of(settings: Settings, checkpoint: Checkpoint) -> str:
    """Returns the hub id or path of the target, or of the model that a stand-in was made from."""
    return SOURCE if "standin" in checkpoint.config else settings.target.path or settings.target.preset.source


def given_prompts(settings: Settings) -> list[Prompt]:
    if settings.prompts is not None:
        return read_prompts(Path(settings.prompts).expanduser())
    return [Prompt(content) for content in (settings.prompt, settings.prompt_ids) if content is not None]


def with_tools(prompt: Prompt, settings: Settings) -> Prompt:
    """Gives a prompt the command's tools and choice. A record may not have others of its own."""
    given = {"tools": json.loads(settings.tools)} if settings.tools else {}
    if (choice := settings.tool_choice) != "auto":
        given["tool_choice"] = json.loads(str(json_text("tool_choice", choice))) if choice.startswith("{") else choice
    for name, value in given.items():
        if getattr(prompt, name) not in (getattr(Prompt, name), [], value):
            raise UserError(f"{prompt.origin} has its own {name}, and the command gives another. Drop one.")
    return replace(prompt, **given)


def resolve_settings(settings: Settings) -> ResolvedOptions:
    blocks = settings.policy.build().k, settings.sweep.most_k
    resolved = resolve(
        settings.target,
        settings.drafter,
        settings.download,
        settings.cache.dtype,
        *blocks,
        planned=settings.task == "plan",
        or_lookup=settings.kind.answers,
    )
    check_suited(settings, resolved)
    return resolved


def load_engine(
    settings: Settings,
    group: ProcessGroup | None = None,
    prompts: Sequence[Prompt] = (),
    target: Target | None = None,
    **options: Any,
) -> Engine:
    """Loads a task's engine. `prompts` are all that it will get, if known. `options` are the `EngineOptions`."""
    resolved, task, machine = resolve_settings(settings), settings.kind, settings.machine(group)
    context = options.pop("context", settings.context)
    if task.fits_context and prompts and settings.device != "cpu" and torch.cuda.is_available():
        context = context or context_for(prompts, resolved.tokenizer, settings.thinking, settings.max_new_tokens or 0)
    if group and task.data_parallel:
        device = find_devices(settings.device, settings.kernels, group.local_rank)[0]
        machine = replace(machine, group=None, device=str(device))
    if task.verifies and (labels := rule_labels(settings.sampling()))["lossy"]:
        log.warning(LOSSY_NOTE.format(**labels))
    options |= {"lookup_texts": read_corpus(settings.corpus), "lookup_memory": settings.lookup.memory}
    sizes = EngineOptions(context, prefill_chunk=settings.prefill_chunk, **options)
    engine = load(Engine, resolved, settings.policy.build(), machine, sizes, task.paired, target)
    if task.verifies and engine.applied.drafter is not engine.drafter:
        log.info("Lookup drafts too, where the text repeats. policy.lookup=false leaves it out.")
    if settings.corpus and engine.drafter and not lookup_in(engine.applied.drafter):
        warn(["lookup.corpus"], "lookup drafts only under policy=auto, or as drafter=ngram or mix")
    if task.paired:
        check_kernels(engine.target)
    return engine


def about_drafter(drafter: Drafter | None) -> dict[str, Any] | None:
    return {"name": drafter.name, "block": drafter.block, "taps": list(drafter.taps)} if drafter else None


def about(engine: Engine, settings: Settings) -> dict[str, Any]:
    """Describes what ran, for summary.json."""
    target = engine.target
    return {
        "target": {
            "label": target.label,
            "model_type": target.checkpoint.config.get("model_type", str),
            "standin": target.standin,
            "caveats": target.caveats(),
            "cache": target.kernels.cache,
            "repack": target.weights.repack,
            "quant": target.quant,
            "kernels": target.kernels.name,
            "tuned_kernels": target.kernels.tuned,
            "threads": target.kernels.threads,
            "devices": sorted({name_of(ops.device) for ops in target.piecewise.back_ends}),
            "ranks": target.link.ranks,
            **({"expert_cache": asdict(target.expert_cache.counts)} if target.expert_cache else {}),
        },
        "drafter": about_drafter(engine.drafter),
        "lookup": engine.applied.drafter is not engine.drafter,
        **({"lookup_corpus": settings.corpus} if settings.corpus else {}),
        "commits": commits_of(settings, target.checkpoint),
        "k": engine.k,
        **(rule_labels(settings.sampling()) if settings.kind.verifies else {}),
    }


def decode_figures(engine: Engine, rounds: Sequence[Round], tokens: int) -> dict[str, Any]:
    """Returns the figures of rounds that were not timed against a baseline, and gave that many tokens."""
    speed = metrics.share(tokens, sum(sum(round.seconds) for round in rounds))
    figures = {"policy": engine.policy.name, "adaptive": engine.policy.adapts, "decode_tps": speed}
    return figures | metrics.acceptance(rounds)
