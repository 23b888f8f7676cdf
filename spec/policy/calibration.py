"""Turns a drafter's confidences into chances of acceptance, learning from the rounds as they come."""

import math
from collections import defaultdict
from collections.abc import Sequence

from drafter.base import Proposal, depths_of

FIRST_RATE, SETTLING, LAST_RATE = 0.6, 10, 0.03  # the rate halves over SETTLING drafts
POSITION_SHARE = 0.3
# The slope takes Newton steps, on the curvature that it starts with and that the last MEMORY drafts have added.
FIRST_CURVATURE, MEMORY = 20.0, 500
SURE = 0.999


class Calibration:
    """A logistic regression on the confidence's logit, with a bias for each position in the block.

    With no confidences the biases alone remain, and follow the acceptance observed.
    """

    def __init__(self) -> None:
        self.slope, self.bias, self.seen, self.curvature = 1.0, 0.0, 0, 0.0
        self.positions: dict[int, float] = defaultdict(float)

    def _chance(self, position: int, logit: float) -> float:
        return 0.5 + 0.5 * math.tanh((self.slope * logit + self.bias + self.positions[position]) / 2)

    def survival(self, proposal: Proposal) -> list[float]:
        """Returns each draft's chance that it and all on its path are accepted."""
        chances, parents = [1.0], proposal.edges
        for parent, depth, logit in zip(parents, depths_of(parents), logits_of(proposal), strict=True):
            chances.append(chances[parent + 1] * self._chance(depth - 1, logit))
        return chances[1:]

    def learn(self, proposal: Proposal, tokens: Sequence[int]) -> None:
        """Learns from each draft that the target's `tokens` have reached."""
        reached = {node: position for position, node in enumerate([-1, *proposal.path(tokens)][: len(tokens)])}
        for token, parent, logit in zip(proposal.tokens, proposal.edges, logits_of(proposal), strict=True):
            if (position := reached.get(parent)) is None:
                continue
            passed = token == tokens[position]
            rate = max(FIRST_RATE * SETTLING / (SETTLING + self.seen), LAST_RATE)
            chance = self._chance(position, logit)
            self.bias += (step := rate * (passed - chance))
            self.positions[position] += POSITION_SHARE * step
            self.curvature += chance * (1 - chance) * logit * logit - self.curvature / MEMORY
            self.slope = max(self.slope + (passed - chance) * logit / (FIRST_CURVATURE + self.curvature), 0)
            self.seen += 1

    def doubt(self) -> None:
        """Raises the learning rate again, as what it learnt before a pause is old."""
        self.seen = min(self.seen, SETTLING)


def logits_of(proposal: Proposal) -> list[float]:
    """Returns each draft's confidence as a logit, which is 0 where it is absent or NaN."""
    given = [min(max(c, 1 - SURE), SURE) if c == c else 0.5 for c in (proposal.confidences or ())]
    return ([math.log(c / (1 - c)) for c in given] + [0.0] * len(proposal.tokens))[: len(proposal.tokens)]
