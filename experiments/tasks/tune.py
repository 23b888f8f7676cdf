"""task=tune: does speculation pay here, and what do I type?"""

import json
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict, replace
from itertools import chain, pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

from experiments.report import tuning as report
from experiments.report.page import Section
from experiments.report.text import text_section
from experiments.tune import running, verdict
from experiments.tune.command import Command
from experiments.tune.fleet import Fleet
from experiments.tune.methods import methods_for
from experiments.tune.own import OFF, OwnRace, candidates
from experiments.tune.prompts import OURS, split
from experiments.tune.race import Race, Timings
from experiments.tune.samples import Setting
from experiments.tune.theirs import OUR_SERVER, search
from spec.bench.verdict import caveats, too_few_sentence
from spec.cli.settings import Settings
from spec.cli.unused import UNCONSTRAINED, matches
from spec.loading import tuned
from spec.loading.resolve import adapt_command, setting_for
from spec.prompts.files import read_prompts
from spec.prompts.records import Prompt
from spec.results import folder as results
from spec.results.format import GENERATIONS, flatten
from spec.results.journal import Journal
from spec.tasks.common import given_prompts, out_folder, say
from spec.tasks.inputs import given, value_digest
from spec.tasks.resume import can_resume, facts_of, journaled, resumable
from target.base.errors import UserError
from target.base.files import write_text
from target.checkpoint.digests import digest_of, stamp_of
from target.machine.names import cpu_name
from target.parallel.group import ProcessGroup

CARRIED = "model machine batch temperature top_k top_p min_p *_penalty thinking"  # into the command to paste
APART = (
    "The servers ran one at a time, the baseline before and after. The intervals leave out what differs between "
    "launches."
)


def run(settings: Settings, group: ProcessGroup | None) -> None:
    if not settings.tune.external:
        return tune_ours(settings, group)
    if group:
        raise UserError("tune.command and tune.url need only one process. Run them without torchrun.")
    return tune_theirs(settings) if settings.tune.url is None else measure_running(settings)


def our_command(settings: Settings, choice: tuned.Choice) -> str:
    """Returns a command with the run's own settings for the model and the machine."""
    now, usual = flatten(asdict(settings)), flatten(asdict(Settings()))
    named = "target.name", "target.path", "target.preset", "prefill_chunk"
    changed = (key for key in now if matches(key, CARRIED) and key not in named and now[key] != usual.get(key))
    values = {key: now[key] for key in changed if not isinstance(now[key], dict)}
    words = (f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in values.items())
    folders = chain(*(pair for pair in pairwise(sys.argv) if pair[0] in ("--config-dir", "-cd")))
    return shlex.join(["python", "-m", "spec.run", *folders, setting_for(settings.target), *words, *choice.words])


def searched(race: Race[Any], best: Setting, timings: Timings, compared: bool = True) -> dict[str, Any]:
    figures: dict[str, Any] = verdict.answer(race.rows) | {"kind": "measured", "identical": None, "differences": []}
    if timings and compared:
        found = verdict.differences(timings[race.off], timings[best], figures["prompts"])
        figures |= {"identical": not found, "differences": found}
    return figures | {"prompt_source": race.prompts.source, "max_new_tokens": race.tokens, "seconds": race.spent}


def conclude(
    out: Path, figures: dict[str, Any], notes: Sequence[str], texts: Sequence[Section] = (), shown: str | None = None
) -> str:
    """Writes the page, and returns what the terminal shows, which ends with the command."""
    answer = f"{verdict.headline(figures)}\n{figures['why']}"
    few = too_few_sentence(figures["domains"].values()).partition(". ")[0]
    notes = [figures["prompt_source"], few and f"{few}. More prompts or tune.minutes would give each row one.", *notes]
    notes = [*filter(None, [*notes, verdict.text_sentence(figures)])]
    report.write_search(out, figures, answer, notes, texts)
    parts = ["The search, measured:", report.search_table(rows := figures["rows"]).terminal()]
    parts += [f"{row['setting']} failed. {row['error']}\n{row['output']}".strip() for row in rows if "error" in row]
    if figures["best"]:
        parts += ["", f"{figures['best']}, measured on other prompts:", report.kind_table(figures).terminal()]
    parts += ["", *notes, f"The report is {out / 'report.html'}", "", answer, ""]
    return "\n".join([*parts, shown or figures["command"]])


