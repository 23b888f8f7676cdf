"""The kernel operations, as launches of Triton kernels. None reads a value on the device, or needs a length."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.batch import CPU_CHUNK, GPU_CHUNK, PAGE_SIZE, UNPOOLED, Pooling
from target.checkpoint.kinds import QUANTIZED
from target.checkpoint.weight import Weight
from target.devices import architecture_of
from target.errors import DeviceLost
from target.kernels.cuda import attention, deepseek, linear, router, rows, sample, trees
from target.kernels.cuda.arguments import format_of, heads_of, routing_of, row_bytes_of, stack_of, strided
from target.kernels.cuda.fused import experts
from target.kernels.cuda.fused.ops import TritonFusions
from target.kernels.cuda.graphs import Graphs, Launch, Launches
from target.kernels.cuda.interpreter import mend_interpreter
from target.kernels.cuda.nvrtc import CudaKernel
from target.kernels.cuda.specialization import specialization_of
from target.kernels.cuda.tiles import GPU, INTERPRETER, RUN, Tiles, Tiling, default_tiles, name_of, tiling_of
from target.kernels.cuda.upload import book_on, upload
from target.kernels.cuda.workers import compile_in_parallel
from target.kernels.deepseek import most_visible
from target.kernels.fusions import Fusions, Schedule
from target.kernels.matrix import NATIVE, Matrix, Packing, Part, Repack, Stack
from target.kernels.piecewise import Recorder
from target.kernels.reference import Kernels
from target.kernels.router import Routing

ATTENTION_ROWS = 32  # rows at a time, which bounds the splits' working memory
SPAN = 64  # keys at a time
NVIDIA_ONLY = "launch_pdl", "maxnreg"


class TritonKernels(Kernels):
    """The GPU back end. Activations are float32. Unless `exact`, a product's factors are rounded to bfloat16."""

    tuned = pads = True
    overlaps = False  # whether a kernel starts while the one before it runs
    without: frozenset[str] = frozenset()  # the kernels and weight types that have given way

    def __init__(self, device: torch.device, tiles: Tiles | None = None, fuses: bool = True) -> None:
        super().__init__(device=device)
        self.interpreted, self.fuses = device.type == "cpu", fuses
        self.name = ("interpreted " if self.interpreted else "") + ("triton" if fuses else "triton_unfused")
        self.tiles = tiles or (INTERPRETER if self.interpreted else GPU)
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            self.architecture = architecture_of(device)
            self.tiles = tiles or default_tiles(self.architecture, gpu.shared_memory_per_multiprocessor)
            self.overlaps = not self.amd and gpu.major >= 9
        self.prefill_chunk = CPU_CHUNK if self.interpreted else GPU_CHUNK
        if self.interpreted:
            mend_interpreter()
        self.launches: list[Launch] | None = None  # while this is a list, launches go there instead
        self.uploaded: weakref.WeakKeyDictionary[Weight, dict[str, Part]] = weakref.WeakKeyDictionary()

    @property
    def amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def fused(self) -> Fusions:
        return TritonFusions(self) if self.fuses else Fusions(self)

    def twin(self, device: torch.device | None = None) -> "TritonKernels":
        """Returns unguarded kernels that make the same launches as these."""
        twin = TritonKernels(device or self.device, self.tiles, self.fuses)
        for name in ("exact", "cache", "overlaps", "architecture", "tuning", "without"):
            setattr(twin, name, getattr(self, name))
        return twin

    def tiles_for(self, name: str) -> Tiles:
        """Returns the tile sizes for a kernel or a matrix, with any changes that the tuning table has for it."""
        return self.tiles._replace(**self.tuning.get(name, {}))

    def recorder(self, shared: list[Any]) -> Recorder | None:
        return Graphs(self.device, shared) if self.device.type == "cuda" else Launches(self)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options = {"enable_fp_fusion": True, "launch_pdl": self.overlaps} | options
        if self.amd:
            options = {name: value for name, value in options.items() if name not in NVIDIA_ONLY}
        launch = Launch(kernel, grid, arguments, options)
        if self.listing is not None:
            if not isinstance(kernel, CudaKernel):  # which takes a moment, and so is compiled at first use
                self.listing.add(specialization_of(launch))
        elif self.launches is not None:
            self.launches.append(launch)
        else:
            launch(self.device)

    def compile(self, listed: Collection[str]) -> None:
        compile_in_parallel(listed, self.architecture)

    @property
    def capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def read(self, tensors: Sequence[Tensor]) -> list[list[Any]]:
        together = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors]).cpu()
        parts = together.split([tensor.nbytes for tensor in tensors])
        return [part.clone().view(t.dtype).view(t.shape).tolist() for part, t in zip(parts, tensors, strict=True)]

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def check_device(self) -> None:
        try:
            self.wait()
        except RuntimeError as error:
            raise DeviceLost.of(error) from error

    def precision(self, kind: str = "bf16") -> str:
        """Picks a product's precision. Float32 routers keep theirs with tf32x3. The interpreter's bfloat16 is wrong."""
        precision = {"f32": "tf32x3", "f16": "tf32"}.get(kind, "bf16")
        return "ieee" if self.exact or self.interpreted or (self.amd and precision != "bf16") else precision

    def _join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        weights, kinds = [[*map(Weight.of, stack)] for stack in stacks], []
        for stack in weights:
            found = {Packing(quant, False, self.exact).kind_of_copy(w.kind, w.shape[1]) or w.kind for w in stack}
            kinds.append(found.pop() if len(found) == 1 else "f32")
        if len(set(kinds)) == 1 and kinds[0] in NATIVE - {"fp8"}:
            return (self._upload(weights, kinds[0]),)
        return tuple(self._upload([stack], kind) for stack, kind in zip(weights, kinds, strict=True))

    def _upload(self, stacks: list[list[Weight]], kind: str) -> Part:
        """Uploads a lone matrix only once, even if it is both embedding and head, or the drafter shares it."""
        first = stacks[0][0]
        known = self.uploaded.setdefault(first, {}) if len(stacks) == len(stacks[0]) == 1 else {}
        if kind not in known:
            data, table = upload(stacks, kind, self.device), book_on(kind, self.device)
            if kind in experts.TABLE_BYTES:  # now, as a step must copy nothing from the host
                experts.table_on(kind, self.device)
            if kind == "fp8":
                table = self.put(torch.stack([weight.scales.read().float() for weight in stacks[0] if weight.scales]))
            tile = first.tile if kind == "fp8" else (0, 0)
            known[kind] = Part(
                sum(stack[0].rows for stack in stacks), first.shape[1], 0, data, stored=table, kind=kind, tile=tile
            )
        return known[kind]

    def _schedule(self, ids: Tensor, groups: int, first: int, size: int) -> Schedule:
        pairs = ids.numel()
        tiles = self._each("zeros", self.empty(1, Schedule.length(pairs, groups, size), dtype=torch.int32))
        self.launch(linear.schedule, (pairs,), tiles, ids, pairs, first, groups, size, max(128, next_power_of_2(pairs)))
        return Schedule(tiles, size)

    def tiling(self, part: Part, count: int, heads: int, pairs: int | None, tiles: Tiles | None = None) -> Tiling:
        cores = self.precision(part.kind) != "ieee" or self.interpreted
        return tiling_of(tiles or self.tiles_for(name_of([part])), part, count, heads, pairs, cores)

    def product_options(self, part: Part, tiling: Tiling) -> dict[str, Any]:
        sizes = dict(ROWS=tiling.rows, OUTPUTS=tiling.outputs, STEP=tiling.step, PRECISION=self.precision(part.kind))
        stages = 1 if part.kind in QUANTIZED else 2 if self.amd else 3
        return format_of(part) | sizes | dict(num_warps=tiling.warps, num_stages=stages, maxnreg=tiling.registers)

    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> None:
        tiling = self.tiling(part, len(x), heads_of(out), None if ids is None else ids.numel())
        chosen = ids if ids is None or len(x) == 1 else self._schedule(ids, part.groups, first or 0, tiling.rows)
        self.multiply_tiles(out, x, part, tiling, chosen, first, add)

    def multiply_tiles(
        self,
        out: Tensor,
        x: Tensor,
        part: Part,
        tiling: Tiling,
        chosen: Schedule | Tensor | None,
        first: int | None = None,
        add: Tensor | None = None,
    ) -> None:
        """Multiplies by the matrices that a schedule or a lone row's ids have `chosen`, or else by each in turn."""
        count, heads, outputs, segments = len(x), heads_of(out), part.outputs, tiling.segments
        if isinstance(chosen, Schedule):
            tiles, ids, count_tiles = chosen.tiles, None, chosen.room
        else:
            tiles, ids, count_tiles = None, chosen, cdiv(count, tiling.rows) * heads
        parts = out if segments == 1 else self.empty(segments * count, heads, outputs)
        if first is not None:  # some pairs belong to no tile
            self._each("zeros", parts)
        self.launch(
            linear.multiply,
            (count_tiles, cdiv(outputs, tiling.outputs), segments),
            *(*strided(parts), count * heads * outputs, *strided(x), *strided(add if segments == 1 else None)[:2]),
            *(tiles, ids, first or 0, part.groups, *stack_of(part)),
            *(part.factors, count, heads, outputs, part.inputs, row_bytes_of(part), tiling.segment),
            **self.product_options(part, tiling),
            WALK=segments == 1,
        )
        if segments > 1:
            arguments = *strided(out), parts, count * heads * outputs, *strided(add)[:2], heads, outputs, segments
            self.launch(
                linear.add_segments, (count * heads, cdiv(outputs, self.tiles.block)), *arguments, self.tiles.block
            )

    def _multiply(
        self, out: Tensor, x: Tensor, matrix: Matrix, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> Tensor:
        start = 0
        for part in matrix:
            columns = slice(start, start := start + part.outputs)
            self.multiply(out[..., columns], x, part, ids, first, None if add is None else add[..., columns])
        return out

    def linear(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Tensor:
        out = self.empty(len(x), sum(part.outputs for part in matrix))
        return self._multiply(out, x, matrix, None, None, None if add is None else add.expand_as(out))

    def grouped(self, x: Tensor, matrices: Matrix, ids: Tensor | None = None, first: int | None = None) -> Tensor:
        out = self.empty(len(x), x.shape[1] if ids is None else ids.shape[1], sum(part.outputs for part in matrices))
        return self._multiply(out, x, matrices, ids, first, None)

    def look_up(self, part: Part, ids: Tensor) -> Tensor:
        assert part.copy is not None
        out, grid = self.empty(len(ids), part.inputs), (len(ids), cdiv(part.inputs, RUN))
        arguments = *strided(ids)[:2], part.copy, part.stored, part.inputs, part.copy.shape[2]
        self.launch(linear.look_up, grid, out, *arguments, **format_of(part), num_warps=1)
        return out

    def _each(
        self, op: str, out: Tensor, *operands: Tensor | None, like: Tensor | None = None, factor: float | None = None
    ) -> Tensor:
        like, padded = out if like is None else like, (*operands, None, None, None)[:3]
        heads, dim = heads_of(like), like.shape[-1]
        block = min(self.tiles.block, max(128, next_power_of_2(dim)))
        arguments = [argument for tensor in (out, *padded) for argument in strided(tensor)]
        self.launch(rows.each, (len(like) * heads, cdiv(dim, block)), *arguments, heads, dim, factor, op, block)
        return out

    def zeros(self, *shape: int) -> Tensor:
        return self._each("zeros", self.empty(*shape)) if all(shape) else self.empty(*shape)

    def take(self, table: Tensor | Matrix, ids: Tensor) -> Tensor:
        if isinstance(table, Tensor):
            out = self.empty(len(ids), table.shape[1], dtype=None if table.is_floating_point() else table.dtype)
            return self._each("take", out, table, ids)
        return self.look_up(table[0], ids)

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        self._each("store", pool, x, slots, like=x)

    def copy(self, out: Tensor, x: Tensor) -> Tensor:
        return self._each("copy", out, x)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[-1] for part in parts]
        out = self.empty(*parts[0].shape[:-1], sum(widths))
        for place, part in zip(out.split(widths, -1), parts, strict=True):
            self._each("copy", place, part)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._each("add", self.empty(*x.shape), x, y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._each("scale", self.empty(*x.shape), x, factor=float(factor))

    def swiglu(self, x: Tensor, limit: float = 0) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self._each("swiglu", self.empty(*gate.shape), gate, up, factor=float(limit) or None)

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
        return self._each("blend", self.empty(*x.shape), gate, x, other)

    def tanh(self, x: Tensor) -> Tensor:
        return self._each("tanh", self.empty(*x.shape), x)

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
        out, arguments = (
            self.empty(len(positions), 2, pairs),
            (*strided(positions)[:2], frequencies, pairs, float(gain)),
        )
        self.launch(rows.angles, (len(positions),), out, *arguments, next_power_of_2(pairs), num_warps=1)
        return out

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        out, (count, heads, dim), together = self.empty(*x.shape), x.shape, self.tiles.heads
        arguments = *strided(x), angles, heads, dim, angles.shape[2], interleaved, together, next_power_of_2(dim)
        self.launch(rows.rope, (count, cdiv(heads, together)), out, *arguments, num_warps=1)
        return out

    def route(self, logits: Tensor, routing: Routing, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape, grid = (len(logits), routing.top_k), (cdiv(len(logits), router.ROUTED.value),)
        ids, weights = self.empty(*shape, dtype=torch.int64), self.empty(*shape)
        self.launch(router.route, grid, ids, weights, *routing_of(logits, routing, tokens), None, 0, 0, None)
        return ids, weights

    def mix(self, parts: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        out, (count, top_k, dim), block = self.empty(*add.shape), parts.shape, self.tiles.block
        self.launch(
            router.mix, (count, cdiv(dim, block)), out, *strided(parts), weights, *strided(add)[:2], dim, top_k, block
        )
        return out

    def ranks(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Tensor,
        pages: Tensor,
        ranges: Tensor,
        top_k: int,
        pooling: Pooling = UNPOOLED,
    ) -> Tensor:
        """Returns the indexer's score of every position, as `attention.score` writes it."""
        (count, heads, dim), room, span = q.shape, pages.shape[1] * PAGE_SIZE // pooling.ratio, SPAN
        ranks = self.empty(count, room, dtype=torch.int32)
        if room > top_k:
            tensors = *strided(q), weights, *strided(keys)[:2], pages, pages.shape[1], *strided(ranges)[:2]
            sizes = self.precision("f16"), max(16, next_power_of_2(heads)), max(16, next_power_of_2(dim)), span
            grid, options = (
                (cdiv(room, span), count),
                {"TREES": ranges.shape[1] > 3, "RATIO": pooling.ratio, "num_warps": 8},
            )
            self.launch(attention.score, grid, ranks, *tensors, heads, dim, top_k, *pooling[1:], *sizes, **options)
        return ranks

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
        ranks = self.ranks(q, weights, keys, pages, ranges, top_k, pooling)
        (count, room), out = ranks.shape, self.empty(len(q), top_k, dtype=torch.int64)
        arguments = ranks, room, *strided(ranges)[:2], top_k, 2 * self.tiles.block, pooling.ratio
        self.launch(attention.select, (count,), out, *arguments, num_warps=16, maxnreg=128)
        return out

    def extend(self, selection: Tensor, positions: Tensor) -> Tensor:
        (count, width), block = selection.shape, self.tiles.block
        out = self.empty(count, width + 1, dtype=torch.int64)
        self.launch(
            attention.extend, (count, cdiv(width + 1, block)), out, selection, *strided(positions)[:2], width, block
        )
        return out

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
        return self._attention(q, keys, values, pages, ranges, scale, selection, None)

    def attend(self, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float) -> Tensor:
        return self._attention(q, pool, pool, None, ranges, scale, lists, sinks)

    def _attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: Tensor | None,
        ranges: Tensor,
        scale: float,
        selection: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        (count, heads, dim), (_, kv, value), tiles = q.shape, values.shape, self.tiles_for("attention")
        out, most, group = self.empty(count, heads, value), min(count, ATTENTION_ROWS), heads // kv
        parts, totals = self.empty(most, heads, tiles.splits, value), self.empty(most, heads, tiles.splits, 2)
        columns, piece = (
            max(16, min(256, next_power_of_2(value))),
            max(16, min(64, next_power_of_2(dim))),
        )
        members = max(16, min(tiles.members, next_power_of_2(group)))
        for start in range(0, count, ATTENTION_ROWS):
            some, n = slice(start, start + ATTENTION_ROWS), min(ATTENTION_ROWS, count - start)
            chosen = (None, 0) if selection is None else (selection[some], selection.shape[1])
            self.launch(
                attention.attend,
                (n, tiles.splits * cdiv(value, columns), kv * cdiv(group, members)),
                *(parts, totals, *strided(q[some]), *strided(keys), *strided(values)),
                *(*strided(pages)[:2], *strided(ranges[some])[:2], *chosen, float(scale)),
                *(heads, group, dim, value, self.precision(), tiles.splits, SPAN, piece, columns, members),
                TREES=ranges.shape[1] > 3,
                num_warps=8 if columns > 128 else 4,
                num_stages=1,
            )
            grid, sizes = (
                (cdiv(n * heads, tiles.heads), cdiv(value, columns)),
                (value, tiles.splits, tiles.heads, columns),
            )
            self.launch(attention.merge, grid, out[some], parts, totals, sinks, n * heads, heads, *sizes)
        return out

    def sinkhorn(self, mixes: Tensor, gains: Tensor, base: Tensor, streams: int, rounds: int, eps: float) -> Tensor:
        out, sizes = self.empty(*mixes.shape), (streams, len(base), max(2, next_power_of_2(streams)))
        arguments = *strided(mixes)[:2], gains, base, rounds, float(eps)
        self.launch(deepseek.sinkhorn, (len(mixes),), out, *arguments, *sizes, num_warps=1)
        return out

    def combine(self, streams: Tensor, weights: Tensor, y: Tensor | None = None, post: Tensor | None = None) -> Tensor:
        (count, inputs, dim), outputs, block = streams.shape, weights.shape[2], self.tiles.block
        out, grid = self.empty(count, outputs, dim), (count * outputs, cdiv(dim, block))
        arguments = *strided(streams), *strided(weights), *strided(y)[:2], *strided(post)[:2]
        self.launch(deepseek.combine, grid, out, *arguments, dim, inputs, outputs, block)
        return out

    def remap(self, slots: Tensor, recent: Tensor) -> Tensor:
        out = self.empty(len(slots), dtype=torch.int64)
        self.launch(deepseek.remap, (len(slots),), out, *strided(slots)[:2], recent, num_warps=1)
        return out

    def compress(
        self,
        states: Tensor,
        bias: Tensor,
        pages: Tensor,
        ranges: Tensor,
        recent: Tensor,
        overlaps: bool,
        pooling: Pooling,
    ) -> tuple[Tensor, Tensor]:
        (ratio, width), count = bias.shape, len(ranges)
        dim, tokens = width // (1 + overlaps), next_power_of_2(ratio * (1 + overlaps))
        out, places = self.empty(count, dim), self.empty(count, 2, dtype=torch.int64)
        arguments = *strided(states)[:2], bias, *strided(pages)[:2], *strided(ranges)[:2], recent, *pooling[1:]
        block = min(max(16, 2 * self.tiles.block // tokens), next_power_of_2(dim))
        self.launch(
            deepseek.compress, (count, cdiv(dim, block)), out, places, *arguments, ratio, width, dim, tokens, block
        )
        return out, places

    def visible(
        self, pages: Tensor, ranges: Tensor, recent: Tensor, selection: Tensor | None, window: int, pooling: Pooling
    ) -> tuple[Tensor, Tensor]:
        count, width, block = len(ranges), most_visible(pages, selection, window, pooling.ratio), 256
        lists, counts = (self.empty(count, n, dtype=torch.int64) for n in (width, 3))
        arguments = *strided(pages)[:2], *strided(ranges)[:2], recent, selection, width, *pooling[1:]
        self.launch(
            deepseek.visible, (count, cdiv(width, block)), lists, counts, *arguments, window, pooling.ratio, block
        )
        return lists, counts

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        out = self.empty(len(logits), dtype=torch.int64)
        arguments = *strided(logits)[:2], filters, *strided(keys)[:2], ids, logits.shape[1], 2 * self.tiles.block
        self.launch(sample.sample, (len(logits),), out, *arguments, num_warps=16, maxnreg=128)
        return out

    def finite(self, logits: Tensor, sampled: Tensor) -> Tensor:
        out, block = self.empty(len(logits), dtype=torch.int64), 16 * self.tiles.block
        arguments = *strided(logits)[:2], *strided(sampled)[:2], logits.shape[1], block
        self.launch(sample.finite, (len(logits),), out, *arguments, num_warps=16)
        return out

    def distribution(self, logits: Tensor, filters: Tensor) -> Tensor:
        out = self.empty(*logits.shape)
        arguments = *strided(logits)[:2], filters, logits.shape[1], 2 * self.tiles.block
        self.launch(sample.distribution, (len(logits),), out, *arguments, num_warps=16)
        return out

    def convolve(self, x: Tensor, base: Tensor, delta: Tensor, slots: int, add: Tensor | None = None) -> Tensor:
        out, (count, dim), block = self.empty(*x.shape), x.shape, self.tiles.block
        arguments = *strided(x)[:2], base, *strided(delta), *strided(add)[:2], dim, dim // delta.shape[2], slots
        self.launch(rows.convolve, (count, cdiv(dim, block)), out, *arguments, len(base), block)
        return out

    def rescore(
        self,
        tokens: Tensor,
        logits: Tensor,
        successors: Tensor,
        gates: Tensor,
        previous: Tensor,
        vocab: int,
    ) -> Tensor:
        out, (_, count, rank), block = self.empty(len(tokens), vocab), successors.shape, self.tiles.block
        arguments = tokens, logits, successors, *strided(gates)[:2], previous, vocab, count, rank
        self.launch(sample.rescore, (len(tokens), cdiv(vocab, block)), out, *arguments, next_power_of_2(rank), block)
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
        arguments = (
            *strided(logits)[:2],
            *strided(filters)[:2],
            *strided(keys)[:2],
            ids,
            *strided(sampled)[:2],
            n,
            count,
        )
        sizes = max(2, next_power_of_2(count)), block, max(2, next_power_of_2(cdiv(n, block)))
        self.launch(trees.children, (lines,), chances, tokens, *arguments, *sizes, num_warps=16)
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
