"""The interface between the loop and a drafter."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from drafter.constants import LONGEST_BLOCK
from drafter.lookup.archive import Archive
from drafter.target_view import TargetSizes, TargetView
from target.base.errors import UserError
from target.step.batch import Chunk, slot_at
from target.step.penalties import PATH, Tally
from target.step.sampling import Sampling


@dataclass(eq=False)
class Text:
    """The part of a request that a drafter may read."""

    tokens: list[int]  # the prompt and every committed token; the last is the anchor
    pages: list[int]
    sampling: Sampling
    shares_noise: bool = True  # whether the request's rule lets drafts be drawn with the target's noise
    needs_probabilities: bool = False  # whether the rule reads `Proposal.probabilities`
    fresh_noise: bool = False  # whether a position that is drafted again needs other noise
    calibration: tuple[float, float] = (1.0, 0.0)  # a policy's slope and bias for the logits of a tree's chances
    prompt_tokens: int = 0  # how many of the tokens are the prompt's
    prediction: Sequence[int] = ()  # the tokens of `sampling.prediction`
    archives: Sequence[Archive] = ()  # further texts for lookup
    weighs_noise: bool = True  # whether a chain's confidences are to use the noise, and so depend on their own drafts
    penalises_drafts: bool = True  # whether the rule has drafters apply `penalties`
    _tally: Tally | None = field(default=None, init=False, repr=False)

    def penalties(self, drafts: int = PATH) -> np.ndarray:
        """Returns its table for `Kernels.penalise`, for rows that follow at most so many drafts."""
        kept, self._tally = self._tally, None  # so that after an interrupt it is counted anew, and nothing twice
        tally = kept or Tally(self.sampling, self.tokens[: self.prompt_tokens])
        table = tally.catch_up(self.tokens, drafts)
        self._tally = tally
        return table

    def slot(self, position: int) -> int:
        """Returns the cache slot of the token at this position."""
        return slot_at(self.pages, position)


@dataclass(frozen=True)
class Proposal:
    """The drafts for one request in one round."""

    tokens: list[int]
    confidences: list[float] | None = None  # each draft's chance, given that the earlier ones are accepted
    probabilities: Tensor | None = None  # [drafts, vocab], the drafts' distributions; None means one-hot
    parents: list[int] | None = None  # in a tree, the earlier draft that each follows, or -1 for the anchor

    @property
    def edges(self) -> list[int]:
        """Each draft's parent, in a chain too."""
        return [*range(-1, len(self.tokens) - 1)] if self.parents is None else self.parents

    def prefix(self, length: int) -> "Proposal":
        """Returns the first `length` drafts."""
        if length >= len(self.tokens):
            return self
        confidences = None if self.confidences is None else self.confidences[:length]
        probabilities = None if self.probabilities is None else self.probabilities[:length]
        return Proposal(self.tokens[:length], confidences, probabilities, self.parents and self.parents[:length])

    def subtree(self, nodes: Sequence[int]) -> "Proposal":
        """Returns these drafts, in this order, which must have parents first."""
        place, edges, chances = {node: at for at, node in enumerate([-1, *nodes], -1)}, self.edges, self.confidences
        parents = [place[edges[node]] for node in nodes]
        return Proposal([self.tokens[node] for node in nodes], chances and [chances[n] for n in nodes], None, parents)

    def path(self, tokens: Sequence[int]) -> list[int]:
        """Returns the drafts that spell the longest start of these tokens."""
        path = [-1]
        for node, (token, parent) in enumerate(zip(self.tokens, self.edges, strict=True)):
            if parent == path[-1] and len(path) <= len(tokens) and token == tokens[len(path) - 1]:
                path.append(node)
        return path[1:]


@dataclass(frozen=True)
class Feedback:
    """How one round went for one text."""

    text: Text  # which by now ends with the round's tokens
    proposal: Proposal  # the drafts that were verified, the rejected ones too
    accepted: list[int]  # the indices of those that were kept
    tokens: list[int]  # those drafts, and the target's token after them
    logits: Tensor  # [1 + drafts, vocab], after the anchor and after each draft, with any penalties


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
    branches = False  # whether `propose_tree` can do better than a chain, so that policy=auto asks for trees
    captures = False  # for the built-in drafters: whether their steps are graphs, captured before the first request

    @property
    def tree_scratch(self) -> int:
        """The slots from the anchor on that `propose_tree` writes to."""
        return self.scratch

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

    def cache_pools(self) -> Sequence[Tensor] | None:
        """Returns the tensors [slots, ...] that hold all it keeps of earlier rows, for server.cache_dir, or None."""
        return None if defines(self, "allocate") or defines(self, "observe") else []

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:  # noqa: B027
        """Takes committed rows: their taps [rows, taps * hidden], and the token that follows each row.

        A text's rows arrive in order, and all before its next `propose`. The taps last only until this returns.
        """

    def feedback(self, rounds: Sequence[Feedback]) -> None:  # noqa: B027
        """Sees each text's round once it is committed. The logits last only until this returns."""

    def learnt(self) -> object:
        """Returns a copy of all that it has learnt from requests. Without this and `forget`, the engine copies it."""
        return None

    def forget(self, learnt: Any) -> None:  # noqa: B027
        """Forgets all but what `learnt` once returned. That value may come again, so it must stay as it is."""

    @abstractmethod
    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        """Returns at most k drafts for each text."""

    def propose_tree(self, texts: Sequence[Text], k: int, nodes: int) -> list[Proposal]:
        """Returns at most `nodes` drafts for each text, with `parents`, the likeliest first, and at most k deep."""
        return self.propose(texts, k)


def defines(drafter: Drafter | None, method: str) -> bool:
    return drafter is not None and getattr(type(drafter), method) is not getattr(Drafter, method)


def depths_of(parents: Sequence[int]) -> list[int]:
    """Returns each draft's depth. The anchor's children have depth 1."""
    depths: list[int] = []
    for parent in parents:
        depths.append(1 if parent < 0 else depths[parent] + 1)
    return depths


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
