"""The reference kernels: every operation in plain torch. They define the arithmetic that tuned back ends follow.

Operations return new tensors and never branch on a value in Python that a back end would have to record.
A NaN or an infinity in a target's row stays in that row, and in those that attend to it, until `finite` sees it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any
from weakref import WeakSet

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from target.batch import CPU_CHUNK, UNPOOLED, Pooling
from target.checkpoint.kinds import DTYPES, GGML, QUANTIZED
from target.checkpoint.scales import ScaledWeight, without_factor
from target.checkpoint.weight import Weight, kind_of, read
from target.kernels.deepseek import DeepSeekKernels, pooled_rows, slots_of
from target.kernels.fusions import Fusions
from target.kernels.matrix import COPY_ROUNDING, NARROW, ROUNDING, Matrix, Packing, Part, Repack, Stack
from target.kernels.piecewise import Outputs, PiecewiseCapture, Recorder, Recording, Shared
from target.kernels.router import RouterKernels
from target.kernels.trees import TreeKernels, placed, places_of
from target.sampling import uniform

NO_RESIDUAL = 1e-8


def round_inputs(x: Tensor, block: int, narrow: bool = False) -> Tensor:
    """Rounds x to 8 bits, with a scale for each block. A `block` of 0 leaves x as it is.

    If `narrow`, the scale also keeps partial sums of products within 16 bits, as cpu/tiles.c explains.
    """
    if not block:
        return x
    sizes = (blocks := x.unflatten(-1, (-1, block))).abs()
    if narrow:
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


def nan_unless_finite(x: Tensor, test: Tensor) -> Tensor:
    return x.where(test.isfinite(), torch.nan)


class Kernels(RouterKernels, TreeKernels, DeepSeekKernels):
    """The reference back end, and the base class whose operations a tuned back end overrides."""

    name = "torch"
    tuned = False  # tuned kernels are batch-invariant; torch's are not
    must_be_tuned = False  # whether the reference kernels were not asked for, so that timing them would mislead
    dtype, device = torch.float32, torch.device("cpu")
    interpreted = False  # whether it runs in an interpreter, so slowly that its times mean nothing
    claims = False  # whether a cache takes its memory at once, as on a GPU, and not as its pages are first written
    exact = False  # whether inputs stay in floats on their way through quantized weights
    cache = "f32"  # the type of the KV cache's pools
    prefill_chunk = CPU_CHUNK
    pads = False  # whether steps are padded to a few shapes, as each is a graph
    architecture = ""  # a GPU's architecture, such as sm_90
    tuning: Mapping[str, dict[str, int]] = MappingProxyType({})  # a GPU's tuning table
    listing: set[str] | None = None  # while this is a set, kernels are noted in it and not launched
    revision = 0  # rises when a fused kernel gives way, which outdates the steps that were recorded with it

    def __init__(self, dtype: torch.dtype = torch.float32, device: torch.device = device) -> None:
        self.dtype, self.device, self.threads = dtype, device, torch.get_num_threads()
        self.in_place: WeakSet[Weight] = WeakSet()  # the weights that are read in place, with no copy

    @property
    def fused(self) -> Fusions:
        return Fusions(self)

    def unguarded(self) -> "Kernels":
        """Returns the same kernels with nothing to fall back on, for testing them."""
        return self

    def recorder(self, shared: list[Any]) -> Recorder | None:
        """Returns a recorder for a step, or None if operations can only run eagerly."""
        return None

    def record(self, step: Callable[[], Outputs], shared: Shared | None = None) -> Recording[Outputs]:
        return PiecewiseCapture(self).record(step, shared)

    def put(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the device. A step must not call this, as its recording would freeze the values."""
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def read(self, tensors: Sequence[Tensor]) -> list[list[Any]]:
        """Returns the tensors' values as lists on the host. A GPU does it in one transfer."""
        return [tensor.tolist() for tensor in tensors]

    def keep_awake(self) -> None:
        """Keeps the worker threads from going to sleep while no step runs."""

    def wait(self) -> None:
        """Waits until the device has done all that it was given."""
        if self.device.type == "mps":
            torch.mps.synchronize()

    def check_device(self) -> None:
        """Raises `DeviceLost` if the device has stopped working."""

    def compile(self, listed: Collection[str]) -> None:
        """Compiles the kernels that a `listing` has collected."""

    def pack(self, weight: Weight | Tensor, quant: str, repack: Repack = True) -> Matrix:
        """Puts a weight [outputs, inputs], or a stack of such, in the form that these kernels multiply."""
        return self.join([weight.unbind() if len(weight.shape) == 3 else [weight]], quant, repack)

    def join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        """Returns one matrix whose outputs are those of each stack in turn. Copies of one type merge into one part."""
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
        if kinds[0] and len(set(kinds)) == 1:
            return (self._copy(stacks, kinds[0]),)
        return tuple(self._copy([s], kind) if kind else self._leave(s) for s, kind in zip(stacks, kinds, strict=True))

    def rounding(self, kind: str, copied: bool) -> int:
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
            inputs = round_inputs(x, part.rounding, narrow=part.kind in NARROW)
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

    def take(self, table: Tensor | Matrix, ids: Tensor) -> Tensor:
        if isinstance(table, Tensor):
            return F.embedding(ids, table).to(self.dtype if table.is_floating_point() else table.dtype)
        (part,) = table
        if part.copy is not None:
            return F.embedding(ids, part.copy.squeeze(0))
        return part.weights[0].read_rows(ids.numpy()).to(self.dtype)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.dtype if self.cache == "f32" else DTYPES[self.cache]

    def pool(self, slots: int, heads: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates one KV cache pool [slots, heads, dim]."""
        return self.empty(slots, heads, dim, dtype=dtype or self.cache_dtype)

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        """Writes x into the slots. A value that the pool's type cannot hold becomes NaN, which fails its request.

        An infinity would not do, as a key that scores minus infinity is only passed over.
        """
        rounded = x.to(pool.dtype)
        pool[slots] = nan_unless_finite(rounded, rounded)

    def copy(self, out: Tensor, x: Tensor) -> Tensor:
        return out.copy_(x)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenates along the last axis."""
        return torch.cat(list(parts), -1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """A row whose squares overflow becomes NaN, and not zero. So it does in `layer_norm`."""
        squares = x.square().mean(-1, keepdim=True)
        return x * nan_unless_finite(torch.rsqrt(squares + eps), squares) * weight

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return nan_unless_finite(F.layer_norm(x, weight.shape, weight, bias, eps), x.square().sum(-1, keepdim=True))

    def angles(self, positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
        """Returns the rotary cosines and sines as [rows, 2, pairs]."""
        angle = positions[:, None].to(self.dtype) * frequencies
        return torch.stack([angle.cos(), angle.sin()], 1) * gain

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        """Rotates the leading pairs of x [rows, heads, dim]: neighbours if interleaved, else one from each half."""
        cos, sin = angles[:, :1], angles[:, 1:]
        turned, rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        pair = [a * cos - b * sin, b * cos + a * sin]
        return torch.cat([torch.stack(pair, -1).flatten(-2), rest] if interleaved else [*pair, rest], -1)

    def swiglu(self, x: Tensor, limit: float = 0) -> Tensor:
        """Returns silu(gate) * value, where the last axis of x holds the gate and then the value.

        A `limit` bounds the gate from above, and the value on both sides.
        """
        gate, up = (nan_unless_finite(x, x) if limit else x).chunk(2, -1)
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) if limit else F.silu(gate) * up

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
        """Returns sigmoid(gate) * x + (1 - sigmoid(gate)) * other, where `other` defaults to zero."""
        share = gate.sigmoid()
        return share * x if other is None else share * x + (1 - share) * other

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def convolve(self, x: Tensor, base: Tensor, delta: Tensor, slots: int, add: Tensor | None = None) -> Tensor:
        """Convolves each block of `slots` rows causally. Row s weighs row s - t by base[t] + delta[s, t].

        `delta` is [rows, taps, groups], with one value for each group of channels.
        """
        weights = base + delta.repeat_interleave(x.shape[1] // delta.shape[2], 2)
        out, slot = x * weights[:, 0], torch.arange(len(x), device=x.device)[:, None] % slots
        for tap in range(1, len(base)):
            out = out + torch.where(slot >= tap, x.roll(tap, 0) * weights[:, tap], 0)
        return out if add is None else out + add

    def rescore(
        self,
        tokens: Tensor,
        logits: Tensor,
        successors: Tensor,
        gates: Tensor,
        previous: Tensor,
        vocab: int,
    ) -> Tensor:
        """Returns logits [rows, vocab] in which only the shortlisted `tokens` have a chance.

        A token's is its own plus the sum of its successor code, the gates and the previous token's code, multiplied.
        """
        scores = logits + (successors * (gates * previous)[:, None]).sum(2)
        return scores.new_full((len(tokens), vocab), -torch.inf).scatter(1, tokens, scores)

    def index(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Tensor,
        pages: Tensor,
        ranges: Tensor,
        top_k: int,
        pooling: Pooling = UNPOOLED,
    ) -> Tensor:
        """Returns each row's top_k positions by the sum over heads of weight * relu(q . key), rising, -1 padded.

        A row that must choose by scores that are not finite selects nothing, and attention to nothing is NaN.
        Where keys are pooled, it selects among those that are finished.
        """
        selection = torch.full((len(q), top_k), -1, device=q.device)
        for row, own in enumerate(ranges.tolist()):
            numbers = torch.arange(stop := own[2] // pooling.ratio, device=q.device)
            if pooling.ratio > 1:
                seen = keys[pooled_rows(pages, own, numbers, pooling), 0].to(q.dtype)
            else:
                seen = keys[slots_of(pages[own[0]], placed(numbers, own)), 0].to(q.dtype)
            matches = q[row] @ seen.T
            scores = weights[row] @ matches.relu()
            if stop <= top_k or (scores + matches.amin(0)).isfinite().all():
                best = scores.argsort(descending=True, stable=True)[:top_k]
                selection[row, : len(best)] = best.sort().values
        return selection

    def extend(self, selection: Tensor, positions: Tensor) -> Tensor:
        """Adds each row's own position to its selection, which was made for the position before."""
        wider = F.pad(selection, (0, 1), value=-1)
        return wider.scatter(1, positions[:, None].clamp(max=selection.shape[1]), positions[:, None])

    def attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: Tensor,
        ranges: Tensor,
        scale: float,
        selection: Tensor | None = None,
    ) -> Tensor:
        """Attends from q [rows, heads, dim] to pools [slots, kv heads, dim], within `ranges` or at the `selection`."""
        out = q.new_empty(*q.shape[:2], values.shape[2])
        listed = ranges.tolist()
        # Rows share their keys, unless they lie on a tree's branches.
        groups = [(own[0], row if places_of(own) else -1) for row, own in enumerate(listed)]
        for request, branch in dict.fromkeys(groups):
            rows = torch.tensor([group == (request, branch) for group in groups], device=q.device)
            positions = torch.arange(int(ranges[rows, 1].min()), int(ranges[rows, 2].max()), device=q.device)
            seen = (positions >= ranges[rows, 1:2]) & (positions < ranges[rows, 2:3])
            if selection is not None:
                chosen = torch.zeros(len(seen), len(positions) + 1, dtype=torch.bool, device=q.device)
                seen = chosen.scatter(1, selection[rows] + 1, True)[:, 1:] & (selection[rows, :1] >= 0)
            slots = slots_of(pages[request], positions if branch < 0 else placed(positions, listed[branch]))
            grouped = q[rows].unflatten(1, (keys.shape[1], -1))
            scores = torch.einsum("rkgd,pkd->kgrp", grouped, keys[slots].to(q.dtype)) * scale
            held = values[slots].to(q.dtype)
            if (bad := ~held.sum(-1).isfinite()).any():  # a weight of zero would not keep these from other rows
                scores, held = scores.masked_fill(bad.T[:, None, None], torch.nan), held.masked_fill(bad[..., None], 0)
            weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("kgrp,pkd->rkgd", weights, held).flatten(1, 2)
        return out

    def distribution(self, logits: Tensor, filters: Tensor) -> Tensor:
        """Returns probabilities after each row's temperature, top-k and top-p. Ties at a cutoff stay."""
        out = torch.zeros_like(logits)
        for row, (temperature, top_k, top_p) in enumerate(filters.tolist()):
            if temperature == 0:
                out[row, logits[row].argmax()] = 1
                continue
            weights = ((logits[row] - logits[row].max()) / temperature).exp()
            if 0 < top_k < len(weights):
                weights = weights * (weights >= weights.topk(int(top_k)).values[-1])
            if top_p < 1:
                ranked = weights.sort(descending=True).values
                mass = ranked.cumsum(0)
                weights = weights * (weights >= ranked[(mass < top_p * mass[-1]).sum()])
            out[row] = weights / weights.sum()
        return out

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        """Samples a token a row, by Gumbel noise under its key. `ids` names the columns of a reduced vocabulary."""
        ids = torch.arange(logits.shape[1], device=logits.device) if ids is None else ids
        if not filters[:, 0].any():
            return ids[logits.argmax(-1)]
        noise = -np.log(uniform(keys.cpu().numpy()[:, None], ids.cpu().numpy()))
        return ids[(self.distribution(logits, filters).cpu() / torch.from_numpy(noise)).argmax(-1).to(ids.device)]

    def finite(self, logits: Tensor, sampled: Tensor) -> Tensor:
        """Returns the sampled tokens, with -1 for each row whose logits hold a NaN or an infinity."""
        return torch.where(logits.isfinite().all(-1), sampled, -1)

    def mask(self, logits: Tensor, bits: Tensor) -> None:
        """Sets to -inf, in place, each logit whose bit is clear. `bits` is int32, with 32 tokens to a word, low first.

        This is not for a recorded step. It reads nothing on the host, so GPUs use it as it is.
        """
        places = 1 << torch.arange(32, dtype=torch.int32, device=bits.device)
        logits.masked_fill_(((bits[..., None] & places) == 0).flatten(1)[:, : logits.shape[1]], -torch.inf)

    def residual(self, p: Tensor, q: Tensor | None, draft: Tensor, coins: Tensor) -> Tensor:
        """Returns rejection sampling's logits: the draft alone if its coin is below p / q, else what p has over q.

        This is the ratio rule. A q of None is one-hot. This reads nothing on the host, so GPUs use it as it is.
        """
        alone = torch.zeros_like(p).scatter(1, draft[:, None], 1)
        q = alone if q is None else q
        passed = coins[:, None] * q.gather(1, draft[:, None]) < p.gather(1, draft[:, None])
        excess = (p - q).clamp(min=0)
        return torch.where(passed, alone, torch.where(excess.sum(1, keepdim=True) > NO_RESIDUAL, excess, p)).log()


@contextmanager
def compiling(back_ends: Sequence[Kernels]) -> Iterator[bool]:
    """In the block, GPUs only list their kernels, and values mean nothing. All that is listed then compiles at once.

    It yields false, and lists nothing, where a reference kernel would use those values, or there is nothing to compile.
    """
    listed: dict[Kernels, set[str]] = {ops: set() for ops in back_ends if ops.pads and not ops.interpreted}
    listed = listed if all(ops.tuned for ops in back_ends) else {}
    try:
        for ops, kernels in listed.items():
            ops.listing = kernels
        yield bool(listed)
    finally:
        for ops in listed:
            ops.listing = None
    for architecture, ops in {ops.architecture: ops for ops in listed}.items():
        ops.compile({kernel for other in listed if other.architecture == architecture for kernel in listed[other]})
