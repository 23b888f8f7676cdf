"""A loss that points some attention heads at the text that an answer copies.

Answers repeat their prompts and themselves, but a small drafter takes very long to find out unaided where to look.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from drafter.train.examples import Blocks

LEAST_MATCH = 3  # tokens that end in the label, and also end at its source
LONGEST_MATCH = 8  # sources that match this far are all as good
FLOOR = 1e-6  # under the attention that a source gets


def sources_of(blocks: Blocks, k: int) -> Tensor:
    """Returns [blocks, k, context]: where the longest earlier copies of the text up to each draft's label end."""
    tokens, rows = blocks.tokens, len(blocks.taps)
    first = max(int(blocks.anchors.min()) + 1 - LONGEST_MATCH, 0)
    same = tokens[first:, None] == tokens[:rows]
    length, running = same.to(torch.uint8), same
    for _ in range(LONGEST_MATCH - 1):
        running = same & F.pad(running, (1, -1, 1, -1))
        length = length + running
    labels = (blocks.anchors[:, None] + torch.arange(1, k + 1)).clamp(max=len(tokens) - 1)
    length = length[labels - first] * (torch.arange(rows) < blocks.anchors[:, None, None])
    # The whole run from the anchor on must match, or the drafts before this one could not have led to it.
    least = (torch.arange(k) + LEAST_MATCH).clamp(max=LONGEST_MATCH)[:, None]
    return (length >= least) & (length == length.amax(-1, keepdim=True))


def copying_loss(weights: Sequence[Tensor], sources: Sequence[Tensor]) -> Tensor:
    """Returns [blocks, k], which is zero for a label with no source. Both arguments are [blocks, k, context]."""
    found = torch.cat([own.any(-1) for own in sources])
    mass = torch.cat([(own * wanted).sum(-1) for own, wanted in zip(weights, sources, strict=True)]).float()
    return -(mass + FLOOR).log() * (found & (mass > 0))
