"""The training losses, and the base class of a user's.

`distill` is cross-entropy against the target's distribution and token. `pace` weighs each draft by the accepted length
that depends on it, as D-PACE does. `overlap` is `pace` with 70% of the cross-entropy replaced by the log of the mass
that the two distributions share, which overfits a small corpus less. `paper` is DSpark's 0.1 CE + 0.9 L1 + BCE.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafter.constants import LOSS_NAMES
from target.base.errors import mistake_of, shown

DECAY = 4.0  # draft k weighs exp(-(k - 1) / DECAY)
LEAST_CHANCE = 0.5  # that `Pace` gives a draft, so that the drafts after it still learn
OVERLAP_SHARE, HOPELESS = 0.7, 0.1  # `Overlap`'s part of the loss, and the overlap below which a draft teaches little


class Drafts(NamedTuple):
    """A batch of blocks, each drafted from the true tokens before it. The columns are the tokens that a step scores."""

    logits: Tensor  # [blocks, k, columns]
    p: Tensor  # [blocks, k, columns]: the target's distribution
    labels: Tensor  # [blocks, k]: the column of the target's token, or -1 if it has none
    confidence: Tensor | None  # [blocks, k], before the sigmoid

    def confidence_loss(self, chance: Tensor) -> Tensor:
        """Returns the confidence head's cross-entropy against `chance`, or zeros if there is no such head."""
        if self.confidence is None:
            return torch.zeros_like(chance, dtype=torch.float32)
        return F.binary_cross_entropy_with_logits(self.confidence, chance.detach().float(), reduction="none")


class Loss(ABC):
    """A training loss. docs/training.md says how to name your own."""

    @abstractmethod
    def __call__(self, drafts: Drafts) -> Tensor:
        """Returns each draft's loss [blocks, k]. The trainer weighs them by position, and leaves out padding."""


def label_loss(log_q: Tensor, labels: Tensor) -> Tensor:
    return F.nll_loss(log_q.flatten(0, 1), labels.flatten(), reduction="none", ignore_index=-1).view_as(labels)


class Paper(Loss):
    """The DSpark paper's loss. Confidence learns the chance of acceptance under rejection sampling."""

    def terms(self, drafts: Drafts) -> dict[str, Tensor]:
        log_q = drafts.logits.log_softmax(-1)
        l1 = (log_q.exp() - drafts.p).abs().sum(-1)
        return {"ce": label_loss(log_q, drafts.labels), "l1": l1, "bce": drafts.confidence_loss(1 - l1 / 2)}

    def __call__(self, drafts: Drafts) -> Tensor:
        terms = self.terms(drafts)
        return 0.1 * terms["ce"] + 0.9 * terms["l1"] + terms["bce"]


class Distill(Loss):
    """Cross-entropy, half against the target's distribution and half against its token.

    Unlike the L1 term, it still has a gradient where the drafter is far off, which it is for most of a short run.
    Confidence learns whether the greedy draft is right.
    """

    def weights(self, log_q: Tensor, labels: Tensor) -> Tensor | float:
        return 1.0

    def distance(self, log_q: Tensor, target: Tensor) -> Tensor:
        return -(log_q * target).sum(-1)

    def __call__(self, drafts: Drafts) -> Tensor:
        labels, log_q = drafts.labels[..., None], drafts.logits.log_softmax(-1)
        target = drafts.p.scatter_add(2, labels.clamp(min=0), (labels >= 0).float()) / 2
        distance = self.distance(log_q, target) * self.weights(log_q, drafts.labels)
        return distance + 0.2 * drafts.confidence_loss(drafts.logits.argmax(-1) == drafts.labels)


class Pace(Distill):
    """`Distill`, with each draft weighed by the accepted length that depends on it, as in D-PACE (arXiv:2605.18810).

    A draft counts for little after one that is likely wrong. These weights replace the trainer's, at the same mean.
    """

    def weights(self, log_q: Tensor, labels: Tensor) -> Tensor:
        right = torch.exp(-label_loss(log_q.detach(), labels)) * (labels >= 0)
        reached = (LEAST_CHANCE + (1 - LEAST_CHANCE) * right).cumprod(1)
        weights, usual = reached.flip(1).cumsum(1).flip(1), draft_weights(torch.ones_like(right))
        return weights / weights.mean() * usual.mean() / usual


class Overlap(Pace):
    """`Pace`, mostly on the log of the mass that the two distributions share.

    It gives up on a token that the drafter has no way to guess, which cross-entropy would have it learn by heart.
    """

    def distance(self, log_q: Tensor, target: Tensor) -> Tensor:
        overlap = torch.minimum(log_q.exp(), target).sum(-1)
        return torch.lerp(super().distance(log_q, target), -2 * torch.log(overlap + HOPELESS), OVERLAP_SHARE)


LOSSES: dict[str, type[Loss]] = dict(zip(LOSS_NAMES, (Distill, Overlap, Pace, Paper), strict=True))


def losses_of(loss: Loss, drafts: Drafts) -> Tensor:
    losses = loss(drafts)
    if not (isinstance(losses, Tensor) and losses.shape == drafts.labels.shape and losses.requires_grad):
        wanted = list(drafts.labels.shape)
        raise mistake_of(loss, f"returned {shown(losses)}. Return a tensor {wanted} that has a gradient.")
    return losses


def draft_weights(supervised: Tensor) -> Tensor:
    return supervised * torch.exp(-torch.arange(supervised.shape[1], device=supervised.device) / DECAY)


def weighted_mean(losses: Tensor, supervised: Tensor) -> Tensor:
    weights = draft_weights(supervised)
    return (losses * weights).sum() / (weights.sum() + 1e-6)
