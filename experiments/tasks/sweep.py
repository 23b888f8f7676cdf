"""task=sweep: speedup against target speed, with its break-even."""

import gc
import logging
import textwrap
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from drafter.mtp import has_mtp
from experiments import findings
from experiments.curves import STRETCHES, WRITE_UP, Point, sweep_curve
from experiments.report import write_report
from spec import results
from spec.config import PolicySettings, Settings
from spec.sources import DrafterSettings, TargetSettings, choose_quants, presets
from spec.tasks.bench import save_generations
from spec.tasks.common import about, begin, load_engine, say
from target.errors import UserError
from target.files import write_text
from target.models.target import Target

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    if settings.drafter.name == "none" or settings.policy.k == 0:
        raise UserError(
            "task=sweep needs drafts to compare with the baseline. For the baseline alone, use task=generate."
        )
    speeds = settings.sweep.speeds
    # Paced runs reuse the prompt's cache rows, which saves time and leaves decoding as it is.
    options: dict[str, Any] = {"batch_size": 1 + len(speeds or STRETCHES), "share_prefixes": True}
    engine, jobs, out = begin(settings, **options)
    curves: list[dict[str, Any]] = []
    points: list[Point] = []

    def add_curve(suffix: str = "") -> None:
        """Saves as it goes, so that a later failure loses nothing."""
        curve = sweep_curve(engine, jobs, speeds, settings.repeats, suffix)
        if not curves:
            save_generations(out, curve.measured)
            first = curve.measured.spec[0].request
            say(f"{engine.target.label} wrote: {textwrap.shorten(first.text or str(first.token_ids), 300)}\n")
        curves.append(about(engine) | curve.figures)
        points.extend(curve.points)
        write_text(out / results.SWEEP, pd.DataFrame(points).to_csv(index=False))
        results.write_summary(out, asdict(settings), curves[0] | {"curves": curves, "write_up": WRITE_UP})

    add_curve()
    if second := second_curve(settings, engine.target):
        del engine
        gc.collect()
        try:
            engine = load_engine(second, **options)
        except UserError as error:
            log.warning("The chart has no second curve. %s", error)
        else:
            add_curve(" with MTP" * (second.drafter.name == "mtp"))
    write_report(results.Run(out))

    for curve in curves:
        say("\n" + "\n  ".join(findings.findings(curve)))
    say("\n".join(["", findings.against_write_up(curves[0]), *findings.caveats(curves)]))
    say(f"The chart is {out / 'speedup.png'}, and the report is {out / 'report.html'}")


def second_curve(settings: Settings, target: Target) -> Settings | None:
    """The stand-in is shown beside its dense source, and DSpark beside its rival, the target's own MTP layer."""
    if target.standin:
        quant, drafter_quant = choose_quants(settings.target, settings.drafter)
        source = TargetSettings("smollm2", presets()["smollm2"], dtype=settings.target.dtype, quant=quant)
        drafter = replace(settings.drafter, quant=None if settings.drafter.name == "ngram" else drafter_quant)
        return replace(settings, target=source, drafter=drafter)
    if settings.drafter.name != "mtp" and has_mtp(target.checkpoint, target.architecture):
        policy = "auto" if settings.policy.name == "auto" else "fixed"
        return replace(settings, drafter=DrafterSettings("mtp"), policy=PolicySettings(policy, settings.policy.k))
    return None
