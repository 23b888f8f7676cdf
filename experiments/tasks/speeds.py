"""task=speeds: a sweep's curve, from real targets of many speeds and with no pacing.

Each target is a run of its own, in a numbered folder under `out`.
"""

import gc
import logging
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from drafter.adapt.store import folder_for
from drafter.settings import DrafterSettings
from experiments.best_k import search_for
from experiments.curves import WRITE_UP, settle_k
from experiments.pricing import Pricing, samples_of
from experiments.report import bench as bench_report
from experiments.report.speeds import findings_of, points_of, targets_table, write_report
from experiments.tasks.adapt import adapt_if_needed, needs_adapting
from spec.bench.paired import bench
from spec.cli.settings import Settings
from spec.loading.options import Preset, choose_quant, presets
from spec.loading.resolve import ResolvedOptions, resolve
from spec.results import folder as results
from spec.results.format import JOURNAL, SUMMARY, SWEEP
from spec.results.read import Run
from spec.tasks.common import given_prompts, out_folder, say
from spec.tasks.inputs import quiet
from spec.tasks.resume import can_resume, differences, journaled, resumable
from spec.tasks.upgrade import set_aside_outdated
from target.base.constants import QUANTS
from target.base.errors import DeviceLost, UserError
from target.kernels.source import source_digest
from target.machine.names import cpu_name
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)


def settings_for(entry: str, settings: Settings, out: Path) -> Settings:
    """Returns the settings of one target's run. A hub id takes no packing, as its own tag follows a colon."""
    known, (name, _, quant) = presets(), entry.rpartition(":")
    if not (name in known or (name and quant in (*QUANTS, "none") and Path(name).expanduser().is_dir())):
        name, quant = entry, ""
    target = replace(settings.target, quant=quant or settings.target.quant, name=name, preset=known.get(name, Preset()))
    target.path = None if name in known else name
    return replace(settings, target=target, drafter=DrafterSettings(), out=str(out))


def label_of(target: ResolvedOptions) -> str:
    """Names the type of the weights, unless they are a GGUF file, whose name usually does."""
    if (quant := choose_quant(target.settings)) != "none":
        return f"{target.label}, {quant}"
    if target.checkpoint.path.is_file():
        return target.label
    return f"{target.label}, {max(target.checkpoint.weights.values(), key=lambda weight: weight.rows).kind}"


def survey(runs: dict[str, Settings], minutes: float) -> list[str]:
    """Opens every target, says what lies ahead, and returns their labels."""
    labels, unadapted = [], {}
    for entry, settings in runs.items():
        try:
            with quiet(logging.WARNING):
                target = resolve(settings.target, None, settings.download)
            if needs_adapting(settings, target):
                unadapted[folder_for(target.checkpoint)] = target.label
        except UserError as error:
            raise UserError(f"speeds.targets has {entry}, which cannot be timed. {error}") from error
        labels.append(label_of(target))
    if unadapted:
        total, names = math.ceil(minutes * len(unadapted)), ", ".join(unadapted.values())
        log.info("Adapting takes about %d minute%s in all. These need a drafter: %s.", total, "s" * (total > 1), names)
    log.info("Each target then writes every answer twice. If the run is interrupted, it can resume.")
    return [f"{label} ({n})" if labels.count(label) > 1 else label for n, label in enumerate(labels)]


def time_target(settings: Settings, group: ProcessGroup | None, label: str) -> None:
    set_aside_outdated(settings)
    if not can_resume(settings, out_folder(settings)):
        adapt_if_needed(replace(settings, target=replace(settings.target, quant=None)), group)
    with resumable(settings, group, batch_size=1) as start:
        engine, jobs = start.engine, start.jobs(settings.thinking)
        by_k = settle_k(engine, jobs[0], search_for(settings, engine, jobs), start.journal, label)[1]
        measured = bench(engine, jobs, settings.repeats, start.journal)
        figures = measured.figures | {"curve": label, "pricing": asdict(Pricing.of(samples_of(measured)))}
        figures["modelled_speedup_by_k"] = {str(k): speedup for k, speedup in enumerate(by_k, 1)}
        results.write_summary(start.out, asdict(settings), start.about(settings) | figures)
        bench_report.write_report(Run(start.out), engine.tokenizer)


def row_for(settings: Settings, group: ProcessGroup | None, label: str) -> dict[str, Any]:
    """Returns a target's figures, which an earlier attempt may have left, or why it has none."""
    out = out_folder(settings)
    if (out / SUMMARY).exists() and not (out / JOURNAL).exists():
        if changed := differences(settings, out):
            raise results.unfinished(out.parent, changed)
    else:
        log.info("Timing %s.", label)
        try:
            time_target(settings, group, label)
        except DeviceLost:
            raise
        except UserError as error:
            log.warning("%s is left out. %s", label, error)
            return {"curve": label, "error": str(error)}
        finally:
            gc.collect()
    shared = "settings", "versions", "hardware", "definitions", "format_version"
    return {key: value for key, value in Run(out).summary.items() if key not in shared} | {"folder": out.name}


def run(settings: Settings, group: ProcessGroup | None) -> None:
    if settings.policy.k == 0:
        raise UserError("task=speeds needs drafts to compare with the baseline. Drop policy.k=0.")
    resuming = can_resume(settings, out := out_folder(settings))
    given_prompts(settings)  # for its errors, which should not wait
    runs = {entry: settings_for(entry, settings, out / str(n)) for n, entry in enumerate(settings.speeds.targets)}
    labels = survey(runs, settings.adapt.minutes)
    with journaled(settings, resuming, {"the machine has": cpu_name(), "the kernels have": source_digest()}):
        rows = [row_for(own, group, label) for own, label in zip(runs.values(), labels, strict=True)]
        if not (timed := [row for row in rows if "error" not in row]):
            raise UserError(f"No target could be timed. {rows[0]['error']}")
        results.write_table(out / SWEEP, pd.DataFrame(points_of(timed)))
        figures = {"kind": "measured", "target": timed[0]["target"], "targets": rows, "write_up": WRITE_UP}
        results.write_summary(out, asdict(settings), figures)
        write_report(Run(out))
    say("\n".join(["", targets_table(timed).terminal(), "", *findings_of(rows)]))
    say(f"The chart is {out / 'speedup.png'}, and the report is {out / 'report.html'}")
