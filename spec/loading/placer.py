"""Places a pair of models on a machine's GPUs, memory and disk. The loader, the plan and the forecast all use this.

docs/devices.md has the order in which things give way.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from spec.engine.options import DEFAULT_CONTEXT, EngineOptions
from spec.engine.tap_buffer import buffer_pages
from spec.loading.options import Machine
from spec.loading.plan import EMBEDDING_ONLY, NO_OFFLOAD, Device, Offload, Plan
from target.checkpoint.direct import room_for
from target.machine.placement import GIB, Hardware, split
from target.models.footprint import FLOAT, Footprint
from target.offload.cache import READERS
from target.step.batch import CPU_CHUNK, GPU_CHUNK, MICRO_BATCHES, PAGE_SIZE, TABLE_STEP
from target.step.capture import SPARE_BYTES
from target.step.padding import bucket

LEAST_MATRICES = 24  # a cache that is sized unasked holds at least this many, which is eight experts
FIXED = {"recent rows": None, "recurrent states": "state", "round log": "log"}  # by their `Pool.recurrent`


class Shape(NamedTuple):
    """The target's sizes that a step's working memory depends on."""

    hidden: int
    vocab: int
    context: int
    scores_positions: bool = False
    span: int = 1
    last_cut: int | None = None  # the last layer that can be a device's first, if not any can
    pipelines: bool = True  # whether a step can be cut into micro-batches
    embedding: int = 0  # its bytes, unless the head needs them too


class Drafting(NamedTuple):
    """What a drafter adds to the plan."""

    footprint: Footprint
    drafts: int  # the most in a round
    taps: int = 0
    borrows_embedding: bool = False
    embedding: int = 0  # the bytes of its own


class Placer:
    """Holds the footprints of the target's embedding, layers and head, and of the drafter, which joins the head."""

    def __init__(
        self, target: Sequence[Footprint], shape: Shape, drafting: Drafting | None, paired: bool = False
    ) -> None:
        """`paired` counts a baseline's cache and workspace too."""
        self.target, self.shape, self.drafting, self.paired = target, shape, drafting, paired
        self.depth, self.drafter = len(target) - 2, drafting.footprint if drafting else Footprint()
        self.weights = [0, *accumulate(piece.weights for piece in target)]
        self.caches = [0, *accumulate(piece.cache for piece in target)]
        self.experts = [0, *accumulate(piece.experts for piece in target)]
        self.drafter_weights = self.drafter.weights
        self.expert_matrix = room_for(max(piece.expert_matrix for piece in target))

    def context(self, options: EngineOptions) -> int:
        return min(options.context or DEFAULT_CONTEXT, self.shape.context)

    def loads(
        self, options: EngineOptions, gpu: bool, offload: Offload = NO_OFFLOAD, pipelined: bool = False
    ) -> Callable[[range], dict[str, int]]:
        """Returns a function from a run of pieces to the bytes that its device needs, by purpose.

        Offloaded experts and an offloaded embedding are left out. If `pipelined`, the layers take micro-batches.
        """
        shape, drafter, pieces = self.shape, self.drafting, len(self.target)
        context = self.context(options)
        width, engines = 1 + (drafter.drafts if drafter else 0), 1 + self.paired
        chunk = options.prefill_chunk or (GPU_CHUNK if gpu else CPU_CHUNK)
        capacity = options.capacity(context, chunk, shape.span, width - 1, width)
        slots = capacity.pages * PAGE_SIZE
        rows = min(chunk, options.batch_size * context) + options.batch_size * width
        rows = bucket(rows) if gpu else rows
        at_once = min(rows, 3 * GPU_CHUNK // 2) if pipelined else rows
        step = FLOAT * (at_once * self.target[1].floats + (rows - at_once) * shape.hidden)
        if gpu and shape.scores_positions:
            step += FLOAT * at_once * (context + TABLE_STEP * PAGE_SIZE)  # the indexer's score of every position
        logits = FLOAT * options.batch_size * width * shape.vocab
        # The taps are held as the layers give them, then joined, and again as the drafter's input.
        tapped = shape.hidden * (drafter.taps if drafter else 0)
        taps = 3 * FLOAT * rows * tapped
        tap_buffer = FLOAT * PAGE_SIZE * buffer_pages(capacity.pages, tapped) * tapped
        drafting = with_spares(FLOAT * rows * self.drafter.floats) + with_spares(2 * logits) if drafter else 0

        drafter_weights = self.drafter_weights + (self.drafter.repeated if gpu else 0)
        drafter_weights -= drafter.embedding if drafter and offload.embedding and shape.embedding else 0

        def fixed(piece: Footprint, kind: str | None = None) -> int:
            """Returns the bytes of the piece's pools of one kind that do not grow with the context."""
            return sum(capacity.pooling(pool).first * size for pool, size in piece.pools if pool.recurrent == kind)

        sums = {name: [0, *accumulate(fixed(piece, kind) for piece in self.target)] for name, kind in FIXED.items()}

        def needs(run: range) -> dict[str, int]:
            last, away = run.stop == pieces, max(run.start, min(run.stop, 1 + offload.experts))
            weights = self.weights[run.stop] - self.weights[run.start] - self.experts[away] + self.experts[run.start]
            weights -= shape.embedding * (offload.embedding and 0 in run)
            # A drafter on a later device than the embedding may look tokens up in a copy of it.
            embedding = self.weights[1] if run.start and drafter and drafter.borrows_embedding else 0
            return {
                "target weights": weights,
                "target cache": (self.caches[run.stop] - self.caches[run.start]) * slots * engines,
                **{name: (held[run.stop] - held[run.start]) * engines for name, held in sums.items() if held[-1]},
                "drafter weights": drafter_weights + embedding if last else 0,
                "drafter cache": self.drafter.cache * slots + fixed(self.drafter) if last else 0,
                "taps": taps,
                "tap buffer": tap_buffer if last else 0,
                "workspace": with_spares(step + logits) * engines + drafting if last else with_spares(step) * engines,
            }

        return needs

    def plan(self, options: EngineOptions, hardware: Hardware, offload: Offload = NO_OFFLOAD) -> Plan:
        """An unset `prefill_chunk` is the largest that fits, so that it never costs a GPU or an offload.

        A CPU takes a large one only if its experts are on disk, as each chunk reads nearly all of them.
        """
        pipelined = self._pipelines(hardware, offload)
        chunks: list[int | None] = [options.prefill_chunk]
        if hardware.card and options.prefill_chunk is None:
            chunks = [*([MICRO_BATCHES * GPU_CHUNK] if pipelined else []), GPU_CHUNK, GPU_CHUNK // 2]
        elif offload.cache and options.prefill_chunk is None:
            chunks = [GPU_CHUNK, None]
        for chunk in chunks:
            if not (plan := self._plan(replace(options, prefill_chunk=chunk), hardware, offload)).shortfall:
                break
        return plan

    def _pipelines(self, hardware: Hardware, offload: Offload) -> bool:
        return hardware.card and hardware.count > 1 and not offload.computes and self.shape.pipelines

    def resized(self, plan: Plan, options: EngineOptions) -> Plan:
        """Returns the same placement with another context and cache."""
        runs = [device.pieces for device in plan.devices]
        return self._plan(replace(options, prefill_chunk=plan.prefill_chunk), plan.hardware, plan.offload, runs)

    def _plan(self, options: EngineOptions, hardware: Hardware, offload: Offload, runs: Sequence[range] = ()) -> Plan:
        """`runs` are each device's pieces, if they are settled."""
        needs = self.loads(options, hardware.card, offload, self._pipelines(hardware, offload))
        layers = range(self.depth)
        pieces = range(offload.layers + bool(offload.layers), len(self.target))  # the embedding goes with layer 0
        last = len(self.target) if self.shape.last_cut is None else 1 + self.shape.last_cut
        cuts = [*(piece for piece in pieces if piece <= last or piece == pieces.start), pieces.stop]

        def between(run: range) -> range:
            return range(cuts[run.start], cuts[run.stop])

        if not runs:
            runs = [*map(between, split(len(cuts) - 1, hardware.rooms, lambda run: sum(needs(between(run)).values())))]
        devices = [Device(layers[max(run.start - 1, 0) : run.stop - 1], needs(run), run) for run in runs]
        experts = held = self.experts[1 + offload.experts]
        if offload.cache and experts:  # each reader also has a buffer for one matrix
            held = min(offload.cache, experts) + READERS * self.expert_matrix
        host = (self.shape.embedding + (self.drafting.embedding if self.drafting else 0)) * offload.embedding
        if hardware.card and offload.computes:
            host = sum(needs(range(pieces.start)).values()) + held
        elif offload.cache:
            devices[0].needs["expert cache"] = held
        disk = experts if offload.cache else 0
        return Plan(hardware, self.context(options), devices, offload, host, options.prefill_chunk, disk)

    def offloaded(self, options: EngineOptions, hardware: Hardware) -> Plan | None:
        """Returns the plan that fits with the least on the CPU. The embedding goes first, then experts, then layers.

        That is the order of how much of their bytes a token reads.
        """
        if self.shape.embedding and not (plan := self.plan(options, hardware, EMBEDDING_ONLY)).shortfall:
            return plan
        experts = self.depth if self.experts[-1] else 0
        layers = range(1, self.depth if self.shape.last_cut is None else 1 + self.shape.last_cut)
        steps = [Offload(n, 0) for n in range(1, experts + 1)] + [Offload(experts, n) for n in layers]
        at = bisect_left(steps, True, key=lambda offload: not self.plan(options, hardware, offload).shortfall)
        return self.plan(options, hardware, steps[at]) if at < len(steps) else None

    def streamed(self, options: EngineOptions, plan: Plan) -> Plan | None:
        """Returns the plan with the CPU's experts on disk, and the largest cache of them that fits, if any does."""
        hardware, least = plan.hardware, LEAST_MATRICES * self.expert_matrix
        offload = plan.offload if hardware.card else Offload(self.depth, 0)
        smallest = self.plan(options, hardware, offload.cached(least))
        if not (smallest.disk and smallest.fits and (memory := hardware.host if hardware.card else hardware)):
            return None
        gib = (least + memory.usable - (smallest.host if hardware.card else smallest.total)) / GIB
        unit = 10 ** (math.floor(math.log10(gib)) - 2)  # so that the setting has three digits
        return self.plan(options, hardware, offload.cached(int(gib // unit * unit * GIB)))

    def place(self, options: EngineOptions, hardware: Hardware, asked: Machine) -> Plan:
        """Fills the GPUs, then the host's memory, and then, given a cache's size or a disk's speed, the disk."""
        cache = math.ceil((asked.offload_cache_gib or 0) * GIB)
        counts = asked.offload_experts, asked.offload_layers
        experts, layers = (min(count or 0, self.depth) for count in counts)
        offload = Offload(experts, layers) if hardware.card else NO_OFFLOAD
        plan = self.plan(options, hardware, offload)
        if hardware.card and plan.shortfall and counts == (None, None) and (hardware.offloads or cache):
            plan = self.offloaded(options, hardware) or plan
        offload = (plan.offload if hardware.card else Offload(self.depth, 0)).cached(cache)
        if cache and self.experts[1 + offload.experts]:
            return self.plan(options, hardware, offload)
        if hardware.disk_gbs and not plan.fits:
            return self.streamed(options, plan) or plan
        return plan


def with_spares(step: int) -> int:
    """Returns the bytes of the largest recorded step, plus those of the other steps that are kept beside it."""
    return step + min(SPARE_BYTES, 31 * step)
