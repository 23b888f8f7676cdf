"""Makes a step commit whole or not at all, wherever an exception or a Ctrl-C stops it."""

from collections.abc import Iterable
from typing import Self

from spec.engine.constraints import Constraints
from spec.engine.request import Request
from spec.engine.scheduler import Scheduler


class Undo:
    """`with undo(requests)` guards a change to the queue, the store, and those requests' texts."""

    def __init__(self, scheduler: Scheduler, constraints: Constraints) -> None:
        self.scheduler, self.constraints = scheduler, constraints
        # During a change: the running and waiting requests, and the tokens and rounds of those whose text may change.
        self.before: tuple[list[Request], list[tuple[Request, int, int]]] | None = None

    def __call__(self, changing: Iterable[Request] = ()) -> Self:
        lengths = [(request, len(request.tokens), len(request.rounds)) for request in changing]
        self.before = [*self.scheduler.running, *self.scheduler.waiting], lengths
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.before = None

    def recover(self) -> None:
        """After a change that was stopped, brings back the texts to compute their rows anew. It can be stopped too."""
        if self.before:
            requests, lengths = self.before
            for request, tokens, rounds in lengths:
                request.rewind(tokens, rounds)
            self.scheduler.start_over(requests)
            self.constraints.guides.clear()
            self.before = None
