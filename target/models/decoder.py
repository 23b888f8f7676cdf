"""What every target has in common: an embedding, pre-norm layers, and an output head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from target.batch import PAGE_SIZE, Batch
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.loader import Loader
from target.checkpoint.weight import Weight
from target.kernels.reference import Kernels
from target.models.layers import Norm, Pools, under
from target.models.rotary import Rotary

Cache = list[list[Tensor]]  # for each layer, its pools [slots, heads, dim]
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass
class Step:
    """What the layers of one forward pass share."""

    batch: Batch
    angles: Tensor
    selection: Tensor | None = None  # the positions that the nearest indexer below chose
    indexes: bool = True  # otherwise no indexer runs, and `selection` stands


Attention = Callable[[Tensor, Tensor, Step, list[Tensor]], Tensor]  # (x, residual, step, the layer's pools)


class Layer(NamedTuple):
    input_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, x: Tensor, step: Step, pools: list[Tensor]) -> Tensor:
        x = self.attention(self.input_norm(x), x, step, pools)
        return self.mlp(self.mlp_norm(x), x)


def allocate(pools: Pools, pages: int, kernels: Kernels) -> list[Tensor]:
    """Memory is only committed as pages are first written."""
    return [torch.empty(pages * PAGE_SIZE, *pool, dtype=kernels.dtype) for pool in pools]


class Architecture(ABC):
    """A family's sizes, as its config gives them, and how to build its layers."""

    rotary: Rotary
    floats: int  # of working memory in a layer's attention and MLP, for each row

    def __init__(self, config: Config) -> None:
        config.require("hidden_act", "silu")
        self.hidden = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers")
        self.vocab = config.size("vocab_size")
        self.context = config.size("max_position_embeddings")
        self.eps = config.get("rms_norm_eps", float)
        self.tied = config.get("tie_word_embeddings", bool, False)

    @abstractmethod
    def layer_shapes(self, layer: int) -> Shapes: ...

    @abstractmethod
    def pools(self, layer: int) -> Pools: ...

    @abstractmethod
    def attention(self, weights: Loader, layer: int) -> Attention: ...

    @abstractmethod
    def mlp(self, weights: Loader, layer: int) -> Callable[[Tensor, Tensor], Tensor]: ...

    def layer(self, weights: Loader, layer: int) -> Layer:
        return Layer(
            Norm(weights / "input_layernorm", self.eps),
            self.attention(weights / "self_attn", layer),
            Norm(weights / "post_attention_layernorm", self.eps),
            self.mlp(weights / "mlp", layer),
        )

    @property
    def head(self) -> str:
        """The name of the output head's tensor."""
        return EMBEDDING if self.tied else HEAD

    def caveats(self) -> list[str]:
        """Where this is not the model that was trained."""
        return []

    def spare(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor though the target does not read it."""
        return name.endswith("rotary_emb.inv_freq") or (self.tied and name == f"{HEAD}.weight")

    def shapes(self) -> Shapes:
        shapes: Shapes = {f"{EMBEDDING}.weight": (self.vocab, self.hidden), "model.norm.weight": (self.hidden,)}
        if not self.tied:
            shapes[f"{HEAD}.weight"] = (self.vocab, self.hidden)
        for layer in range(self.depth):
            shapes |= under(f"model.layers.{layer}", self.layer_shapes(layer))
        return shapes


def stored_ends(checkpoint: Checkpoint, architecture: Architecture) -> tuple[Weight, Weight]:
    """The embedding and the output head as the file has them, for drafters that borrow their rows."""
    return checkpoint.weights[f"{EMBEDDING}.weight"], checkpoint.weights[f"{architecture.head}.weight"]


class Target:
    def __init__(
        self, architecture: Architecture, checkpoint: Checkpoint, weights: Loader, advance: Callable[[], object] = tuple
    ) -> None:
        """`advance` is called after each layer."""
        self.architecture, self.checkpoint, self.weights = architecture, checkpoint, weights
        self.kernels, self.quant = weights.kernels, weights.quant
        self.label = checkpoint.label
        self.standin = "standin" in checkpoint.config
        self.embedding = weights.table(EMBEDDING)
        self.layers = []
        for layer in range(architecture.depth):
            self.layers.append(architecture.layer(weights / "model.layers" / layer, layer))
            advance()
        self.norm = Norm(weights / "model.norm", architecture.eps)
        self.head = weights.matrix(architecture.head)

    def allocate(self, pages: int) -> Cache:
        return [allocate(self.architecture.pools(layer), pages, self.kernels) for layer in range(len(self.layers))]

    def forward(self, batch: Batch, cache: Cache, taps: Sequence[int] = ()) -> tuple[Tensor | None, Tensor | None]:
        """Logits [batch.logit_rows, vocab] and taps [rows, len(taps) * hidden]; None where none were asked for.

        Tap t is the residual stream after t layers, with no norm.
        """
        ops, rotary = self.kernels, self.architecture.rotary
        step = Step(batch, ops.angles(batch.positions, rotary.frequencies, rotary.gain))
        x = ops.take(self.embedding, batch.tokens)
        tapped = {0: x}
        for depth, (layer, pools) in enumerate(zip(self.layers, cache, strict=True), 1):
            x = layer(x, step, pools)
            if depth in taps:
                tapped[depth] = x
        logits = ops.linear(self.norm(ops.take(x, batch.logit_rows)), self.head) if len(batch.logit_rows) else None
        return logits, ops.concat([tapped[tap] for tap in taps]) if taps else None
