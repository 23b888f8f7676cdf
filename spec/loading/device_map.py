"""Decides which of this machine's devices holds each part of the target."""

import logging
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

import torch

from spec.engine.options import EngineOptions
from spec.loading.memory import NO_OFFLOAD, MemoryEstimate, Offload, Plan, advice, check_fit
from spec.loading.options import Machine
from spec.loading.repacking import choose_repack, repacked_for, room_on
from target.devices import CPU, ON_CPU, TRITON, Gpus, describe_gpus, find_devices
from target.errors import UserError
from target.kernels.matrix import Packing, Repack
from target.kernels.reference import Kernels
from target.kernels.select import select_kernels, triton_problem
from target.models.target import Places
from target.placement import Hardware, amount

log = logging.getLogger(__name__)


class DeviceMap(NamedTuple):
    """The devices that hold the target, and how the part on the CPU is kept."""

    devices: list[torch.device]  # the last has the head and the drafter
    plan: Plan | None = None  # None where one device holds everything
    resident: bool = True  # whether what stays on the CPU fits in its memory
    repack: Repack = False  # how the weights that stay on the CPU are repacked

    def build(self, machine: Machine, packing: Packing, depth: int) -> tuple[Kernels, Places]:
        """Returns the head's kernels, and the `Places` that give every layer and offloaded expert its kernels."""
        exact, stored = packing.exact, packing.cache
        own = [select_kernels(machine.kernels, machine.threads, exact, device, stored) for device in self.devices]
        if not self.plan:
            return own[0], Places()
        if self.plan.prefill_chunk and not own[-1].interpreted:
            own[-1].prefill_chunk = self.plan.prefill_chunk
        host = cache(lambda: select_kernels("auto", machine.threads, exact, CPU, stored))
        layers = {n: kernels for kernels, device in zip(own, self.plan.devices, strict=True) for n in device.layers}
        experts = {n: host() for n in range(self.plan.offload.experts)}
        return own[-1], Places({n: layers.get(n) or host() for n in range(depth)}, experts)


def on_cpu(
    estimate: MemoryEstimate, options: EngineOptions, machine: Machine, devices: list[torch.device]
) -> DeviceMap:
    estimate = repacked_for(estimate, options, Hardware())
    return DeviceMap(devices, None, check_fit(estimate, options, machine.overcommit), estimate.resolved.packing.repack)


def working_gpus(devices: list[torch.device], machine: Machine) -> Gpus:
    gpus = describe_gpus(devices)
    if gpus.usable and machine.device == machine.kernels == "auto" and (problem := triton_problem(gpus.devices[-1])):
        raise UserError(f"Triton does not work on {gpus.label}: {problem}")
    return gpus


def map_devices(wanted: MemoryEstimate, options: EngineOptions, machine: Machine) -> DeviceMap:
    """Uses as few GPUs as will hold the models. If all are too few, experts and then whole layers stay on the CPU."""
    resolved = wanted.resolved
    devices, depth = find_devices(machine.device, machine.kernels), resolved.architecture.depth
    asked = Offload(min(machine.offload_experts or 0, depth), min(machine.offload_layers or 0, depth))
    # Triton's interpreter counts as one GPU with unlimited memory.
    gpus = Gpus(card=True, memory_gib=1 << 20, free={CPU: Hardware(card=True, memory_gib=1 << 20)})
    if devices[0].type == "cuda":
        try:
            gpus = working_gpus(devices, machine)
        except UserError as error:
            if (machine.device, machine.kernels) != ("auto", "auto"):
                raise
            log.warning("%s: %s", ON_CPU, error)
            devices = [CPU]
    if devices[0].type != "cuda" and machine.kernels not in TRITON:
        if asked != NO_OFFLOAD:
            raise UserError("`offload` keeps part of a model off the GPUs, and this run uses none. Drop it.")
        return on_cpu(wanted, options, machine, devices)

    estimate = wanted.repacked(False)
    plans = (estimate.plan(options, replace(gpus, count=count), asked) for count in range(1, gpus.count + 1))
    plan = next((plan for plan in plans if not plan.shortfall), None)
    if plan is None and (machine.offload_experts, machine.offload_layers) == (None, None) and not gpus.shared:
        plan = estimate.offloaded(options, gpus)
    if plan is None:
        problem = f"{resolved.label}: {estimate.plan(options, gpus, asked).verdict()}"
        if machine.device != "auto" or asked != NO_OFFLOAD or machine.kernels in TRITON:
            raise UserError(f"{problem}\n{advice(estimate.remedies(options, gpus))}")
        log.warning("%s %s.", problem, ON_CPU)
        return on_cpu(wanted, options, machine, [CPU])

    short = plan.host - Hardware().usable
    if short > 0 and not machine.overcommit:
        raise UserError(
            f"{resolved.label}: {estimate.plan(options, gpus).verdict()}\nThe rest does not fit the CPU's memory "
            f"either: that is {amount(short)} short.\n{advice(estimate.remedies(options, gpus))}"
        )
    devices = cast(Gpus, plan.hardware).devices[-len(plan.devices) :]
    for device, held in zip(devices, plan.devices, strict=True):
        log.info("Memory: %s holds %d layers in at most %s.", device, len(held.layers), amount(held.total))
    repack = resolved.packing.repack
    if (offload := plan.offload) != NO_OFFLOAD:
        log.warning("The CPU keeps %s (%s), which slows every step.", offload.describe(), amount(plan.host))
        repack = repack and choose_repack(
            lambda choice: wanted.repacked(choice).plan(options, gpus, offload).host,
            room_on(Hardware()),
        )
    return DeviceMap(devices, plan, short <= 0, repack)
