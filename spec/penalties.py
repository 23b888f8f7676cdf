"""Lowers the logits of tokens that the text already holds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from drafter.draws import plain
from spec.request import Request
from target.kernels.reference import Kernels


def penalise(logits: Tensor, request: Request, draft: Sequence[int], kernels: Kernels) -> None:
    """In place. The first row follows the request's text, and each later one a draft more."""
    sampling, prompt = request.sampling, len(request.prompt_ids)
    ids, columns = np.unique([*request.tokens, *draft], return_inverse=True)
    counts = np.zeros((1 + len(draft), len(ids)), np.float32)
    counts[0] = np.bincount(columns[prompt : len(request.tokens)], minlength=len(ids))
    counts[np.arange(1, len(counts)), columns[len(request.tokens) :]] = 1
    counts = counts.cumsum(0)
    repeated = counts > 0
    repeated[:, columns[:prompt]] = True
    factors = np.where(repeated, sampling.repetition_penalty, 1)
    offsets = sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    arrays = ids, factors.astype(np.float32), offsets.astype(np.float32)
    places, factor, offset = (plain(kernels.put(torch.from_numpy(array))) for array in arrays)
    rows = plain(logits)[: len(counts)]
    values = rows[:, places]
    rows[:, places] = values.clip(min=0) / factor + values.clip(max=0) * factor - offset
