"""The kernel operations, as calls into the C library.

The kernels are in C because Numba's Q8_0 product took four times as long for four rows. Repacked Q8_0 and IQ matrices
leave headroom in their inputs for 16-bit sums, which makes prefill 1.5 times as fast without VNNI, and raises the KL
divergence from float32 from 0.0041 to 0.0042. Only AMD's CPUs multiply in bfloat16, as Intel's instruction is reported
to be slower.
"""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from target.checkpoint.weight import Weight, kind_of
from target.kernels.cpu.program import Program
from target.kernels.cpu.stored import NUMBERS, in_place, in_tiles
from target.kernels.matrix import TILE, Matrix, Part, Stack, tile_bytes
from target.kernels.reference.deepseek import Mixing, most_visible
from target.kernels.reference.recurrent import DeltaRule
from target.kernels.reference.router import SCORES, Routing
from target.kernels.reference.sampling import NO_RESIDUAL
from target.kernels.tuned import TunedKernels
from target.step.batch import PAGE_SIZE, UNPOOLED, Pooling, Runs, Visible
from target.step.piecewise import Recorder

SLAB = 32 << 20
PROBE_BYTES, PROBE_PIECE = 1 << 30, 1 << 16  # more than any cache holds


class Recorded:
    """The CPU's recorder. Every piece of a step goes into one program, so that the pieces share its buffers."""

    needs_warm_up = False

    def __init__(self, kernels: "CpuKernels", slabs: list[np.ndarray]) -> None:
        self.kernels, self.program, self.held = kernels, Program(kernels.library, slabs), 0

    @property
    def size(self) -> int:
        return self.program.size

    def begin(self) -> None:
        self.kernels.program = self.program

    def end(self) -> Callable[[], object]:
        kernels, program, self.kernels.program = self.kernels, self.program, None
        steps = program.cut()
        self.held += sum(len(step) for step in steps if isinstance(step, bytearray))
        return lambda: program.run(steps, kernels.threads)


