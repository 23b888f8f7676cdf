"""The two acceptance rules. `ratio` replaces the target's samples, and `match` then cuts the block for both."""

import numpy as np
import torch
from torch import Tensor

from target.kernels.reference import Kernels
from target.sampling import Sampling, Stream, uniform

UNFILTERED = 1, 0, 1


def match(draft: list[int], samples: list[int]) -> list[int]:
    """Only the target's own samples are ever emitted, so the drafter cannot change the text."""
    accepted = 0
    while accepted < len(draft) and draft[accepted] == samples[accepted]:
        accepted += 1
    return samples[: accepted + 1]


def ratio(
    draft: list[int], logits: Tensor, q: Tensor | None, sampling: Sampling, position: int, kernels: Kernels
) -> Tensor:
    """The paper's test, which keeps the distribution: each draft that passes it, and a correction for each that fails.

    It all stays on the device. `position` is the first draft's, and a q of None means one-hot.
    """
    count, places = len(draft), range(position, position + len(draft))
    coins = uniform(np.array([sampling.key(Stream.COIN, place) for place in places]), np.zeros(1))
    keys = [sampling.key(Stream.CORRECTION, place) for place in places]
    floats = [np.array(value, np.float32) for value in (coins, [sampling.filters] * count, [UNFILTERED] * count)]
    inputs = (kernels.put(torch.from_numpy(array)) for array in (*floats, np.array(draft), np.array(keys)))
    chances, filters, unfiltered, tokens, noise = inputs
    p, q = (
        kernels.distribution(logits[:count], filters),
        None if q is None else kernels.put(q[:count].float().contiguous()),
    )
    return kernels.sample(kernels.residual(p, q, tokens, chances), unfiltered, noise)
