"""The training pass over many blocks of many sequences, and its losses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafter.dspark.config import AttentionMask
from drafter.dspark.heads import Chain, Link
from drafter.dspark.model import Backbone

DECAY = 4.0  # draft k weighs exp(-(k - 1) / DECAY)


class Blocks(NamedTuple):
    """The blocks sampled from one sequence."""

    taps: Tensor  # [context, taps * hidden]
    anchors: Tensor  # [blocks], positions


def labels_of(tokens: Tensor, mask: Tensor, anchors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each draft's position [blocks, k], and whether it carries loss: no label up to it is masked or absent."""
    positions = anchors[:, None] + torch.arange(1, k + 1)
    inside = positions.clamp(max=len(tokens) - 1)
    return inside, ((positions < len(tokens)) & mask[inside]).cumprod(1).bool()


def attend_sequence(
    mask: AttentionMask, anchors: Tensor, q: Tensor, block: Sequence[Tensor], context: Sequence[Tensor]
) -> Tensor:
    """Attends for all blocks of a sequence. q and the block's keys and values are [blocks, slots, heads, dim]."""
    slots, rows = q.shape[1], len(context[0])
    q = (q * q.shape[-1] ** -0.5).unflatten(2, (context[0].shape[1], -1))
    ranges = torch.tensor(
        [[mask.attention_range(anchor, slot, slots) for slot in range(slots)] for anchor in anchors.tolist()]
    )
    behind, ahead = torch.arange(rows), anchors[:, None, None] + torch.arange(slots)
    start, stop = ranges[..., :1], ranges[..., 1:]
    seen = torch.cat([(behind >= start) & (behind < anchors[:, None, None]), (ahead >= start) & (ahead < stop)], -1)
    scores = [torch.einsum("bskgd,pkd->kgbsp", q, context[0]), torch.einsum("bskgd,btkd->kgbst", q, block[0])]
    far, near = (torch.cat(scores, -1) + torch.where(seen, 0.0, -torch.inf)).softmax(-1).split([rows, slots], -1)
    out = torch.einsum("kgbsp,pkd->bskgd", far, context[1]) + torch.einsum("kgbst,btkd->bskgd", near, block[1])
    return out.flatten(2, 3).flatten(0, 1)


def teacher_force(
    backbone: Backbone, chain: Chain, embedding: Tensor, sequences: list[Blocks], tokens: Tensor
) -> list[Link]:
    """Runs all blocks with the true previous tokens. `tokens` is [blocks, 1 + k]: the anchor, then the labels."""
    config, k = backbone.config, tokens.shape[1] - 1
    slots, counts, rows = config.slots_for(k), [len(s.anchors) for s in sequences], [len(s.taps) for s in sequences]
    contexts = backbone.context(torch.cat([s.taps for s in sequences]), torch.cat([torch.arange(n) for n in rows]))

    def attend(layer: int, *qkv: Tensor) -> Tensor:
        parts = [part.unflatten(0, (-1, slots)).split(counts) for part in qkv] + [
            c.split(rows) for c in contexts[layer]
        ]
        return torch.cat(
            [
                attend_sequence(config.masks[layer], sequence.anchors, q, (k, v), context)
                for sequence, q, k, v, *context in zip(sequences, *parts, strict=True)
            ]
        )

    inputs = F.pad(tokens[:, :1], (0, slots - 1), value=config.mask_token)
    positions = torch.cat([s.anchors for s in sequences])[:, None] + torch.arange(slots)
    hidden = backbone.block(
        backbone.kernels.take(embedding, inputs.flatten()), positions.flatten(), attend, inputs.shape[-1]
    )
    return chain(hidden.unflatten(0, (-1, slots)), tokens[:, 0], k, lambda position, _: tokens[:, position + 1])


def paper_terms(link: Link, p: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Returns the DSpark paper's loss terms. Confidence learns the chance of acceptance under rejection sampling."""
    log_q = link.logits.log_softmax(-1)
    ce, l1 = F.nll_loss(log_q, labels, reduction="none", ignore_index=-1), (log_q.exp() - p).abs().sum(-1)
    bce = confidence_loss(link, 1 - l1.detach() / 2)
    return {"ce": ce, "l1": l1, "bce": bce, "loss": 0.1 * ce + 0.9 * l1 + bce}


def distill_terms(link: Link, p: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Returns loss terms whose cross-entropy is half against the target's distribution and half against its token.

    Unlike the L1 term, it still has a gradient where the drafter is far off, which it is for most of a short run.
    Confidence learns whether the greedy draft is right.
    """
    target = p.scatter_add(1, labels.clamp(min=0)[:, None], (labels >= 0).to(p.dtype)[:, None])
    ce = F.cross_entropy(link.logits, target, reduction="none") / 2
    bce = confidence_loss(link, (link.logits.argmax(-1) == labels).to(p.dtype))
    return {"ce": ce, "bce": bce, "loss": ce + 0.2 * bce}


def confidence_loss(link: Link, chance: Tensor) -> Tensor:
    if link.confidence is None:
        return torch.zeros_like(chance)
    return F.binary_cross_entropy_with_logits(link.confidence[:, 0], chance, reduction="none")


LOSSES = {"paper": paper_terms, "distill": distill_terms}


def draft_weights(supervised: Tensor) -> Tensor:
    return supervised * torch.exp(-torch.arange(supervised.shape[1]) / DECAY)


def block_loss(
    name: str, links: list[Link], p: Sequence[Tensor], labels: Tensor, supervised: Tensor
) -> dict[str, Tensor]:
    """Returns each term's weighted mean. p holds the target's distribution for each draft, over the draft vocabulary.

    `labels` [blocks, k] are draft-vocabulary indices, -1 for a token outside it.
    """
    weights = draft_weights(supervised)
    terms = [LOSSES[name](link, p[k], labels[:, k]) for k, link in enumerate(links)]
    return {
        term: (torch.stack([draft[term] for draft in terms], 1) * weights).sum() / (weights.sum() + 1e-6)
        for term in terms[0]
    }
