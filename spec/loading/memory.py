"""Whether a target and its drafter fit a machine, from their headers alone. docs/memory.md explains each line."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from spec.engine.options import DEFAULT_CONTEXT, SHORT_CONTEXT, EngineOptions
from spec.engine.pages import pool_size
from spec.engine.tap_buffer import buffer_pages
from spec.loading.resolve import ResolvedOptions
from target.batch import CPU_CHUNK, GPU_CHUNK, MICRO_BATCHES, PAGE_SIZE, TABLE_STEP
from target.capture import SPARE_BYTES
from target.checkpoint.weight import Weight
from target.errors import UserError
from target.footprint import FLOAT, Footprint, weigh_target
from target.kernels.matrix import QUANTS, Repack
from target.padding import bucket
from target.placement import Hardware, amount, split

log = logging.getLogger(__name__)

MOST_SUGGESTED = 64  # GPUs


class Offload(NamedTuple):
    """What stays on the CPU: the routed experts of this many layers, and this many whole ones, from the first."""

    experts: int
    layers: int

    def describe(self) -> str:
        parts = [f"{self.layers} whole layers"] if self.layers else []
        if self.experts > self.layers:
            parts.append(f"the experts of {self.experts} layers")
        return " and ".join(parts)


NO_OFFLOAD = Offload(0, 0)


class Device(NamedTuple):
    """The layers that one device holds, and the memory that it needs."""

    layers: range
    needs: dict[str, int]  # bytes, by purpose

    @property
    def total(self) -> int:
        return sum(self.needs.values())


class Plan(NamedTuple):
    """A division of the models among a machine's devices, which may or may not fit."""

    hardware: Hardware
    context: int
    devices: list[Device]  # those that hold something
    offload: Offload = NO_OFFLOAD
    host: int = 0  # the bytes that are offloaded to the CPU
    prefill_chunk: int | None = None  # on GPUs, the one that the plan allows for

    @property
    def total(self) -> int:
        return sum(device.total for device in self.devices)

    @property
    def shortfall(self) -> int:
        rooms = self.hardware.rooms[-len(self.devices) :]
        return sum(max(device.total - room, 0) for device, room in zip(self.devices, rooms, strict=True))

    def verdict(self) -> str:
        count, label = self.hardware.count, self.hardware.label
        amounts = f"{amount(self.total)} is needed, and {amount(sum(self.hardware.rooms))} is usable"
        place = f"{count} x {label}" if count > 1 else label
        if self.shortfall:
            return f"It does not fit {place}: {amounts}, so it is {amount(self.shortfall)} short."
        return f"It fits {place}: {amounts}."


