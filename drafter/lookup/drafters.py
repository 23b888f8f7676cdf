"""Lookup as a drafter, alone or beside another.

Beside another drafter, a match of under 8 tokens is only one more branch of a tree. From 8 it replaces a chain, and
from 16 the other drafter does not run. A match of 2 is enough for lookup alone, or in a pause. One of 8 rests the
drafter if that takes 0.3 of a plain step, as a small model does, and such a drafter also waits a few rounds for a
broken copy to go on.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor

from drafter.base import Drafter, Proposal, Text, chosen_block
from drafter.cached import CachedDrafter, attach
from drafter.lookup.copier import COPYING, Copier
from drafter.spec import DrafterSpec
from drafter.tree import with_branch
from target.models.target import Target
from target.state.store import Store
from target.step.batch import Chunk

log = logging.getLogger(__name__)

USUAL_BLOCK = 7
EVEN_ODDS = 3.0  # a match of n tokens goes on with a chance of about n / (n + this)
BRANCH_ODDS = 8.0  # the same, where a drafter has its own chances to add
LONG_MATCH = 8  # the match length from which `Mix` takes a chain from lookup alone; a tree needs COPYING


class Ngram(Drafter):
    """Lookup, which needs no weights: it drafts what followed an earlier occurrence of the text's ending."""

    name, confident = "n-gram", True

    def __init__(self, block: int = USUAL_BLOCK) -> None:
        self.block = block
        self.copiers: WeakKeyDictionary[Text, Copier] = WeakKeyDictionary()

    def _copier(self, text: Text) -> Copier:
        return self.copiers.get(text) or self.copiers.setdefault(text, Copier(text))

    def matched(self, text: Text) -> int:
        return self._copier(text).catch_up()

    def continuation(self, text: Text, k: int, even: float = EVEN_ODDS) -> Proposal:
        tokens, matched = self._copier(text).ahead(k), self.matched(text)
        return Proposal(tokens, [length / (length + even) for length in range(matched, matched + len(tokens))])

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        return [self.continuation(text, k) for text in texts]


class Mix(CachedDrafter):
    """A drafter that uses lookup where it has a long match, and another elsewhere. A tree has a short match too.

    Lookup goes on alone past the other's context.
    """

    def __init__(self, other: Drafter) -> None:
        self.other, self.lookup, self.name = other, Ngram(), f"n-gram + {other.name}"
        self.block, self.taps, self.scratch = other.block, other.taps, other.scratch
        self.lookahead, self.on_device, self.confident = other.lookahead, other.on_device, other.confident
        self.captures, self.branches = other.captures, other.branches

    @property
    def tree_scratch(self) -> int:
        return self.other.tree_scratch

    def attach(self, store: Store) -> None:
        attach(self.other, store)

    def cache_pools(self) -> Sequence[Tensor] | None:
        return self.other.cache_pools()

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:
        self.other.observe(chunks, taps, next_tokens)

    def _others(self, texts: Sequence[Text], long: int) -> list[Text]:
        last = self.other.context - self.scratch
        return [text for text in texts if len(text.tokens) - 1 <= last and self.lookup.matched(text) < long]

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        rest = self._others(texts, LONG_MATCH)
        drafted = dict(zip(rest, self.other.propose(rest, k), strict=True)) if rest else {}
        return [drafted.get(text) or self.lookup.continuation(text, k) for text in texts]

    def propose_tree(self, texts: Sequence[Text], k: int, nodes: int) -> list[Proposal]:
        rest = self._others(texts, COPYING)
        trees = {
            text: with_branch(tree, self.lookup.continuation(text, k, BRANCH_ODDS), text, nodes)
            for text, tree in zip(rest, self.other.propose_tree(rest, k, nodes) if rest else (), strict=True)
        }
        return [trees.get(text) or self.lookup.continuation(text, min(k, nodes)) for text in texts]


def lookup_in(drafter: Drafter | None) -> Ngram | None:
    return drafter.lookup if isinstance(drafter, Mix) else drafter if isinstance(drafter, Ngram) else None


def mixed(drafter: Drafter) -> Mix | None:
    """Returns the drafter with lookup, or None if it is lookup alone."""
    return None if isinstance(drafter, Ngram) else drafter if isinstance(drafter, Mix) else Mix(drafter)


@dataclass(frozen=True)
class NgramSpec(DrafterSpec):
    """The spec of the lookup drafter, which has no files."""

    @classmethod
    def of(cls, k: int | None) -> "NgramSpec":
        return cls(
            label="lookup in the text so far", block=chosen_block(k, USUAL_BLOCK), confident=True, branches=False
        )

    def load(self, target: Target) -> Ngram:
        log.info("Drafter: %s, for %d drafts", self.label, self.block)
        return Ngram(self.block)
