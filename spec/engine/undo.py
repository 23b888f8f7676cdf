"""Makes a step commit whole or not at all, wherever an exception or a Ctrl-C stops it."""

from collections.abc import Iterable
from typing import NamedTuple

from spec.engine.request import Request
from spec.engine.scheduler import Scheduler


class Undo(NamedTuple):
    """The state before a change to the requests or their pages. It is kept until that change is complete."""

    requests: list[Request]  # the running ones, and then the waiting
    lengths: list[tuple[Request, int, int]]  # the tokens and rounds of those whose text may change

    @classmethod
    def before(cls, scheduler: Scheduler, changing: Iterable[Request] = ()) -> "Undo":
        lengths = [(request, len(request.tokens), len(request.rounds)) for request in changing]
        return cls([*scheduler.running, *scheduler.waiting], lengths)

    def restore(self, scheduler: Scheduler) -> None:
        """Brings back the texts, and computes their cache rows anew. If this is stopped too, it can run again."""
        for request, tokens, rounds in self.lengths:
            request.rewind(tokens, rounds)
        scheduler.start_over(self.requests)