def tune_ours(settings: Settings, group: ProcessGroup | None) -> None:
    began, (found, refused) = perf_counter(), candidates(settings)
    with resumable(settings, group, drafts=False, batch_size=1) as start, ExitStack() as held:
        start.journal.require(facts_of(start, timed=True))
        race = OwnRace(settings, start, group, held)
        for entry, reason in refused.items():
            race.fail(Setting(entry, ()), reason)
        best, timings = race.run(found, began)
        figures = start.about(settings) | searched(race, best, timings) | {"drafter_learns": race.learns}
        choice, target = race.choices[best] if figures["pays"] else OFF, start.engine.target
        figures |= {"command": our_command(settings, choice), "choice": [*choice.words]} | race.about(best)
        trials = [race.trials[best, id(job)] for job in race.prompts.report[: figures["prompts"] or 0]]
        records = [results.generation(trial.request, trial.domain) for trial in trials]
        write_text(start.out / GENERATIONS, "".join(json.dumps(record) + "\n" for record in records))
        notes = caveats(figures)
        if len(found) == 1:
            notes.append(f"Only lookup fits this model. To make it a drafter, run `{adapt_command(settings.target)}`.")
        if tuned.keep(choice, settings.target, settings.machine(group), settings.cache.dtype, target.checkpoint):
            notes.append("Later runs of this model use the choice, unless they name a drafter or a policy.")
        text = conclude(start.out, figures, notes, [text_section(records, start.engine.tokenizer)])
        results.write_summary(start.out, asdict(settings), figures)
    say(text)


def server_prompts(settings: Settings) -> list[Prompt]:
    for prompt in (prompts := given_prompts(settings)):
        if prompt.json_schema or prompt.regex or prompt.tool_choice != Prompt.tool_choice:
            raise UserError(f"{prompt.origin} has a json_schema, regex or tool_choice, but {UNCONSTRAINED}.")
        if not (prompt.content.strip() if isinstance(prompt.content, str) else prompt.content):
            raise UserError("The prompt is empty. Give some text.")
    return prompts


def server_journal(
    settings: Settings, prompts: Sequence[Prompt], facts: dict[str, str]
) -> AbstractContextManager[Journal]:
    digest = value_digest([given(prompt, but="origin") for prompt in prompts])
    return journaled(settings, can_resume(settings, out_folder(settings)), {"the prompts have": digest} | facts)


def tune_theirs(settings: Settings) -> None:
    command = Command.parse(str(settings.tune.command))
    settings.tune = replace(settings.tune, command=command.line())  # so that no key is recorded
    methods, plain = methods_for(command, settings), command.without(command.dialect.speculation)
    prompts = split(server_prompts(settings), lambda: read_prompts(OURS), lambda prompt: prompt.content)
    files = command.model, *command.program, *(method.path for method in methods)
    stamps = [stamp_of(Path(file)) for file in files if file and os.path.isfile(file)]
    facts = {"the server's files have": digest_of(stamps), "the machine has": cpu_name()}
    with server_journal(settings, prompts.search + prompts.report, facts) as journal:
        with closing(Fleet(settings, plain, prompts, journal)) as fleet, fleet.shown():
            best, timings = search(fleet, command, methods)
            figures, out = searched(fleet, best, timings, settings.sampling().greedy), out_folder(settings)
            if figures["differences"]:
                number = figures["differences"][0]["prompt"]
                figures["baseline_repeats"] = fleet.repeats_itself(prompts.report[number], timings[fleet.off][number])
        chosen = fleet.commands[best if figures["pays"] else fleet.off]
        label = f"{Path(command.model or 'the model').name} in {command.dialect.name}"
        figures |= {"command": chosen.line(), "engine": command.dialect.name, "target": {"label": label}}
        figures |= {"launches": fleet.launches, "choice": [*best.words] if figures["pays"] else []}
        notes = [APART if fleet.apart else ""]
        if fleet.refusals:
            notes.append(f"Prompts that the server refused are left out. {fleet.refusals[-1]}")
        if all(method.match for method in methods):
            notes.append("Only lookup was tried. Name a small model or a trained drafter in tune.drafters.")
        if any(row["stage"] == "beside" for row in figures["rows"]):
            notes.append(f"This engine ran as `{fleet.commands[OUR_SERVER].line()}`.".replace(sys.executable, "python"))
        text = conclude(out, figures, notes, shown=chosen.line(hidden=False))
        results.write_summary(out, asdict(settings), figures)
    say(text)


def measure_running(settings: Settings) -> None:
    settings.tune = replace(settings.tune, url=running.address_of(str(settings.tune.url)))
    prompts = [*{repr(prompt.content): prompt for prompt in server_prompts(settings) or read_prompts(OURS)}.values()]
    server, out = running.connect(settings), out_folder(settings)
    label = running.hidden(server.model.get("id"))
    with server_journal(settings, prompts, {"the server's model has": label}) as journal:
        figures = running.measure(server, prompts, journal)
        rows, basis = running.forecast(server, figures)
        figures |= {"kind": "measured", "engine": server.dialect.name, "target": {"label": Path(label).name}}
        figures |= {"rows": [{"stage": "modelled"} | row for row in rows], "forecast": basis}
        figures |= dict.fromkeys(["command", "speedup", "speedup_low", "speedup_high"])  # there was no baseline
        report.write_running(out, figures, notes := [*running.notes_of(figures), *([] if rows else [basis])])
        results.write_summary(out, asdict(settings), figures)
    forecast = ["", report.forecast_table(figures).terminal(), basis] if rows else []
    say("\n".join([report.speed_table(figures).terminal(), *notes, *forecast, f"The report is {out / 'report.html'}"]))
