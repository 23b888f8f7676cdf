"""Decides which of this machine's devices holds each part of the target."""

import logging
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from spec.plan import NO_OFFLOAD, Needs, Offload, Plan, Usage, advice, amount, check_fit
from spec.ranks import Machine
from spec.repacking import choose_repack, repacked_for, room_on
from spec.sources import Sources
from target.devices import CPU, describe_cards, find_devices
from target.errors import UserError
from target.kernels.matrix import Packing, Repack
from target.kernels.reference import Kernels
from target.kernels.select import select_kernels, triton_problem
from target.models.target import Places
from target.placement import Hardware

log = logging.getLogger(__name__)


class Placing(NamedTuple):
    devices: list[torch.device]  # the last has the head and the drafter
    plan: Plan | None = None  # None where one device holds everything
    resident: bool = True  # whether what stays on the CPU fits in its memory
    repack: Repack = False  # of what stays on the CPU

    def build(self, machine: Machine, packing: Packing, depth: int) -> tuple[Kernels, Places]:
        """The head's kernels, and everyone else's."""
        exact, stored = packing.exact, packing.cache
        own = [select_kernels(machine.kernels, machine.threads, exact, device, stored) for device in self.devices]
        if not self.plan:
            return own[0], Places()
        host = cache(lambda: select_kernels("auto", machine.threads, exact, CPU, stored))
        layers = {n: kernels for kernels, device in zip(own, self.plan.devices, strict=True) for n in device.layers}
        experts = {n: host() for n in range(self.plan.offload.experts)}
        return own[-1], Places({n: layers.get(n) or host() for n in range(depth)}, experts)


def on_cpu(sources: Sources, usage: Usage, machine: Machine, devices: list[torch.device]) -> Placing:
    sources = repacked_for(sources, usage, Hardware())
    return Placing(devices, None, check_fit(Needs(sources), usage, machine.overcommit), sources.packing.repack)


def place(needs: Needs, usage: Usage, machine: Machine) -> Placing:
    """As few cards as will hold it. If all of them will not, experts and then whole layers stay on the CPU."""
    sources = needs.sources
    devices, depth = find_devices(machine.device, machine.kernels), sources.architecture.depth
    asked = Offload(min(machine.offload_experts or 0, depth), min(machine.offload_layers or 0, depth))
    unasked = devices[0].type == "cuda" and machine.device == machine.kernels == "auto"
    if unasked and (problem := triton_problem(devices[0])):
        log.warning("Running on the CPU, as Triton does not work on this card: %s", problem)
        devices = [CPU]
    if devices[0].type != "cuda" and machine.kernels != "triton":
        if asked != NO_OFFLOAD:
            raise UserError("`offload` keeps part of a model off the cards, and this run uses none. Drop it.")
        return on_cpu(sources, usage, machine, devices)

    needs = Needs(sources.repacked(False))
    cards = describe_cards(devices) if devices[0].type == "cuda" else Hardware(card=True, memory_gib=1 << 20)
    plans = (needs.plan(usage, replace(cards, count=count), asked) for count in range(1, cards.count + 1))
    plan = next((plan for plan in plans if not plan.shortfall), None)
    if plan is None and (machine.offload_experts, machine.offload_layers) == (None, None):
        plan = needs.offloaded(usage, cards)
    if plan is None:
        problem = f"{sources.label}: {needs.plan(usage, cards, asked).verdict()}"
        if machine.device != "auto" or asked != NO_OFFLOAD or machine.kernels == "triton":
            raise UserError(f"{problem}\n{advice(needs.remedies(usage, cards))}")
        log.warning("%s Running on the CPU.", problem)
        return on_cpu(sources, usage, machine, [CPU])

    short = plan.host - Hardware().usable
    if short > 0 and not machine.overcommit:
        raise UserError(
            f"{sources.label}: {needs.plan(usage, cards).verdict()}\nThe rest does not fit the CPU's memory "
            f"either: that is {amount(short)} short.\n{advice(needs.remedies(usage, cards))}"
        )
    for device, held in zip(devices, plan.devices, strict=False):
        log.info("Memory: %s holds %d layers in at most %s.", device, len(held.layers), amount(held.total))
    repack = sources.packing.repack
    if (offload := plan.offload) != NO_OFFLOAD:
        log.warning("The CPU keeps %s (%s), which slows every step.", offload.describe(), amount(plan.host))
        repack = repack and choose_repack(
            lambda choice: Needs(sources.repacked(choice)).plan(usage, cards, offload).host, room_on(Hardware())
        )
    return Placing(devices[: len(plan.devices)], plan, short <= 0, repack)
