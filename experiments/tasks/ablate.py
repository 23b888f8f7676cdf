"""task=ablate: trains a drafter for each of the paper's ablations on one corpus. The same command resumes."""

import logging
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from drafter.dspark.load import load_dspark
from drafter.dspark.trainer import Trainer
from experiments import ablation
from experiments.report import charts
from experiments.report.page import Section, png, write_page
from experiments.tasks.train import fit, source_of, split
from experiments.trace import Trace, record
from experiments.training.corpus import Writer, read_corpus, write_corpus
from spec.bench.verdict import caveats, interval, samples_sentence
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.results import folder as results
from spec.tasks.common import about, say
from spec.tasks.resume import Start, resumable
from target.checkpoint.hf import Checkpoint
from target.errors import UserError
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)

HEADS = {"DFlash": "none", "vanilla": "vanilla", "gated": "gated", "rnn": "rnn"}
MAIN = "vanilla"  # the head for calibration and scheduling; it and DFlash are also trained at the other blocks


def run(settings: Settings, group: ProcessGroup | None) -> None:
    began = time.monotonic()
    if settings.train.start or not settings.keeps_text:
        raise UserError("task=ablate trains from nothing, and replays. Drop train.start, and use verify.rule=match.")
    with resumable(settings, group, drafts=False, batch_size=1) as start:
        figures = about(start.engine, settings) | ablate(settings, start)
        figures["minutes"] = (time.monotonic() - began) / 60
        report(results.write_summary(start.out, asdict(settings), figures), start.out)


def ablate(settings: Settings, start: Start) -> dict[str, Any]:
    recipe, engine, out = settings.train, start.engine, start.out
    if len(start.prompts) < 2:
        raise UserError("task=ablate calibrates on half of the prompts, so it needs at least two.")
    variants = {(name, recipe.block): replace(recipe, markov=markov) for name, markov in HEADS.items()}
    for block in settings.ablate.blocks:
        variants |= {(name, block): replace(recipe, markov=HEADS[name], block=block) for name in ("DFlash", MAIN)}
    target, jobs = engine.target, start.jobs(settings.thinking)
    taps = recipe.taps_for(target.architecture)
    writer = Writer(target, engine.tokenizer, taps, [], recipe.answer_tokens, settings.thinking)
    log.info("Training %d drafters in %s. If it stops, run the same command with out=%s.", len(variants), out, out)
    write_corpus(out / "corpus", writer, recipe.conversations, recipe.seed)
    examples, held_out = split(read_corpus(out / "corpus"))
    traces = {}
    for (name, block), variant in variants.items():
        folder = out / f"{name}-{block}"
        if not (folder / "drafter").exists():
            fit(trainer := Trainer(target, examples, variant), held_out, folder, checks=1)
            trainer.export(folder / "drafter", source_of(settings, target.standin))
        if not (folder / "trace.json").exists():
            drafter = load_dspark(Checkpoint(folder / "drafter"), target, target.quant)
            loop = Loop(target, engine.tokenizer, drafter, context=settings.context, batch_size=1)
            record(loop, jobs).save(folder / "trace.json")
        traces[name, block] = Trace.read(folder / "trace.json")
    return {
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
    table = pd.DataFrame(
        [{key: v[key] for key in ("head", "block", "accepted_length")} | v["domains"] for v in variants]
    )
    table["over DFlash"] = [v["gain"] for v in variants]
    table["95% interval"] = ["-" if v["head"] == "DFlash" else interval(v, "gain_low", "gain_high") for v in variants]
    main = next(v for v in variants if (v["head"], v["block"]) == (MAIN, recipe["block"]))
    scale = (
        f"Measured. Each drafter had {recipe['steps']} steps on {recipe['conversations']} conversations and one seed. "
        "The intervals cover the choice of prompts, and not that of the seed."
    )
    if note := samples_sentence(main, "gain_low", "gain_high"):
        scale += f" Whether the {MAIN} head gains is not settled. {note}"
    heads, blocks = table[table["block"] == recipe["block"]], table[table["head"].isin(["DFlash", MAIN])]
    calibration = pd.DataFrame(summary["calibration"]).set_index(["draft", "temperature"]).mul(100).add_suffix(", %")
    sections = [
        Section("Markov heads", " ".join([scale, *caveats(summary), paper["heads"]]), table=heads),
        Section("Block size", paper["blocks"], table=blocks.sort_values("block", kind="stable")),
        Section("Acceptance by position", "Measured, with whole blocks.", png(charts.heads_chart(variants))),
        Section(
            "Calibration",
            f"Measured on prompts kept from the fit. {paper['calibration']}",
            table=calibration.reset_index(),
        ),
        Section(
            "The scheduler against fixed K",
            f"Speedups are modelled. {paper['scheduler']}",
            table=pd.DataFrame(summary["scheduling"]),
        ),
    ]
    write_page(out / "report.html", f"The DSpark paper's ablations on {summary['target']['label']}", sections)
    for section in sections:
        if section.table is not None:
            cells = section.table.to_string(index=False, float_format="{:.2f}".format, na_rep="-")
            say(f"\n{section.title}\n{cells}\n{section.text}")
    say(f"\nIt took {summary['minutes']:.0f} minutes. The report is {out / 'report.html'}")
