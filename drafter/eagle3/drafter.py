"""EAGLE-3 behind the loop's interface."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drafter.chain import Carried, TapChainDrafter
from drafter.eagle3.config import Eagle3Config
from drafter.eagle3.model import Model
from drafter.trained import target_ids
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.step.batch import RANGES, Batch, Visible


class Eagle3(TapChainDrafter):
    """The EAGLE-3 drafter. Observing writes the target's true features over every drafted row."""

    def __init__(self, config: Eagle3Config, weights: Loader, block: int, head: Matrix | None = None) -> None:
        self.config, self.kernels, self.name = config, weights.kernels, config.name
        self.captures, self.vocab, self.taps = self.kernels.uses_graphs, config.vocab, config.taps
        self.block, self.scratch = block, block - 1
        self.embedding, self.head = weights.table("embed_tokens"), head or weights.matrix("lm_head")
        self.ids = self.kernels.put(target_ids(weights["d2t"])) if config.draft_vocab < config.vocab else None
        self.model = Model(config, weights)
        self.pools, self.input_width = [config.heads.pools] * config.depth, 2 * config.hidden

    def widened(self, ranges: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Adds the sliding layers' ranges. A draft's window ends where the first draft's does, as in training."""
        if not (window := self.config.window):
            return ranges
        sliding = ranges.copy()
        sliding[..., 1] = np.maximum(stops - window, 0)
        return np.concatenate([ranges, sliding], -1)

    def _append(self, taps: Tensor, last_pages: Tensor, *fields: Tensor) -> None:
        ops, batch = self.kernels, Batch(*fields)
        inputs = [ops.take(self.embedding, batch.tokens), self.model.features(taps)]
        self._run(inputs, batch, whole=False)
        ops.store(self.newest, last_pages, ops.take(ops.concat(inputs), batch.logit_rows))

    def _run(self, inputs: Sequence[Tensor], batch: Batch, whole: bool = True) -> Tensor:
        """Returns the last layer's output from the embeddings and features. Unless `whole`, it only fills its cache."""
        ops, config, (embedded, features) = self.kernels, self.config, inputs

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
            key_pool, value_pool = self.cache.layers[layer]
            ops.store(key_pool, batch.slots, k)
            ops.store(value_pool, batch.slots, v)
            if layer == config.depth - 1 and not whole:
                return None
            ranges = batch.ranges[:, -RANGES:] if config.windows[layer] else batch.ranges[:, :RANGES]
            return ops.attention(q, key_pool, value_pool, Visible(batch.pages, ranges), config.heads.dim**-0.5)

        return self.model.run(embedded, features, batch.positions, attend)

    def run_pass(self, batch: Batch, carried: Carried) -> tuple[Tensor, Carried]:
        ops = self.kernels
        if carried:
            x = self._run([ops.take(self.embedding, batch.tokens), *carried], batch)
        else:
            x = self._run(ops.take(self.newest, batch.tokens).chunk(2, 1), batch)
        normed, features = self.model.outputs(x)
        return ops.linear(normed, self.head), [features]
