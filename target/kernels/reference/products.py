"""The reference kernels that pack weights and multiply by them."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from target.checkpoint.kinds import GGML, QUANTIZED
from target.checkpoint.scales import ScaledWeight, without_factor
from target.checkpoint.weight import Weight, kind_of, read
from target.kernels.matrix import (
    COPY_ROUNDING,
    ROUNDING,
    SHORT_SUMS,
    TO_BF16,
    Matrix,
    Packing,
    Part,
    Repack,
    Stack,
    alike,
)


def round_inputs(x: Tensor, block: int, short_sums: bool = False) -> Tensor:
    """Rounds x to 8 bits, with a scale for each block. A `block` of 0 leaves x as it is, and one may be TO_BF16.

    If `short_sums`, the scale also keeps partial sums of products within 16 bits, as cpu/tiles.c explains.
    """
    if not block:
        return x
    if block == TO_BF16:
        return x.bfloat16().to(x.dtype)
    sizes = (blocks := x.unflatten(-1, (-1, block))).abs()
    if short_sums:
        eights = sizes.unflatten(-1, (-1, 2, 2, 2, 2)).sum(-4).sum(-3).sum(-1).flatten(-2)
        sizes = torch.cat([sizes, (blocks[..., 0::2] + blocks[..., 1::2]).abs(), eights * (127 / 251)], -1)
    scale = sizes.amax(-1, keepdim=True) / 127
    return ((blocks * torch.where(scale > 1e-30, 1 / scale, 0)).round() * scale).flatten(-2)


def round_weights(weight: Weight | Tensor, kind: str) -> Tensor:
    """Returns the values that a copy in this type would hold."""
    if kind not in QUANTIZED or kind == kind_of(weight):
        return read(weight)
    with np.errstate(all="ignore"):  # a block that its scale cannot hold becomes NaN or infinite
        return torch.from_numpy(gguf.dequantize(gguf.quantize(read(weight).float().numpy(), GGML[kind]), GGML[kind]))


class ProductKernels:
    """The part of `Kernels` that holds matrices."""

    dtype, device = torch.float32, torch.device("cpu")
    exact = False  # whether inputs stay in floats on their way through quantized weights
    multiplies_bf16 = False  # whether a copy of bfloat16 weights rounds its inputs to that type, unless `exact`
    in_place: WeakSet[Weight]  # the weights that are read in place, with no copy

    def put(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the device. A step must not call this, as its recording would freeze the values."""
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def pack(self, weight: Weight | Tensor, quant: str, repack: Repack = True) -> Matrix:
        """Puts a weight [outputs, inputs], or a stack of such, in the form that these kernels multiply."""
        return self.join([weight.unbind() if len(weight.shape) == 3 else [weight]], quant, repack)

    def join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        """Returns one matrix whose outputs are those of each stack in turn. Like neighbours merge into one part."""
        if not any(isinstance(weight, ScaledWeight) for stack in stacks for weight in stack):
            return self._join(stacks, quant, repack)
        parts = []
        for stack in stacks:
            stored, factors = zip(*map(without_factor, stack), strict=True)
            (part,) = self._join([stored], quant, repack)
            parts.append(replace(part, factors=self.put(torch.tensor(factors))))
        return tuple(parts)

    def _join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        kinds = [*map(Packing(quant, repack, self.exact).kind_of_stack, stacks)]
        return tuple(self._copy(run, kind) if kind else self._leave(*run) for kind, run in alike(stacks, kinds))

    def rounding(self, kind: str, copied: bool) -> int:
        if kind == "bf16" and copied and self.multiplies_bf16 and not self.exact:
            return TO_BF16
        if self.exact or kind not in ROUNDING:
            return 0
        return COPY_ROUNDING if copied else ROUNDING[kind]

    def _copy(self, stacks: Sequence[Stack], kind: str) -> Part:
        joined = [torch.cat([round_weights(weight, kind) for weight in parts]) for parts in zip(*stacks, strict=True)]
        copy = (torch.stack(joined) if len(joined) > 1 else joined[0][None]).to(self.device, self.dtype)
        return Part(copy.shape[1], copy.shape[2], self.rounding(kind, copied=True), copy, kind=kind)

    def _leave(self, stack: Stack) -> Part:
        (outputs, inputs), first = stack[0].shape, stack[0]
        if self.device.type != "cpu" or (isinstance(first, Tensor) and first.requires_grad):
            return self._copy([stack], kind_of(first))
        self.in_place.update(weights := [*map(Weight.of, stack)])
        return Part(outputs, inputs, self.rounding(kind_of(first), copied=False), weights=weights)

    def _product(self, x: Tensor, matrix: Matrix, group: int) -> Tensor:
        products = []
        for part in matrix:
            inputs = round_inputs(x, part.rounding, short_sums=part.kind in SHORT_SUMS)
            inputs = inputs if part.factors is None else inputs * part.factors[group]
            pieces = part.weights[group].pieces() if part.copy is None else [part.copy[group]]
            products += [F.linear(inputs, piece.to(self.dtype)) for piece in pieces]
        return torch.cat(products, -1) if len(products) > 1 else products[0]

    def linear(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Tensor:
        """Multiplies x [rows, inputs] by the matrix, and adds a residual or bias. A quantized matrix rounds x too."""
        out = self._product(x, matrix, 0)
        return out if add is None else out + add

    def grouped(self, x: Tensor, matrices: Matrix, ids: Tensor | None = None, first: int | None = None) -> Tensor:
        """out[row, h] = matrices[ids[row, h]] . x[row, h]. Without ids, h uses matrix h. x may have one h for all.

        Given `first`, the matrices are only those from that id on, and other ids give zeros.
        """
        ids = torch.arange(x.shape[1], device=x.device).expand(len(x), -1) if ids is None else ids - (first or 0)
        x, out = x.expand(*ids.shape, -1), x.new_zeros(*ids.shape, sum(part.outputs for part in matrices))
        for group in ids.unique().tolist():
            if 0 <= group < matrices[0].groups:
                out[ids == group] = self._product(x[ids == group], matrices, group)
        return out

    def hosted(self, table: Matrix) -> Matrix:
        """Moves a lookup table to the host's memory, if these kernels can read it there."""
        return table

    def take(self, table: Tensor | Matrix, ids: Tensor) -> Tensor:
        if isinstance(table, Tensor):
            return F.embedding(ids, table).to(self.dtype if table.is_floating_point() else table.dtype)
        (part,) = table
        if part.copy is not None:
            return F.embedding(ids, part.copy.squeeze(0))
        return part.weights[0].read_rows(ids.numpy()).to(self.dtype)
