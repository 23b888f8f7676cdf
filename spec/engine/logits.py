"""The work on logits that only some requests ask for: penalties and log-probabilities."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from drafter.draws import plain
from spec.engine.request import Logprob, Request
from spec.engine.step import StepPlan, accept
from target.kernels.reference import Kernels

LOWEST = -9999.0  # the log-probability of a token that has no chance, as JSON has no infinity


def decide(
    plan: StepPlan, logits: Tensor | None, sampled: Tensor | None, ops: Kernels
) -> tuple[list[list[int]], list[list[Logprob]]]:
    """Applies penalties and then the rules. Returns each entry's new tokens, and their log-probabilities if asked.

    Penalties stay out of the captured step, whose shapes would otherwise follow the text, so they sample again.
    """
    sampling = [entry for entry in plan.entries if entry.chunk.logits]
    unpenalised = {}
    if logits is not None:
        for entry in sampling:
            if entry.sampling.logprobs is not None:
                unpenalised[entry.request] = logits[entry.logit_rows].cpu().numpy().copy()
        if penalised := [entry for entry in sampling if entry.sampling.penalised]:
            for entry in penalised:
                penalise(logits[entry.logit_rows], entry.request, entry.draft, ops)
            sampled = ops.sample(logits, *(ops.put(torch.from_numpy(array)) for array in plan.sampling_inputs))
    outcomes = accept(plan, logits, sampled, ops)
    scores = [
        score(unpenalised[entry.request], tokens, entry.sampling.logprobs or 0) if entry.request in unpenalised else []
        for entry, tokens in zip(plan.entries, outcomes, strict=True)
    ]
    return outcomes, scores


def penalise(logits: Tensor, request: Request, draft: Sequence[int], kernels: Kernels) -> None:
    """Lowers, in place, the logits of tokens that the text holds. Each row also counts the drafts before it."""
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


def score(logits: np.ndarray, tokens: Sequence[int], count: int) -> list[Logprob]:
    """Scores token n by row n of the logits. Each row is computed alone, so the result is batch-invariant."""
    scores = []
    for row, token in zip(logits, tokens, strict=False):
        shifted = row - row.max()
        values = np.fmax(shifted - np.log(np.exp(shifted).sum()), LOWEST)
        best = np.argpartition(-values, min(count, len(values)) - 1)[:count].tolist() if count else []
        top = sorted(((id, float(values[id])) for id in best), key=lambda pair: (-pair[1], pair[0]))
        scores.append(Logprob(token, float(values[token]), top))
    return scores
