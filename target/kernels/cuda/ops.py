"""The kernel operations, as launches of Triton kernels. None reads a value on the device, or needs a length.

Weights keep their stored bits. Products round to bfloat16 (TF32 for F16 weights and the indexer), and sum in float32.
Routers and F32 weights keep float32's precision. A ROCm build gets no NVIDIA assembly, CUDA C or TF32, and on gfx1151
the products and attention spill registers.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.kernels.cuda import recurrent, router, rows, trees
from target.kernels.cuda.arguments import heads_of, routing_of, strided
from target.kernels.cuda.fused.ops import TritonFusions
from target.kernels.cuda.sampling_ops import Sampler
from target.kernels.fusions import Fusions
from target.kernels.reference.recurrent import DeltaRule
from target.kernels.reference.router import Routing
from target.step.batch import Runs


class TritonKernels(Sampler):
    """The GPU back end. Activations are float32. Unless `exact`, a product's factors are rounded to bfloat16."""

    @property
    def fused(self) -> Fusions:
        return TritonFusions(self) if self.fuses else Fusions(self)

    def twin(self, device: torch.device | None = None) -> "TritonKernels":
        """Returns unguarded kernels that make the same launches as these."""
        twin = TritonKernels(device or self.device, self.tiles, self.fuses)
        for name in ("exact", "cache", "overlaps", "architecture", "tuning", "without"):
            setattr(twin, name, getattr(self, name))
        return twin

    def zeros(self, *shape: int) -> Tensor:
        return self._each("zeros", self.empty(*shape)) if all(shape) else self.empty(*shape)

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        self._each("store", pool, x, slots, like=x)

    def _norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        out, heads, block = self.empty(*x.shape), heads_of(x), next_power_of_2(x.shape[-1])
        arguments = *strided(x), weight, bias, heads, x.shape[-1], float(eps), block
        self.launch(rows.norm, (len(x) * heads,), out, *arguments, num_warps=min(16, max(1, block // 256)))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, bias, eps)

    def angles(self, positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
        pairs = len(frequencies)
        out = self.empty(len(positions), 2, pairs)
        arguments = *strided(positions)[:2], frequencies, pairs, float(gain)
        self.launch(rows.angles, (len(positions),), out, *arguments, next_power_of_2(pairs), num_warps=1)
        return out

    def route(self, logits: Tensor, routing: Routing, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape, grid = (len(logits), routing.top_k), (cdiv(len(logits), router.ROUTED.value),)
        ids, weights = self.empty(*shape, dtype=torch.int64), self.empty(*shape)
        self.launch(router.route, grid, ids, weights, *routing_of(logits, routing, tokens), None, 0, 0, None)
        return ids, weights

    def short_convolution(self, x: Tensor, weight: Tensor, history: Tensor, runs: Runs) -> Tensor:
        out, (taps, channels), block = self.empty(*x.shape), weight.shape, self.tiles.block // 4
        arguments = *strided(x)[:2], weight, *strided(history), runs.table, *strided(runs.ranges)[:2], len(x)
        grid = len(runs.table), cdiv(channels, block)
        self.launch(recurrent.short_convolution, grid, out, *arguments, channels, taps, block)
        return out

    def delta_rule(self, x: Tensor, gates: Tensor, states: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
        (heads, _, decays), value, height = rule.decay.shape, states.shape[2] // rule.dim, next_power_of_2(rule.dim)
        out, columns = (
            self.empty(len(x), heads, value),
            min(next_power_of_2(value), max(4 * self.tiles.block // height, 1)),
        )
        tensors = (
            *strided(x)[:2],
            *strided(gates)[:2],
            rule.decay,
            *strided(states),
            runs.table,
            *strided(runs.ranges)[:2],
        )
        grid, sizes = (len(runs.table), heads, cdiv(value, columns)), (heads, decays, value, height, columns)
        self.launch(recurrent.delta_rule, grid, out, *tensors, len(x), *rule[1:], *sizes, num_stages=1)
        return out

    def convolve(self, x: Tensor, base: Tensor, delta: Tensor, slots: int, add: Tensor | None = None) -> Tensor:
        out, (count, dim), block = self.empty(*x.shape), x.shape, self.tiles.block
        arguments = *strided(x)[:2], base, *strided(delta), *strided(add)[:2], dim, dim // delta.shape[2], slots
        self.launch(rows.convolve, (count, cdiv(dim, block)), out, *arguments, len(base), block)
        return out

    def move(self, pool: Tensor, moves: Tensor) -> None:
        dim = pool.shape[-1]
        block = min(self.tiles.block, max(128, next_power_of_2(dim)))
        self.launch(trees.move, (heads_of(pool), cdiv(dim, block)), *strided(pool), *strided(moves)[:2], dim, block)

    def children(
        self,
        logits: Tensor,
        count: int,
        filters: Tensor | None = None,
        keys: Tensor | None = None,
        ids: Tensor | None = None,
        sampled: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        (lines, n), block = logits.shape, 2 * self.tiles.block
        chances, tokens = self.empty(lines, count), self.empty(lines, count, dtype=torch.int64)
        arguments = *strided(logits)[:2], *strided(filters)[:2], *strided(keys)[:2], ids, *strided(sampled)[:2]
        sizes = max(2, next_power_of_2(count)), block, max(2, next_power_of_2(cdiv(n, block)))
        self.launch(trees.children, (lines,), chances, tokens, *arguments, n, count, *sizes, num_warps=16)
        return chances, tokens

    def pick(
        self, frontier: Tensor, chances: Tensor, tokens: Tensor, keys: Tensor, calibration: Tensor
    ) -> tuple[Tensor, Tensor]:
        (lines, held, fields), width = frontier.shape, chances.shape[1]
        grown, links = self.empty(lines, held + width, fields), self.empty(lines, 4, dtype=torch.int64)
        arguments = *strided(frontier)[:2], chances, tokens, *strided(keys)[:2], calibration, held, width, keys.shape[1]
        self.launch(trees.pick, (lines,), grown, links, *arguments, max(256, next_power_of_2(held + width)))
        return grown, links

    def beam(
        self, scores: Tensor, above: Tensor, chances: Tensor, tokens: Tensor, ranges: Tensor, calibration: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (lines, size, columns), parents = ranges.shape, scores.shape[1]
        out, links = self.empty(lines, size), self.empty(lines, size, 3, dtype=torch.int64)
        finished, sizes = self.empty(*ranges.shape, dtype=torch.int64), (chances.shape[1] // parents, size, columns)
        arguments = out, links, finished, scores, above, chances, tokens, ranges, calibration, parents, *sizes
        self.launch(trees.beam, (lines,), *arguments, num_warps=1)
        return out, links, finished
