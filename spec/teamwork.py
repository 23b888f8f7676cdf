"""Runs a task under torchrun."""

import signal
import sys
from collections.abc import Callable
from dataclasses import asdict

from spec import results
from spec.config import Settings, flatten
from spec.ranks import follow
from target.errors import UserError, printable
from target.parallel.team import LOST_SECONDS, Team, launched

# These may differ from one machine to the next. Rank 0's seed and folder serve all.
OWN = "seed out threads device kernels prompts target.path drafter.path server.api_key".split()
STOPS = signal.SIGTERM, signal.SIGINT

team: Team | None = None  # as torch.distributed's own group, there is one for the process


def run_together(task: Callable[[Settings], None], settings: Settings) -> None:
    """Every rank trains. In any other task rank 0 alone runs it, and the others hold their shares of the target."""
    global team
    if not launched():
        return task(settings)
    team = team or Team()
    try:
        shared = {key: value for key, value in flatten(asdict(settings)).items() if not isinstance(value, dict)}
        team.agree({f"`{key}`": shared[key] for key in shared if key not in OWN}, "Give every rank the same settings.")
        if settings.task == "train":
            settings.out = team.tell(settings.out or results.default_out(settings.task))
            task(settings)
        elif team.rank:
            for number in STOPS * (settings.task == "serve"):  # torchrun signals every rank, and rank 0 must drain
                signal.signal(number, signal.SIG_IGN)
            follow(settings.target, settings.machine(team), settings.download)
        else:
            lead(team, task, settings)
    except RuntimeError:
        team.outlive()
        raise


def lead(team: Team, task: Callable[[Settings], None], settings: Settings) -> None:
    try:
        task(settings)
    except UserError as error:
        team.tell({"do": "stop", "error": str(error)})
        raise
    team.tell({"do": "stop", "error": None})


def leave() -> None:
    """After the last job, if it ended the same way on every rank."""
    global team
    if team:
        team.leave()
        team = None


def fail(error: UserError) -> None:
    """torchrun stops every rank once one exits, so each says why first, and then waits for the others."""
    if team:
        print(printable(f"Error on rank {team.rank}: {error}"), file=sys.stderr, flush=True)
        team.leave(LOST_SECONDS)
        sys.exit(1)
