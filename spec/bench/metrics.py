"""The figures of a benchmark, each computed in one place. docs/experiments.md defines them."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import numpy as np

from spec.bench.intervals import Samples
from spec.engine.round import Round, Seconds

DEFINITIONS = {
    "speedup": "speculative over plain decode tokens per second, without the prompt",
    "accepted_length": "tokens per round, the target's own token included",
    "acceptance_rate": "accepted drafts over drafts verified",
}


class Timing(Protocol):
    """Tokens, and the seconds that they took."""

    @property
    def tokens(self) -> int: ...

    @property
    def seconds(self) -> float: ...


class TimedRounds(Timing, Protocol):
    """What the figures need of a trial."""

    @property
    def domain(self) -> str: ...

    @property
    def rounds(self) -> list[Round]: ...


Trial = TypeVar("Trial", bound=TimedRounds)


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def acceptance(rounds: Sequence[Round]) -> dict[str, Any]:
    depths = [round.depth for round in rounds]
    return {
        "rounds": len(rounds),
        "accepted_length": share(sum(round.length for round in rounds), len(rounds)),
        "drafting_share": share(sum(bool(round.draft) for round in rounds), len(rounds)),
        "acceptance_rate": share(sum(round.accepted for round in rounds), sum(len(round.draft) for round in rounds)),
        # Of the rounds that sent the target a draft at depth k, the share that kept one.
        "accepted_by_position": [
            share(sum(round.accepted >= k for round in rounds), sum(depth >= k for depth in depths))
            for k in range(1, max(depths, default=0) + 1)
        ],
    }


def rounds_of(trials: Sequence[Trial]) -> list[Round]:
    return [round for trial in trials for round in trial.rounds]


def by_domain(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    domain = attrgetter("domain")
    return {name: list(group) for name, group in groupby(sorted(trials, key=domain), domain)}


def mean_seconds(trials: Sequence[Trial]) -> dict[str, float]:
    """Returns a step's mean seconds by part. Time between steps counts as host time, so they sum to the wall clock."""
    rounds = rounds_of(trials)
    parts = dict(zip(Seconds._fields, np.mean([round.seconds for round in rounds], 0).tolist(), strict=True))
    parts["host"] += sum(trial.seconds for trial in trials) / len(rounds) - sum(parts.values())
    return parts


def speeds(
    plain: Sequence[Timing], spec: Sequence[Timing], prompts: int | None = None, unit: str = "pairs"
) -> dict[str, Any]:
    """Returns pooled speeds, and the speedup with its interval. The pairs of trials come in passes over `prompts`."""
    rows = [(a.tokens + b.tokens, a.tokens, a.seconds, b.tokens, b.seconds) for a, b in zip(plain, spec, strict=True)]
    samples = Samples.of(rows, prompts, unit)
    _, tokens, seconds, spec_tokens, spec_seconds = samples.table.sum(0).tolist()
    return {
        "baseline_tps": share(tokens, seconds),
        "spec_tps": share(spec_tokens, spec_seconds),
        "speedup": share(spec_tokens * seconds, spec_seconds * tokens),
    } | samples.ratio("speedup", lambda _, tokens, seconds, ours, our_seconds: ours / our_seconds * seconds / tokens)
