"""A loss and a head of your own.

python -m spec.run --config-dir examples task=train train.loss=own_training.Focal train.head=own_training.Repeats out=o
python -m spec.run --config-dir examples task=bench drafter.path=o/drafter drafter.head=own_training.Repeats
"""

import torch

from spec import Head, Loss


class Focal(Loss):
    """Cross-entropy against the target's distribution, which counts for less where the two already agree."""

    def __init__(self, gamma=1.0):
        self.gamma = gamma

    def __call__(self, drafts):
        """`drafts.logits` and the target's `drafts.p` are [blocks, k, columns]. The result is [blocks, k]."""
        log_q = drafts.logits.log_softmax(-1)
        overlap = torch.minimum(log_q.exp(), drafts.p).sum(-1).detach()  # the chance of acceptance when sampling
        weight = (1 - overlap).clamp(min=0) ** self.gamma
        return -weight * (drafts.p * log_q).sum(-1) + drafts.confidence_loss(overlap)


class Repeats(Head):
    """Learns from the hidden state how likely the token before is to come again."""

    def __init__(self, hidden, vocab):
        super().__init__(hidden, vocab)
        self.gate = torch.nn.Linear(hidden, 1)

    def forward(self, hidden, previous, logits, ids):
        """Column n of `logits` [rows, columns] is the token `ids[n]`."""
        return logits + self.gate(hidden) * (ids == previous[:, None])
