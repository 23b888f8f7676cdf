"""The kernel operations, as launches of Triton kernels. None reads a value on the device, or needs a length."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.batch import CPU_CHUNK, GPU_CHUNK, PAGE_SIZE
from target.checkpoint.kinds import QUANTIZED, block_of
from target.checkpoint.weight import Weight
from target.errors import DeviceLost
from target.kernels.cuda import attention, linear, rows, sample, trees
from target.kernels.cuda.graphs import Graphs, Launch, Launches
from target.kernels.cuda.interpreter import mend_interpreter
from target.kernels.cuda.specialization import specialization_of
from target.kernels.cuda.upload import book_on, upload
from target.kernels.cuda.workers import compile_in_parallel
from target.kernels.matrix import NATIVE, Matrix, Packing, Part, Repack, Stack
from target.kernels.piecewise import Recorder
from target.kernels.reference import Kernels

FEW = 16  # up to this many rows, a product is bound by memory and not by arithmetic
RUN = 256
ATTENTION_ROWS = 32  # rows at a time, which bounds the splits' working memory
SPAN = 64  # keys at a time
ROOMY = "q4_1 q5_0 q5_1 q2_k q3_k q6_k iq4_nl mxfp4 nvfp4 iq4_xs iq1_m iq3_s".split()  # types that need more registers


class Tiles(NamedTuple):
    """The tile sizes that suit one kind of device."""

    outputs: int  # outputs in a tile, for a product with few rows
    wide_outputs: int  # the same for many rows
    wide_rows: int
    step: int  # inputs at a time, of a matrix of floats
    splits: int  # how many ways a row's keys are split
    block: int  # elements of a row
    heads: int
    members: int = 64  # heads that share one read of their keys
    programs: int = 512  # programs that a product should have, to keep a large GPU's memory busy


class Tiling(NamedTuple):
    """The tile sizes and launch options of one product."""

    rows: int
    outputs: int
    step: int
    segment: int  # inputs that are summed together
    segments: int  # how many segments have programs of their own
    warps: int
    registers: int


GPU = Tiles(outputs=64, wide_outputs=128, wide_rows=32, step=64, splits=32, block=1024, heads=1)  # chosen on an H200
# The interpreter takes as long over a large tile as over a small one.
INTERPRETER = Tiles(outputs=512, wide_outputs=512, wide_rows=64, step=RUN, splits=2, block=1024, heads=16)


def tiles_for(shared_bytes: int) -> Tiles:
    """Returns the tile sizes for a GPU that gives a program this much shared memory."""
    return GPU if shared_bytes > 140_000 else GPU._replace(members=16)


def strided(tensor: Tensor | None) -> tuple[Tensor | None, int, int]:
    """Returns the tensor with its row and head strides, as kernels take it."""
    if tensor is None:
        return None, 0, 0
    return tensor, tensor.stride(0), tensor.stride(1) if tensor.ndim == 3 and tensor.shape[1] > 1 else 0


def heads_of(tensor: Tensor) -> int:
    return tensor.shape[1] if tensor.ndim == 3 else 1


class TritonKernels(Kernels):
    """The GPU back end. Activations are float32. Unless `exact`, a product's factors are rounded to bfloat16."""

    tuned = pads = True

    def __init__(self, device: torch.device, tiles: Tiles | None = None) -> None:
        super().__init__(device=device)
        self.interpreted = device.type == "cpu"
        self.name = "interpreted triton" if self.interpreted else "triton"
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        usual = tiles_for(gpu.shared_memory_per_multiprocessor) if gpu else INTERPRETER if self.interpreted else GPU
        self.tiles = tiles or usual
        self.overlaps = gpu is not None and gpu.major >= 9
        self.architecture = f"sm_{gpu.major}{gpu.minor}" if gpu else ""
        self.prefill_chunk = CPU_CHUNK if self.interpreted else GPU_CHUNK
        if self.interpreted:
            mend_interpreter()
        self.launches: list[Launch] | None = None  # while this is a list, launches go there instead
        self.uploaded: weakref.WeakKeyDictionary[Weight, dict[str, Part]] = weakref.WeakKeyDictionary()

    def recorder(self, shared: list[Any]) -> Recorder | None:
        return Graphs(self.device, shared) if self.device.type == "cuda" else Launches(self)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        launch = Launch(kernel, grid, arguments, options | {"enable_fp_fusion": True, "launch_pdl": self.overlaps})
        if self.listing is not None:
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

    def _precision(self, kind: str = "bf16") -> str:
        """Picks a product's precision. Float32 routers keep theirs with tf32x3. The interpreter's bfloat16 is wrong."""
        return "ieee" if self.exact or self.interpreted else {"f32": "tf32x3", "f16": "tf32"}.get(kind, "bf16")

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
            if kind == "fp8":
                table = self.put(torch.stack([weight.scales.read().float() for weight in stacks[0] if weight.scales]))
            tile = first.tile if kind == "fp8" else (0, 0)
            known[kind] = Part(
                sum(stack[0].rows for stack in stacks), first.shape[1], 0, data, stored=table, kind=kind, tile=tile
            )
        return known[kind]

    @staticmethod
    def _format(part: Part) -> dict[str, Any]:
        return {
            "KIND": part.kind,
            "SIZE": block_of(part.kind)[1],
            "TILE_ROWS": part.tile[0],
            "TILE_COLUMNS": part.tile[1],
        }

    def _schedule(self, ids: Tensor, groups: int, first: int, size: int) -> tuple[Tensor, int]:
        pairs = ids.numel()
        most = min(pairs, groups + pairs // size)
        tiles = self._each("zeros", self.empty(1, 1 + most * (1 + size), dtype=torch.int32))
        self.launch(linear.schedule, (pairs,), tiles, ids, pairs, first, groups, size, max(128, next_power_of_2(pairs)))
        return tiles, most

    def tiling(self, part: Part, count: int, heads: int, pairs: int | None) -> Tiling:
        """Chooses a product's tiling. `pairs` counts the (row, choice) pairs, where rows choose their matrices."""
        tiles, blocks = self.tiles, part.kind in QUANTIZED
        cores = self._precision(part.kind) != "ieee" or self.interpreted  # float32 has no use for a large tile
        # Few rows choose any one expert.
        share = count if pairs is None else min(count, 2 * pairs // part.groups)
        wide = cores and share > FEW
        # With floats, a narrower tile would take other instructions, and so break batch invariance.
        narrow = share <= FEW // 2 and blocks and not self.interpreted
        width = tiles.wide_outputs if wide else tiles.outputs if cores else 16
        width = min(width, max(16, next_power_of_2(part.outputs))) if self.interpreted else width
        roomy = part.kind in ROOMY or (part.kind == "q5_k" and pairs is not None and count > 1)
        runs = cdiv(part.inputs, RUN)
        segment = RUN * cdiv(runs, max(1, min(runs // 2, tiles.programs // (cdiv(part.outputs, 64) * heads))))
        return Tiling(
            rows=tiles.wide_rows if wide else FEW // 2 if narrow else FEW,
            outputs=width,
            step=RUN if blocks or not cores else tiles.step,
            segment=segment,
            segments=cdiv(part.inputs, segment) if count <= FEW else 1,
            warps=min(8, width // 16) if cores else 8,
            registers=(168 if roomy else 128) if narrow and cores else 255,
        )

    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> None:
        assert part.copy is not None
        count, heads, outputs = len(x), heads_of(out), part.outputs
        tiling = self.tiling(part, count, heads, None if ids is None else ids.numel())
        tiles, count_tiles, segments = None, cdiv(count, tiling.rows) * heads, tiling.segments
        if ids is not None and count > 1:
            (tiles, count_tiles), ids = self._schedule(ids, part.groups, first or 0, tiling.rows), None
        parts = out if segments == 1 else self.empty(segments * count, heads, outputs)
        if first is not None:  # some pairs belong to no tile
            self._each("zeros", parts)
        table_group = part.stored.stride(0) if part.kind == "fp8" and part.stored is not None else 0
        self.launch(
            linear.multiply,
            (count_tiles, cdiv(outputs, tiling.outputs), segments),
            *(*strided(parts), count * heads * outputs, *strided(x), *strided(add if segments == 1 else None)[:2]),
            *(tiles, ids, first or 0, part.groups, part.copy, part.copy.stride(0), part.stored, table_group),
            *(part.factors, count, heads, outputs, part.inputs, part.copy.shape[2], tiling.segment),
            **self._format(part),
            **dict(PRECISION=self._precision(part.kind), WALK=segments == 1),
            **dict(ROWS=tiling.rows, OUTPUTS=tiling.outputs, STEP=tiling.step),
            **dict(num_warps=tiling.warps, num_stages=1 if part.kind in QUANTIZED else 3, maxnreg=tiling.registers),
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
        self.launch(linear.look_up, grid, out, *arguments, **self._format(part), num_warps=1)
        return out

    def _each(
        self, op: str, out: Tensor, *operands: Tensor | None, like: Tensor | None = None, factor: float = 1.0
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
            return self._each("take", self.empty(len(ids), table.shape[1]), table, ids)
        return self.look_up(table[0], ids)

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        self._each("store", pool, x, slots, self.clipped, like=x)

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

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self._each("swiglu", self.empty(*gate.shape), gate, up)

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

    def route(
        self, logits: Tensor, bias: Tensor | None, top_k: int, scale: float, normalise: bool
    ) -> tuple[Tensor, Tensor]:
        count, experts = logits.shape
        ids, weights = self.empty(count, top_k, dtype=torch.int64), self.empty(count, top_k)
        arguments = logits, bias, experts, top_k, float(scale), normalise, next_power_of_2(experts)
        self.launch(rows.route, (count,), ids, weights, *arguments, num_warps=1)
        return ids, weights

    def mix(self, parts: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        out, (count, top_k, dim), block = self.empty(*add.shape), parts.shape, self.tiles.block
        self.launch(
            rows.mix, (count, cdiv(dim, block)), out, *strided(parts), weights, *strided(add)[:2], dim, top_k, block
        )
        return out

    def index(self, q: Tensor, weights: Tensor, keys: Tensor, pages: Tensor, ranges: Tensor, top_k: int) -> Tensor:
        (count, heads, dim), room, span = q.shape, pages.shape[1] * PAGE_SIZE, SPAN
        ranks, out = self.empty(count, room, dtype=torch.int32), self.empty(count, top_k, dtype=torch.int64)
        if room > top_k:
            tensors = *strided(q), weights, *strided(keys)[:2], pages, pages.shape[1], *strided(ranges)[:2]
            sizes = self._precision("f16"), max(16, next_power_of_2(heads)), max(16, next_power_of_2(dim)), span
            grid, options = (cdiv(room, span), count), {"TREES": ranges.shape[1] > 3, "num_warps": 8}
            self.launch(attention.score, grid, ranks, *tensors, heads, dim, top_k, *sizes, **options)
        arguments = ranks, room, *strided(ranges)[:2], top_k, 2 * self.tiles.block
        self.launch(attention.select, (count,), out, *arguments, num_warps=16)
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
        (count, heads, dim), (_, kv, value), tiles = q.shape, values.shape, self.tiles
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
                *(heads, group, dim, value, self._precision(), tiles.splits, SPAN, piece, columns, members),
                TREES=ranges.shape[1] > 3,
                num_warps=8 if columns > 128 else 4,
                num_stages=1,
            )
            grid, sizes = (
                (cdiv(n * heads, tiles.heads), cdiv(value, columns)),
                (value, tiles.splits, tiles.heads, columns),
            )
            self.launch(attention.merge, grid, out[some], parts, totals, n * heads, *sizes)
        return out

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        out = self.empty(len(logits), dtype=torch.int64)
        arguments = *strided(logits)[:2], filters, keys, ids, logits.shape[1], 2 * self.tiles.block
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
