"""What the loop asks of a drafter."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from target.batch import Chunk
from target.errors import UserError
from target.sampling import Sampling

LONGEST_BLOCK = 32  # of a drafter that has no block of its own


@dataclass(eq=False)
class Text:
    """What a drafter may know of a request."""

    tokens: list[int]  # the prompt and all committed since; the last is the anchor
    pages: list[int]
    sampling: Sampling


@dataclass(frozen=True)
class Proposal:
    tokens: list[int]
    confidences: list[float] | None = None  # each draft's chance, given that the earlier ones are accepted
    probabilities: Tensor | None = (
        None  # [drafts, vocab]: what the ratio rule's drafts were drawn from; None is one-hot
    )


class Drafter(ABC):
    name = "custom"
    block: int  # the most drafts in a round
    taps: Sequence[int] = ()  # the target's hidden states that `observe` gets
    scratch = 0  # slots from the anchor on that `propose` writes to
    context = sys.maxsize  # drafting ends where those slots would pass this position
    lookahead = 0  # how many following tokens a cached row depends on, which limits the reuse of pages
    on_device = False  # whether `observe` takes the taps where the target's head is, rather than on the CPU
    confident = False  # whether proposals carry confidences
    captures = False  # for the built-in drafters: whether their steps are graphs, captured before the first request

    def allocate(self, pages: int) -> None:  # noqa: B027
        """Makes a cache of this many pages, if the drafter keeps one. The engine decides who owns each."""

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:  # noqa: B027
        """Takes newly committed rows: their taps, end to end, and the token that follows each row."""

    @abstractmethod
    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        """At most k drafts for each text, from the committed text and its sampling settings alone."""


def chosen_block(k: int | None, usual: int) -> int:
    """For a drafter that can go on for any number of drafts."""
    if k and k > LONGEST_BLOCK:
        raise UserError(f"policy.k={k} is too long a block for this drafter. Use at most policy.k={LONGEST_BLOCK}.")
    return k or usual
