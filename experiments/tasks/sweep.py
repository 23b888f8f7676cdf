"""task=sweep: speedup against target speed, with its break-even."""

import gc
import logging
import textwrap
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from drafter.settings import DrafterSettings
from experiments.best_k import search_for
from experiments.curves import FASTER, STRETCHES, WRITE_UP, Point, sweep_curve
from experiments.report import answer, findings
from experiments.report.sweep import write_report
from experiments.tasks.adapt import adapt_if_needed
from spec.bench.learning import unseen
from spec.cli.settings import Settings
from spec.cli.speculating import PolicySettings
from spec.loading.choices import choose_drafter
from spec.loading.options import Preset, TargetSettings, presets
from spec.results import folder as results
from spec.results.format import JOURNAL, SETTINGS, SWEEP, flatten
from spec.results.read import Run
from spec.tasks.common import load_engine, out_folder, say
from spec.tasks.resume import Start, can_resume, inputs_to, resumable
from target.base.errors import UserError
from target.base.files import read_json
from target.models.target import Target
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)


def run(settings: Settings, group: ProcessGroup | None) -> None:
    if settings.drafter.name == "none" or settings.policy.k == 0:
        raise UserError(
            "task=sweep needs drafts to compare with the baseline. For the baseline alone, use task=generate."
        )
    # Paced runs reuse the prompt's cache rows, which saves time and leaves decoding as it is.
    options: dict[str, Any] = {"batch_size": 1 + len(settings.sweep.speeds or STRETCHES), "share_prefixes": True}
    for name in ("most_k", "slow_speed"):
        if began_without(f"sweep.{name}", out_folder(settings)):
            setattr(settings.sweep, name, None)
    if not can_resume(settings, out_folder(settings)):
        adapt_if_needed(settings, group)
    with resumable(settings, group, **options) as start:
        tokenizer = start.engine.tokenizer  # the second curve replaces the engine
        curves = sweep(settings, group, start, options)
        write_report(finished := Run(start.out), tokenizer)
    for curve in curves:
        say("\n" + "\n  ".join(findings.findings(curve, finished.sweep)))
    closing = [*answer.on_the_bet(curves[0], finished.sweep), findings.against_write_up(curves[0])]
    say("\n".join(["", *closing, *findings.caveats(curves)]))
    say(f"The chart is {start.out / 'speedup.png'}, and the report is {start.out / 'report.html'}")


def began_without(key: str, out: Path) -> bool:
    """Returns whether `out` holds an unfinished sweep from a release that lacked a setting, and must go on so."""
    return (out / JOURNAL).exists() and key not in flatten(read_json(out / SETTINGS).get("settings", {}))


def sweep(
    settings: Settings, group: ProcessGroup | None, start: Start, options: dict[str, Any]
) -> list[dict[str, Any]]:
    jobs = start.jobs(settings.thinking)
    curves: list[dict[str, Any]] = []
    points: list[Point] = []
    usual = FASTER if settings.sweep.slow_speed else STRETCHES

    def add_curve(suffix: str = "") -> None:
        engine = start.engine
        arguments = settings.sweep.speeds, settings.repeats, suffix, start.journal
        with unseen(engine, jobs) as learns:
            search, slow = search_for(settings, engine, jobs), None if curves else settings.sweep.slow_speed
            curve = sweep_curve(engine, jobs, *arguments, saves=not curves, search=search, slow=slow, usual=usual)
        if not curves:
            first = curve.measured.spec[0].request
            say(f"{engine.target.label} wrote: {textwrap.shorten(first.text or str(first.token_ids), 300)}\n")
        curves.append(start.about(settings) | curve.figures | {"drafter_learns": learns})
        points.extend(curve.points)
        results.write_table(start.out / SWEEP, pd.DataFrame(points))
        results.write_summary(start.out, asdict(settings), curves[0] | {"curves": curves, "write_up": WRITE_UP})

    add_curve()
    is_mtp = getattr(start.engine.drafter, "name", "") == "MTP"  # also where it stands in for an unknown drafter
    if second := second_curve(settings, start.engine.target, is_mtp):
        try:
            load_second(start, second, group, options)
        except UserError as error:
            log.warning("The chart has no second curve. %s", error)
        else:
            inputs = inputs_to(start.engine, second)
            start.journal.require({f"for the second curve, {key}": digest for key, digest in inputs.items()})
            add_curve(" with MTP" if second.drafter.name == "mtp" else "")
    return curves


def load_second(start: Start, second: Settings, group: ProcessGroup | None, options: dict[str, Any]) -> None:
    """Loads the second curve's engine. A target stays on its GPUs if its MTP layer fits where the first drafter was."""
    target, context = start.engine.target, start.engine.context
    del start.engine
    gc.collect()
    if second.drafter.name == "mtp" and not target.standin and target.kernels.uses_graphs:
        with suppress(torch.OutOfMemoryError):
            start.engine = load_engine(second, group, target=target, context=context, **options)
            return
    del target
    gc.collect()
    start.engine = load_engine(second, group, start.prompts, **options)


def second_curve(settings: Settings, target: Target, is_mtp: bool) -> Settings | None:
    """Returns the settings of a second curve, if any: the stand-in's dense source, or the target's own MTP layer."""
    if target.standin:
        quant, drafter_quant = target.quant, choose_drafter(settings.target, settings.drafter, Preset()).quant
        source = TargetSettings("smollm2", presets()["smollm2"], dtype=settings.target.dtype, quant=quant)
        drafter = replace(settings.drafter, quant=None if settings.drafter.name == "ngram" else drafter_quant)
        return replace(settings, target=source, drafter=drafter)
    if not (is_mtp or settings.drafter.name == "mtp") and target.architecture.has_mtp(target.checkpoint):
        built = settings.policy.build()
        policy = PolicySettings("fixed", built.k) if built.needs_confidences else settings.policy
        return replace(settings, drafter=DrafterSettings("mtp"), policy=policy)
    return None
