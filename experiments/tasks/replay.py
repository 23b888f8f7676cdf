"""task=replay: every K and threshold at every target speed, from one pass of the target.

The best of many flatters itself, so in the speedups of the best K and the best tree, each prompt has the size that
suits the other prompts. One prompt has no others, and `held_out` is then false.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.curves import SLOWEST, Point
from experiments.pricing import break_even_interval
from experiments.replay import Outcome, TracedDrafter, held_out, outcomes, replayed_generations
from experiments.report.findings import break_even_label
from experiments.report.page import Chart, Section, write_page
from experiments.report.rounds import run_section
from experiments.report.speed_charts import replay_chart
from experiments.report.table import Table
from experiments.report.text import text_section
from experiments.trace import Trace, record
from spec.bench.learning import unseen
from spec.bench.verdict import LEARNING_NOTE, caveats, interval, samples_sentence
from spec.cli.settings import Settings
from spec.loading.resolve import resolve
from spec.policy.base import Policy
from spec.results import folder as results
from spec.results.format import SWEEP
from spec.tasks.common import out_folder, say
from spec.tasks.resume import can_resume, journaled, resumable
from target.base.errors import UserError
from target.checkpoint.digests import checkpoint_digest, digest_of
from target.models.load import fingerprint, read_tokenizer
from target.parallel.group import ProcessGroup
from target.text.tokenizer import Tokenizer

TRACE = "trace.json"
SPEEDS = 40


def stored_trace(settings: Settings, path: Path) -> tuple[Trace, Tokenizer]:
    trace = Trace.read(path / TRACE if path.is_dir() else path)
    resolved = resolve(settings.target, None, settings.download)
    altered = "digest" in trace.target and trace.target["digest"] != checkpoint_digest(resolved.checkpoint)
    if altered or trace.target["fingerprint"] != fingerprint(resolved.checkpoint):
        raise UserError(
            f"replay.trace={path} is from another model, {trace.target.get('label')}, and the target is "
            f"{resolved.label}. Name the trace's own target, or record a new trace."
        )
    return trace, read_tokenizer(resolved.checkpoint)


def run(settings: Settings, group: ProcessGroup | None) -> None:
    if settings.drafter.name == "none" or not settings.keeps_text:
        raise UserError("task=replay needs a drafter, and verify.rule=match, under which the text is the target's own.")
    if settings.replay.trace is None:
        with resumable(settings, group, batch_size=1) as start:
            with unseen(start.engine, jobs := start.jobs(settings.thinking)) as learns:
                (trace := record(start.engine, jobs, start.journal)).save(start.out / TRACE)
            price(
                settings, trace, start.engine.tokenizer, start.out, start.about(settings) | {"drafter_learns": learns}
            )
    else:
        resuming = can_resume(settings, out := out_folder(settings))
        trace, tokenizer = stored_trace(settings, Path(settings.replay.trace).expanduser())
        check_replayable(settings.policy.build(), trace)
        with journaled(settings, resuming, {"the trace has": digest_of(trace)}):
            price(settings, trace, tokenizer, out, {})


def check_replayable(policy: Policy, trace: Trace) -> None:
    policy.check(drafter := TracedDrafter(trace))
    if policy.needs_trees and (
        policy.most_nodes(drafter) > trace.nodes or policy.most(trace.block) != trace.tree_depth
    ):
        held = f"trees of {trace.nodes} nodes and depth {trace.tree_depth}" if trace.nodes else "no trees"
        raise UserError(f"replay.trace holds {held}. Record it again with this policy.")


def verdict_on(figures: dict[str, Any]) -> str:
    spread = f"95% interval {interval(figures)}" if figures["speedup_low"] else "too few samples for an interval"
    tree = figures.get("best_tree")
    sentences = [
        f"Modelled from exact rounds and measured costs. At the measured {figures['baseline_tps']:.0f} t/s the best K "
        f"is {figures['best_k']}, for {figures['speedup']:.2f}x ({spread}), with {break_even_label(figures)}.",
        "For that figure each prompt has the K that suits the others."
        if figures["held_out"]
        else "With one prompt, that K was chosen on the text that judges it.",
        "The intervals cover the choice of prompts, and not the costs' noise." if figures["speedup_low"] else "",
        samples_sentence(figures),
        f"The best tree is {tree['policy']}, for {tree['speedup']:.2f}x." if tree else "",
        "The auto row is a simulation of its planner.",
        LEARNING_NOTE if figures.get("drafter_learns") else "",
    ]
    return " ".join(filter(None, sentences))


def price(settings: Settings, trace: Trace, tokenizer: Tokenizer, out: Path, ran: dict[str, Any]) -> None:
    found = outcomes(trace, settings.replay.thresholds, settings.policy.build())
    fixed, rows = found[: trace.block], [outcome.figures() for outcome in found]
    table = pd.DataFrame(rows)
    plain, host = 1 / sum(trace.step), fixed[0].pricing.h
    top = max([plain, *table["break_even_tps"].dropna()])
    speeds = settings.sweep.speeds or np.geomspace(min(SLOWEST, plain), min(1.5 * top, 0.99 / host), SPEEDS).tolist()
    speeds = sorted({plain, *(speed for speed in speeds if speed < 1 / host)})
    points = pd.DataFrame([Point(o.name, "modelled", tps, o.pricing.speedup(tps)) for o in fixed for tps in speeds])
    best_ks = [{"target_tps": tps, "k": max(fixed, key=lambda o: o.pricing.speedup(tps)).policy.k} for tps in speeds]
    best, best_row = max(zip(fixed, rows, strict=False), key=lambda pair: pair[1]["speedup"])
    figures = {"kind": "modelled", "baseline_tps": plain, "best_k": best.policy.k, "best_k_by_speed": best_ks}
    figures |= {key: value for key, value in best_row.items() if key != "policy"}
    figures |= held_out(fixed) | break_even_interval(best.samples)
    if trees := [outcome for outcome in found if outcome.policy.needs_trees]:
        best_tree = max(map(Outcome.figures, trees), key=lambda row: row["speedup"])
        figures["best_tree"] = best_tree | {"speedup": held_out(trees)["speedup"]}
    summary = results.write_summary(out, asdict(settings), ran | figures | {"policies": rows})
    results.write_table(out / SWEEP, points)

    title = f"{trace.target['label']} with {trace.drafter}"
    verdict = verdict_on(ran | figures)
    chart = Chart("speedup", replay_chart(points, table, plain, title))
    header = ["Policy", "Accepted length", "Acceptance rate", "Speedup (modelled)", "Break-even, t/s"]
    (shown := Table(header, Table.of(table).rows)).save(out, verdict)
    texts = replayed_generations(trace, best.policy)
    sections = [
        Section("Every K, at every speed", verdict, chart, shown),
        text_section(texts, tokenizer, text=f"These are the rounds of {best.name}, replayed from the trace."),
        run_section(summary),
    ]
    notes = [note for note in caveats(summary) if note not in verdict] if ran else []
    write_page(out / "report.html", title, sections, notes)
    say("\n".join([shown.terminal(), "", verdict, *notes, f"Results are in {out}"]))
