"""task=compare: several drafters and policies on the same prompts, against one baseline."""

import json
from contextlib import ExitStack
from dataclasses import asdict, replace

from experiments.comparison import entrants, labelled, row_of
from experiments.report.comparison import KEY, notes_of, table_of, write_comparison
from spec.bench.learning import unseen
from spec.bench.paired import repeated
from spec.bench.timing import Arm, record_trees, time_jobs, warm_up
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.loading.load import load
from spec.results import folder as results
from spec.results.format import GENERATIONS
from spec.tasks.common import say
from spec.tasks.resume import facts_of, inputs_to, resumable
from target.base.files import write_text
from target.base.progress import progress
from target.parallel.group import ProcessGroup


def run(settings: Settings, group: ProcessGroup | None) -> None:
    found = entrants(settings)
    with resumable(settings, group, drafts=False, batch_size=1) as start:
        plain, journal, loops = Arm(start.engine), start.journal, []
        journal.require(facts_of(start, timed=True))
        for entry, drafter, resolved, policies in found:
            inputs = inputs_to(start.engine, replace(settings, drafter=drafter))
            journal.require({f"for {entry}, {key}": digest for key, digest in inputs.items()})
            options = replace(start.engine.options, batch_size=len(policies))  # its policies take turns in one loop
            loops.append(load(Loop, resolved, policies[0], settings.machine(group), options, target=plain.loop.target))
        pairs = zip(found, loops, strict=True)
        arms = labelled([(one.entry, Arm(loop, policy=policy)) for one, loop in pairs for policy in one.policies])

        trials = repeated(jobs := start.jobs(settings.thinking), settings.repeats)
        with (
            progress("Timing each drafter and policy", len(trials)) as advance,
            ExitStack() as held,
        ):
            learns = [held.enter_context(unseen(loop, jobs)) for loop in loops]
            for loop in (plain.loop, *loops):
                warm_up(loop, jobs[0])
            for _, arm in arms:
                record_trees(arm.loop, jobs[0], arm.applied)
            time_jobs([plain, *(arm for _, arm in arms)], trials, advance, journal)

        rows, lines = [row_of(label, plain, arm, len(jobs)) for label, arm in arms], []
        for row, (_, arm) in zip(rows, arms, strict=True):
            for job, trial in zip(jobs, arm.trials[-len(jobs) :], strict=True):
                record = results.generation(trial.request, job.domain, job.turn)
                lines.append(json.dumps({"drafter": row["drafter"], "policy": row["policy"]} | record) + "\n")
        write_text(start.out / GENERATIONS, "".join(lines))
        figures = start.about(settings) | {"kind": "measured", "baseline_tps": rows[0]["baseline_tps"]}
        figures |= {"identical": all(row["identical"] for row in rows), "rows": rows, "drafter_learns": any(learns)}
        write_comparison(start.out, figures, [*map(json.loads, lines)], start.engine.tokenizer)
        results.write_summary(start.out, asdict(settings), figures)
    say("\n".join([table_of(rows).terminal(), "", KEY, *notes_of(figures)]))
    say(f"The tables and report.html are in {start.out}")
