"""A drafter for a target, and what its rounds yield and cost at each K."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from experiments.forecast.lookup import Lookup, Outcome
from experiments.forecast.model import Forecast, chance_of, length_at, lookup_share
from experiments.forecast.placing import Placed
from spec.policy.auto import Auto

# llama.cpp's ngram-simple waits for a match of 12 tokens, never drafts fewer than that, and by default drafts 48.
LLAMA_CPP_MATCH, LLAMA_CPP_KS = 12, (12, 16, 24, 32, 48)


class Candidate(NamedTuple):
    """A drafter for the target, with its forecast."""

    kind: str
    forecast: Forecast
    placed: Placed
    k: int  # the K that was asked for, or else the block
    lengths: list[float]  # at that K: low, usual and high. Lookup has none unless the user measured one
    exists: bool  # or else it would have to be trained
    lookup: Lookup | None = None  # where counts stand for the lengths

    @property
    def assumes_length(self) -> bool:
        return not self.lookup and self.lengths[0] != self.lengths[2]

    @property
    def adapts(self) -> bool:
        return bool(self.lookup and self.lookup.adapts)

    @property
    def ks(self) -> Sequence[int]:
        if self.lookup and self.lookup.least_match == LLAMA_CPP_MATCH:
            return sorted({*LLAMA_CPP_KS, self.k})
        return range(1, max(self.k, self.forecast.drafter.block) + 1)

    @property
    def best_k(self) -> int:
        """Where the policy chooses each round's drafts, K is only their most, and stays as it is."""
        return self.k if self.adapts else max(self.ks, key=lambda k: self.outcome(k).speedup)

    def priced(self) -> "Candidate":
        """Adds the costs that depend on acceptance: lookup's matches, and our small model's last pass."""
        forecast = self.forecast
        if self.lookup:
            if forecast.measured_round:  # which is a mean over the rounds with no match too
                share = self.lookup.outcome([1] * (forecast.measured_k + 1)).drafting
                forecast = replace(forecast, measured_round=1 + max(forecast.measured_round - 1, 0) / share)
        elif self.kind == "ngram":
            forecast = replace(forecast, drafting=lookup_share(forecast.machine.context, self.k, self.lengths[1]))
        elif self.kind == "model" and forecast.machine.hardware.engine_kind == "cpu":
            forecast = replace(forecast, chance=chance_of(self.lengths[1], self.k))
        return self._replace(forecast=forecast)

    def costs(self, k: int, factor: float = 1) -> list[float]:
        """Returns the plain steps of lookup's round by its drafts, if they cost this factor more than modelled."""
        if self.lookup and self.lookup.block == k:
            k = max(k, Auto().most_copied(self.forecast.machine.requests))
        return [1, *(max(factor * self.forecast.round(drafts), 1) for drafts in range(1, k + 1))]

    def outcome(self, k: int) -> Outcome:
        if self.lookup:
            return self.lookup.outcome(self.costs(k))
        return Outcome(length_at(k, self.lengths[1], self.k), self.forecast.round(k), self.forecast.drafting)

    def bounds(self, k: int, spread: float) -> tuple[float, float]:
        """Returns the lowest and highest speedup, where the cost of a round with drafts is known within `spread`."""
        if lookup := self.lookup:
            extremes = self.costs(k, spread), self.costs(k, 1 / spread)
            texts = None, *(each.stretches for each in lookup.parts)
            found = [lookup.outcome(costs, stretches).speedup for costs in extremes for stretches in texts]
            return min(found), max(found)
        low, _, high = (length_at(k, length, self.k) / self.forecast.round(k) for length in self.lengths)
        return low / spread, high * spread

    def break_even(self, k: int) -> tuple[float | None, str | None]:
        outcome = self.outcome(k)
        if self.lookup:
            return None, f"drafting costs nothing, so any speed {'wins' if outcome.speedup > 1 else 'gains nothing'}"
        return self.forecast.break_even(k, outcome.length)
