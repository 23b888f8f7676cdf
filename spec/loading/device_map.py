"""Decides which of this machine's devices holds each part of the target."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, cast

import torch

from spec.engine.options import EngineOptions
from spec.loading.context import Room, host_room
from spec.loading.memory import MemoryEstimate, advice, check_fit
from spec.loading.options import Machine
from spec.loading.plan import EMBEDDING_ONLY, NO_OFFLOAD, Plan
from spec.loading.repacking import choose_repack, repacked_for
from target.base.errors import UserError
from target.kernels.matrix import Packing, Repack
from target.kernels.ops import Kernels
from target.kernels.select import select_kernels, triton_problem
from target.machine.devices import CPU, ON_CPU, Gpus, describe_gpus, find_devices
from target.machine.limits import default_threads
from target.machine.names import TRITON
from target.machine.placement import GIB, Hardware, amount
from target.models.target import Places
from target.offload.cache import ExpertCache

log = logging.getLogger(__name__)


class DeviceMap(NamedTuple):
    """The devices that hold the target, and how the part on the CPU is kept."""

    devices: list[torch.device]  # the last has the head and the drafter
    plan: Plan | None = None  # None where the CPU's memory holds everything
    resident: bool = True  # whether what stays on the CPU fits in its memory
    repack: Repack = False  # how the weights that stay on the CPU are repacked
    held: int = 0  # the bytes of the CPU's memory that one request needs
    rooms: Sequence[Room] = ()  # what a longer context would have to fit
    shrunk: EngineOptions | None = None  # the engine's sizes, if those that nobody set have had to shrink

    def build(self, machine: Machine, packing: Packing, depth: int) -> tuple[Kernels, Places]:
        """Returns the head's kernels, and the `Places` that give every layer and offloaded expert its kernels."""
        exact, stored, threads = packing.exact, packing.cache, machine.threads
        if self.plan and self.plan.disk:  # the kernels' threads spin, so the readers need a core of their own
            threads = threads or max(default_threads() - 1, 1)
        own = [select_kernels(machine.kernels, threads, exact, device, stored) for device in self.devices]
        if not self.plan:
            return own[0], Places()
        if self.plan.prefill_chunk and not own[-1].interpreted:
            own[-1].prefill_chunk = self.plan.prefill_chunk
        gpus, offload = self.plan.hardware.card, self.plan.offload
        host = cache(lambda: select_kernels("auto", threads, exact, CPU, stored) if gpus else own[0])
        layers = {n: kernels for kernels, device in zip(own, self.plan.devices, strict=True) for n in device.layers}
        layers = {n: layers.get(n) or host() for n in range(depth)}
        experts = {n: host() for n in range(offload.experts)}
        return own[-1], Places(layers, experts, expert_cache=ExpertCache(offload.cache) if offload.cache else None)


def on_cpu(
    estimate: MemoryEstimate, options: EngineOptions, machine: Machine, devices: list[torch.device]
) -> DeviceMap:
    """The repacking is chosen as if no expert were on disk, as it changes the rounding and the cache must not."""
    estimate = repacked_for(estimate, options, Hardware())
    plan, resident = check_fit(estimate, options, machine)
    mapped = sum(piece.weights - piece.copied for piece in (*estimate.target, estimate.drafter))  # these can give way
    held = estimate.place(options.least, Hardware(), machine).total - mapped
    room = host_room(lambda sizes: estimate.resized(plan, sizes).total)
    return DeviceMap(devices, plan if plan.disk else None, resident, estimate.resolved.packing.repack, held, [room])


def working_gpus(devices: list[torch.device], machine: Machine) -> Gpus:
    gpus = describe_gpus(devices)
    if gpus.usable and machine.device == machine.kernels == "auto" and (problem := triton_problem(gpus.devices[-1])):
        raise UserError(f"Triton does not work on {gpus.label}: {problem}")
    return gpus


def check_as_when_idle(plan: Plan, idle: Plan) -> None:
    """The CPU rounds differently from a GPU, so other programs must not decide what runs on it."""
    if idle.shortfall or (not plan.shortfall and plan.offload[:2] == idle.offload[:2]):
        return
    experts, layers = plan.offload[:2]
    remedy = "device=cpu" if plan.shortfall else f"offload.experts={experts} offload.layers={layers}"
    raise UserError(
        "Other programs hold GPU memory that this model needs, and moving more of it to the CPU may change its text. "
        f"Close them (nvidia-smi lists them), or accept that with {remedy}."
    )


