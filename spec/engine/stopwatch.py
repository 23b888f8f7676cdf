"""Divides a step's wall clock among its parts."""

from collections.abc import Callable
from time import perf_counter
from typing import Literal, TypeVar

from spec.engine.round import Seconds

T = TypeVar("T")


def timed(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    began = perf_counter()
    return work(*arguments), perf_counter() - began


class Stopwatch:
    """What a step spends after its times are read counts in the next step, so that none is lost."""

    began = ended = unbilled = 0.0

    def start(self) -> None:
        self.began, self.parts = perf_counter() - self.unbilled, {"draft": 0.0, "target": 0.0, "observe": 0.0}

    def time(self, part: Literal["draft", "target", "observe"], work: Callable[..., T], *arguments: object) -> T:
        result, seconds = timed(work, *arguments)
        self.parts[part] += seconds
        return result

    def read(self) -> Seconds:
        self.ended = perf_counter()
        return Seconds(**self.parts, host=self.ended - self.began - sum(self.parts.values()))

    def stop(self) -> None:
        self.unbilled = perf_counter() - self.ended
