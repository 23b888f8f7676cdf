"""The clients' process, and this engine's server, which runs only while they wait for it."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from experiments import clients as client_program
from experiments.clients import ServerFailed
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.server.app import make_app
from spec.server.parsing import Defaults
from spec.server.service import Service
from spec.tasks.inputs import quiet
from target.base.errors import UserError

Ask = Callable[..., Any]  # has the clients do one of their jobs, given its name and arguments, and returns its result


class Served(NamedTuple):
    """A server of ours, and the clients that it works for."""

    address: str
    ask: Ask


@contextmanager
def client_process() -> Iterator[Ask]:
    line, pipe = [sys.executable, "-P", client_program.__file__], subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as program:

        def ask(*job: Any) -> Any:
            assert program.stdout
            print(json.dumps(job), file=program.stdin, flush=True)
            if not (answer := program.stdout.readline()):
                raise UserError("The clients failed. Their error is above.")
            failure, result = json.loads(answer)
            if failure:
                raise ServerFailed(failure)
            return result

        try:
            yield ask
        finally:
            program.kill()  # after an interrupt it may be waiting for a reply


@contextmanager
def serving(loop: Loop, settings: Settings) -> Iterator[Served]:
    options = replace(settings.server, host="127.0.0.1", port=0, queue=max(settings.traffic.clients))
    service = Service(options, Defaults(settings.sampling(), settings.max_new_tokens))
    with ThreadPoolExecutor(1) as reader, client_process() as clients, service.listening(make_app(service)) as address:

        def ask(*job: Any) -> Any:
            with quiet():  # the server would log every request
                service.worker.run((reply := reader.submit(clients, *job)).done)
            try:
                return reply.result()
            except ServerFailed as error:
                raise UserError(f"This engine's server {error}") from None

        service.open(loop)
        yield Served(address, ask)
