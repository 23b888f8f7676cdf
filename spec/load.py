"""Loads a target and its drafter: headers, then the plan, then bytes."""

import logging
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

from drafter.base import Drafter
from drafter.ngram import Mix
from spec.placing import place
from spec.plan import Needs, Usage
from spec.policy import Fixed
from spec.ranks import Machine, lead
from spec.repacking import affordable
from spec.sources import Sources, TargetSettings, fetch_drafter
from target.checkpoint.loader import Loader
from target.devices import find_devices
from target.errors import UserError
from target.kernels.matrix import NATIVE
from target.kernels.select import select_kernels
from target.load import QUICK_BYTES, page_in
from target.models.adapter import Adapted, Foreign
from target.models.target import Target
from target.progress import progress
from target.tokenizer import Tokenizer

log = logging.getLogger(__name__)

STANDIN_NOTE = "The stand-in is SmolLM2-135M-Instruct in GLM's architecture. Its figures are not GLM-5.2's."


class Models(NamedTuple):
    target: Target
    tokenizer: Tokenizer
    drafter: Drafter | None
    policy: Fixed


def load_models(target: TargetSettings, sources: Sources, machine: Machine, usage: Usage, download: bool) -> Models:
    if sources.absent:
        if not machine.team and not isinstance(sources.architecture, Foreign):
            place(Needs(sources), usage, machine)
        sources = fetch_drafter(sources, download)
    architecture = sources.architecture
    if isinstance(architecture, Foreign):
        model, resident = adapt(sources, architecture, machine), False
    else:
        model, resident = load_native(target, sources, machine, usage)
    model.label = sources.label
    log.info("Target: %s, %s", model.label, describe(sources, model))
    if model.standin:
        log.info(STANDIN_NOTE)
    for caveat in architecture.caveats():
        log.warning(caveat)
    loaded: Drafter | None = sources.drafter.load(model) if sources.drafter else None
    if loaded and sources.mixed:
        loaded = Mix(loaded)
    if resident:
        page_in(model)
    return Models(model, sources.tokenizer, loaded, sources.policy)


def load_native(target: TargetSettings, sources: Sources, machine: Machine, usage: Usage) -> tuple[Target, bool]:
    """The target, and whether its weights are to be read in now."""
    needs, architecture = Needs(sources.repacked(False)), sources.architecture
    if slow_kinds := sorted({weight.kind for piece in needs.target for weight in piece.mapped} - NATIVE):
        log.warning("No tuned kernel reads %s, so each step expands those weights, slowly.", " or ".join(slow_kinds))
    if machine.team:
        return lead(target, sources, usage, machine), False  # each rank reads its own share in
    placing = place(Needs(sources), usage, machine)
    kernels, places = placing.build(machine, sources.packing, architecture.depth)
    repack = affordable(placing.repack, sources, kernels)
    weights = Loader(sources.checkpoint.weights, kernels, sources.packing.quant, repack)
    slow = sum(piece.weights if placing.plan or repack else piece.copied for piece in needs.target) > QUICK_BYTES
    with progress("Loading the target", architecture.depth) if slow else nullcontext(tuple) as advance:
        return Target(architecture, sources.checkpoint, weights, advance, places), placing.resident


def adapt(sources: Sources, architecture: Foreign, machine: Machine) -> Target:
    if machine.team or machine.offload_experts or machine.offload_layers:
        raise UserError(
            "A target that transformers runs takes one process and one device. Drop torchrun and `offload`."
        )
    device = find_devices(machine.device, machine.kernels)[0]
    kernels = select_kernels(machine.kernels, machine.threads, sources.packing.exact, device, sources.packing.cache)
    return Adapted(architecture, sources.checkpoint, kernels)


def stored_kinds(sources: Sources) -> str:
    """The types that hold at least a hundredth of the bytes, the commonest first."""
    sizes: Counter[str] = Counter()
    for weight in sources.checkpoint.weights.values():
        sizes[weight.kind] += weight.size
    return " + ".join(kind for kind, size in sizes.most_common() if 100 * size >= sizes.total())


def describe(sources: Sources, target: Target) -> str:
    stored = f"stored as {stored_kinds(sources)}"
    weights = stored if target.quant == "none" else f"{stored}, floats packed to {target.quant}"
    gpus = [str(ops.device) for ops in target.relay.back_ends if ops.device.type != "cpu"]
    where = " and ".join(sorted(gpus)) or f"{target.kernels.threads} threads"
    kernels = f"{'transformers' if isinstance(target, Adapted) else f'{target.kernels.name} kernels'} on {where}"
    return (
        f"{target.checkpoint.config.get('model_type', str)}, {target.architecture.depth} layers, {weights}, {kernels}"
    )
