"""The one loader: from resolved options, through the memory plan, to an engine."""

import logging
from collections import Counter
from dataclasses import asdict, replace
from typing import TypeVar

from drafter.lookup.drafters import mixed
from spec.bench.verdict import STANDIN_NOTE
from spec.engine.loop import Loop
from spec.engine.options import EngineOptions
from spec.engine.precompile import precompile
from spec.loading.context import adapted_room, enlarged
from spec.loading.device_map import DeviceMap, map_devices
from spec.loading.memory import MemoryEstimate
from spec.loading.options import Machine
from spec.loading.ranks import lead
from spec.loading.repacking import affordable, check_free
from spec.loading.resolve import ResolvedOptions
from spec.policy.base import Fixed, Policy
from target.base.errors import UserError
from target.base.progress import no_progress, progress
from target.kernels.keeping import keeping
from target.kernels.loader import Loader
from target.kernels.matrix import NATIVE
from target.kernels.select import select_kernels
from target.machine.devices import find_devices
from target.models.adapter import Adapted
from target.models.load import QUICK_BYTES, page_in
from target.models.target import Target
from target.state.cache_range import safe_cache

log = logging.getLogger(__name__)

L = TypeVar("L", bound=Loop)


def load(
    kind: type[L],
    resolved: ResolvedOptions,
    policy: Policy,
    machine: Machine,
    options: EngineOptions,
    paired: bool = False,
    target: Target | None = None,
) -> L:
    """Returns an engine that is ready for its first request. Python, the tasks and the server all load through this.

    `paired` leaves room for a baseline beside it. A `target` that is loaded already is used as it is.
    """
    resolved = resolved.under(policy)
    if resolved.drafter and resolved.drafter.fetch:
        if not machine.group and resolved.architecture.native:  # a shortfall is found before the download
            map_devices(MemoryEstimate(resolved, paired), options, machine)
        resolved = resolved.fetched()
    if resolved.drafter:
        policy.check(resolved.drafter)
    resident = False
    if target is None:
        target, device_map = load_target(resolved, machine, options, paired)
        options, resident = enlarged(device_map.shrunk or options, target, device_map.rooms), device_map.resident
    with keeping(target.kernels):
        drafter = resolved.drafter.load(target) if resolved.drafter else None
    if drafter and resolved.with_lookup:
        drafter = mixed(drafter) or drafter
    if resident:
        page_in(target)
    policy = Fixed(resolved.usual_k) if policy.leaves_k else policy
    precompile(engine := kind(target, resolved.tokenizer, drafter, policy, **asdict(options)))
    return engine


def load_target(
    resolved: ResolvedOptions, machine: Machine, options: EngineOptions, paired: bool
) -> tuple[Target, DeviceMap]:
    if resolved.architecture.native:
        cache = safe_cache(resolved.packing.cache, resolved.checkpoint.weights)
        resolved = replace(resolved, packing=resolved.packing._replace(cache=cache))
        target, device_map = load_native(resolved, machine, options, paired)
    else:
        target = adapt(resolved, machine)
        rooms = [adapted_room(target, resolved)] if options.most_tokens else []
        device_map = DeviceMap([target.kernels.device], resident=False, rooms=rooms)
    target.label = resolved.label
    log.info("Target: %s, %s", target.label, describe(resolved, target))
    if target.standin:
        log.info(STANDIN_NOTE)
    for caveat in resolved.architecture.caveats():
        log.warning(caveat)
    return target, device_map


def load_native(
    resolved: ResolvedOptions, machine: Machine, options: EngineOptions, paired: bool
) -> tuple[Target, DeviceMap]:
    estimate, architecture = MemoryEstimate(resolved.repacked(False)), resolved.architecture
    if slow_kinds := sorted({weight.kind for piece in estimate.target for weight in piece.mapped} - NATIVE):
        log.warning("No tuned kernel reads %s, so each step expands those weights, slowly.", " or ".join(slow_kinds))
    if machine.group:
        # Each rank reads its own share in.
        target, rooms = lead(resolved, options, machine, paired)
        return target, DeviceMap([target.kernels.device], resident=False, rooms=rooms)
    device_map = map_devices(MemoryEstimate(resolved, paired), options, machine)
    if device_map.plan and device_map.plan.disk:
        log.info("Memory: %s", device_map.plan.elsewhere()[-1])
    elif machine.offload_cache_gib:
        log.warning("offload.cache_gib has no effect: the CPU has none of this model's routed experts.")
    kernels, places = device_map.build(machine, resolved.packing, architecture.depth)
    repack = affordable(device_map.repack, resolved, kernels)
    check_free(repack, device_map.held, machine.overcommit)
    hosted = bool(device_map.plan and device_map.plan.offload.embedding)
    weights = Loader(resolved.checkpoint.weights, kernels, resolved.packing.quant, repack, hosts_embedding=hosted)
    slow = sum(piece.weights if device_map.plan or repack else piece.copied for piece in estimate.target) > QUICK_BYTES
    with progress("Loading the target", architecture.depth) if slow else no_progress() as advance, keeping(kernels):
        return Target(architecture, resolved.checkpoint, weights, advance, places), device_map


def adapt(resolved: ResolvedOptions, machine: Machine) -> Adapted:
    if machine.group or machine.offload_experts or machine.offload_layers or machine.offload_cache_gib:
        raise UserError(
            "A target that transformers runs takes one process and one device. Drop torchrun and `offload`."
        )
    device = find_devices(machine.device, machine.kernels)[0]
    kernels = select_kernels(machine.kernels, machine.threads, resolved.packing.exact, device, resolved.packing.cache)
    return Adapted(resolved.architecture, resolved.checkpoint, kernels)


def stored_kinds(resolved: ResolvedOptions) -> str:
    """Names the types that hold at least a hundredth of the bytes, the commonest first."""
    sizes: Counter[str] = Counter()
    for weight in resolved.checkpoint.weights.values():
        sizes[weight.kind] += weight.size
    return " + ".join(kind for kind, size in sizes.most_common() if 100 * size >= sizes.total())


def describe(resolved: ResolvedOptions, target: Target) -> str:
    stored = f"stored as {stored_kinds(resolved)}"
    weights = stored if target.quant == "none" else f"{stored}, floats packed to {target.quant}"
    gpus = [str(ops.device) for ops in target.piecewise.back_ends if ops.device.type != "cpu"]
    where = " and ".join(sorted(gpus)) or f"{target.kernels.threads} threads"
    kernels = f"{target.runs_on} on {where}"
    return (
        f"{target.checkpoint.config.get('model_type', str)}, {target.architecture.depth} layers, {weights}, {kernels}"
    )
