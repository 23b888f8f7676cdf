"""task=traffic: the server's throughput under many clients, or the time that whole conversations take."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from experiments.report import conversations as replay_report
from experiments.report import loads as load_report
from experiments.report.table import Table
from experiments.traffic.bursts import time_loads
from experiments.traffic.conversations import time_scripts
from experiments.traffic.figures import figures_of
from experiments.traffic.recordings import AGENTS, read_recordings, scripts_of
from experiments.tune.command import Command
from spec.bench.learning import plugin_unseen
from spec.bench.paired import repeated
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.tasks.common import say
from spec.tasks.inputs import value_digest
from spec.tasks.resume import Start, resumable
from target.checkpoint.digests import digest_of, stamp_of
from target.parallel.group import ProcessGroup

Report = Callable[[Path, dict[str, Any]], tuple[Table, list[str]]]


def run(settings: Settings, group: ProcessGroup | None) -> None:
    say(replay(settings, group) if settings.traffic.conversations else load(settings, group))


def load(settings: Settings, group: ProcessGroup | None) -> str:
    with resumable(settings, group, **settings.server.engine_options()) as start:
        return conclude(start, settings, time_loads(start, settings), load_report.write_report)


def replay(settings: Settings, group: ProcessGroup | None) -> str:
    recordings = read_recordings(str(settings.traffic.conversations))
    facts = {"the conversations have": value_digest([(one.name, one.turns) for one in recordings])}
    command = None if settings.traffic.command is None else Command.parse(settings.traffic.command, "traffic.command")
    if command:
        settings.traffic = replace(settings.traffic, command=command.line())  # so that no key is recorded
        facts["the server's files have"] = files_of(command)
    with resumable(settings, group, 1, facts=facts, **settings.server.engine_options(), share_prefixes=True) as start:
        scripts = scripts_of(recordings, start.engine, settings)
        firsts = [script.first for script in scripts]
        with plugin_unseen(start.engine, firsts) as learns:  # lookup remembers as in task=serve, under each salt
            passes = len(repeated(firsts, settings.repeats)) // len(scripts)
            trials = time_scripts(scripts * passes, command, start, settings)
        figures = figures_of([script.name for script in scripts], trials) | {
            "drafter_learns": learns,
            "model_written": settings.traffic.conversations == AGENTS,
            "skipped_turns": sum(len(one.turns) for one in recordings) - sum(len(one.turns) for one in scripts),
            "server": command and about_server(command),
        }
        return conclude(start, settings, figures, replay_report.write_report)


def files_of(command: Command) -> str:
    """Returns a digest of the program and of the files that its command line names."""
    words = shutil.which(command.program[0]) or "", *command.program, *command.values(command.dialect.drafter)
    return digest_of([stamp_of(Path(word)) for word in (*words, command.model or "") if os.path.isfile(word)])


def about_server(command: Command) -> dict[str, Any]:
    lossy = bool(re.search(command.dialect.lossy, " ".join(command.arguments).replace("_", "-")))
    return {"name": command.dialect.name, "command": command.line(), "lossy": lossy}


def conclude(start: Start, settings: Settings, measured: dict[str, Any], report: Report) -> str:
    """Writes the results, and returns what to print."""
    figures = start.about(settings) | {"kind": "measured", "policy": start.engine.policy.name} | measured
    table, notes = report(start.out, figures)
    results.write_summary(start.out, asdict(settings), figures)
    return "\n".join([table.terminal(), *notes, f"Results are in {start.out}"])
