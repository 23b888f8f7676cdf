"""The K that suits a target and its drafter, from rounds of whole blocks and the measured cost of each width."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from spec.engine.request import Request
from spec.engine.round import Seconds
from spec.policy.costs import FIRST_SAMPLES, Curve


def stretches(request: Request) -> Iterator[int]:
    """Yields the number of tokens from each rejected draft to the next, across rounds that keep all their drafts."""
    tokens = 0
    for round in request.rounds:
        tokens += round.length
        if round.accepted < len(round.draft):
            yield tokens
            tokens = 0
    if tokens:
        yield tokens


def round_seconds(times: Sequence[Seconds]) -> float:
    """Returns a round's typical time.

    Medians keep the machine's noise out. Observing is averaged, as a small model runs only after some rounds.
    """
    return median(seconds.draft + seconds.target + seconds.host for seconds in times) + fmean(s.observe for s in times)


def speedups_by_k(whole: Sequence[Request], widths: dict[int, list[Seconds]]) -> list[float]:
    """Returns the modelled speedup for each K from 1 up.

    With K drafts, n tokens between two rejections take n / (K + 1) rounds, rounded up.
    """
    lengths = [length for request in whole for length in stretches(request)]
    points = {width - 1: round_seconds(times) for width, times in widths.items()}
    if not lengths or 0 not in points:
        return []
    plain = median(seconds.target + seconds.host for seconds in widths[1])
    seconds = Curve(points, dict.fromkeys(points, FIRST_SAMPLES)).table(max(points))
    return [
        sum(lengths) * plain / (sum(-(-length // (k + 1)) for length in lengths) * seconds[k])
        for k in range(1, len(seconds))
    ]
