"""The cost of a round, from the machine's least times and what the user has measured.

A kernel takes a smooth maximum of the times for its bytes and its arithmetic. Neighbouring tokens choose experts alike,
so n rows activate as many as n^0.76 independent ones. At another K than the measured one every draft has the same
chance, which flatters MTP. EAGLE-3 is given MTP's accepted lengths.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from experiments.forecast.drafters import DrafterSizes
from experiments.forecast.passes import Passes

MOST_HOST = 0.2  # of a plain step: an engine whose step is fast spends little on the host
SLOWEST_BREAK_EVEN = 1  # t/s
# Heaps' law: a text's nth token is new to it with the chance NOVELTY / n ** HEAPS. These suit English and Python.
NOVELTY, HEAPS = 2.5, 0.36


class Constants(NamedTuple):
    """The model's free parameters, fitted to published measurements by `python -m experiments.forecast.check`."""

    flops_share: float = 0.5  # the share of the nominal TFLOP/s that a few rows reach
    waste_growth: float = 1  # the share of a step's unexplained time that grows with its work
    host_seconds: float = 8e-3  # a round's host time


@dataclass(frozen=True)
class Forecast:
    """The modelled times of a target and drafter on a machine, in seconds. A measured time replaces its estimate."""

    machine: Passes
    drafter: DrafterSizes
    measured_step: float | None = None
    measured_k: int = 1  # the K at which the next three were measured
    measured_verify: float | None = None
    measured_draft: float | None = None
    measured_round: float | None = None  # in plain steps
    drafting: float = 1  # the share of rounds that have drafts
    chance: float = 0  # of each draft, where a drafter takes one more pass after a round that accepted all
    constants: Constants = Constants()  # noqa: RUF009

    @cached_property
    def passes(self) -> Passes:
        return replace(self.machine, flops_share=self.constants.flops_share)

    @cached_property
    def ideal_step(self) -> float:
        return self.passes.ideal(1)

    @cached_property
    def latency(self) -> float:
        passes = self.passes
        return passes.links(1) + passes.latency(passes.target.depth, sum(passes.target.mixtures))

    @cached_property
    def step(self) -> float:
        return self.measured_step or self.ideal_step + self.latency

    @property
    def plain_tps(self) -> float:
        return self.machine.requests / self.step

    def _real(self, ideal: float, layers: float) -> float:
        """Adds overhead to an ideal time.

        A plain step's time beyond its ideal is paid for each layer, except for a share that grows with the work.
        """
        waste = self.step - self.ideal_step
        growing = min(waste, self.constants.waste_growth * max(waste - self.latency, 0))
        return ideal + growing * ideal / self.ideal_step + (waste - growing) * layers / self.machine.target.depth

    def _verify(self, k: int) -> float:
        passes = self.passes
        return self._real(passes.ideal(k + 1), passes.target.depth) + passes.links(k + 1) - passes.links(1)

    def _draft(self, k: int) -> float:
        drafter, passes, device = self.drafter, self.passes, self.passes.device
        count, width = (k + self.chance**k, 1) if drafter.chained else (1, k)
        each = sum(device.product(weights, passes.requests_each * width) for weights in (drafter.layers, drafter.head))
        each = each / passes.sharing + drafter.mixtures * passes.routed(width)
        markov = k * device.product(drafter.markov, passes.requests_each) / passes.sharing
        return count * self._real(each, drafter.depth) + self._real(markov, 0)

    def verify(self, k: int) -> float:
        if self.measured_verify is None:
            return self._verify(k)
        return self.step + stretched(self._verify(k), self._verify(self.measured_k), self.measured_verify, self.step)

    def draft(self, k: int) -> float:
        if self.measured_draft is None:
            return self._draft(k)
        return stretched(self._draft(k), self._draft(self.measured_k), self.measured_draft, 0)

    def _round(self, k: int) -> float:
        host = self.machine.engine.host or min(self.constants.host_seconds, MOST_HOST * self.step)
        host = host if self.drafter.bytes else 0
        return 1 + self.drafting * ((self.verify(k) + self.draft(k) + host) / self.step - 1)

    def round(self, k: int) -> float:
        """Returns the cost of a round with k drafts, in plain steps."""
        if self.measured_round is None:
            return self._round(k)
        return 1 + stretched(self._round(k), self._round(self.measured_k), self.measured_round, 1)

    def break_even(self, k: int, length: float) -> tuple[float | None, str | None]:
        """Returns the plain speed above which speculation loses, or why there is none. Only target time varies."""
        verify = min(self.verify(k) / self.step, self.round(k))
        trade = f"a verify pass costs {verify:.2f} steps and yields {length:.2f} tokens"
        if length <= verify:
            return None, f"{trade}, so any speed loses"
        if (outside := (self.round(k) - verify) * self.step) <= 1e-12:
            return None, "drafting costs nothing, so any speed wins"
        if (speed := self.machine.requests * (length - verify) / outside) < SLOWEST_BREAK_EVEN:
            return None, f"{trade}, which pays for the drafter only below {SLOWEST_BREAK_EVEN} t/s"
        return speed, None


def stretched(estimate: float, there: float, measured: float, base: float) -> float:
    """Returns an estimate's excess over the base, scaled so that it is right at the one point that was measured."""
    excess = measured - base
    return excess * (estimate - base) / (there - base) if excess > 0 and there - base > 1e-12 else excess


def chance_of(length: float, k: int) -> float:
    """Returns the chance for each of k drafts that gives this accepted length."""
    low, high = 0.0, 1.0
    while high - low > 1e-9:
        chance = (low + high) / 2
        low, high = (chance, high) if sum(chance**n for n in range(k + 1)) < length else (low, chance)
    return low


def length_at(k: int, length: float, known_k: int) -> float:
    """Returns the accepted length at k from that at `known_k`, if each draft has the same chance."""
    chance = chance_of(length, known_k)
    return length if k == known_k else math.fsum(chance**n for n in range(k + 1))


def lookup_share(context: int, k: int, length: float) -> float:
    """Returns the share of rounds in which lookup has a match. Each new token ends a round, and the next has none."""
    return max(1 - length * NOVELTY * math.pow(context, -HEAPS), (length - 1) / k)
