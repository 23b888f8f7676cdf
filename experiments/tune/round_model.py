"""The speedup at every K from one timing at the deepest. It only chooses what to time."""

import re
from collections.abc import Sequence

from experiments.tune.engines import Method
from experiments.tune.samples import Sample, drafts_of, speed_of, undrafted_speed
from spec.bench.departure import common_prefix
from spec.prompts.records import Prompt

LEAST_ROW = 0.005  # of a plain step, as drift can make a few drafts seem free
PIECE = re.compile(r" ?[A-Za-z]{1,8}| ?[^\s\w]{1,3}|\s+|.")  # about a token, as a server's tokenizer is not at hand
LOOKUP_KS = 3, 7, 15, 31  # engines' kernels take rows in fours or eights


def row_cost(plain: Sequence[Sample], probe: Sequence[Sample], method: Method) -> float | None:
    """Returns the plain steps that a draft costs, or None if the server told of no round."""
    drafts, speed = drafts_of(probe), speed_of(probe)
    if not (rounds := sum(drafts.rounds)) or not speed:
        return None
    plain_speed = undrafted_speed(probe) or speed_of(plain)
    extra = sum(sample.tokens for sample in probe) * plain_speed / speed - sum(sample.passes for sample in probe)
    return max(extra / (drafts.drafted + method.fixed_rows * rounds), LEAST_ROW)


def pieces_of(prompt: Prompt, reply: Sample) -> tuple[list[int], int]:
    """Returns a prompt and its reply as numbered pieces, and where the reply begins."""
    content = [prompt.content] if isinstance(prompt.content, str) else prompt.content
    asked = PIECE.findall("\n".join(str(item.get("content") if isinstance(item, dict) else item) for item in content))
    return [*map(hash, asked + PIECE.findall(reply.text))], len(asked)


def played(texts: Sequence[tuple[list[int], int]], match: int, k: int, row: float) -> float:
    """Returns the speedup of a lookup that drafts k pieces after the last occurrence of the last `match`."""
    steps = 0.0
    for pieces, at in texts:
        stops, indexed = dict[tuple[int, ...], int](), match
        while at < len(pieces):
            stops |= {tuple(pieces[stop - match : stop]): stop for stop in range(indexed, at)}
            stop, indexed = stops.get(tuple(pieces[at - match : at]), at), max(at, match)
            draft = pieces[stop : min(stop + k, at)]
            steps += 1 + row * len(draft)
            at += 1 + common_prefix(draft, pieces[at:])
    return sum(len(pieces) - at for pieces, at in texts) / steps if steps else 1


def lookup_speedups(texts: Sequence[tuple[list[int], int]], method: Method, row: float) -> dict[int, float]:
    return {k: played(texts, method.match, k, row) for k in LOOKUP_KS if method.least <= k <= method.deepest}


def speedups(probe: Sequence[Sample], method: Method, row: float) -> dict[int, float]:
    """Returns the modelled speedup by K.

    A round costs a plain step, and `row` for each draft. One that gave n tokens becomes n / (K + 1) rounds, rounded
    up if it ended at a rejection.
    """
    tokens, passes = sum(sample.tokens for sample in probe), sum(sample.passes for sample in probe)
    width = (drafts := drafts_of(probe)).drafted / (rounds := sum(drafts.rounds))
    deepest = method.deepest if method.match or width > method.deepest / 2 else max(round(width), 1)

    def speedup(k: int) -> float:
        parts = (
            count * ((kept + 1) / (k + 1) if kept >= deepest else -(-(kept + 1) // (k + 1)))
            for kept, count in enumerate(drafts.rounds)
        )
        return tokens / (passes - rounds + sum(parts) * (1 + row * (min(k, width) + method.fixed_rows)))

    return {k: speedup(k) for k in range(method.least, deepest + 1)}