def with_cache_that_fits(estimate: MemoryEstimate, options: EngineOptions, gpus: Hardware) -> EngineOptions:
    """Halves a cache that nobody sized, down to one context, so that no weight leaves the GPUs for its sake.

    An unset context is halved too, if that is all that keeps work from the CPU.
    """

    def needs_the_cpu(sizes: EngineOptions) -> bool:
        return all(estimate.plan(sizes, gpus, offload).shortfall for offload in (NO_OFFLOAD, EMBEDDING_ONLY))

    if options.cache_tokens and options.most_tokens in (None, options.cache_tokens):
        return options
    context = estimate.context(options)
    tokens = options.cache_tokens or options.batch_size * context
    while tokens > context and estimate.plan(options, gpus).shortfall:
        options = replace(options, cache_tokens=(tokens := max(tokens // 2, context)))
    if options.context or not needs_the_cpu(options):
        return options
    short = replace(options, context=context // 2, cache_tokens=context // 2, most_tokens=None)
    return options if needs_the_cpu(short) else short


def map_devices(wanted: MemoryEstimate, options: EngineOptions, machine: Machine) -> DeviceMap:
    """Uses as few GPUs as will hold the models. If all are too few, the cache shrinks and then weights leave."""
    resolved = wanted.resolved
    devices = find_devices(machine.device, machine.kernels)
    asked = machine.offload_experts or machine.offload_layers
    # Triton's interpreter counts as one GPU with unlimited memory.
    unlimited = Hardware(card=True, memory_gib=1 << 20)
    gpus = Gpus(card=True, memory_gib=unlimited.memory_gib, host_gib=Hardware().memory / GIB, free={CPU: unlimited})
    if devices[0].type == "cuda":
        try:
            gpus = working_gpus(devices, machine)
        except UserError as error:
            if (machine.device, machine.kernels) != ("auto", "auto"):
                raise
            log.warning("%s: %s", ON_CPU, error)
            devices = [CPU]
    if devices[0].type != "cuda" and machine.kernels not in TRITON:
        if asked:
            raise UserError("`offload` keeps part of a model off the GPUs, and this run uses none. Drop it.")
        return on_cpu(wanted, options, machine, devices)

    estimate, usual = wanted.repacked(False), options
    plans = (estimate.place(usual, replace(gpus, count=count), machine) for count in range(1, gpus.count))
    plan = next((plan for plan in plans if not plan.shortfall and (asked or plan.offload == NO_OFFLOAD)), None)
    if not (plan or (asked and not estimate.place(usual, gpus, machine).shortfall)):
        options = with_cache_that_fits(estimate, usual, gpus)
    plan = plan or estimate.place(options, gpus, machine)
    if not asked:
        check_as_when_idle(plan, estimate.place(options, gpus.when_idle, machine))
    problem = f"{resolved.label}: {plan.verdict()}"
    if plan.shortfall and machine.device == "auto" and not asked and machine.kernels not in TRITON:
        log.warning("%s %s.", problem, ON_CPU)
        return on_cpu(wanted, usual, machine, [CPU])
    if plan.shortfall or (plan.host_shortfall and not machine.overcommit):
        raise UserError(f"{problem}\n{advice(estimate.remedies(options, gpus))}")

    devices = cast(Gpus, plan.hardware).devices[-len(plan.devices) :]
    for device, held in zip(devices, plan.devices, strict=True):
        log.info("Memory: %s holds %d layers in at most %s.", device, len(held.layers), amount(held.total))
    repack = resolved.packing.repack
    if shrunk := options if options != usual else None:
        sizes = f"{options.cache_tokens:,}", f"{plan.context:,}"
        log.info("Memory: the requests share a cache of %s tokens, and each has a context of %s.", *sizes)
    if (offload := plan.offload).embedding:
        log.info("Memory: the embedding stays in the host's memory, where the GPU reads it.")
    elif offload.computes:
        log.warning("The CPU keeps %s (%s), which slows every step.", offload.describe(), amount(plan.host))
        repack = choose_repack(
            resolved,
            lambda choice: wanted.repacked(choice).plan(options, gpus, offload._replace(cache=0)).host,
            Hardware(),
        )
    hosted = wanted.repacked(repack)
    rooms = [*gpu_rooms(estimate, plan, devices), host_room(lambda sizes: hosted.resized(plan, sizes).host)]
    return DeviceMap(devices, plan, plan.fits, repack, hosted.plan(options, gpus, offload).host, rooms, shrunk)


def gpu_rooms(estimate: MemoryEstimate, plan: Plan, devices: list[torch.device]) -> list[Room]:
    def needs(number: int, sizes: EngineOptions) -> int:
        return estimate.resized(plan, sizes).devices[number].total

    usable, shared = plan.hardware.rooms[-len(devices) :], cast(Gpus, plan.hardware).shared
    return [Room(str(device), usable[n], partial(needs, n), shared) for n, device in enumerate(devices)]
