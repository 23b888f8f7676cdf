"""How many experts a verify pass activates, counted on generated text."""

from collections.abc import Sequence

import numpy as np
import torch

from spec.engine.request import Request
from target.models.target import Target
from target.state.pages import pages_for
from target.step.batch import Chunk

ANSWERS, WIDEST, CHUNK = 8, 16, 128


def routes_of(target: Target, request: Request) -> list[np.ndarray]:
    """Returns the expert ids [rows, top_k] of the rows that decoding ran, for each layer of experts."""
    tokens = request.tokens[:-1]
    pages = range(pages_for(len(tokens)))
    cache = target.allocate(len(pages))
    with target.routing() as chosen:
        for start in range(0, len(tokens), CHUNK):
            target.logits(Chunk(tokens[start : start + CHUNK], start, pages), cache)
    return [torch.cat(ids).cpu().numpy()[len(request.prompt_ids) :] for ids in chosen]


def distinct_in_windows(ids: np.ndarray, width: int) -> np.ndarray:
    """Returns the number of distinct ids in each run of `width` rows."""
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(ids, width, 0).reshape(len(ids) - width + 1, -1))
    return 1 + (np.diff(windows) != 0).sum(1)


def distinct_experts(target: Target, requests: Sequence[Request], block: int) -> dict[str, float]:
    """Returns a layer's mean distinct experts by verify width, over consecutive tokens of a few answers, untimed."""
    answers = requests[:: -(-len(requests) // ANSWERS)]
    routes = [ids for request in answers for ids in routes_of(target, request)]
    means = {}
    for width in range(1, max(WIDEST, 1 + block) + 1):
        if counts := [distinct_in_windows(ids, width) for ids in routes if len(ids) >= width]:
            means[str(width)] = float(np.concatenate(counts).mean())
    return means
