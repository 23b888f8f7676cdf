"""What lookup gains on each workload, from counts on real answers. `count_lookup.py` takes them.

A target with the shape of a counted model gets its counts, and any other gets them all pooled. The range covers each
model, and the halves of its answers that copy least and most. Longer answers match more often than these.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import NamedTuple

from drafter.base import Text
from drafter.lookup.archive import SIZES
from drafter.lookup.copier import Copier
from spec.bench.departure import common_prefix
from spec.cli.predicting import WORKLOADS
from spec.policy.auto import COPY_STEP, SHORT_MATCH
from target.step.sampling import Sampling

COUNTS = Path(__file__).with_name("lookup_counts.json")
POOLED = LONGEST_MATCH, *_ = 128, 64, 32, *SIZES  # a match has the chances of the first of these that it reaches
USUAL_WORKLOADS = WORKLOADS[:3]  # the mix that is forecast where none is named


class Stretch(NamedTuple):
    """A part of an answer that lookup copies from one place, and the token after it, which lookup gets wrong."""

    match: int  # the length of the match at its start, or 0 if there is none
    right: int  # the tokens that are copied


Stretches = Counter[Stretch]
Rounds = Counter[tuple[int, int]]  # by the drafts that were verified, and those that were accepted


class Outcome(NamedTuple):
    """The mean round."""

    length: float  # in tokens
    steps: float  # its cost, in plain steps
    drafting: float = 1  # the share of rounds that have drafts

    @property
    def speedup(self) -> float:
        return self.length / self.steps


def stretches_of(prompt: Sequence[int], answer: Sequence[int]) -> Stretches:
    """Cuts an answer into stretches. Its first token comes from the prompt's pass, and is in none."""
    text = Text([*prompt, *answer[:1]], [], Sampling(), prompt_tokens=len(prompt))
    copier, found = Copier(text), Stretches()
    while rest := answer[len(text.tokens) - len(prompt) :]:
        right = common_prefix(copier.ahead(len(rest) - 1), rest)
        found[Stretch(min(copier.catch_up(), LONGEST_MATCH), right)] += 1
        text.tokens += rest[: right + 1]
    return found


class Counted(NamedTuple):
    """Half of one model's answers to one workload's prompts."""

    model: str
    shape: tuple[int, ...]  # its hidden size, layers and vocabulary
    workload: str
    stretches: Stretches


@cache
def counted() -> list[Counted]:
    return [
        Counted(model, tuple(shape), workload, Counter({Stretch(match, right): n for match, right, n in rows}))
        for model, shape, workload, rows in json.loads(COUNTS.read_text())
    ]


def pooled(parts: Iterable[Stretches]) -> Stretches:
    return sum(parts, Stretches())


def rounds_of(stretches: Stretches, depths: Sequence[int]) -> Rounds:
    """Plays every stretch, with `depths[n]` drafts after a match of n tokens. A right token lengthens the match."""
    rounds = Rounds()
    for (match, right), count in stretches.items():
        done = 0
        while done <= right:
            drafts = depths[min(match + done, LONGEST_MATCH)]
            rounds[drafts, accepted := min(drafts, right - done)] += count
            done += accepted + 1
    return rounds


def chances_of(stretches: Stretches) -> list[float]:
    """Returns the chance that a draft is right, by the match before it."""
    sizes = [next((size for size in POOLED if size <= match), 0) for match in range(LONGEST_MATCH + 1)]
    tried, passed = Counter[int](), Counter[int]()
    for (match, right), count in stretches.items():
        for done in range(right + 1):
            tried[size := sizes[min(match + done, LONGEST_MATCH)]] += count
            passed[size] += count * (done < right)
    return [passed[size] / max(tried[size], 1) for size in sizes]


def paying_depths(stretches: Stretches, costs: Sequence[float], block: int) -> list[int]:
    """Returns the drafts after each match that give a round the most tokens for its cost, as policy=auto has it."""
    chances = chances_of(stretches)

    def speed(match: int, drafts: int) -> float:
        ahead = [chances[min(match + n, LONGEST_MATCH)] for n in range(drafts)]
        return sum(accumulate(ahead, mul, initial=1)) / costs[drafts]

    def best(match: int) -> int:
        copied = range(COPY_STEP - 1, len(costs), COPY_STEP) if match >= SHORT_MATCH else ()
        return max([*range(min(block + 1, len(costs))), *copied], key=lambda drafts: speed(match, drafts))

    return [0, *map(best, range(1, LONGEST_MATCH + 1))]


def mean_round(rounds: Rounds, costs: Sequence[float]) -> Outcome:
    def mean(value: Callable[[int, int], float]) -> float:
        return sum(value(*kind) * count for kind, count in rounds.items()) / rounds.total()

    return Outcome(mean(lambda _, kept: kept + 1), mean(lambda n, _: costs[n]), mean(lambda n, _: n > 0))


def by_position(rounds: Rounds) -> list[float]:
    """Returns, of the rounds that had a draft at each position, the share that kept it."""
    return [
        sum(count for (_, kept), count in rounds.items() if kept >= position)
        / sum(count for (drafts, _), count in rounds.items() if drafts >= position)
        for position in range(1, max(rounds)[0] + 1)
    ]


@dataclass(frozen=True)
class Lookup:
    """A way to use lookup, on a workload."""

    workload: str | None = None
    adapts: bool = False  # whether it verifies only the drafts that pay, or else all K
    least_match: int = 1  # in tokens
    shape: tuple[int, ...] = ()  # the target's
    block: int = 0  # the K that stands where none is given, which a long match may pass

    @property
    def parts(self) -> list[Counted]:
        """The counts of each model on its workloads."""
        return [each for each in counted() if each.workload in ([self.workload] if self.workload else USUAL_WORKLOADS)]

    @property
    def nearest(self) -> list[Counted]:
        """Models differ in how much they say around a copy, so a model that was counted gets its own counts."""
        return [each for each in self.parts if each.shape == self.shape] or self.parts

    def rounds(self, costs: Sequence[float], stretches: Stretches | None = None) -> Rounds:
        """`costs` are a round's plain steps by its drafts, from none to K. The text is the nearest, unless given."""
        stretches, k = stretches or pooled(each.stretches for each in self.nearest), len(costs) - 1
        fixed = [k * (match >= min(self.least_match, k)) for match in range(LONGEST_MATCH + 1)]
        return rounds_of(stretches, paying_depths(stretches, costs, self.block or k) if self.adapts else fixed)

    def outcome(self, costs: Sequence[float], stretches: Stretches | None = None) -> Outcome:
        return mean_round(self.rounds(costs, stretches), costs)
