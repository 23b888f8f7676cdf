"""The speedup at every K from one timing at the deepest. It only chooses what to time."""

from collections.abc import Sequence

from experiments.tune.engines import Method
from experiments.tune.samples import Sample, drafts_of, speed_of

LEAST_ROW = 0.005  # of a plain step, as drift can make a few drafts seem free


def speedups(plain: Sequence[Sample], probe: Sequence[Sample], method: Method) -> dict[int, float]:
    """Returns the modelled speedup by K, or nothing if the server told of no round.

    A round costs a plain step and so much for each draft. One that gave n tokens becomes n / (K + 1) rounds, rounded
    up if it ended at a rejection.
    """
    drafts, speed = drafts_of(probe), speed_of(probe)
    if not (rounds := sum(drafts.rounds)) or not speed:
        return {}
    tokens, passes = sum(sample.tokens for sample in probe), sum(sample.passes for sample in probe)
    extra = tokens * speed_of(plain) / speed - passes
    row, width = max(extra / (drafts.drafted + method.fixed_rows * rounds), LEAST_ROW), drafts.drafted / rounds
    deepest = method.deepest if method.match or width > method.deepest / 2 else max(round(width), 1)

    def speedup(k: int) -> float:
        parts = (
            count * ((kept + 1) / (k + 1) if kept >= deepest else -(-(kept + 1) // (k + 1)))
            for kept, count in enumerate(drafts.rounds)
        )
        return tokens / (passes - rounds + sum(parts) * (1 + row * (min(k, width) + method.fixed_rows)))

    return {k: speedup(k) for k in range(method.least, deepest + 1)}
