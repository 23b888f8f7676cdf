"""A server's life: it listens while the model loads, serves, and drains."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import uvicorn

from spec.engine.loop import Loop
from spec.server.connection import Connection
from spec.server.metrics import Metrics
from spec.server.parsing import Defaults
from spec.server.protocol import ApiError
from spec.server.settings import ServerSettings
from spec.server.worker import Worker
from target.base.errors import UserError

LOADING, READY, DRAINING, FAILED = "loading", "ready", "draining", "failed"
CLOSING_SECONDS = 2  # for the last replies to leave


@dataclass(eq=False)
class Admission:
    """A request's claim on the server's capacity, held while its choices run. A drain waits for its reply to end."""

    choices: int
    interrupt: Callable[[ApiError], object]  # may be called from any thread


class Service:
    """A server's state and admission control. The engine runs on the thread that calls `work`, and HTTP on another."""

    worker: Worker  # set by `open`

    def __init__(self, settings: ServerSettings, defaults: Defaults) -> None:
        settings.check_exposure()
        self.settings, self.defaults, self.metrics = settings, defaults, Metrics()
        self.state, self.name, self.created = LOADING, settings.name or "", int(time.time())
        self.admissions: set[Admission] = set()
        self.leak: str | None = None  # why it cannot keep clients apart, if it cannot
        self.deadline = float("inf")  # when draining stops waiting for requests
        self.metrics.ready.set_function(lambda: self.state == READY)

    def check_ready(self) -> None:
        if self.state != READY:
            raise ApiError(503, f"The server takes no requests now. Its state is: {self.state}.", code=self.state)

    @contextmanager
    def admitted(self, admission: Admission) -> Iterator[None]:
        self.admissions.add(admission)  # before the check, so that a drain cannot miss it
        try:
            self._check_room(admission)
            yield
        finally:
            self.admissions.discard(admission)

    def _check_room(self, admission: Admission) -> None:
        self.check_ready()
        room = self.settings.requests + self.settings.queue
        if admission.choices > room:
            raise ApiError(400, f"This server holds at most {room} choices at once. Ask for fewer.", "n")
        if sum(other.choices for other in self.admissions) > room:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def open(self, loop: Loop) -> None:
        self.worker, self.name, self.state = Worker(loop, self.metrics), self.name or loop.target.label, READY

    def work(self) -> None:
        """Runs the engine on this thread until the server has drained."""
        self.worker.run(lambda: self.state == DRAINING and (not self.admissions or time.monotonic() > self.deadline))

    def drain(self) -> None:
        """Stops admitting requests, and gives those admitted time to finish. A second call ends the wait."""
        if self.state != FAILED:
            self.deadline = time.monotonic() + (self.settings.drain_seconds if self.state == READY else 0)
            self.state = DRAINING

    def fail(self, reason: str) -> None:
        self.state = FAILED
        for admission in self.admissions.copy():
            admission.interrupt(ApiError(503, reason, code=FAILED))

    @contextmanager
    def listening(self, app: Any) -> Iterator[str]:
        """Serves HTTP on another thread, and yields the address."""
        host, port = self.settings.host, self.settings.port
        try:
            listener = socket.create_server((host, port), family=self.settings.family, backlog=2048)
        except (OSError, UnicodeError, TypeError) as error:
            raise UserError(f"Cannot listen on {host}:{port}: {error}. Change server.port or server.host.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        logging.getLogger("asyncio").setLevel(logging.ERROR)  # it warns of writes to a client that has just left
        quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False, "lifespan": "off"}
        server = uvicorn.Server(
            uvicorn.Config(app, http=Connection, **quiet, timeout_graceful_shutdown=CLOSING_SECONDS)
        )
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
        thread.start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            self.fail("The server stopped before this request finished.")
            server.should_exit = True
            thread.join(2 * CLOSING_SECONDS)
            listener.close()
