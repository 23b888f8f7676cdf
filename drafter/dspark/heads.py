"""The Markov head, which ties each draft to the one before, and the confidence head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from drafter.dspark.config import DSparkConfig
from target.checkpoint.loader import Loader
from target.kernels.matrix import Matrix


class Link(NamedTuple):
    """One position of the block, for each of a batch of blocks."""

    logits: Tensor  # [blocks, draft vocabulary]
    confidence: Tensor | None  # [blocks, 1], before the sigmoid
    token: Tensor  # [blocks], target ids


class Chain:
    """The output heads, which turn a block's hidden states into drafts, one position after another."""

    def __init__(self, config: DSparkConfig, weights: Loader, head: Matrix | None = None) -> None:
        """Loads the heads. `head` is the target's LM head, if the two share one."""
        self.config, self.kernels, markov = config, weights.kernels, weights / "markov_head"
        self.head = head or weights.matrix("lm_head")
        if config.markov:
            self.w1, self.w2 = markov.table("markov_w1"), markov.matrix("markov_w2")
        if config.markov in ("gated", "rnn"):
            name = "gate_proj" if config.markov == "gated" else "joint_proj"
            self.gate, self.gate_bias = markov.matrix(name), markov.bias(name)
        if config.confidence:
            self.confidence = weights.unrounded.matrix("confidence_head.proj")
            self.confidence_bias = weights.bias("confidence_head.proj")

    def __call__(self, hidden: Tensor, anchors: Tensor, k: int, choose: Callable[[int, Tensor], Tensor]) -> list[Link]:
        """Walks k positions of hidden [blocks, slots, hidden]. `choose(position, logits)` gives each one's tokens."""
        ops, config = self.kernels, self.config
        slots: Sequence[Tensor] = hidden.unbind(1)
        state = ops.zeros(len(anchors), config.rank if config.markov == "rnn" else 0)
        # As in speculators' training, slot 0 updates the state even when it predicts nothing.
        if config.markov == "rnn" and not config.anchor_first:
            state, _ = self._recur(state, ops.take(self.w1, anchors), slots[0])
        slots = slots[config.first_slot :][:k]
        bases = ops.linear(ops.concat(slots).view(-1, config.hidden), self.head).unflatten(0, (-1, k)).unbind(1)

        links, previous = [], anchors
        for position, (h, logits) in enumerate(zip(slots, bases, strict=True)):
            features = h
            if config.markov:
                bias = e = ops.take(self.w1, previous)
                if config.markov == "gated":
                    bias = ops.blend(ops.linear(ops.concat([h, e]), self.gate, self.gate_bias), e)
                elif config.markov == "rnn":
                    state, bias = self._recur(state, e, h)
                logits = ops.linear(bias, self.w2, logits)
                features = ops.concat([h, e]) if config.confidence_with_markov else h
            confidence = ops.linear(features, self.confidence, self.confidence_bias) if config.confidence else None
            previous = choose(position, logits)
            links.append(Link(logits, confidence, previous))
        return links

    def _recur(self, state: Tensor, e: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        ops = self.kernels
        keep, fresh, out = ops.linear(ops.concat([state, e, h]), self.gate, self.gate_bias).chunk(3, 1)
        return ops.blend(keep, state, ops.tanh(fresh)), ops.tanh(out)
