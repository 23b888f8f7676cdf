"""The student for EAGLE-3. As at run time, each draft after the first is fed the drafter's own features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafter.dspark.config import AttentionMask
from drafter.eagle3.config import Eagle3Config
from drafter.eagle3.model import Model
from drafter.train.attention import BlockAttention
from drafter.train.examples import Blocks
from drafter.train.student import Frozen, Outputs, Student
from target.kernels.loader import Loader
from target.kernels.ops import Kernels


class Eagle3Student(Student):
    """An EAGLE-3 drafter in training.

    Row j joins the taps at j with token j + 1. So the block of an anchor at n starts with row n - 1.
    """

    config: Eagle3Config

    def __init__(self, config: Eagle3Config, frozen: Frozen, kernels: Kernels, seed: int) -> None:
        super().__init__(config, frozen, kernels, seed)
        if config.norm_before_fc or config.fc_norm:
            del self.scales["fc.weight"]
        self.masks = [AttentionMask(window and window - 1, causal=True) for window in config.windows]

    def _attentions(self, firsts: list[Tensor], rows: list[int], slots: int) -> list[BlockAttention]:
        made = {mask: BlockAttention(mask, firsts, rows, slots, self.head) for mask in set(self.masks)}
        return [made[mask] for mask in self.masks]

    def _contexts(self, model: Model, batch: Sequence[Blocks], features: Tensor) -> list[list[Tensor]]:
        """Returns each layer's keys and values for the context, whose rows are like blocks of one slot."""
        rows, contexts = [len(blocks.taps) for blocks in batch], []
        positions = [torch.arange(length) for length in rows]
        attentions = self._attentions(positions, rows, 1) if len(self.masks) > 1 else []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
            contexts.append([k, v])
            if layer == len(self.masks) - 1:
                return None
            return attentions[layer](q[:, None], [k[:, None], v[:, None]], [k, v])

        embedded = self.embed(torch.cat([blocks.tokens[1 : len(blocks.taps) + 1] for blocks in batch]))
        model.run(embedded, features, self.kernels.put(torch.cat(positions)), attend)
        return contexts

    def run(self, batch: Sequence[Blocks], tokens: Tensor, columns: Tensor | slice, labels: Tensor) -> Outputs:
        ops, k = self.kernels, tokens.shape[1] - 1
        model, rows = Model(self.config, Loader(self.scaled(), ops)), [len(blocks.taps) for blocks in batch]
        features = model.features(torch.cat([blocks.taps for blocks in batch]))
        contexts, firsts = self._contexts(model, batch, features), [blocks.anchors - 1 for blocks in batch]
        attentions, drafted = self._attentions(firsts, rows, k), [list[tuple[Tensor, Tensor]]() for _ in contexts]

        def attend(layer: int, q: Tensor, key: Tensor, value: Tensor) -> Tensor:
            drafted[layer].append((key, value))
            block = [torch.stack(part, 1) for part in zip(*drafted[layer], strict=True)]
            return attentions[layer](q[:, None], block, contexts[layer])

        features = torch.cat([own[first] for own, first in zip(features.split(rows), firsts, strict=True)])
        positions, hidden = ops.put(torch.cat(firsts)), []
        for slot, embedded in enumerate(self.embed(tokens[:, :-1]).unbind(1)):
            normed, features = model.outputs(model.run(embedded, features, positions + slot, attend))
            hidden.append(normed)
        return Outputs(torch.stack(hidden, 1) @ self.head[columns].T)
