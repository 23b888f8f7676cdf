"""The server's throughput under bursts of many clients, against the baseline's and the library's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

from experiments.traffic.servers import serving
from experiments.turns import in_turns
from spec.api import Engine
from spec.bench import metrics
from spec.bench.intervals import LEAST_SAMPLES
from spec.bench.learning import History, unseen
from spec.bench.paired import baseline_of, repeated
from spec.bench.timing import check_kernels
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.policy.applied import AppliedPolicy
from spec.prompts.records import Job
from spec.tasks.resume import Start
from target.base.errors import UserError
from target.base.progress import progress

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
    with serving(loop, settings) as server:

        def arm(jobs: Sequence[Job], clients: int) -> Burst:
            bodies = [{"prompt": job.prompt_ids, "seed": job.sampling.seed} for job in jobs]
            return Burst(*server.ask("burst", [server.address], bodies, clients))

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


def time_loads(start: Start, settings: Settings) -> dict[str, Any]:
    with ExitStack() as held:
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
    return {"drafter_learns": learns, "clients_left_out": left_out, "loads": loads}
