"""Finished texts, indexed by their endings, so that a search takes the same time however many there are."""

import random
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

SIZES = 16, 8, 4, 3, 2, 1  # the lengths of the endings that are indexed
LONGEST_MATCH = 64  # a longer one is found as this long
WEIGHTS = random.Random(0).sample(range(1 << 36), max(SIZES))  # of a key's tokens, from the last back
SPARSENESS = 2  # slots for each key


class Match(NamedTuple):
    """An earlier occurrence of a text's ending."""

    length: int
    source: Sequence[int] = ()
    stop: int = 0  # the position after its last token


def keys_of(tokens: Sequence[int], stop: int) -> list[int]:
    """Returns the keys of the endings at `stop`, the longest first. A collision only spoils a guess."""
    ending = reversed(tokens[max(stop - len(WEIGHTS), 0) : stop])
    sums = [*accumulate(map(mul, ending, WEIGHTS))]
    return [sums[size - 1] + size for size in SIZES if size <= len(sums)]


def match_at(source: Sequence[int], stop: int, tokens: Sequence[int], end: int, most: int = LONGEST_MATCH) -> Match:
    """Returns how far back the source before `stop` agrees with the tokens before `end`."""
    length, most = 0, min(most, stop, end)
    while length < most and source[stop - length - 1] == tokens[end - length - 1]:
        length += 1
    return Match(length, source, stop)


class Archive:
    """Holds the latest texts, of `room` tokens in all. A text is found only under the salt that it came with.

    Endings shorter than `least` are not indexed. With `shared`, every salt finds every text.
    """

    def __init__(self, room: int, least: int = 1, shared: bool = False) -> None:
        self.room, self.least, self.shared = room, least, shared
        self.skipped = sum(size < least for size in SIZES)
        self.table = np.zeros(SPARSENESS * (len(SIZES) - self.skipped) * room + 1, np.int64)  # positions, by key
        self.texts: list[tuple[int, str | None, Sequence[int]]] = []  # each with its start among all ever added
        self.end = 0

    def _offset(self, salt: str | None) -> int:
        """Two salts put one ending in unrelated slots, or each would see the other replace it."""
        return hash(salt) % len(self.table) if salt else 0

    def add(self, tokens: Sequence[int], salt: str | None = None) -> None:
        if len(kept := array("i", tokens[max(len(tokens) - self.room, 0) :])) <= self.least:
            return
        start, self.end = self.end, self.end + len(kept)
        self.texts.append((start, salt, kept))
        del self.texts[: bisect_right(self.texts, self.end - self.room - 1, key=start_of)]
        values = np.array(kept, np.int64)[:-1]  # nothing follows the last
        sums, stops = np.zeros_like(values), np.arange(start + 1, self.end)
        for back, weight in enumerate(WEIGHTS[: len(values)]):
            sums[back:] += values[: len(values) - back] * weight
            if (size := back + 1) in SIZES and size >= self.least:
                np.maximum.at(self.table, (sums[back:] + size + self._offset(salt)) % len(self.table), stops[back:])

    def find(self, tokens: Sequence[int], end: int, keys: list[int], salt: str | None) -> Match:
        """Returns the latest occurrence of the longest indexed ending of tokens[:end], whose keys are given."""
        salt = None if self.shared else salt
        table, offset = self.table.data, self._offset(salt)
        for size, key in zip(SIZES[len(SIZES) - len(keys) : len(SIZES) - self.skipped], keys, strict=False):
            if (stop := table[(key + offset) % len(table)]) and self.texts and stop > self.texts[0][0]:
                start, owner, source = self.texts[bisect_right(self.texts, stop, key=start_of) - 1]
                if owner == salt and (match := match_at(source, stop - start, tokens, end)).length >= size:
                    return match
        return Match(0)


def start_of(text: tuple[int, object, object]) -> int:
    return text[0]
