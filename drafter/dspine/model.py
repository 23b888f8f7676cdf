"""DSpine's injection, which drafting and training share.

Every token has a fixed code. After each layer a slot guesses its own token's code, and the next slot adds a gated
message of that guess to its residual stream.
"""

import torch
from torch import Tensor

from drafter.dspine.config import CODEBOOK, DSpineConfig
from target.kernels.fusions import Rows
from target.kernels.loader import Loader

TINY = 1e-20  # as an epsilon, it only keeps a row of zeros finite


class Injection:
    """The matrices that read a code from a slot, and that write one into it."""

    def __init__(self, config: DSpineConfig, weights: Loader) -> None:
        ops, own = weights.kernels, weights / "injection"
        self.config, self.kernels, self.codebook = config, ops, weights.table(CODEBOOK)
        self.readouts = [own.matrix(f"readouts.{layer}") for layer in range(config.depth)]
        self.writes = [own.matrix(f"writes.{layer}") for layer in range(config.depth)]
        self.receiver, self.bias = own.matrix("receiver_gate"), own.vector("gate_bias")
        self.sender = own.matrix("predecessor_gate", "message")
        self.ones = ops.put(torch.ones(max(config.hidden, config.code), dtype=ops.dtype))
        self.no_base = ops.put(torch.zeros(1, config.hidden, dtype=ops.dtype))
        self.mean = own.unrounded.join([torch.full((1, config.hidden), 1 / config.hidden)])

    def _unit(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.ones[: x.shape[1]], TINY)

    def _rms(self, x: Tensor) -> Tensor:
        """Returns [rows, 1], as the mean of x times its unit form. A convolution of one tap multiplies the two."""
        return self.kernels.linear(self.kernels.convolve(self._unit(x), self.no_base, x[:, None], 1), self.mean)

    def codes_of(self, tokens: Tensor) -> Tensor:
        return self.kernels.scale(self.kernels.take(self.codebook, tokens), self.config.code**0.5)

    def read(self, layer: int, x: Tensor) -> Tensor:
        """Returns each row's guess at its token's code."""
        return self._unit(self.kernels.linear(x, self.readouts[layer]))

    def gate(self, guesses: Tensor) -> Tensor:
        """Returns the part of the gate that the receiving slot decides."""
        return self.kernels.linear(guesses, self.receiver, self.bias)

    def write(self, layer: int, x: Tensor, gate: Tensor, codes: Tensor) -> Tensor:
        """Adds the codes' gated messages to x, in proportion to each row's size. A code of zeros adds nothing."""
        ops = self.kernels
        senders_gate, message = ops.linear(codes, self.sender).chunk(2, 1)
        update = ops.linear(ops.blend(ops.add(gate, senders_gate), message), self.writes[layer])
        return ops.combine(update[:, None], self._rms(x)[:, :, None], x)[:, 0]


class Spine:
    """The injections of one pass over some blocks. The backbone calls it after each layer."""

    receivers: tuple[Tensor, Tensor]  # the latest layer's rows before their injection, and their gates

    def __init__(self, injection: Injection, anchors: Tensor) -> None:
        self.injection, self.kernels, self.anchors = injection, injection.kernels, injection.codes_of(anchors)

    def sent(self, layer: int, guesses: Tensor) -> Tensor:
        """Returns the code that each slot gets: zeros for the anchor, then the anchor's own, then the guesses."""
        ops, (blocks, code) = self.kernels, self.anchors.shape
        parts = ops.zeros(blocks, code), self.anchors, guesses.view(blocks, -1)[:, code:-code]
        return ops.concat([part for part in parts if part.shape[1]]).view(-1, code)

    def __call__(self, layer: int, rows: Rows) -> Tensor:
        x = self.kernels.fused.total(rows)
        guesses = self.injection.read(layer, x)
        self.receivers = x, self.injection.gate(guesses)
        return self.injection.write(layer, *self.receivers, self.sent(layer, guesses))
