"""task=traffic: the server's throughput under many clients, against the baseline's and the library's."""

import json
import logging
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from experiments import clients as client_program
from experiments.report.charts import interval_chart
from experiments.report.page import Chart, Section, write_page
from experiments.report.table import Table, fixed
from experiments.turns import in_turns
from spec.api import Engine
from spec.bench import metrics, verdict
from spec.bench.intervals import LEAST_SAMPLES
from spec.bench.learning import History, unseen
from spec.bench.paired import baseline_of, repeated
from spec.bench.timing import check_kernels
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.policy.applied import AppliedPolicy
from spec.prompts.records import Job
from spec.results import folder as results
from spec.server.app import make_app
from spec.server.parsing import Defaults
from spec.server.service import Service
from spec.tasks.common import say
from spec.tasks.inputs import quiet
from spec.tasks.resume import Start, resumable
from target.base.errors import UserError
from target.base.progress import progress
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)

REQUESTS_EACH = 2  # for each client, in a burst with several clients


class Burst(NamedTuple):
    """The outcome of a burst of requests that were timed together."""

    seconds: float  # from the first request to the last token
    answers: list[list[Any]]  # each request's text and token count

    @property
    def tokens(self) -> int:
        return sum(tokens for _, tokens in self.answers)


Arm = Callable[[Sequence[Job], int], Burst]  # runs those jobs with that many clients


@contextmanager
def served(loop: Loop, settings: Settings) -> Iterator[Arm]:
    options = replace(settings.server, host="127.0.0.1", port=0, queue=max(settings.traffic.clients))
    service = Service(options, Defaults(settings.sampling(), settings.max_new_tokens))
    line, pipe = [sys.executable, "-P", client_program.__file__], subprocess.PIPE
    with (
        ThreadPoolExecutor(1) as reader,
        subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as program,
        service.listening(make_app(service)) as address,
    ):

        def arm(jobs: Sequence[Job], clients: int) -> Burst:
            assert program.stdout
            bodies = [{"prompt": job.prompt_ids, "seed": job.sampling.seed} for job in jobs]
            print(json.dumps([address, clients, bodies]), file=program.stdin, flush=True)
            with quiet():  # the server would log every request
                service.worker.run((reply := reader.submit(program.stdout.readline)).done)
            if not reply.result():
                raise UserError("The clients failed. Their error is above.")
            return Burst(*json.loads(reply.result()))

        service.open(loop)
        yield arm


def in_the_library(engine: Engine) -> Arm:
    def arm(jobs: Sequence[Job], clients: int) -> Burst:
        began, answers = perf_counter(), []
        for job in jobs:
            request = engine.add(job.prompt_ids, job.sampling)
            answers.append(["".join(engine.follow(request)), len(request.token_ids)])
        return Burst(perf_counter() - began, answers)

    return arm


def time_bursts(
    arms: dict[str, tuple[Arm, History]], groups: list[list[Job]], clients: int, start: Start
) -> dict[str, list[Burst]]:
    """Times each group of jobs on every arm, in alternating order, after a warm-up burst on each."""

    def turn(arm: Arm, history: History, jobs: list[Job]) -> Burst:
        history.loop.applied = history.applied
        with history.trial(jobs):
            return arm(jobs, clients)

    def burst(number: int) -> dict[str, Burst]:
        turns = {name: partial(turn, arm, history, groups[number]) for name, (arm, history) in arms.items()}
        found = in_turns(turns, number + 1)
        check_kernels(start.engine.target)
        return found

    bursts, key = [], f"{clients}{arms['spec'][1].journal_mark}"
    with progress(f"Timing {clients} at once", len(groups)) as advance:
        burst(-1)
        for _, history in arms.values():
            history.forget()
        for number in range(len(groups)):
            bursts.append(start.journal.once(f"{key} {number}", partial(burst, number)))
            advance()
    return {name: [Burst(*burst[name]) for burst in bursts] for name in arms}


def groups_for(jobs: Sequence[Job], clients: int, repeats: int | None, learns: bool) -> list[list[Job]]:
    """Returns each burst's jobs. A drafter that learns gets no prompt twice in one, and so no burst if they are few."""
    if clients == 1:
        return [[job] for job in repeated(jobs, repeats)]
    size = REQUESTS_EACH * clients
    if learns:
        jobs = list({tuple(job.prompt_ids): job for job in jobs}.values())
        if (size := min(size, len(jobs))) < clients:
            return []
    endless = cycle(jobs)
    return [[*islice(endless, size)] for _ in range(repeats or LEAST_SAMPLES)]


