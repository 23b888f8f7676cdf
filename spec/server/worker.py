"""Runs the loop for the server. One thread owns the engine, and the others reach it through a queue."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import NamedTuple

from spec import teamwork
from spec.logprobs import Logprob
from spec.loop import Loop
from spec.prompts import Job
from spec.request import Request
from spec.server.meters import Meters
from spec.server.protocol import ApiError

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.05  # between looks at whether to stop


class Update(NamedTuple):
    choice: int
    text: str
    logprobs: list[Logprob]  # of the tokens that begin in that text
    starts: list[int]  # where they begin in the whole text
    finished: Request | None


@dataclass(eq=False)
class Ticket:
    """One client's jobs."""

    jobs: list[Job]
    streams: bool
    deliver: Callable[[Update | ApiError], object]  # from the engine's thread
    requests: list[Request] = field(default_factory=list)
    arrived: float = field(default_factory=perf_counter)


@dataclass
class Choice:
    """How much of a request has been delivered and counted."""

    ticket: Ticket
    index: int
    characters: int = 0
    logprobs: int = 0
    tokens: int = 0
    rounds: int = 0


class Worker:
    def __init__(self, loop: Loop, meters: Meters) -> None:
        self.loop, self.meters = loop, meters
        self.inbox: SimpleQueue[tuple[Callable[[Ticket], None], Ticket]] = SimpleQueue()
        self.choices: dict[Request, Choice] = {}
        meters.watch(loop)

    def submit(self, ticket: Ticket) -> None:
        self.inbox.put((self._add, ticket))

    def cancel(self, ticket: Ticket) -> None:
        self.inbox.put((self._abort, ticket))

    def run(self, done: Callable[[], bool]) -> None:
        while not done():
            self._read_inbox()
            try:
                advanced = self.loop.step()
            except Exception as error:  # a step commits nothing if it fails, so those who wait can still be served
                self._fail(error)
            else:
                for request in advanced:
                    self._report(request, self.choices[request])

    def _read_inbox(self) -> None:
        try:
            while True:
                action, ticket = self.inbox.get(block=not self.choices, timeout=IDLE_SECONDS)
                action(ticket)
        except Empty:
            pass

    def _add(self, ticket: Ticket) -> None:
        for index, job in enumerate(ticket.jobs):
            ticket.requests.append(request := self.loop.add(job.prompt_ids, job.sampling))
            self.choices[request] = Choice(ticket, index)

    def _abort(self, ticket: Ticket) -> None:
        for request in ticket.requests:
            if self.choices.pop(request, None):
                self.loop.abort(request)
                self.meters.finished.labels("abort").inc()

    def _fail(self, error: Exception) -> None:
        self.loop.target.check_devices()
        if teamwork.team:  # whose ranks are now out of step
            raise error
        log.error("A step failed, and its requests with it: %r", error)
        for ticket in {self.choices[request].ticket for request in self.loop.running}:
            self._abort(ticket)
            ticket.deliver(ApiError(500, f"A step of the model failed: {str(error)[:200]}"))

    def _report(self, request: Request, choice: Choice) -> None:
        ticket, finished = choice.ticket, bool(request.finish_reason)
        tokens = len(request.tokens) - len(request.prompt_ids)
        self.meters.count(request, choice.tokens, choice.rounds, perf_counter() - ticket.arrived)
        choice.tokens, choice.rounds = tokens, len(request.rounds)
        if finished:
            del self.choices[request]
        elif not ticket.streams or len(request.text) == choice.characters:
            return
        text, starts = request.text, request.stream.starts
        # A stop string's own tokens stay out, as a stop token does.
        shown = len(starts) if finished and not request.stream.stopped else bisect_left(starts, len(text))
        new = slice(choice.logprobs, shown)
        news = text[choice.characters :], request.logprobs[new], starts[new]
        choice.characters, choice.logprobs = len(text), shown
        ticket.deliver(Update(choice.index, *news, request if finished else None))
