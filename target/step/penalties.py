"""A request's bias, penalties and min_p, as a table for `Kernels.penalise`. The target and its drafter share it.

A table is float32 [FIELDS, size]. Three rows list the tokens that are biased or in the text, and two say what each
level costs. A token's level is 0 outside the text, and otherwise 1 more than the times that it was generated. The last
row starts with min_p's gap: the least that a logit may be, less the largest. Tables and paths hold a column of the
logits as its number from 1, so that 0 is padding.
"""

import math
from collections.abc import Sequence

import numpy as np

from target.step.batch import MOST_NODES
from target.step.sampling import Sampling

NUMBER, LEVEL, BIAS, FACTOR, OFFSET, GAP = range(FIELDS := 6)
LEAST_SIZE, GROWTH = 512, 4  # a step is recorded for each size of table, so there are few
PATH = MOST_NODES  # the width of a row of paths, or a multiple of it


def blank_tables(*shape: int) -> np.ndarray:
    """Returns tables [..., FIELDS, size] that change nothing, from a shape that ends in the size."""
    tables = np.zeros((*shape[:-1], FIELDS, shape[-1]), np.float32)
    tables[..., FACTOR, :], tables[..., GAP, :1] = 1, -np.inf
    return tables


class Tally:
    """Keeps one text's table up to date as the text grows."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.sampling, self.done, self.highest = sampling, len(prompt), 1
        held = dict.fromkeys(prompt if sampling.penalised else (), 1)
        levels = {token: 0 for token, _ in sampling.logit_bias} | held
        self.places = {token: place for place, token in enumerate(levels)}
        self.table = blank_tables(0)
        self._reserve(len(levels))
        self.table[NUMBER, : len(levels)] = [token + 1 for token in levels]
        self.table[LEVEL, : len(levels)] = [*levels.values()]
        self.table[BIAS, : len(sampling.logit_bias)] = [bias for _, bias in sampling.logit_bias]

    def catch_up(self, tokens: Sequence[int], drafts: int) -> np.ndarray:
        """Returns the table for the whole text, with the levels that so many more tokens could reach."""
        for token in tokens[self.done :] if self.sampling.penalised else ():
            place = self.places.setdefault(token, len(self.places))
            self._reserve(place + 1)
            level = max(int(self.table[LEVEL, place]), 1) + 1
            self.table[NUMBER, place], self.table[LEVEL, place] = token + 1, level
            self.highest = max(self.highest, level)
        self.done = len(tokens)
        self._reserve(self.highest + drafts + 1)
        return self.table

    def _reserve(self, count: int) -> None:
        size, sampling = max(before := self.table.shape[1], LEAST_SIZE), self.sampling
        while size < count:
            size *= GROWTH
        if size > before:
            table, times = blank_tables(size), np.arange(size - 1, dtype=np.float32)
            table[:FACTOR, :before] = self.table[:FACTOR]
            table[FACTOR, 1:] = sampling.repetition_penalty
            table[OFFSET, 1:] = sampling.frequency_penalty * times + sampling.presence_penalty * (times > 0)
            if sampling.uses_min_p:
                table[GAP, 0] = sampling.filters[0] * math.log(sampling.min_p)
            self.table = table


def paths_of(drafts: Sequence[int], parents: Sequence[int]) -> np.ndarray:
    """Returns the drafts that the anchor's row and each draft's have read, the latest first."""
    paths = np.zeros((1 + len(drafts), PATH * (1 + len(drafts) // PATH)), np.float32)
    for row, (token, parent) in enumerate(zip(drafts, parents, strict=True), 1):
        paths[row, 0], paths[row, 1:] = token + 1, paths[parent + 1, :-1]
    return paths
