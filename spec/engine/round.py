"""The record of one round. It imports nothing, so that figures can be computed without a model."""

from typing import NamedTuple


class Seconds(NamedTuple):
    """Where a step's wall clock went. Requests that share a step share its times."""

    draft: float
    target: float  # the forward pass, with its taps and sampling
    observe: float  # the drafter takes in the committed rows
    host: float  # the rest: scheduling, acceptance and text


class Round(NamedTuple):
    """One pass of the target over a request's anchor and drafts."""

    draft: list[int]  # the drafts that were verified, with the accepted ones first
    accepted: int
    length: int  # the accepted drafts and the bonus token, which is left out after an accepted stop
    seconds: Seconds
    parents: list[int]  # the earlier draft that each draft follows, or -1 for the anchor

    @property
    def depth(self) -> int:
        """The most drafts that could have been accepted."""
        depths = [0]
        for parent in self.parents:
            depths.append(depths[parent + 1] + 1)
        return max(depths)
