"""The interface of a policy, and the three that learn nothing."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from spec.engine.round import Round, Seconds
from target.base.errors import UserError, check_least, mistake_of, shown
from target.step.batch import MOST_NODES

if TYPE_CHECKING:
    from drafter.base import Drafter, Proposal
    from drafter.spec import DrafterSpec
    from spec.engine.request import Request
    from target.models.target import Target


USUAL_NODES = 15


@dataclass(slots=True)
class StepResult:
    """What a planner learns from. Both mappings are empty after a step that drafted nothing."""

    proposals: Mapping[Request, Proposal]  # as the drafter gave them
    rounds: Mapping[Request, Round]
    seconds: Seconds | None  # None if the step also ran a prompt, or a request past the drafter's context


class Planner:
    """Holds what a policy learns in one engine. Each step that can draft calls `depth`, `select` and `learn`."""

    paused = False  # set it while `depth` returns 0 for long, and the drafter observes nothing until it is needed
    room = 0  # the most nodes that `depth` may ask for, which is 0 where no tree can be verified
    copied = matched = 0  # the most drafts that lookup offers each request, and the shortest of its matches
    lookup_alone = False  # whether there is no other drafter
    copying = False  # `depth` sets it to take those, and the drafter then rests
    nodes = 0  # `depth` sets it to ask for a tree of that many drafts, and leaves it 0 for a chain

    def bind(self, target: Target) -> None:
        """Lets a built-in planner load cached costs. A paced or replayed run, whose times are not real, omits it."""

    def take_costs(self, earlier: Self) -> None:
        """Lets a built-in planner keep what the one that it replaces has measured of the machine."""

    def depth(self, requests: Sequence[Request], most: int) -> int:
        """Returns how many drafts to ask for, from 0 to `most`. `requests` are all that are running."""
        return most

    def select(self, proposals: Mapping[Request, Proposal]) -> list[Proposal]:
        """Returns the `prefix` of each proposal that the target is to verify. A depth of 0 omits this call."""
        return list(proposals.values())

    def learn(self, result: StepResult) -> None:
        """Sees the step's rounds, once they are committed."""


@dataclass(frozen=True)
class Policy(ABC):
    """A frozen value that says how drafts are chosen, with at most `k` in a round. Its planner holds any state."""

    k: int | None = None

    adapts = True  # whether its rounds can depend on earlier rounds or on the clock
    needs_trees = False
    weighs_noise = False  # whether a sampled chain's confidences are to use the target's noise, where the rule allows

    def __post_init__(self) -> None:
        check_least("policy.k", self.k, 0)

    @abstractmethod
    def planner(self) -> Planner:
        """Returns a new planner, which has learnt nothing."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def needs_confidences(self) -> bool:
        return False

    @property
    def leaves_k(self) -> bool:
        """Whether a preset or a sweep may choose its K, which holds only for `Fixed()`."""
        return False

    def label(self, block: int) -> str:
        """Returns its name in a table of policies."""
        return self.name

    def most(self, block: int) -> int:
        if self.k is not None and self.k > block:
            raise UserError(f"policy.k={self.k} is past the drafter's trained block. Use at most policy.k={block}.")
        return block if self.k is None else self.k

    def adds_lookup(self, drafter: Drafter) -> bool:
        return False

    def most_copied(self, requests: int) -> int:
        """Returns the most drafts that each of that many requests takes from lookup's long match, or 0."""
        return 0

    def without_lookup(self) -> Policy:
        return self

    def most_nodes(self, drafter: Drafter) -> int:
        """Returns the most drafts in a tree, or 0 if it uses only chains."""
        return 0

    def tree_sizes(self, requests: int, k: int) -> Sequence[int]:
        """Returns the sizes of tree that it may ask for with that many requests running, the largest first."""
        return ()

    def check(self, drafter: Drafter | DrafterSpec) -> None:
        """Refuses a drafter that it cannot use. A drafter's headers are enough to tell."""
        self.most(drafter.block)
        if self.needs_confidences and not drafter.confident:
            raise UserError(
                f"policy={self.name} needs a drafter with a confidence head, and this has none. Use policy=fixed."
            )


@dataclass(frozen=True)
class Fixed(Policy):
    """Verifies k drafts a round. With no k, that is the preset's K for its usual drafter, or else the whole block."""

    adapts = False

    def planner(self) -> Planner:
        return FixedPlanner(self)

    @property
    def leaves_k(self) -> bool:
        return self == Fixed()

    def label(self, block: int) -> str:
        return f"K={self.most(block)}" if type(self) is Fixed else self.name

    def length(self, proposal: Proposal) -> int:
        """Returns how many of the drafts to verify. A subclass that needs no state can override just this."""
        return len(proposal.tokens)


class FixedPlanner(Planner):
    """Cuts each proposal at the policy's `length`."""

    def __init__(self, policy: Fixed) -> None:
        self.policy = policy

    def depth(self, requests: Sequence[Request], most: int) -> int:
        self.nodes = self.room
        return min(most, self.nodes or most)

    def select(self, proposals: Mapping[Request, Proposal]) -> list[Proposal]:
        selected = []
        for proposal in proposals.values():
            length = self.policy.length(proposal)
            if not hasattr(length, "__index__") or -len(proposal.tokens) < length < 0:
                raise mistake_of(self.policy, f"returned {shown(length)} from `length`. Return a count of drafts.")
            selected.append(proposal.prefix(length))
        return selected


@dataclass(frozen=True, kw_only=True)
class Tree(Fixed):
    """Verifies the drafter's likeliest `nodes` drafts, as a tree of depth at most k."""

    nodes: int = USUAL_NODES

    needs_trees = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_nodes(self.nodes, 1)

    def label(self, block: int) -> str:
        return f"{self.name} {self.nodes}"

    def most_nodes(self, drafter: Drafter) -> int:
        return self.nodes

    def tree_sizes(self, requests: int, k: int) -> Sequence[int]:
        return [self.nodes]


def check_nodes(nodes: int, least: int) -> None:
    if not isinstance(nodes, numbers.Integral) or not least <= nodes <= MOST_NODES:
        raise UserError(
            f"policy.nodes={shown(nodes)} is out of range. Use a whole number from {least} to {MOST_NODES}."
        )


@dataclass(frozen=True, kw_only=True)
class Threshold(Fixed):
    """Of at most k drafts, verifies those before the first whose confidence is below the threshold.

    A draft's confidence does not depend on that draft or on later ones, so the cut cannot bias sampling.
    """

    threshold: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.threshold <= 1:
            raise UserError(f"policy.threshold={self.threshold} is out of range. Use a number from 0 to 1.")

    @property
    def needs_confidences(self) -> bool:
        return self.threshold > 0

    def label(self, block: int) -> str:
        return f"{self.name} {self.threshold:g}"

    def length(self, proposal: Proposal) -> int:
        doubts = (i for i, confidence in enumerate(proposal.confidences or ()) if confidence < self.threshold)
        return next(doubts, len(proposal.tokens))
