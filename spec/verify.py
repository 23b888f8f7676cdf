"""The two acceptance rules. Each returns the accepted drafts followed by the target's own token."""

import numpy as np
import torch
from torch import Tensor

from target.kernels.reference import Kernels
from target.sampling import Sampling, Stream, uniform

NO_RESIDUAL = 1e-8


def match(draft: list[int], samples: list[int]) -> list[int]:
    """Only the target's own samples are ever emitted, so the drafter cannot change the text."""
    accepted = 0
    while accepted < len(draft) and draft[accepted] == samples[accepted]:
        accepted += 1
    return samples[: accepted + 1]


def ratio(
    draft: list[int],
    samples: list[int],
    logits: Tensor,
    q: Tensor | None,
    sampling: Sampling,
    position: int,
    kernels: Kernels,
) -> list[int]:
    """The paper's test, which keeps the distribution. `position` is the first draft's; q of None means one-hot."""
    filters = torch.tensor([sampling.filters], dtype=torch.float32)
    for k, token in enumerate(draft):  # in NumPy, because torch's threads would compete with the kernels'
        p = kernels.distribution(logits[k : k + 1], filters)[0].numpy()
        drawn_from = np.eye(1, len(p), token, p.dtype)[0] if q is None else q[k].numpy()
        coin = uniform(np.array([sampling.key(Stream.COIN, position + k)]), np.zeros(1))[0]
        if coin * drawn_from[token] < p[token]:
            continue
        residual = np.maximum(p - drawn_from, 0)
        with np.errstate(divide="ignore"):
            scores = torch.from_numpy(np.log(residual if residual.sum() > NO_RESIDUAL else p))
        key = torch.tensor([sampling.key(Stream.CORRECTION, position + k)])
        return [*draft[:k], int(kernels.sample(scores[None], torch.tensor([[1.0, 0, 1]]), key))]
    return [*draft, samples[len(draft)]]
