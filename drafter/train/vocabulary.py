"""The draft vocabulary, and the part of it that a step scores."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drafter.train.examples import Example

ANSWER_WEIGHT = 5  # how many of a prompt's tokens one of an answer's counts for
COMMON_SHARE = 0.7  # the share of `train.scored` that goes to the commonest tokens


class Scored(NamedTuple):
    """The part of the draft vocabulary that a step scores."""

    columns: Tensor | slice = slice(None)
    offsets: Tensor | None = None  # for each logit, the log of how many tokens it stands for


def counts_in(examples: Sequence[Example], vocab: int) -> Tensor:
    counts = torch.zeros(vocab, dtype=torch.long)
    for tokens, prompt, *_ in examples:
        counts.index_add_(0, tokens, torch.where(torch.arange(len(tokens)) < prompt, 1, ANSWER_WEIGHT))
    return counts


def by_count(examples: Sequence[Example], vocab: int) -> Tensor:
    """Returns every token, the commonest first. Ties keep their order, which in most tokenizers follows frequency."""
    return counts_in(examples, vocab).argsort(descending=True, stable=True)


class Vocabulary:
    """The tokens that a drafter can draft."""

    def __init__(self, ids: Tensor, ranked: Tensor) -> None:
        """`ids` are in rising order, and `ranked` is all of the target's tokens, the commonest first."""
        self.ids = ids
        self.index_of = torch.full_like(ranked, -1).index_copy(0, ids, torch.arange(len(ids)))
        self.by_count = (columns := self.index_of[ranked])[columns >= 0]

    def choose(self, examples: Sequence[Example], wanted: int, rng: random.Random) -> Scored:
        """Chooses the tokens to score: the commonest, those of these examples, and a sample for the rest."""
        size = len(self.ids)
        if not 0 < wanted < size:
            return Scored()
        seen = self.index_of[torch.cat([example.tokens for example in examples])]
        common = int(COMMON_SHARE * wanted)
        sure = torch.cat([self.by_count[:common], seen[seen >= 0]]).unique()
        rest = torch.ones(size, dtype=torch.bool).index_fill(0, sure, False).nonzero()[:, 0].tolist()
        drawn = rng.sample(rest, min(len(rest), wanted - common))
        offsets = [0.0] * len(sure) + [math.log(len(rest) / len(drawn)) for _ in drawn]
        return Scored(torch.tensor(sure.tolist() + drawn), torch.tensor(offsets))

    def columns_of(self, tokens: Tensor, scored: Scored) -> Tensor:
        """Returns each token's place among the scored ones, or -1."""
        ids = self.ids[scored.columns]
        return torch.full_like(self.index_of, -1).index_copy(0, ids, torch.arange(len(ids)))[tokens]
