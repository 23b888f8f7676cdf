"""How a drafter that has logits draws its tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafter.base import Text
from target.kernels.ops import Kernels
from target.step.sampling import Stream


def noise_key(text: Text, position: int) -> int:
    """Returns the key of a draft's sampling noise.

    A drafter that shares the target's noise tends to pick its token, but rejection sampling needs independent noise.
    """
    sampling = text.sampling
    if sampling.greedy:
        return 0
    if text.fresh_noise:
        return sampling.key(Stream.ROUND, len(text.tokens) << 16 | position)
    return sampling.key(Stream.TARGET if text.shares_noise else Stream.DRAFT, len(text.tokens) + position)


def sampling_inputs(texts: Sequence[Text], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the filters [texts, 3] and noise keys [k, texts] that `Kernels.sample` takes."""
    keys = [[noise_key(text, position) for text in texts] for position in range(k)]
    return np.array([text.sampling.filters for text in texts], np.float32), np.array(keys, np.int64)


def drawn_from(
    kernels: Kernels, logits: Sequence[Tensor], line: int, text: Text, vocab: int, ids: Tensor | None = None
) -> Tensor | None:
    """Returns a text's `Proposal.probabilities`, from row `line` of each position's logits, whose columns are `ids`."""
    if not text.needs_probabilities:
        return None
    filters = kernels.put(torch.tensor([text.sampling.filters], dtype=torch.float32))
    q = kernels.zeros(len(logits), vocab)
    columns = slice(logits[0].shape[1]) if ids is None else plain(ids)
    for row, position in zip(plain(q), logits, strict=True):
        row[columns] = plain(kernels.distribution(position[line : line + 1], filters)[0])
    return q


def plain(tensor: Tensor) -> Any:
    """Returns a CPU tensor as an array, as torch's threads would compete with the kernels'. Others stay tensors."""
    return tensor.numpy() if tensor.is_cpu else tensor


def rows_of(tensor: Tensor, rows: list[int]) -> Tensor:
    """Copies rows, on the CPU in NumPy, as torch's threads would compete with the kernels'."""
    return torch.from_numpy(tensor.numpy()[rows]) if tensor.is_cpu else tensor[rows]
