"""How many drafts the target verifies."""

from dataclasses import dataclass
from typing import Protocol

from drafter.base import Proposal
from target.errors import UserError, check_least


class Offer(Protocol):
    """What a policy must know of a drafter. Its headers tell this before it is loaded."""

    @property
    def block(self) -> int: ...

    @property
    def confident(self) -> bool: ...


@dataclass(frozen=True)
class Fixed:
    """Verifies k drafts a round. With no k, the drafter's whole block."""

    k: int | None = None

    def __post_init__(self) -> None:
        check_least("policy.k", self.k, 0)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def most(self, block: int) -> int:
        if self.k is not None and self.k > block:
            raise UserError(f"policy.k={self.k} is past the drafter's trained block. Use at most policy.k={block}.")
        return block if self.k is None else self.k

    def check(self, drafter: Offer) -> None:
        self.most(drafter.block)

    def length(self, proposal: Proposal) -> int:
        return len(proposal.tokens)


@dataclass(frozen=True, kw_only=True)
class Threshold(Fixed):
    """Of at most k drafts, verifies those before the first whose confidence is below the threshold.

    A draft's confidence does not depend on that draft or on later ones, so the cut cannot bias sampling.
    """

    threshold: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.threshold <= 1:
            raise UserError(f"policy.threshold={self.threshold} is out of range. Use a number from 0 to 1.")

    def check(self, drafter: Offer) -> None:
        super().check(drafter)
        if self.threshold and not drafter.confident:
            raise UserError(
                "policy=threshold needs a drafter with a confidence head, and this has none. Use policy=fixed."
            )

    def length(self, proposal: Proposal) -> int:
        doubts = (i for i, confidence in enumerate(proposal.confidences or ()) if confidence < self.threshold)
        return next(doubts, len(proposal.tokens))


@dataclass(frozen=True)
class Auto(Fixed):
    """Verifies as many of at most k drafts as pay on this machine, and stops drafting where none do."""