class CpuKernels(TunedKernels):
    """The C back end. An operation runs at once, unless a step is being recorded; then it joins the program."""

    def __init__(self, name: str, library: ctypes.CDLL, threads: int) -> None:
        super().__init__()
        self.name = name
        self.library = library
        self.threads = threads
        self.multiplies_bf16 = bool(library.multiplies_bf16())
        self.program: Program | None = None
        self.slab = torch.empty(0, dtype=torch.uint8)

    def recorder(self, shared: list[Any]) -> Recorder:
        return Recorded(self, shared)

    def keep_awake(self) -> None:
        self.library.run(None, ctypes.c_int64(0), self.threads)

    @cached_property
    def _probe(self) -> Tensor:
        memory = self._weight_memory(PROBE_BYTES)
        memory.numpy().fill(1)
        return memory.view(torch.float32).view(-1, PROBE_PIECE // 4)

    def bandwidth(self) -> float:
        """Measures, in one timing, the bytes a second that these threads read from memory."""
        probe, began = self._probe, perf_counter()
        self._call("touch", self._empty(len(probe), 1), probe)
        return probe.nbytes / (perf_counter() - began)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.program.empty(*shape, dtype=dtype) if self.program else torch.empty(shape, dtype=dtype)

    def _call(self, name: str, out: Tensor, *operands: Tensor | None, args: Sequence[float] = ()) -> Tensor:
        program = self.program or Program(self.library)
        program.add(name, (out, *operands), args)
        if not self.program:
            program.run(program.cut(), self.threads)
        return out

    def _each(self, op: str, out: Tensor, *operands: Tensor | None, factor: float | None = None) -> Tensor:
        return self._call(op, out, *operands, args=[factor or 0])

    def _weight_memory(self, size: int) -> Tensor:
        """Allocates weights end to end on huge pages, as a step streams through all of them."""
        if size > len(self.slab):
            memory = mmap.mmap(-1, max(size, SLAB), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self.slab = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self.slab = self.slab[:size], self.slab[-(-size // 64) * 64 :]
        return taken

    def _copy(self, stacks: Sequence[Stack], kind: str) -> Part:
        outputs, inputs, tiles = (
            sum(stack[0].shape[0] for stack in stacks),
            stacks[0][0].shape[1],
            self._tiles(stacks, kind),
        )
        return Part(outputs, inputs, self.rounding(kind, copied=True), tiles, stored=in_tiles(tiles, kind))

    def _tiles(self, stacks: Sequence[Stack], kind: str) -> Tensor:
        groups, inputs, outputs = len(stacks[0]), stacks[0][0].shape[1], sum(stack[0].shape[0] for stack in stacks)
        shape = groups, -(-outputs // TILE), tile_bytes(kind, inputs)
        tiles = self._weight_memory(shape[0] * shape[1] * shape[2]).view(shape)
        first = 0
        for stack in stacks:
            for matrix, weight in zip(in_tiles(tiles, kind), map(Weight.of, stack), strict=True):
                source = weight if weight.kind in NUMBERS else Weight.of(weight.read().float())
                self.repack(matrix, in_place([source]), first, weight.rows, inputs)
                weight.release()
            first += stack[0].shape[0]
        return tiles

    def repack(self, tiles: Tensor, source: Tensor, first: int, rows: int, inputs: int) -> None:
        """Copies a described matrix into described tiles, from their row `first` on. Any thread may call it."""
        program = Program(self.library)
        program.add("pack", (tiles, source), [first, rows, inputs])
        program.run(program.cut(), self.threads)

    def _leave(self, stack: Stack) -> Part:
        part = super()._leave(stack)
        return replace(part, stored=in_place(part.weights)) if all(w.kind in NUMBERS for w in part.weights) else part

    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> None:
        if part.stored is None:
            return self._in_python(partial(self._multiply_untuned, first or 0, part), out, x, ids, add)
        self._call(
            "linear", out, x, part.stored, ids, add, part.factors, args=[not part.weights, part.rounding, first or 0]
        )
        if self.program:
            self.program.operands.append(part)

    def _in_python(self, function: Callable[..., object], *tensors: Tensor | None) -> None:
        if self.program:
            self.program.add_python(function, tensors)
        else:
            function(*tensors)

    def on_host(self, function: Callable[..., object], shape: Sequence[int], *tensors: Tensor | None) -> Tensor:
        """Returns what `function(out, *tensors)` writes. Every replay calls it, so it may branch on the values."""
        self._in_python(function, out := self._empty(*shape), *tensors)
        return out

    def _multiply_untuned(
        self, first: int, part: Part, out: Tensor, x: Tensor, ids: Tensor | None, add: Tensor | None
    ) -> None:
        """Dequantizes a type that has no kernel, piece by piece. The sums stay in C, and so stay batch-invariant."""
        out3, x = (tensor if tensor.ndim == 3 else tensor[:, None] for tensor in (out, x))
        ids = torch.arange(out3.shape[1]).expand(len(x), -1) if ids is None else ids - first
        out.zero_()
        for group in set(ids.unique().tolist()) & set(range(part.groups)):
            rows = x.expand(*ids.shape, -1)[ids == group]
            pieces = (self.pack(piece.float(), "none", repack=False) for piece in part.weights[group].pieces())
            out3[ids == group] = torch.cat([self.linear(rows, piece) for piece in pieces], 1)
            if part.factors is not None:
                out3[ids == group] *= part.factors[group]
        if add is not None:
            out += add

    def take(self, table: Tensor | Matrix, ids: Tensor) -> Tensor:
        if isinstance(table, Tensor):
            return self._call("take", self._empty(len(ids), table.shape[1]), table, ids)
        (part,) = table
        out = self._empty(len(ids), part.inputs)
        if part.stored is not None:
            return self._call("take_stored", out, part.stored, ids)
        self._in_python(lambda out, ids: out.copy_(part.weights[0].read_rows(ids.numpy())), out, ids)
        return out

    def zeros(self, *shape: int) -> Tensor:
        return torch.from_numpy(np.zeros(shape, np.float32))

    def pool(self, slots: int, heads: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """Each head's slots lie together, as attention reads them. Huge pages would commit megabytes for each head."""
        dtype = dtype or self.cache_dtype
        memory = mmap.mmap(-1, slots * heads * dim * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(heads, slots, dim).transpose(0, 1)

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        self._call("store", x, pool, slots, args=[NUMBERS[kind_of(pool)]])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._call("rms_norm", self._empty(*x.shape), x, weight, args=[eps])

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._call("layer_norm", self._empty(*x.shape), x, weight, bias, args=[eps])

    def angles(self, positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
        out = self._empty(len(positions), 2, len(frequencies))
        return self._call("angles", out, positions, frequencies, args=[gain])

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        return self._call("rope", self._empty(*x.shape), x, angles, args=[interleaved])

    def convolve(self, x: Tensor, base: Tensor, delta: Tensor, slots: int, add: Tensor | None = None) -> Tensor:
        return self._call("convolve", self._empty(*x.shape), x, base, delta, add, args=[slots])

    def rescore(
        self, tokens: Tensor, logits: Tensor, successors: Tensor, gates: Tensor, previous: Tensor, vocab: int
    ) -> Tensor:
        return self._call("rescore", self._empty(len(tokens), vocab), tokens, logits, successors, gates, previous)

    def move(self, pool: Tensor, moves: Tensor) -> None:
        self._call("move", pool, moves, args=[pool.shape[-1] * pool.itemsize])

    def children(
        self,
        logits: Tensor,
        count: int,
        filters: Tensor | None = None,
        keys: Tensor | None = None,
        ids: Tensor | None = None,
        sampled: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        tokens = self._empty(len(logits), count, dtype=torch.int64)
        chances = self._call("children", self._empty(len(logits), count), tokens, logits, filters, keys, ids, sampled)
        return chances, tokens

    def pick(
        self, frontier: Tensor, chances: Tensor, tokens: Tensor, keys: Tensor, calibration: Tensor
    ) -> tuple[Tensor, Tensor]:
        lines, held, fields = frontier.shape
        grown, links = self._empty(lines, held + chances.shape[1], fields), self._empty(lines, 4, dtype=torch.int64)
        return self._call("pick", grown, links, frontier, chances, tokens, keys, calibration), links

    def route(self, logits: Tensor, routing: Routing, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        bias, top_k, scale, normalise, score, groups, kept, table = routing
        ids, weights = self._empty(len(logits), top_k, dtype=torch.int64), self._empty(len(logits), top_k)
        settings = [scale, normalise, SCORES.index(score), groups, kept]
        self._call("route", self._empty(*logits.shape), ids, weights, logits, bias, table, tokens, args=settings)
        return ids, weights

    def index(
        self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int, pooling: Pooling = UNPOOLED
    ) -> Tensor:
        out = self._empty(len(q), top_k, dtype=torch.int64)
        return self._call("index", out, q, weights, keys, *seen[:2], args=[PAGE_SIZE, NUMBERS[kind_of(keys)], *pooling])

    def extend(self, selection: Tensor, positions: Tensor) -> Tensor:
        out = self._empty(len(selection), selection.shape[1] + 1, dtype=torch.int64)
        return self._call("extend", out, selection, positions)

    def slide(self, seen: Visible, recent: Tensor, window: int) -> Visible:
        pages, ranges = (self._empty(*tensor.shape, dtype=torch.int64) for tensor in (seen.pages, seen.ranges))
        self._call("slide", pages, ranges, *seen[:2], recent, args=[window])
        return Visible(pages, ranges)

    def unpool(self, selection: Tensor, ranges: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        widths = (selection.shape[1] + 1) * ratio - 1, ranges.shape[1]
        positions, counts = (self._empty(len(ranges), width, dtype=torch.int64) for width in widths)
        return self._call("unpool", positions, counts, selection, ranges, args=[ratio]), counts

    def short_convolution(self, x: Tensor, weight: Tensor, history: Tensor, runs: Runs) -> Tensor:
        return self._call("short_convolution", self._empty(*x.shape), x, weight, history, *runs)

    def delta_rule(self, x: Tensor, gates: Tensor, states: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
        out = self._empty(len(x), len(rule.decay), states.shape[2] // rule.dim)
        return self._call("delta_rule", out, x, gates, rule.decay, states, *runs, args=rule[1:])

    def attention(self, q: Tensor, keys: Tensor, values: Tensor, seen: Visible, scale: float) -> Tensor:
        out, args = self._empty(*q.shape[:2], values.shape[2]), [PAGE_SIZE, scale, NUMBERS[kind_of(keys)]]
        return self._call("attention", out, q, keys, values, *seen, args=args)

    def sinkhorn(self, mixes: Tensor, x: Tensor, mixing: Mixing) -> Tensor:
        out, args = self._empty(*mixes.shape), [x.shape[1], *mixing[2:]]
        return self._call("sinkhorn", out, mixes, mixing.gains, mixing.base, x.flatten(1), args=args)

    def combine(self, streams: Tensor, weights: Tensor, y: Tensor | None = None, post: Tensor | None = None) -> Tensor:
        out = self._empty(len(streams), weights.shape[2], streams.shape[2])
        return self._call("combine", out, streams, weights, y, post)

    def remap(self, slots: Tensor, recent: Tensor) -> Tensor:
        return self._call("remap", self._empty(len(slots), dtype=torch.int64), slots, recent, args=[PAGE_SIZE])

    def compress(
        self, states: Tensor, bias: Tensor, seen: Visible, recent: Tensor, overlaps: bool, pooling: Pooling
    ) -> tuple[Tensor, Tensor]:
        out = self._empty(len(seen.ranges), bias.shape[1] // (1 + overlaps))
        places = self._empty(len(out), 2, dtype=torch.int64)
        self._call("compress", out, places, states, bias, *seen[:2], recent, args=[PAGE_SIZE, *pooling])
        return out, places

    def visible(self, seen: Visible, recent: Tensor, window: int, pooling: Pooling) -> tuple[Tensor, Tensor]:
        widths = most_visible(seen, window, pooling.ratio), 3
        lists, counts = (self._empty(len(seen.ranges), width, dtype=torch.int64) for width in widths)
        self._call("visible", lists, counts, *seen[:2], recent, seen.selection, args=[PAGE_SIZE, window, *pooling])
        return lists, counts

    def attend(self, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float) -> Tensor:
        out, args = self._empty(*q.shape), [PAGE_SIZE, scale, NUMBERS[kind_of(pool)]]
        return self._call("attention", out, q, pool, pool, None, ranges, lists, sinks, args=args)

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        return self._call("sample", self._empty(len(logits), dtype=torch.int64), logits, filters, keys, ids)

    def penalise(self, logits: Tensor, tables: Tensor, paths: Tensor) -> None:
        self._call("penalise", logits, tables, paths)

    def distribution(self, logits: Tensor, filters: Tensor) -> Tensor:
        return self._call("distribution", self._empty(*logits.shape), logits, filters)

    def finite(self, logits: Tensor, sampled: Tensor) -> Tensor:
        return self._call("finite", self._empty(len(logits), dtype=torch.int64), logits, sampled)

    def mask(self, logits: Tensor, bits: Tensor) -> None:
        self._call("mask", logits, bits)

    def residual(self, p: Tensor, q: Tensor | None, draft: Tensor, coins: Tensor) -> Tensor:
        return self._call("residual", self._empty(*p.shape), p, q, draft, coins, args=[NO_RESIDUAL])
