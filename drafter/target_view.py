"""The parts of a loaded target that a user's drafter may use. Every input is checked, as the kernels check none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from target.base.constants import QUANTS
from target.base.errors import check_choice, mistake_of, shown
from target.models.architecture import Architecture
from target.models.target import Target

SIZE_KEYS = "hidden_size", "num_hidden_layers", "vocab_size"  # `TargetSizes` in a config


class TargetSizes(NamedTuple):
    """The sizes of a target, which are known before it is loaded."""

    hidden: int
    depth: int
    vocab: int

    @classmethod
    def of(cls, architecture: Architecture) -> "TargetSizes":
        return cls(architecture.hidden, architecture.depth, architecture.vocab)


class TargetView:
    """The target's embedding, final norm, head and kernels, as a drafter gets them in `bind`.

    Each method takes any leading axes on any device, and returns float32 on `device`, with no gradient.
    """

    def __init__(self, target: Target, drafter: object) -> None:
        self._target, self._drafter = target, drafter
        self.hidden, self.depth, self.vocab = TargetSizes.of(target.architecture)
        self.device, self.last_tap = target.kernels.device, target.architecture.last_tap

    def embedding(self, tokens: Tensor | Sequence[int]) -> Tensor:
        """Returns the tokens' embeddings [..., hidden], which equal tap 0."""
        ids, ops = torch.as_tensor(tokens), self._target.kernels
        if not ids.numel():
            return ops.zeros(*ids.shape, self.hidden)
        if ids.is_floating_point() or ids.min() < 0 or ids.max() >= self.vocab:
            raise mistake_of(self._drafter, f"looked up {shown(ids.tolist())}. Use ids from 0 to {self.vocab - 1}.")
        rows = ops.take(self._target.embedding, ops.put(ids.long().flatten().contiguous()))
        scale = self._target.architecture.embedding_scale
        return (rows if scale == 1 else ops.scale(rows, scale)).view(*ids.shape, self.hidden)

    def norm(self, states: Tensor) -> Tensor:
        """Applies the target's final norm to [..., hidden]."""
        return self._by_rows("norm", self._target.final_norm, states, self.hidden, self.hidden)

    def head(self, states: Tensor) -> Tensor:
        """Returns the logits [..., vocab]. `head(norm(states))` at `last_tap` are the target's own."""
        return self._by_rows("head", self._target.logits_of, states, self.hidden, self.vocab)

    def linear(self, weight: Tensor, quant: str = "none") -> Callable[[Tensor], Tensor]:
        """Packs a matrix [outputs, inputs] for the target's tuned kernels, and returns a function that applies it.

        Under target.dtype=float32, which rounds nothing, `quant` is ignored.
        """
        check_choice("quant", quant, [*QUANTS, "none"])
        if not (isinstance(weight, Tensor) and weight.ndim == 2 and weight.numel() and weight.is_floating_point()):
            raise mistake_of(self._drafter, f"gave `linear` {shown(weight)}. Give floats [outputs, inputs].")
        ops, (outputs, inputs) = self._target.kernels, weight.shape
        matrix = ops.pack(weight.detach().cpu().contiguous(), "none" if ops.exact else quant)
        return lambda x: self._by_rows("linear", lambda rows: ops.linear(rows, matrix), x, inputs, outputs)

    def _by_rows(self, name: str, kernel: Callable[[Tensor], Tensor], x: Tensor, inputs: int, outputs: int) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[-1:] != (inputs,):
            raise mistake_of(self._drafter, f"gave `{name}` {shown(x)}. Give a tensor [..., {inputs}].")
        ops, rows = self._target.kernels, x.detach().float().reshape(-1, inputs).contiguous()
        return (kernel(ops.put(rows)) if len(rows) else ops.zeros(0, outputs)).view(*x.shape[:-1], outputs)
