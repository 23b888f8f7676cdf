"""A policy that learns how often each position in the block is accepted, and drafts as deep as is likely to pass.

python -m spec.run --config-dir examples task=bench policy=likely policy.options.least=0.3
"""

from dataclasses import dataclass

from spec import Planner, Policy


@dataclass(frozen=True)
class Likely(Policy):
    least: float = 0.3  # the least chance that a draft, and all before it, are accepted

    def planner(self):
        return LikelyPlanner(self.least)


class LikelyPlanner(Planner):
    def __init__(self, least):
        self.least = least
        self.chances = {}  # a moving average for each position

    def depth(self, requests, most):
        """It goes one position past the likely ones, or it could never learn that they have become more."""
        unlikely = (position for position in range(most) if self.chances.get(position, 1) < self.least)
        return min(next(unlikely, most) + 1, most)

    def learn(self, result):
        for round in result.rounds.values():
            for position in range(len(round.draft)):
                chance = self.chances.get(position, 1)
                self.chances[position] = chance + 0.1 * ((position < round.accepted) - chance)
