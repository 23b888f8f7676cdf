"""task=ablate: trains a drafter for each of the paper's ablations on one corpus. The same command resumes."""

import logging
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from drafter.dspark.load import load_dspark
from drafter.train.build import contents_of
from experiments import ablation
from experiments.report.charts import interval_chart, position_chart
from experiments.report.page import Chart, Section, write_page
from experiments.report.rounds import run_section
from experiments.report.table import Table
from experiments.trace import Trace, record
from experiments.training.data import gather_data
from experiments.training.fit import fit
from experiments.training.sample import count_domains
from experiments.training.setup import Setup
from spec.bench.verdict import caveats, interval, samples_sentence
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.results import folder as results
from spec.tasks.common import say
from spec.tasks.resume import Start, resumable
from target.base.errors import UserError
from target.checkpoint.hf import Checkpoint
from target.parallel.group import ProcessGroup, SingleProcess

log = logging.getLogger(__name__)

HEADS = {"DFlash": "none", "vanilla": "vanilla", "gated": "gated", "rnn": "rnn"}
MAIN = "vanilla"  # the head for calibration and scheduling; it and DFlash are also trained at the other blocks


def run(settings: Settings, group: ProcessGroup | None) -> None:
    began = time.monotonic()
    own = settings.train
    if own.start or own.minutes or own.head or own.method not in (None, "dspark") or not settings.keeps_text:
        raise UserError(
            "task=ablate trains DSpark's heads from nothing, for equal steps, and replays. "
            "Drop train.start, train.minutes, train.head and train.method, and use verify.rule=match."
        )
    setup = Setup.of(settings, SingleProcess())
    with resumable(settings, group, drafts=False, batch_size=1) as start:
        figures = start.about(settings) | ablate(setup, start)
        figures["minutes"] = (time.monotonic() - began) / 60
        report(results.write_summary(start.out, asdict(settings), figures), start.out)


def ablate(setup: Setup, start: Start) -> dict[str, Any]:
    settings, recipe, engine, out = setup.settings, setup.recipe, start.engine, start.out
    if len({tuple(job.prompt_ids) for job in start.firsts}) < 2:
        raise UserError("task=ablate calibrates on half of the prompts, so it needs at least two that differ.")
    variants = {(name, recipe.block): replace(recipe, markov=markov) for name, markov in HEADS.items()}
    for block in settings.ablate.blocks:
        variants |= {(name, block): replace(recipe, markov=HEADS[name], block=block) for name in ("DFlash", MAIN)}
    target, jobs = engine.target, start.jobs(settings.thinking)
    log.info("This trains %d drafters, and each estimate of the time is for one of them.", len(variants))
    data = gather_data(setup, start, [], time.monotonic(), [job.prompt_ids for job in jobs])
    traces = {}
    for (name, block), variant in variants.items():
        folder = out / f"{name}-{block}"
        if not (folder / "drafter").exists():
            own = replace(setup, recipe=variant)
            fit(trainer := own.trainer(data.states, data.examples), data.held_out, folder, checks=1)
            own.export(folder / "drafter", contents_of(trainer.student, None), trainer)
        if not (folder / "trace.json").exists():
            drafter = load_dspark(Checkpoint(folder / "drafter"), target, target.quant)
            loop = Loop(target, engine.tokenizer, drafter, context=settings.context, batch_size=1)
            record(loop, jobs).save(folder / "trace.json")
        traces[name, block] = Trace.read(folder / "trace.json")
    return {
        "conversations": len(data.examples),
        "conversations_by_domain": count_domains(data.examples),
        "variants": [
            {"head": name, "block": block} | ablation.acceptance(trace) | ablation.gain(trace, traces["DFlash", block])
            for (name, block), trace in traces.items()
        ],
        "calibration": ablation.calibration(traces[MAIN, recipe.block]),
        "scheduling": ablation.scheduling(traces[MAIN, recipe.block]),
        "paper": ablation.PAPER,
    }


def report(summary: dict[str, Any], out: Path) -> None:
    recipe, paper, variants = summary["settings"]["train"], summary["paper"], summary["variants"]
    table = pd.DataFrame(variants, columns=["head", "block", "accepted_length"])
    domains = pd.DataFrame([v["domains"] for v in variants])
    table = table.join(domains.rename(columns={name: f"{name} (category)" for name in table}))
    table["over DFlash"] = [v["gain"] for v in variants]
    table["95% interval"] = ["-" if v["head"] == "DFlash" else interval(v, "gain_low", "gain_high") for v in variants]
    main = next(v for v in variants if (v["head"], v["block"]) == (MAIN, recipe["block"]))
    scale = (
        f"Measured. Each drafter had {recipe['steps']} steps on {summary['conversations']} conversations and one seed. "
        "The intervals cover the choice of prompts, and not that of the seed."
    )
    if note := samples_sentence(main, "gain_low", "gain_high"):
        scale += f" Whether the {MAIN} head gains is not settled. {note}"
    heads, blocks = table[table["block"] == recipe["block"]], table[table["head"].isin(["DFlash", MAIN])]
    calibration = pd.DataFrame(summary["calibration"]).set_index(["draft", "temperature"]).mul(100).add_suffix(", %")
    named = {f"{v['head']}, block {v['block']}": v for v in variants}
    gains = [(name, v["gain"], v["gain_low"], v["gain_high"]) for name, v in named.items() if v["head"] != "DFlash"]
    gain = interval_chart(gains, "Gain over DFlash, with its 95% interval (measured)", "Ratio of accepted lengths")
    positions = position_chart([(name, v["accepted_by_position"]) for name, v in named.items()])
    sections = [
        Section(
            "Markov heads", " ".join([scale, *caveats(summary), paper["heads"]]), Chart("gain", gain), Table.of(heads)
        ),
        Section("Block size", paper["blocks"], table=Table.of(blocks.sort_values("block", kind="stable"))),
        Section("Acceptance by position", "Measured, with whole blocks.", Chart("positions", positions)),
        Section(
            "Calibration",
            f"Measured on prompts kept from the fit. {paper['calibration']}",
            table=Table.of(calibration.reset_index()),
        ),
        Section(
            "The scheduler against fixed K",
            f"Speedups are modelled. {paper['scheduler']}",
            table=Table.of(pd.DataFrame(summary["scheduling"])),
        ),
        run_section(summary),
    ]
    write_page(out / "report.html", f"The DSpark paper's ablations on {summary['target']['label']}", sections)
    for section in sections:
        if section.table:
            say(f"\n{section.title}\n{section.table.terminal()}\n{section.text}")
    say(f"\nIt took {summary['minutes']:.0f} minutes. The report is {out / 'report.html'}")
