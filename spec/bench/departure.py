"""How far a lossy rule's text departs from the baseline's. docs/experiments.md defines the figures."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from spec.engine.logits import score
from spec.engine.request import Request
from target.models.target import Target
from target.state.pages import pages_for
from target.step.batch import CPU_CHUNK, Chunk

SCORED_PAIRS = 16


def departure(target: Target, pairs: Sequence[tuple[Request, Request]]) -> dict[str, Any]:
    """Returns the figures for pairs of the baseline's answer and the lossy one. The target rescores some, untimed."""
    common = [common_prefix(plain.token_ids, lossy.token_ids) for plain, lossy in pairs]
    changed = [at for at, (plain, lossy) in zip(common, pairs, strict=True) if plain.token_ids != lossy.token_ids]
    scored = pairs[:: -(-len(pairs) // SCORED_PAIRS)]
    plain, lossy = ([value for pair in scored for value in logprobs_of(target, pair[arm])] for arm in (0, 1))
    return {
        "changed_share": len(changed) / len(pairs),
        "first_difference": fmean(changed) if changed else None,
        "baseline_perplexity": float(np.exp(-fmean(plain))),
        "spec_perplexity": float(np.exp(-fmean(lossy))),
    }


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def logprobs_of(target: Target, request: Request) -> list[float]:
    """Returns the target's log-probability of each new token."""
    tokens, first, values = request.tokens[:-1], len(request.prompt_ids) - 1, []
    pages = range(pages_for(len(tokens)))
    cache = target.allocate(len(pages))
    for start in range(0, len(tokens), CPU_CHUNK):
        stop = min(start + CPU_CHUNK, len(tokens))
        following = request.tokens[max(start, first) + 1 : stop + 1]
        if (logits := target.logits(Chunk(tokens[start:stop], start, pages, len(following)), cache)) is not None:
            values += [logprob.value for logprob in score(logits.cpu().numpy(), following, 0)]
    return values