class MemoryEstimate:
    """The footprints of a pair: the target's embedding, layers and head, and the drafter, which joins the head."""

    def __init__(
        self, resolved: ResolvedOptions, paired: bool = False, weights: Mapping[str, Weight] | None = None
    ) -> None:
        """`paired` counts a baseline's cache and workspace too. `weights` replace the checkpoint's."""
        self.resolved, self.paired = resolved, paired
        self.target = weigh_target(resolved.architecture, weights or resolved.checkpoint.weights, resolved.packing)
        self.drafter = resolved.drafter.footprint(resolved.packing) if resolved.drafter else Footprint()
        self.weights = [0, *accumulate(piece.weights for piece in self.target)]
        self.caches = [0, *accumulate(piece.cache for piece in self.target)]
        self.experts = [0, *accumulate(piece.experts for piece in self.target)]
        self.drafter_weights = self.drafter.weights

    def repacked(self, repack: Repack) -> "MemoryEstimate":
        return MemoryEstimate(self.resolved.repacked(repack), self.paired)

    def context(self, options: EngineOptions) -> int:
        return min(options.context or DEFAULT_CONTEXT, self.resolved.architecture.context)

    def loads(
        self, options: EngineOptions, gpu: bool, offloaded: int = 0, pipelined: bool = False
    ) -> Callable[[range], dict[str, int]]:
        """Returns a function from a run of pieces to the bytes that its device needs, by purpose.

        The experts of the first `offloaded` layers are left out. If `pipelined`, the layers take micro-batches.
        """
        architecture, drafter, pieces = self.resolved.architecture, self.resolved.drafter, len(self.target)
        context = self.context(options)
        width, engines = 1 + (max(drafter.block, self.resolved.nodes) if drafter else 0), 1 + self.paired
        slots = pool_size(context, width, options.batch_size, options.cache_tokens) * PAGE_SIZE
        chunk = options.prefill_chunk or (GPU_CHUNK if gpu else CPU_CHUNK)
        rows = min(chunk, options.batch_size * context) + options.batch_size * width
        rows = bucket(rows) if gpu else rows
        at_once = min(rows, 3 * GPU_CHUNK // 2) if pipelined else rows
        step = FLOAT * (at_once * self.target[1].floats + (rows - at_once) * architecture.hidden)
        if gpu and architecture.scores_positions:
            step += FLOAT * at_once * (context + TABLE_STEP * PAGE_SIZE)  # the indexer's score of every position
        logits = FLOAT * options.batch_size * width * architecture.vocab
        # The taps are held as the layers give them, then joined, and again as the drafter's input.
        tapped = architecture.hidden * (drafter.taps if drafter else 0)
        taps, tap_buffer = (
            3 * FLOAT * rows * tapped,
            FLOAT * PAGE_SIZE * buffer_pages(slots // PAGE_SIZE, tapped) * tapped,
        )
        drafting = with_spares(FLOAT * rows * self.drafter.floats) + with_spares(2 * logits) if drafter else 0

        drafter_weights = self.drafter_weights + (self.drafter.repeated if gpu else 0)

        def needs(run: range) -> dict[str, int]:
            last, away = run.stop == pieces, max(run.start, min(run.stop, 1 + offloaded))
            weights = self.weights[run.stop] - self.weights[run.start] - self.experts[away] + self.experts[run.start]
            # A drafter on a later device than the embedding may look tokens up in a copy of it.
            embedding = self.weights[1] if run.start and drafter and drafter.borrows_embedding else 0
            return {
                "target weights": weights,
                "target cache": (self.caches[run.stop] - self.caches[run.start]) * slots * engines,
                "drafter weights": drafter_weights + embedding if last else 0,
                "drafter cache": self.drafter.cache * slots if last else 0,
                "taps": taps,
                "tap buffer": tap_buffer if last else 0,
                "workspace": with_spares(step + logits) * engines + drafting if last else with_spares(step) * engines,
            }

        return needs

    def plan(self, options: EngineOptions, hardware: Hardware, offload: Offload = NO_OFFLOAD) -> Plan:
        """On GPUs, an unset `prefill_chunk` is the largest that fits, so that it never costs a GPU or an offload."""
        pipelined = hardware.card and hardware.count > 1 and offload == NO_OFFLOAD
        chunks: list[int | None] = [options.prefill_chunk]
        if hardware.card and options.prefill_chunk is None:
            chunks = [*([MICRO_BATCHES * GPU_CHUNK] if pipelined else []), GPU_CHUNK, GPU_CHUNK // 2]
        for chunk in chunks:
            if not (plan := self._plan(replace(options, prefill_chunk=chunk), hardware, offload, pipelined)).shortfall:
                break
        return plan

    def _plan(self, options: EngineOptions, hardware: Hardware, offload: Offload, pipelined: bool) -> Plan:
        needs = self.loads(options, hardware.card, offload.experts, pipelined)
        layers = range(self.resolved.architecture.depth)
        pieces = range(offload.layers + bool(offload.layers), len(self.target))  # the embedding goes with layer 0
        runs = split(len(pieces), hardware.rooms, lambda run: sum(needs(pieces[run.start : run.stop]).values()))
        runs = [pieces[run.start : run.stop] for run in runs]
        devices = [Device(layers[max(run.start - 1, 0) : run.stop - 1], needs(run)) for run in runs]
        host = sum(needs(range(pieces.start)).values()) + self.experts[1 + offload.experts]
        host = 0 if offload == NO_OFFLOAD else host
        return Plan(hardware, self.context(options), devices, offload, host, options.prefill_chunk)

    def offloaded(self, options: EngineOptions, hardware: Hardware) -> Plan | None:
        """Returns the plan that fits with the least on the CPU. Experts go first: a token reads few of their bytes."""
        depth = self.resolved.architecture.depth
        experts = depth if self.experts[-1] else 0
        steps = [Offload(n, 0) for n in range(1, experts + 1)] + [Offload(experts, n) for n in range(1, depth)]
        at = bisect_left(steps, True, key=lambda offload: not self.plan(options, hardware, offload).shortfall)
        return self.plan(options, hardware, steps[at]) if at < len(steps) else None

    def remedies(self, options: EngineOptions, hardware: Hardware) -> list[str]:
        """Returns the single changes that would each make the models fit."""
        plan, found = self.plan(options, hardware), []

        def short(context: int) -> bool:
            return self.plan(replace(options, context=context), hardware).shortfall > 0

        contexts = range(SHORT_CONTEXT, plan.context, SHORT_CONTEXT)
        if fitting := bisect_left(contexts, True, key=short):
            found.append(f"context={contexts[fitting - 1]}")
        found += [
            name
            for name, changed in self._lighter()
            if not MemoryEstimate(changed, self.paired).plan(options, hardware).shortfall
        ]
        if hardware.card and hardware.usable:
            counts = range(max(hardware.count + 1, plan.total // hardware.usable), MOST_SUGGESTED + 1)
            enough = next((n for n in counts if not self.plan(options, replace(hardware, count=n)).shortfall), None)
            if enough:
                found.append(f"hardware.count={enough}")
            if rest := self.offloaded(options, hardware):
                found.append(f"{rest.offload.describe()} on the CPU ({amount(rest.host)}), as a run does unasked")
        room = min(sum(hardware.rooms) - plan.total, -plan.shortfall) + self.weights[-1]
        if room > 1e8:
            found.append(f"a target whose weights take at most {room / 1e9:,.1f} GB")
        return found or ["a machine with more memory"]

    def _lighter(self) -> Iterator[tuple[str, ResolvedOptions]]:
        resolved, drafter, packing = self.resolved, self.resolved.drafter, self.resolved.packing
        quants = [] if packing.exact else QUANTS
        if drafter:
            yield from ((name, replace(resolved, drafter=spec)) for name, spec in drafter.lighter(quants).items())
        if packing.cache == "f32" and not packing.exact:
            yield "cache.dtype=auto", replace(resolved, packing=packing._replace(cache="auto"))
        if drafter:
            yield "drafter=none", replace(resolved, drafter=None)
        yield from ((f"target.quant={q}", replace(resolved, packing=packing._replace(quant=q))) for q in quants)


def advice(remedies: list[str]) -> str:
    return f"Any one of these would fit: {'; '.join(remedies)}."


def with_spares(step: int) -> int:
    """Returns the bytes of the largest recorded step, plus those of the other steps that are kept beside it."""
    return step + min(SPARE_BYTES, 31 * step)


def check_fit(estimate: MemoryEstimate, options: EngineOptions, overcommit: bool) -> bool:
    """Returns whether the weights and one request fit this machine. If not, only `overcommit` lets the run go on.

    A run that would not fit with full KV caches only gets a warning, as it may never fill them.
    """
    here = Hardware()
    full, least = estimate.plan(options, here), options.least
    if not full.shortfall:
        log.info("Memory: at most %s of a usable %s.", amount(full.total), amount(here.usable))
        return True
    if not (plan := estimate.plan(least, here)).shortfall:
        log.warning(
            "If every request fills its context of %d tokens, memory will be %s short. %s",
            *(full.context, amount(full.shortfall), advice(estimate.remedies(options, here))),
        )
        return True
    if not overcommit:
        raise UserError(
            f"{estimate.resolved.label}: {plan.verdict()}\n{advice(estimate.remedies(least, here))}\n"
            "task=plan shows every part. overcommit=true runs it anyway, reading weights from disk at each step."
        )
    log.warning("%s Weights will be read from disk at each step, so timings will measure the disk.", plan.verdict())
    return False
