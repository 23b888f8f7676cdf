"""The interface between the loop and a drafter."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from drafter.target_view import TargetSizes, TargetView
from target.batch import Chunk, slot_at
from target.errors import UserError
from target.sampling import Sampling

LONGEST_BLOCK = 32  # for a drafter that has no trained block


@dataclass(eq=False)
class Text:
    """The part of a request that a drafter may read."""

    tokens: list[int]  # the prompt and every committed token; the last is the anchor
    pages: list[int]
    sampling: Sampling
    shares_noise: bool = True  # whether the request's rule lets drafts be drawn with the target's noise
    needs_probabilities: bool = False  # whether the rule reads `Proposal.probabilities`

    def slot(self, position: int) -> int:
        """Returns the cache slot of the token at this position."""
        return slot_at(self.pages, position)


@dataclass(frozen=True)
class Proposal:
    """The drafts for one request in one round."""

    tokens: list[int]
    confidences: list[float] | None = None  # each draft's chance, given that the earlier ones are accepted
    probabilities: Tensor | None = None  # [drafts, vocab], the drafts' distributions; None means one-hot

    def prefix(self, length: int) -> "Proposal":
        """Returns the first `length` drafts."""
        if length >= len(self.tokens):
            return self
        confidences = None if self.confidences is None else self.confidences[:length]
        probabilities = None if self.probabilities is None else self.probabilities[:length]
        return Proposal(self.tokens[:length], confidences, probabilities)


class Drafter(ABC):
    """Guesses the target's next tokens. The engine calls `bind` and `allocate` once, then `observe` and `propose`."""

    name = "custom"
    block: int  # the most drafts in a round
    taps: Sequence[int] = ()  # the target's hidden states that `observe` gets
    scratch = 0  # slots from the anchor on that `propose` writes to
    context = sys.maxsize  # drafting ends where those slots would pass this position
    lookahead = 0  # how many following tokens a cached row depends on, which limits prefix sharing
    on_device = False  # whether `observe` takes the taps on the target's device, rather than on the CPU
    confident = False  # whether proposals carry confidences
    captures = False  # for the built-in drafters: whether their steps are graphs, captured before the first request

    def weight_bytes(self, target: TargetSizes) -> int:
        """Returns the weights' bytes, for the memory plan. The default counts the tensors and modules held so far."""
        return held_bytes(list(vars(self).values()), set())

    def cache_bytes(self, target: TargetSizes) -> int:
        """Returns the bytes that `allocate` takes for each token, for the memory plan."""
        return 0

    def bind(self, target: TargetView) -> None:  # noqa: B027
        """Receives the loaded target's embedding, head, kernels and device. It may set `taps`."""

    def allocate(self, pages: int) -> None:  # noqa: B027
        """Makes a cache of this many pages of 16 slots, if the drafter keeps one. The engine decides who owns each."""

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:  # noqa: B027
        """Takes committed rows: their taps [rows, taps * hidden], and the token that follows each row.

        A text's rows arrive in order, and all before its next `propose`. The taps last only until this returns.
        """

    @abstractmethod
    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        """Returns at most k drafts for each text, from the committed text and its sampling settings alone."""


def held_bytes(value: object, seen: set[int]) -> int:
    """Counts each tensor or array once, within modules, lists, tuples and dicts."""
    if isinstance(value, Tensor | np.ndarray | nn.Module | dict | list):
        if id(value) in seen:
            return 0
        seen.add(id(value))
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes
    value = vars(value) if isinstance(value, nn.Module) else value
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sum(held_bytes(item, seen) for item in items)


def chosen_block(k: int | None, usual: int) -> int:
    """Returns the block of a drafter that can go on for any number of drafts."""
    if k and k > LONGEST_BLOCK:
        raise UserError(f"policy.k={k} is too long a block for this drafter. Use at most policy.k={LONGEST_BLOCK}.")
    return k or usual
