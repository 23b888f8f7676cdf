"""Lowers the logits of tokens that the text already holds."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from drafter.draws import plain
from spec.request import Request
from target.kernels.reference import Kernels


def penalise(logits: Tensor, request: Request, draft: Sequence[int], kernels: Kernels) -> None:
    """In place. The first row follows the request's text, and each later one a draft more."""
    sampling, tally = request.sampling, request.tally()
    fresh = [token for token in dict.fromkeys(draft) if token not in tally]
    ids = np.fromiter(chain(tally, fresh), np.int64, len(tally) + len(fresh))
    counts = np.zeros((1 + len(draft), len(ids)), np.float32)
    counts[0, : len(tally)] = np.fromiter(tally.values(), np.float32, len(tally))
    counts[1:] = ids == np.array(draft, np.int64)[:, None]
    counts = counts.cumsum(0)
    repeated = counts > 0
    repeated[:, : len(tally)] = True
    factors = np.where(repeated, sampling.repetition_penalty, 1)
    offsets = sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    arrays = ids, factors.astype(np.float32), offsets.astype(np.float32)
    places, factor, offset = (plain(kernels.put(torch.from_numpy(array))) for array in arrays)
    rows = plain(logits)[: len(counts)]
    values = rows[:, places]
    rows[:, places] = values.clip(min=0) / factor + values.clip(max=0) * factor - offset
