"""Where a forecast's target lives. The loader's own placement decides, given footprints worked out from its sizes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from experiments.forecast.drafters import DrafterSizes
from experiments.forecast.passes import Tiers
from experiments.forecast.sizes import Sizes
from spec.cli.settings import Settings
from spec.engine.options import EngineOptions
from spec.loading.options import Machine
from spec.loading.placer import Drafting, Placer, Shape
from spec.loading.plan import Plan
from target.base.errors import UserError
from target.machine.placement import GIB, Hardware, amount
from target.models.footprint import Footprint

HOST_GBS, DISK_GBS = 90, 5  # where none is given: two channels of DDR5, and an NVMe SSD
ANY_GIB = 1e9
FLOATS = 16  # of a layer's activations, for each of a token's hidden values


class Placed(NamedTuple):
    """A placement, on hardware that has the speed of each tier that it uses."""

    hardware: Hardware
    plan: Plan | None = None  # None if everything is taken to be in the devices' memory
    tiers: Tiers = Tiers()
    assumed: tuple[str, ...] = ()
    fits: bool = True  # the machine as it was described


def placer_for(target: Sizes, drafter: DrafterSizes, context: int, copies: int) -> Placer:
    """`copies` is how many GPUs hold all but the routed experts. Every layer gets an even share of the pools."""
    head = target.head * target.head_bits / 8
    fixed = copies * (target.fixed_bytes - head) / target.depth
    pools = tuple((pool, math.ceil(size / target.depth)) for pool, size in target.pools)
    cache = math.ceil(sum(size / pool.ratio for pool, size in pools if pool.ratio))
    routed = int(target.routed_bytes / max(sum(target.mixtures), 1))
    layers = [
        Footprint((), int(fixed) + size, cache, FLOATS * target.hidden, size, pools=pools)
        for size in (routed * mixture for mixture in target.mixtures)
    ]
    layers = [replace(layer, expert_matrix=layer.experts // target.experts // 3) for layer in layers]
    ends = (Footprint(copied=int(copies * size)) for size in (target.table_bytes, head))
    drafting = Drafting(Footprint(copied=int(drafter.held)), drafter.block, drafter.taps) if drafter.held else None
    shape = Shape(target.hidden, target.vocab, context, last_cut=target.last_cut, pipelines=not target.recurrence.state)
    return Placer([next(ends), *layers, next(ends)], shape, drafting)


def memory_unknown(given: Hardware) -> bool:
    """Returns whether the user gave a machine's speeds, and not its memory."""
    return not (given.memory_gib or given.host_gib) and bool(given.bandwidth_gbs or given.host_bandwidth_gbs)


def fits_in(
    settings: Settings, hardware: Hardware, target: Sizes, drafter_for: Callable[[Sizes], DrafterSizes]
) -> bool:
    """Returns whether the models and their caches fit this memory, with nothing on disk."""
    if target.bytes > sum(hardware.rooms) + (hardware.host.usable if hardware.host else 0):
        return False
    asked, copies = settings.predict, hardware.count if settings.split == "experts" else 1
    placer, options = (
        placer_for(target, drafter_for(target), asked.context, copies),
        EngineOptions(asked.context, asked.requests),
    )
    return placer.place(options, replace(hardware, disk_gbs=None), Machine(split=settings.split)).fits


def place(settings: Settings, hardware: Hardware, target: Sizes, drafter: DrafterSizes) -> Placed:
    """A tier that is needed, and that the user did not describe, is assumed. One that was described is binding."""
    asked, machine = settings.predict, settings.machine()
    placer = placer_for(target, drafter, asked.context, hardware.count if settings.split == "experts" else 1)
    options, assumed = EngineOptions(asked.context, asked.requests), []
    plan = alone = placer.place(options, hardware, machine)
    if not plan.fits and memory_unknown(settings.hardware):
        return Placed(hardware, assumed=("The weights are taken to fit. Give hardware.memory_gib to check that.",))
    if hardware.card and not hardware.host_gib:
        plan = placer.place(options, replace(hardware, host_gib=ANY_GIB), machine)
        plan = plan._replace(hardware=hardware)
        if plan.host:
            assumed.append(f"The host is taken to have {amount(plan.host)} to spare. Give hardware.host_gib.")
    elif not (plan.fits or hardware.host_gib or hardware.disk_gbs):
        plan = placer.place(options, replace(hardware, disk_gbs=DISK_GBS), machine)
    if not plan.fits:
        if asked.baseline_tps:
            return unplaced(hardware)
        raise refusal(plan, target)
    if plan.host and not hardware.host_bandwidth_gbs:
        hardware = replace(hardware, host_bandwidth_gbs=HOST_GBS)
        assumed.append(f"The host's memory is taken to give {HOST_GBS} GB/s. Give hardware.host_bandwidth_gbs.")
    if plan.disk and not hardware.disk_gbs:
        hardware = replace(hardware, disk_gbs=DISK_GBS)
        assumed.append(f"The disk is taken to read {DISK_GBS} GB/s. Give hardware.disk_gbs.")
    offload = plan.offload
    experts = sum(target.mixtures[: max(offload.experts, offload.layers)]) / max(sum(target.mixtures), 1)
    cached = min(offload.cache / plan.disk, 1) if plan.disk else 1
    tiers = Tiers(offload.layers / target.depth, experts if hardware.card else 0, cached)
    return Placed(hardware, plan, tiers, tuple(assumed), alone.fits)


def unplaced(hardware: Hardware) -> Placed:
    note = "The weights do not seem to fit this hardware's memory. Given your plain speed, they are taken to."
    return Placed(hardware, assumed=(note,), fits=False)


def refusal(plan: Plan, target: Sizes) -> UserError:
    weights = f"The weights take {amount(int(target.bytes))}"
    remedies = ["fewer predict.bits", "more memory"]
    if target.routed:
        weights += f", of which {amount(int(target.routed_bytes))} are routed experts"
        if not ((plan.shortfall and plan.hardware.card) or plan.hardware.disk_gbs):
            remedies.append("hardware.disk_gbs, to read the experts from a disk")
    if plan.disk:
        remedies.append(f"an offload.cache_gib below {plan.offload.cache / GIB:.3g}")
    return UserError(f"{plan.verdict()}\n{weights}. Try {', or '.join(remedies)}.")
