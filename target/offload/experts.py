"""One layer's routed experts, computed from a cache. They take the form that they would have in memory.

So the products are the same, bit for bit, whatever the cache holds.
"""

import threading
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from target.base.errors import UserError
from target.checkpoint.direct import aligned, room_for
from target.checkpoint.fp4 import Fp4Weight
from target.checkpoint.scales import ScaledWeight, without_factor
from target.checkpoint.weight import File, Weight
from target.kernels.cpu.ops import CpuKernels
from target.kernels.cpu.stored import NUMBERS, in_place, unplaced_tiles
from target.kernels.fusions import Activation, Dispatch, Routed
from target.kernels.loader import Loader
from target.kernels.matrix import TILE, Packing, Part, Stack, tile_bytes
from target.offload.cache import EMPTY, ExpertCache

PAIRS = 256  # the most (row, choice) pairs in one product, which bounds its working memory
UNWEIGHED = torch.empty(0)  # as the layer mixes the outputs itself

staging = threading.local()  # a reader's `buffer`, for a matrix that is repacked on its way to the cache


class Projection:
    """One of the three matrices of every expert. `part` has the address of each that is in the cache."""

    def __init__(self, stack: Stack, ops: CpuKernels, packing: Packing) -> None:
        stored, factors = zip(*map(without_factor, stack), strict=True)
        self.weights, self.ops = [*map(Weight.of, stored)], ops
        self.files = [weight.source.direct for weight in self.weights if isinstance(weight.source, File)]
        if len(self.files) < len(stack) or any(weight.kind not in NUMBERS for weight in self.weights):
            raise UserError(f"offload.cache_gib cannot read these {self.weights[0].kind} experts. Drop it.")
        outputs, inputs = stack[0].shape
        self.copy = packing.kind_of_stack(self.weights)
        self.stored = unplaced_tiles(len(stack), self.copy, inputs) if self.copy else in_place(self.weights)
        self.addresses = self.stored.numpy()[:, 0]
        self.part = Part(
            outputs,
            inputs,
            ops.rounding(self.copy or self.weights[0].kind, copied=bool(self.copy)),
            weights=() if self.copy else self.weights,
            stored=self.stored,
            factors=torch.tensor(factors) if any(isinstance(weight, ScaledWeight) for weight in stack) else None,
        )
        largest = max(weight.size for weight in self.weights)
        self.room = room_for(-(-outputs // TILE) * tile_bytes(self.copy, inputs) if self.copy else largest)
        ops.in_place.update(weight.scales for weight in self.weights if weight.scales)  # which stay mapped
        ops.in_place.update(weight.exponents for weight in self.weights if isinstance(weight, Fp4Weight))

    def load(self, expert: int, memory: np.ndarray) -> None:
        weight, file = self.weights[expert], self.files[expert]
        size = weight.codes.size if isinstance(weight, Fp4Weight) else weight.size
        if not self.copy:
            self.addresses[expert] = file.read(weight.offset, size, memory).ctypes.data
            return
        if len(getattr(staging, "buffer", ())) < room_for(weight.size):
            staging.buffer = aligned(room_for(weight.size))
        source = in_place([weight])
        source[0, 0] = file.read(weight.offset, size, staging.buffer).ctypes.data
        self.addresses[expert] = memory.ctypes.data
        self.ops.repack(self.stored[expert], source, 0, *weight.shape)


class CachedExperts:
    """The gate, up and down projections of a layer's experts, which are read as rows choose them."""

    following: "CachedExperts | None" = None  # the next layer's

    def __init__(self, weights: Loader, stacks: Sequence[Stack], cache: ExpertCache, activation: Activation) -> None:
        if not isinstance(ops := weights.kernels, CpuKernels):
            raise UserError(f"offload.cache_gib needs the compiled CPU kernels, and these are {ops.name}. Drop one.")
        self.ops, self.cache, self.name = ops, cache, weights.prefix
        self.projections = [
            Projection(stack, ops, Packing(weights.quant, weights.repack, ops.exact)) for stack in stacks
        ]
        gate, up, down = (projection.part for projection in self.projections)
        self.routed, self.count = Routed((gate, up), (down,), activation=activation), len(stacks[0])
        self.starts = [0, *accumulate(projection.room for projection in self.projections)]
        loads = [partial(self._load, *place) for place in zip(self.projections, self.starts, strict=False)]
        self.first = cache.add(self.count, self.starts[-1], loads)

    def _load(self, projection: Projection, start: int, number: int, memory: np.ndarray) -> None:
        expert = number - self.first
        try:
            projection.load(expert, memory[start : start + projection.room])
        except OSError as error:
            raise UserError(
                f"The expert {self.name}experts.{expert} could not be read from {projection.files[expert].path}: "
                f"{error.strerror}. Check the file and its disk."
            ) from error

    def __call__(self, x: Tensor, ids: Tensor, prefetch: Tensor | None) -> Tensor:
        """Returns the chosen experts' outputs [rows, top_k, hidden]. `prefetch` guesses the next layer's ids."""
        return self.ops.on_host(self._run, (*ids.shape, x.shape[1]), x, ids, prefetch)

    def _run(self, out: Tensor, x: Tensor, ids: Tensor, prefetch: Tensor | None) -> None:
        inputs, chosen, outputs = x.numpy(), ids.numpy(), out.flatten(0, 1).numpy()
        if self.first == EMPTY + 1:  # the pass's first such layer
            self.cache.begin(len(x))
        ahead = []
        if self.following and prefetch is not None:
            ahead = [*dict.fromkeys((prefetch.numpy().T + self.following.first).ravel().tolist())]
        order = chosen.argsort(axis=None)
        bounds = np.searchsorted(chosen.ravel()[order], np.arange(self.count + 1)).tolist()
        for wave in self.cache.waves(chosen + self.first, ahead):
            pairs = np.concatenate([order[bounds[n - self.first] : bounds[n - self.first + 1]] for n in wave])
            for start in range(0, len(pairs), PAIRS):
                some = pairs[start : start + PAIRS]
                rows, experts = map(torch.from_numpy, (inputs[some // chosen.shape[1]], chosen.reshape(-1, 1)[some]))
                outputs[some] = self.ops.fused.outputs(rows, self.routed, Dispatch(experts, UNWEIGHED)).numpy()[:, 0]
