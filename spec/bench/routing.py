"""How many experts a verify pass wakes, counted on generated text."""

from collections.abc import Sequence

import numpy as np
import torch

from spec.engine.pages import pages_for
from spec.engine.request import Request
from target.batch import Chunk
from target.models.target import Target

ANSWERS, WIDEST, CHUNK = 8, 16, 128


def routes_of(target: Target, request: Request) -> list[np.ndarray]:
    """For each layer of experts, the ids [rows, top_k] of the rows that decoding ran."""
    tokens = request.tokens[:-1]
    pages = range(pages_for(len(tokens)))
    cache = target.allocate(len(pages))
    with target.routing() as chosen:
        for start in range(0, len(tokens), CHUNK):
            target.logits(Chunk(tokens[start : start + CHUNK], start, pages), cache)
    return [torch.cat(ids).cpu().numpy()[len(request.prompt_ids) :] for ids in chosen]


def distinct_in_windows(ids: np.ndarray, width: int) -> np.ndarray:
    """For every run of `width` rows, how many different ids it holds."""
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(ids, width, 0).reshape(len(ids) - width + 1, -1))
    return 1 + (np.diff(windows) != 0).sum(1)


def distinct_experts(target: Target, requests: Sequence[Request], block: int) -> dict[str, float]:
    """The mean for a layer, by verify width, over consecutive tokens of a few answers. This is not timed."""
    answers = requests[:: -(-len(requests) // ANSWERS)]
    routes = [ids for request in answers for ids in routes_of(target, request)]
    means = {}
    for width in range(1, max(WIDEST, 1 + block) + 1):
        if counts := [distinct_in_windows(ids, width) for ids in routes if len(ids) >= width]:
            means[str(width)] = float(np.concatenate(counts).mean())
    return means
