"""Log-probabilities of new tokens: the target's own, before penalties, temperature and filters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LOWEST = -9999.0  # for a token that has no chance, as JSON has no infinity


class Logprob(NamedTuple):
    token: int
    value: float
    top: list[tuple[int, float]]  # the likeliest tokens at that place, with theirs


def score(logits: np.ndarray, tokens: Sequence[int], count: int) -> list[Logprob]:
    """Row n of the logits gave token n. Each row is worked out alone, so that its bits do not depend on the block."""
    scores = []
    for row, token in zip(logits, tokens, strict=False):
        shifted = row - row.max()
        values = np.fmax(shifted - np.log(np.exp(shifted).sum()), LOWEST)
        best = np.argpartition(-values, min(count, len(values)) - 1)[:count].tolist() if count else []
        top = sorted(((id, float(values[id])) for id in best), key=lambda pair: (-pair[1], pair[0]))
        scores.append(Logprob(token, float(values[token]), top))
    return scores
