"""Starts ranks as torchrun does, but does not watch over them. Each is a fork of a process that has imported torch."""

import multiprocessing
import os
import signal
import socket
import sys
import threading

import torch

from spec import run
from target.parallel import group

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "spec.tasks.generate"])


def rank_main(arguments, cwd, environment, errors, lost_seconds):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)
    sys.argv, group.LOST_SECONDS = ["spec.run", *arguments], lost_seconds
    run.main()


class Rank:
    """Has what the tests use of a `Popen`."""

    def __init__(self, arguments, cwd, environment, lost_seconds):
        ours, theirs = FORKS.Pipe(duplex=False)
        self.process = FORKS.Process(target=rank_main, args=(arguments, cwd, environment, theirs, lost_seconds))
        with ours, theirs:
            self.process.start()
            self.pid, self.stderr = self.process.pid, os.fdopen(os.dup(ours.fileno()))

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def errors(self, seconds):
        """Waits for its end, and returns its standard error."""
        (timer := threading.Timer(seconds, self.kill)).start()
        with self.stderr:
            text = self.stderr.read()
        self.process.join()
        assert not timer.finished.is_set(), f"It ran for over {seconds} seconds: {text}"
        timer.cancel()
        return text


def start(ranks, *arguments, cwd, own=(), env=None, lost_seconds=group.LOST_SECONDS):
    """`own` has one more argument for each rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    shared |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    lines = [[*map(str, arguments), *own[rank : rank + 1]] for rank in range(ranks)]
    return [
        Rank(line, cwd, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (env or {}), lost_seconds)
        for rank, line in enumerate(lines)
    ]


def finish(processes, seconds=200):
    try:
        return [(process.errors(seconds), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def succeed(processes):
    outcomes = finish(processes)
    assert not any(code for _, code in outcomes), outcomes
