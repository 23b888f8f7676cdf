"""task=traffic: the server's throughput under many clients, against the baseline's and the library's."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

from experiments import clients as client_program
from spec import metrics, results, verdict
from spec.bench import LEAST_TRIALS, baseline_of, repeated
from spec.config import Settings
from spec.engine import Engine
from spec.loop import Loop
from spec.prompts import Job
from spec.server.app import make_app
from spec.server.order import Defaults
from spec.server.service import Service
from spec.tasks.common import Start, about, resumable, say
from target.errors import UserError
from target.progress import progress

REQUESTS_EACH = 2  # in a heat of several clients


class Heat(NamedTuple):
    seconds: float  # from the first request to the last token
    answers: list[list[Any]]  # each one's text and tokens

    @property
    def tokens(self) -> int:
        return sum(tokens for _, tokens in self.answers)


Arm = Callable[[Sequence[Job], int], Heat]  # runs those jobs with that many clients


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

        def arm(jobs: Sequence[Job], clients: int) -> Heat:
            assert program.stdout
            bodies = [{"prompt": job.prompt_ids, "seed": job.sampling.seed} for job in jobs]
            print(json.dumps([int(address.rpartition(":")[2]), clients, bodies]), file=program.stdin, flush=True)
            service.worker.run((reply := reader.submit(program.stdout.readline)).done)
            if not reply.result():
                raise UserError("The clients failed. Their error is above.")
            return Heat(*json.loads(reply.result()))

        service.open(loop)
        yield arm


def in_the_library(engine: Engine) -> Arm:
    def arm(jobs: Sequence[Job], clients: int) -> Heat:
        began, answers = perf_counter(), []
        for job in jobs:
            request = engine.add(job.prompt_ids, job.sampling)
            answers.append(["".join(engine.follow(request)), len(request.token_ids)])
        return Heat(perf_counter() - began, answers)

    return arm


def race(arms: dict[str, Arm], groups: list[list[Job]], clients: int, start: Start) -> dict[str, list[Heat]]:
    """The arms take turns in alternating order, after a heat each that is not counted."""

    def heat(number: int) -> dict[str, Heat]:
        return {name: arms[name](groups[number], clients) for name in list(arms)[:: 1 if number % 2 else -1]}

    heats = []
    with progress(f"Timing {clients} at once", len(groups)) as advance:
        heat(-1)
        for number in range(len(groups)):
            heats.append(start.journal.once(f"{clients} {number}", partial(heat, number)))
            advance()
    return {name: [Heat(*heat[name]) for heat in heats] for name in arms}


def load_figures(heats: dict[str, list[Heat]]) -> dict[str, Any]:
    texts = [[heat.answers for heat in arm] for arm in heats.values()]
    figures: dict[str, Any] = metrics.speeds(heats["plain"], heats["spec"])
    figures |= {"heats": len(heats["plain"]), "identical": all(text == texts[0] for text in texts)}
    if "library" in heats:
        keys = "library_tps", "server_tps", "share", "share_low", "share_high"
        figures["library"] = dict(zip(keys, metrics.speeds(heats["library"], heats["spec"]).values(), strict=True))
    return figures


def run(settings: Settings) -> None:
    with resumable(settings, **settings.server.engine_options()) as start, ExitStack() as servers:
        jobs, loads = start.jobs(settings.thinking), []
        loops = {"plain": baseline_of(start.engine), "spec": start.engine}
        arms = {name: servers.enter_context(served(loop, settings)) for name, loop in loops.items()}
        for clients in settings.traffic.clients:
            if clients == 1:
                groups = [[job] for job in repeated(jobs, settings.repeats)]
            else:
                endless = cycle(jobs)
                groups = [[*islice(endless, REQUESTS_EACH * clients)] for _ in range(settings.repeats or LEAST_TRIALS)]
            entered = arms | ({"library": in_the_library(start.engine)} if clients == 1 else {})
            loads.append({"clients": clients} | load_figures(race(entered, groups, clients, start)))
        figures = about(start.engine) | {"kind": "measured", "policy": start.engine.policy.name, "loads": loads}
        results.write_summary(start.out, asdict(settings), figures)
    show(figures)
    say(f"Results are in {start.out}")


def show(figures: dict[str, Any]) -> None:
    say("Measured through the server: new tokens over the whole wall clock, prompts included.")
    say(f"{'clients':>7}{'plain t/s':>11}{'spec t/s':>10}{'speedup':>9}{'95% interval':>14}  text")
    for load in figures["loads"]:
        speeds = f"{load['baseline_tps']:>11.1f}{load['spec_tps']:>10.1f}{load['speedup']:>9.2f}"
        say(f"{load['clients']:>7}{speeds}{verdict.interval(load):>14}  {'equal' if load['identical'] else 'differs'}")
    for found in (load["library"] for load in figures["loads"] if "library" in load):
        interval = f" (95% interval {found['share_low']:.3f}-{found['share_high']:.3f})" if found["share_low"] else ""
        say(f"With one client the server reaches {found['share']:.3f} of the library's speed{interval}.")
    for caveat in verdict.caveats(figures["target"]):
        say(caveat)
