"""The DSpark in DeepSeek V4's releases.

This follows DeepSeek's code. All five slots of a block see the same window, which llama.cpp slides. The context skips
the hyper-connections, and confidence comes before the norm, unlike in ds4.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drafter.base import Text
from drafter.deepseek_v4.stages import Stages
from drafter.dspark.config import DSparkConfig
from drafter.dspark.drafter import DSpark
from drafter.dspark.heads import Chain
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.layers.common import Norm
from target.models.deepseek_v4 import DeepSeekV4
from target.step.batch import Batch, Chunk, lay_out


class UnnormedChain(Chain):
    """The confidence head reads the hidden state before its norm, so that is left to the LM head."""

    def __init__(self, config: DSparkConfig, weights: Loader, head: Matrix, norm: Norm) -> None:
        super().__init__(config, weights, head)
        self.norm = norm

    def bases(self, rows: Tensor) -> Tensor:
        return super().bases(self.norm(rows))


class V4DSpark(DSpark):
    """Every slot sees the same rows: the window before the anchor, and the whole block."""

    def __init__(self, config: DSparkConfig, v4: DeepSeekV4, weights: Loader, embedding: Matrix, head: Matrix) -> None:
        self.config, self.kernels, self.name, self.ids = config, weights.kernels, config.name, None
        self.block, self.taps, self.scratch = config.block, config.taps, config.slots
        self.captures, self.context, self.confident = self.kernels.uses_graphs, config.context, True
        self.embedding, self.stages, first = embedding, Stages(v4, weights, config.depth), weights / "mtp.0"
        self.fc, self.context_norm = first.matrix("main_proj"), Norm(first / "main_norm", v4.eps)
        self.chain = UnnormedChain(config, weights / "mtp" / (config.depth - 1), head, self.stages.norm)
        self.pools = self.stages.pools

    def _append(self, taps: Tensor, positions: Tensor, slots: Tensor) -> None:
        """The context skips the hyper-connections and the stages' input norms."""
        batch = Batch(positions, positions, slots, *[slots[:0]] * 3)
        self.stages.remember(self.context_norm(self.kernels.linear(taps, self.fc)), batch, self.cache)

    def _block_inputs(self, lines: Sequence[Text], k: int) -> list[np.ndarray]:
        noise = [self.config.mask_token] * (self.block - 1)
        *fields, ranges, pages, _ = lay_out(
            [Chunk([text.tokens[-1], *noise], len(text.tokens) - 1, text.pages) for text in lines]
        )
        ranges[:, 2] = ranges[self.block - 1 :: self.block, 2].repeat(self.block)
        return [*fields, ranges, pages]

    def _block(self, blocks: int, tokens: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ops, (positions, slots, ranges, pages) = self.kernels, inputs
        streams = self.stages.v4.residual.enter(ops, ops.take(self.embedding, tokens))
        streams = self.stages(
            streams, Batch(tokens, positions, slots, ranges, pages, slots[:0]), self.cache, self.block
        )
        return self.stages.readout(streams).unflatten(0, (blocks, -1)), tokens.view(blocks, -1)[:, 0]