def load_figures(bursts: dict[str, list[Burst]], prompts: int | None) -> dict[str, Any]:
    """`prompts` is given where each burst is one of them."""
    texts = [[burst.answers for burst in arm] for arm in bursts.values()]
    figures = metrics.speeds(bursts["plain"], bursts["spec"], prompts, "bursts")
    figures |= {"heats": len(bursts["plain"]), "identical": all(text == texts[0] for text in texts)}
    if "library" in bursts:
        speeds = metrics.speeds(bursts["library"], bursts["spec"], prompts, "bursts")
        names = {"baseline_tps": "library_tps", "spec_tps": "server_tps"}
        figures["library"] = {names.get(key, key.replace("speedup", "share")): value for key, value in speeds.items()}
    return figures


def run(settings: Settings, group: ProcessGroup | None) -> None:
    with resumable(settings, group, **settings.server.engine_options()) as start, ExitStack() as held:
        engine, jobs, loads = start.engine, start.jobs(settings.thinking), []
        learns = held.enter_context(unseen(engine, jobs))
        planned = {clients: groups_for(jobs, clients, settings.repeats, learns) for clients in settings.traffic.clients}
        if left_out := [clients for clients, groups in planned.items() if not groups]:
            reason = f"The drafter learns, so {min(left_out)} clients need as many different prompts. Give more."
            if not any(planned.values()):
                raise UserError(reason)
            log.warning("Leaving out %s of traffic.clients. %s", left_out, reason)

        def with_history(arm: Arm, loop: Loop) -> tuple[Arm, History]:
            return arm, History(loop, AppliedPolicy(loop.policy, loop.drafter, loop.target))

        loops = {"plain": baseline_of(engine), "spec": engine}
        arms = {name: with_history(held.enter_context(served(loop, settings)), loop) for name, loop in loops.items()}
        for clients, groups in planned.items():
            if groups:
                entered = arms | ({"library": with_history(in_the_library(engine), engine)} if clients == 1 else {})
                bursts = time_bursts(entered, groups, clients, start)
                loads.append({"clients": clients} | load_figures(bursts, len(jobs) if clients == 1 else None))
        figures = start.about(settings) | {
            "kind": "measured",
            "policy": start.engine.policy.name,
            "drafter_learns": learns,
            "clients_left_out": left_out,
            "loads": loads,
        }
        table, notes = write_report(start.out, figures)
        results.write_summary(start.out, asdict(settings), figures)
    say("\n".join([table.terminal(), *notes, f"Results are in {start.out}"]))


def write_report(out: Path, figures: dict[str, Any]) -> tuple[Table, list[str]]:
    def cells(load: dict[str, Any]) -> list[str]:
        speeds = fixed(load["baseline_tps"], 1), fixed(load["spec_tps"], 1), fixed(load["speedup"])
        return [str(load["clients"]), *speeds, verdict.interval(load), "equal" if load["identical"] else "differs"]

    loads, notes = figures["loads"], notes_of(figures)
    table = Table(["Clients", "Plain t/s", "Speculative t/s", "Speedup", "95% interval", "Text"], [*map(cells, loads)])
    lines = [
        (f"{load['clients']} at once", load["speedup"], load["speedup_low"], load["speedup_high"]) for load in loads
    ]
    chart = Chart("speedup", interval_chart(lines, "Speedup through the server (measured)", "Speedup"))
    table.save(out, notes[0])
    sections = [Section("Speedup by load", "\n".join(notes), chart, table)]
    write_page(out / "report.html", f"Serving {figures['target']['label']}", sections)
    return table, notes


def notes_of(figures: dict[str, Any]) -> list[str]:
    drafter = f"the drafter {figures['drafter']['name']}" if figures["drafter"] else "no drafter"
    notes = [f"Measured through the server, with {drafter}: new tokens over the whole wall clock, prompts included."]
    for load in figures["loads"]:
        if note := verdict.samples_sentence(load):
            notes.append(f"With {load['clients']} at once, whether it pays is not settled. {note}")
    for found in (load["library"] for load in figures["loads"] if "library" in load):
        share, interval = found["share"], verdict.interval(found, "share_low", "share_high", digits=3)
        notes.append(f"For one client the server has {share:.3f} of the library's speed (95% interval: {interval}).")
    return notes + verdict.caveats(figures)
