"""Drafts by lookup: what followed the text's ending the last time that it appeared."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from drafter.base import Drafter, Proposal, Text, chosen_block
from drafter.cached import CachedDrafter, attach
from drafter.spec import DrafterSpec
from drafter.tree import with_branch
from target.models.target import Target
from target.state.store import Store
from target.step.batch import Chunk

log = logging.getLogger(__name__)

USUAL_BLOCK = 7
SIZES = (16, 8, 4, 3, 2, 1)  # lengths of the endings that are indexed
LONGEST_MATCH = 32  # longer matches count as this long
EVEN_ODDS = 3.0  # a match of n tokens goes on with a chance of about n / (n + this)
BRANCH_ODDS = 8.0  # the same, where a drafter has its own chances to add
LONG_MATCH = 8  # the match length from which `Mix` takes a chain from lookup alone
COPYING = 16  # and a tree too


class Match(NamedTuple):
    """An earlier occurrence of a text's ending."""

    length: int
    stop: int  # the position after its last token


class Index:
    """Where each ending last appeared in one growing text."""

    def __init__(self) -> None:
        self.stops: dict[int, int] = {}  # by the ending's hash; a collision only spoils a guess
        self.done = 0

    def find(self, tokens: list[int]) -> Match:
        for stop in range(self.done + 1, len(tokens)):
            for size in SIZES:
                if size <= stop:
                    self.stops[hash(tuple(tokens[stop - size : stop]))] = stop
        self.done = len(tokens) - 1
        for size in SIZES:
            if stop := self.stops.get(hash(tuple(tokens[-size:])), 0):
                while size < min(stop, LONGEST_MATCH) and tokens[stop - size - 1] == tokens[-size - 1]:
                    size += 1
                return Match(min(size, stop), stop)
        return Match(0, 0)


class Ngram(Drafter):
    """Prompt lookup, which needs no weights: it drafts what followed the last occurrence of the text's ending."""

    name, confident = "n-gram", True

    def __init__(self, block: int = USUAL_BLOCK) -> None:
        self.block = block
        self.indexes: WeakKeyDictionary[Text, Index] = WeakKeyDictionary()

    def find(self, text: Text) -> Match:
        return (self.indexes.get(text) or self.indexes.setdefault(text, Index())).find(text.tokens)

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        return [continuation(text, self.find(text), k) for text in texts]


def continuation(text: Text, match: Match, k: int, even: float = EVEN_ODDS) -> Proposal:
    """Returns the k tokens after a match. If they run into the text's end they repeat, as a loop in the text would."""
    if not match.length:
        return Proposal([], [])
    following = text.tokens[match.stop : match.stop + k]
    lengths = range(match.length, match.length + k)
    return Proposal((following * k)[:k], [length / (length + even) for length in lengths])


class Mix(CachedDrafter):
    """A drafter that uses lookup where it has a long match, and another elsewhere. A tree has a short match too."""

    def __init__(self, other: Drafter) -> None:
        self.other, self.lookup, self.name = other, Ngram(), f"n-gram + {other.name}"
        self.block, self.taps, self.scratch, self.context = other.block, other.taps, other.scratch, other.context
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

    def copies(self, text: Text) -> bool:
        return self.lookup.find(text).length >= COPYING

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        matches = {text: self.lookup.find(text) for text in texts}
        rest = [text for text in texts if matches[text].length < LONG_MATCH]
        drafted = dict(zip(rest, self.other.propose(rest, k), strict=True)) if rest else {}
        return [drafted.get(text) or continuation(text, matches[text], k) for text in texts]

    def propose_tree(self, texts: Sequence[Text], k: int, nodes: int) -> list[Proposal]:
        matches = {text: self.lookup.find(text) for text in texts}
        rest = [text for text in texts if matches[text].length < COPYING]
        trees = {
            text: with_branch(tree, continuation(text, matches[text], k, BRANCH_ODDS), text, nodes)
            for text, tree in zip(rest, self.other.propose_tree(rest, k, nodes) if rest else (), strict=True)
        }
        return [trees.get(text) or continuation(text, matches[text], min(k, nodes)) for text in texts]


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
