"""task=sweep: speedup against target speed, with its break-even."""

import gc
import textwrap
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from experiments import findings
from experiments.curves import STRETCHES, WRITE_UP, Point, sweep_curve
from experiments.report import write_report
from spec import results
from spec.config import Settings
from spec.load import TargetSettings, choose_quants, presets
from spec.tasks.bench import save_generations
from spec.tasks.common import about, begin, load_engine, say
from target.errors import UserError
from target.files import write_text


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

    def add_curve() -> None:
        """Saves as it goes, so that a later failure loses nothing."""
        curve = sweep_curve(engine, jobs, speeds, settings.repeats)
        if not curves:
            save_generations(out, curve.measured)
            first = curve.measured.spec[0].request
            say(f"{engine.target.label} wrote: {textwrap.shorten(first.text or str(first.token_ids), 300)}\n")
        curves.append(about(engine) | curve.figures)
        points.extend(curve.points)
        write_text(out / results.SWEEP, pd.DataFrame(points).to_csv(index=False))
        results.write_summary(out, asdict(settings), curves[0] | {"curves": curves, "write_up": WRITE_UP})

    add_curve()
    if engine.target.standin:
        quant, drafter_quant = choose_quants(settings.target, settings.drafter)
        source = TargetSettings("smollm2", presets()["smollm2"], dtype=settings.target.dtype, quant=quant)
        del engine
        gc.collect()
        engine = load_engine(
            replace(settings, target=source, drafter=replace(settings.drafter, quant=drafter_quant)), **options
        )
        add_curve()
    write_report(results.Run(out))

    for curve in curves:
        say("\n" + "\n  ".join(findings.findings(curve)))
    say("\n".join(["", findings.against_write_up(curves[0]), *findings.caveats(curves)]))
    say(f"The chart is {out / 'speedup.png'}, and the report is {out / 'report.html'}")
