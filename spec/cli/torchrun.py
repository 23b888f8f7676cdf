"""Runs a task under torchrun."""

import os
import signal
import socket
from collections.abc import Callable
from dataclasses import asdict

import torch

from spec.cli.launch import Launch
from spec.cli.settings import Settings
from spec.loading.ranks import follow
from spec.results import folder as results
from spec.results.format import flatten
from target.base.errors import UserError
from target.machine.limits import allowed_cpus, default_threads, launched, share_of_cores
from target.parallel.group import ProcessGroup

# These may differ from one machine to the next. Rank 0's seed and folder serve all.
OWN = "seed out threads device kernels prompts target.path drafter.path server.api_key".split()
STOPS = signal.SIGTERM, signal.SIGINT

RunTask = Callable[[Settings, ProcessGroup | None], None]


def run_on_ranks(launch: Launch, task: RunTask, settings: Settings) -> None:
    """Rank 0 runs the task and the others hold their shares of the target, unless the task is data-parallel."""
    if not launched():
        torch.set_num_threads(settings.threads or default_threads())
        return task(settings, None)
    group = launch.group = launch.group or ProcessGroup()
    try:
        shared = {key: value for key, value in flatten(asdict(settings)).items() if not isinstance(value, dict)}
        group.agree({f"`{key}`": shared[key] for key in shared if key not in OWN}, "Give every rank the same settings.")
        threads = threads_of_rank(group)
        torch.set_num_threads(settings.threads or threads)
        if settings.kind.data_parallel:
            settings.out = group.broadcast(settings.out or results.default_out(settings.task))
            task(settings, group)
        elif group.rank:
            if settings.kind.serves:  # torchrun signals every rank, and rank 0 must drain first
                for number in STOPS:
                    signal.signal(number, signal.SIG_IGN)
            follow(settings.target, settings.machine(group), settings.download)
        else:
            lead(group, task, settings)
    except RuntimeError:
        group.check_lost()
        raise


def threads_of_rank(group: ProcessGroup) -> int:
    """Shares a machine's cores among its ranks, unless the user has set OMP_NUM_THREADS. torchrun sets it to 1."""
    host, asked = socket.gethostname(), os.environ.get("OMP_NUM_THREADS")
    neighbours = [cpus for other, cpus in group.gather([host, allowed_cpus()]) if other == host]
    if asked and not (asked == "1" and torch.distributed.is_torchelastic_launched()):
        return default_threads()
    return share_of_cores(neighbours)


def lead(group: ProcessGroup, task: RunTask, settings: Settings) -> None:
    try:
        task(settings, group)
    except UserError as error:
        group.broadcast({"do": "stop", "error": str(error)})
        raise
    group.broadcast({"do": "stop", "error": None})
