"""Runs the loop for the server. One thread owns the engine, and the others reach it through a queue."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import NamedTuple

from spec.engine.loop import Loop
from spec.engine.request import Logprob, Request
from spec.prompts.records import Job
from spec.server.metrics import Metrics
from spec.server.protocol import ApiError
from target.errors import UserError

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.05  # how often an idle worker checks whether to stop


class Update(NamedTuple):
    """What one choice has gained since its last update."""

    choice: int
    text: str
    logprobs: list[Logprob]  # of the tokens that begin in that text
    starts: list[int]  # where they begin in the whole text
    finished: Request | None


@dataclass(eq=False)
class Handle:
    """One client's jobs, by which they are submitted and cancelled, and their updates delivered."""

    jobs: list[Job]
    streams: bool
    deliver: Callable[[Update | ApiError], object]  # called from the engine's thread
    requests: list[Request] = field(default_factory=list)
    arrived: float = field(default_factory=perf_counter)


@dataclass
class Choice:
    """How much of a request has been delivered and counted."""

    handle: Handle
    index: int
    characters: int = 0
    logprobs: int = 0
    tokens: int = 0
    rounds: int = 0


class Worker:
    """Steps the loop with continuous batching, and delivers each choice's updates to its handle."""

    def __init__(self, loop: Loop, metrics: Metrics) -> None:
        self.loop, self.metrics = loop, metrics
        self.inbox: SimpleQueue[tuple[Callable[[Handle], None], Handle]] = SimpleQueue()
        self.choices: dict[Request, Choice] = {}
        metrics.watch(loop)

    def submit(self, handle: Handle) -> None:
        self.inbox.put((self._add, handle))

    def cancel(self, handle: Handle) -> None:
        self.inbox.put((self._abort, handle))

    def run(self, done: Callable[[], bool]) -> None:
        while not done():
            self._read_inbox()
            try:
                advanced = self.loop.step()
            except Exception as error:  # a failed step leaves the loop usable, so the queue can still be served
                self._fail(error)
            else:
                for request in advanced:
                    self._report(request, self.choices[request])

    def _read_inbox(self) -> None:
        try:
            while True:
                action, handle = self.inbox.get(block=not self.choices, timeout=IDLE_SECONDS)
                action(handle)
        except Empty:
            pass

    def _add(self, handle: Handle) -> None:
        for index, job in enumerate(handle.jobs):
            handle.requests.append(request := self.loop.add(job.prompt_ids, job.sampling))
            self.choices[request] = Choice(handle, index)

    def _abort(self, handle: Handle) -> None:
        for request in handle.requests:
            if self.choices.pop(request, None):
                self.loop.abort(request)
                self.metrics.finished.labels("abort").inc()

    def _fail(self, error: Exception) -> None:
        self.loop.target.check_devices()
        if self.loop.target.link.ranks > 1:  # the ranks are now out of step
            raise error
        log.error("A step failed, and its requests with it: %r", error, exc_info=not isinstance(error, UserError))
        for handle in {choice.handle for request, choice in self.choices.items() if request not in self.loop.waiting}:
            self._abort(handle)
            handle.deliver(ApiError(500, f"A step of the model failed: {str(error)[:200]}"))

    def _report(self, request: Request, choice: Choice) -> None:
        handle, finished = choice.handle, bool(request.finish_reason)
        tokens = len(request.tokens) - len(request.prompt_ids)
        self.metrics.count(request, choice.tokens, choice.rounds, perf_counter() - handle.arrived)
        choice.tokens, choice.rounds = tokens, len(request.rounds)
        if finished:
            del self.choices[request]
        elif not handle.streams or len(request.text) == choice.characters:
            return
        text, starts = request.text, request.stream.starts
        # A stop string's own tokens stay out, as a stop token does.
        shown = len(starts) if finished and not request.stream.stopped else bisect_left(starts, len(text))
        new = slice(choice.logprobs, shown)
        news = text[choice.characters :], request.logprobs[new], starts[new]
        choice.characters, choice.logprobs = len(text), shown
        handle.deliver(Update(choice.index, *news, request if finished else None))
