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

    draft: list[int]  # the drafts that were verified
    accepted: int
    length: int  # the accepted drafts and the bonus token, which is left out after an accepted stop
    seconds: Seconds
