"""Runs the loop for the server. One thread owns the engine, and the others reach it through a queue."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import NamedTuple

from spec.engine.loop import Loop, RequestFailed
from spec.engine.request import Logprob, Request
from spec.engine.stream import ReplyStream
from spec.prompts.records import Job
from spec.reply.parser import Part
from spec.server.metrics import Metrics
from spec.server.protocol import ApiError
from target.base.errors import NotFinite, UserError

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.05  # how often an idle worker checks whether to stop


class Update(NamedTuple):
    """What one choice has gained since its last update."""

    choice: int
    text: str
    logprobs: list[Logprob]  # of the tokens that begin in that text
    starts: list[int]  # where they begin in the whole text
    parts: list[Part]  # that text as a chat's parser sorts it
    tokens: int  # the new tokens so far
    request: Request  # of which only the prompt's fields are safe to read until it has finished
    finished: bool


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
    parts: int = 0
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
                advanced = list(self.loop.step())
            except RequestFailed as failed:
                advanced = list(failed.advanced)
            except Exception as error:  # a failed step leaves the loop usable, so the queue can still be served
                self._fail(error)
                continue
            for request in advanced:
                if choice := self.choices.get(request):
                    self._report(request, choice)

    def _read_inbox(self) -> None:
        with suppress(Empty):
            while True:
                action, handle = self.inbox.get(block=not self.choices, timeout=IDLE_SECONDS)
                action(handle)

    def _add(self, handle: Handle) -> None:
        for index, job in enumerate(handle.jobs):
            handle.requests.append(request := self.loop.add(job.prompt_ids, job.sampling))
            self.choices[request] = Choice(handle, index)
            if request.finish_reason:
                self._report(request, self.choices[request])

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
        # Any other exception may quote one client's text, and every client in the step gets this.
        cause = str(error)[:200] if isinstance(error, UserError | OSError) else "the server's log has the cause."
        for handle in {choice.handle for request, choice in self.choices.items() if request in self.loop.active}:
            self._abort(handle)
            handle.deliver(ApiError(500, f"A step of the model failed: {cause}"))

    def _report(self, request: Request, choice: Choice) -> None:
        handle, finished = choice.handle, bool(request.finish_reason)
        tokens = len(request.tokens) - len(request.prompt_ids)
        self.metrics.count(request, choice.tokens, choice.rounds, perf_counter() - handle.arrived)
        first, choice.tokens, choice.rounds = tokens and not choice.tokens, tokens, len(request.rounds)
        if finished:
            del self.choices[request]
        if request.error:
            log.error("A request failed: %s", request.error)
            self._abort(handle)
            handle.deliver(ApiError(500 if isinstance(request.error, NotFinite) else 400, str(request.error)))
            return
        text, stream = request.text, request.stream
        if not (finished or (handle.streams and (first or len(text) > choice.characters))):
            return
        # The tokens of a stop string stay out, as a stop token does. After a scored prompt they all count, as lm-eval
        # takes the last entry to be the one new token.
        starts, whole = stream.starts, finished and not stream.stopped
        if finished and request.sampling.prompt_logprobs is not None:
            starts, whole = [*starts, len(text)][:tokens], True
        shown = len(starts) if whole else bisect_left(starts, len(text))
        new, parts = slice(choice.logprobs, shown), stream.parser.parts if isinstance(stream, ReplyStream) else []
        news = text[choice.characters :], request.logprobs[new], starts[new], parts[choice.parts :]
        choice.characters, choice.logprobs, choice.parts = len(text), shown, len(parts)
        handle.deliver(Update(choice.index, *news, tokens, request, finished))
