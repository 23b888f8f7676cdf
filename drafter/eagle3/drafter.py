"""EAGLE-3 behind the loop's interface."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drafter.chain import Carried, TapChainDrafter
from drafter.eagle3.config import Eagle3Config
from drafter.trained import target_ids
from target.batch import RANGES, Batch
from target.cache import allocate
from target.checkpoint.loader import Loader
from target.kernels.matrix import Matrix
from target.models.decoder import Step
from target.models.gqa import GroupedAttention
from target.models.layers import Mlp, Norm


class Layer:
    """A Llama or Qwen3 layer. The first one's attention also reads the features, beside the token."""

    def __init__(self, weights: Loader, config: Eagle3Config, window: int | None) -> None:
        self.input_norm, self.mlp_norm = (
            Norm(weights / f"{name}_layernorm", config.eps) for name in ("input", "post_attention")
        )
        self.attention = GroupedAttention(weights / "self_attn", config.heads, config.eps)
        self.mlp, self.window = Mlp(weights / "mlp"), window


class Eagle3(TapChainDrafter):
    """The EAGLE-3 drafter. Observing writes the target's true features over every drafted row."""

    def __init__(self, config: Eagle3Config, weights: Loader, block: int, head: Matrix | None = None) -> None:
        self.config, self.kernels, self.name, eps = config, weights.kernels, config.name, config.eps
        self.captures, self.vocab, self.taps = self.kernels.pads, config.vocab, config.taps
        self.block, self.scratch = block, block - 1
        self.embedding, self.head = weights.table("embed_tokens"), head or weights.matrix("lm_head")
        self.ids = self.kernels.put(target_ids(weights["d2t"])) if config.draft_vocab < config.vocab else None
        names = [f"fc_norm.{tap}" for tap in range(len(config.taps))] if config.fc_norm else ["input_norm"]
        self.tap_norms = [Norm(weights / name, eps) for name in names if f"{name}.weight" in weights]
        self.fc, self.hidden_norm = weights.matrix("fc"), Norm(weights / "layers.0.hidden_norm", eps)
        self.layers = [Layer(weights / "layers" / n, config, window) for n, window in enumerate(config.windows)]
        self.norm, rotary = Norm(weights / "norm", eps), config.rotary
        self.frequencies, self.gain = self.kernels.put(rotary.frequencies), rotary.gain

    def allocate(self, pages: int) -> None:
        self.cache = [allocate(self.config.heads.pools, pages, self.kernels) for _ in self.layers]
        self.newest = self.kernels.empty(pages, 2 * self.config.hidden)
        super().allocate(pages)

    def widened(self, ranges: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Adds the sliding layers' ranges. A draft's window ends where the first draft's does, as in training."""
        if not (window := max(layer.window or 0 for layer in self.layers)):
            return ranges
        sliding = ranges.copy()
        sliding[..., 1] = np.maximum(stops - window, 0)
        return np.concatenate([ranges, sliding], -1)

    def _append(self, taps: Tensor, last_pages: Tensor, *fields: Tensor) -> None:
        ops, batch = self.kernels, Batch(*fields)
        if self.tap_norms:
            taps = ops.concat(
                [norm(part) for norm, part in zip(self.tap_norms, taps.chunk(len(self.tap_norms), 1), strict=True)]
            )
        inputs = [ops.take(self.embedding, batch.tokens), ops.linear(taps, self.fc)]
        self._run(inputs, batch, whole=False)
        ops.store(self.newest, last_pages, ops.take(ops.concat(inputs), batch.logit_rows))

    def _run(self, inputs: Sequence[Tensor], batch: Batch, whole: bool = True) -> Tensor:
        """Returns the last layer's output from the embeddings and features. Unless `whole`, it only fills its cache."""
        embedded, features = inputs
        ops, normed = self.kernels, self.hidden_norm(features)
        angles = ops.angles(batch.positions, self.frequencies, self.gain)
        x = normed if self.config.norm_before_residual else features
        for layer, pools in zip(self.layers, self.cache, strict=True):
            read = ops.concat([layer.input_norm(embedded), normed]) if layer is self.layers[0] else layer.input_norm(x)
            ranges = batch.ranges[:, -RANGES:] if layer.window else batch.ranges[:, :RANGES]
            step = Step(batch._replace(ranges=ranges), angles)
            if layer is self.layers[-1] and not whole:
                layer.attention.remember(read, step, pools)
            else:
                x = layer.attention(read, x, step, pools)
                x = layer.mlp(layer.mlp_norm(x), x)
        return x

    def run_pass(self, batch: Batch, carried: Carried) -> tuple[Tensor, Carried]:
        ops = self.kernels
        if carried:
            x = self._run([ops.take(self.embedding, batch.tokens), *carried], batch)
        else:
            x = self._run(ops.take(self.newest, batch.tokens).chunk(2, 1), batch)
        normed = self.norm(x)
        return ops.linear(normed, self.head), [normed if self.config.norm_output else x]
