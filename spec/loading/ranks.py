"""Loading a target across the ranks that torchrun started. Rank 0 runs the task, and the others follow it."""

import gc
import logging
import socket
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch

from spec.engine.options import EngineOptions
from spec.loading.context import Room, usable_now
from spec.loading.memory import MemoryEstimate
from spec.loading.options import Machine, Preset, TargetSettings
from spec.loading.repacking import CHOICES, affordable, check_free, choose_repack
from spec.loading.resolve import ResolvedOptions, resolve
from target.base.errors import UserError
from target.base.progress import no_progress, progress
from target.kernels.loader import Loader
from target.kernels.matrix import Repack
from target.kernels.select import select_kernels
from target.layers.common import under
from target.machine.devices import Gpus, describe_gpus, find_devices
from target.machine.placement import Hardware, amount, split
from target.models.architecture import Architecture
from target.models.load import QUICK_BYTES, fingerprint, page_in
from target.models.target import Places, Target
from target.parallel.links import Follower, GroupLink, HeadsLink, LayersLink
from target.parallel.slices import slice_architecture, slice_weight

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """The device that a rank runs on, as `Room` describes it."""

    name: str
    usable: int
    shared: bool


def sliced(
    resolved: ResolvedOptions, rank: int, ranks: int, header_only: bool
) -> tuple[ResolvedOptions, dict[str, Any]]:
    """Returns the resolved options with this rank's tensor-parallel architecture, and its slices of the weights."""
    architecture, weights = slice_architecture(resolved.architecture, rank, ranks), dict(resolved.checkpoint.weights)
    for layer in range(architecture.depth):
        for name in under(f"model.layers.{layer}", architecture.layer_shapes(layer)):
            weights[name] = slice_weight(name, weights[name], rank, ranks, header_only)
    return replace(resolved, architecture=architecture), weights


def share_needs(
    resolved: ResolvedOptions, how: str, ranks: int, gpu: bool, paired: bool
) -> Callable[[EngineOptions, int, range], int]:
    """Returns a function from the sizes, a rank and its layers to the bytes that it needs."""
    depth = resolved.architecture.depth
    if how == "heads":
        slices = (sliced(resolved, rank, ranks, header_only=True) for rank in range(ranks))
        estimates = [MemoryEstimate(mine, paired, weights) for mine, weights in slices]
    else:
        estimates = [MemoryEstimate(resolved, paired)] * ranks
    loads = cache(lambda rank, options: estimates[rank].loads(options, gpu))

    def needs(options: EngineOptions, rank: int, layers: range) -> int:
        head = rank == 0 if how == "heads" else layers.stop == depth
        return sum(loads(rank, options)(range(layers.start + bool(layers.start), layers.stop + 1 + head)).values())

    return needs


def divide(architecture: Architecture, ranks: int, load: Callable[[range], int]) -> list[range]:
    """Returns each rank's layers under pipeline parallelism. `load` gives the bytes that some layers need."""
    depth = architecture.depth
    units = depth if (last_cut := architecture.last_cut) is None else last_cut + 1
    if units < ranks:
        tied = "" if last_cut is None else f", of which those from {last_cut} on share caches"
        raise UserError(f"split=layers: {ranks} ranks cannot share {depth} layers{tied}. Start fewer processes.")

    def layers_of(run: range) -> range:
        return range(run.start, depth) if run.stop == units else run

    runs = split(units, [0] * ranks, lambda run: load(layers_of(run)))
    while len(runs) < ranks:
        longest = max(runs, key=len)
        runs[runs.index(longest) : runs.index(longest) + 1] = longest[: len(longest) // 2], longest[len(longest) // 2 :]
    return [layers_of(run) for run in (runs[-1], *runs[:-1])]


def lead(
    resolved: ResolvedOptions, options: EngineOptions, machine: Machine, paired: bool
) -> tuple[Target, list[Room]]:
    """Gives each rank its layers, with the bytes that it needs under each choice of repacking."""
    assert machine.group
    gpu, ranks = machine.device != "cpu" and torch.cuda.is_available(), machine.group.size
    needs = {
        str(repack): share_needs(resolved.repacked(repack), machine.split, ranks, gpu, paired)
        for repack in (False, *CHOICES)
    }
    layers = [range(resolved.architecture.depth)] * ranks
    if machine.split == "layers":
        layers = divide(resolved.architecture, ranks, partial(needs[str(False)], options, 0))
    shares = [
        {"layers": [run.start, run.stop], "bytes": {name: of(options, rank, run) for name, of in needs.items()}}
        for rank, run in enumerate(layers)
    ]
    machine.group.broadcast(
        {"do": "load", "target": asdict(resolved.settings), "cache": resolved.packing.cache, "shares": shares}
    )
    target, places = load_share(machine.group.attempt(lambda: resolved), shares, machine)

    def together(here: list[int], sizes: EngineOptions) -> int:
        return sum(needs[str(target.weights.repack)](sizes, rank, layers[rank]) for rank in here)

    sharers = [[rank for rank, other in enumerate(places) if other.name == place.name] for place in places]
    return target, [
        Room(place.name, place.usable, partial(together, here), place.shared)
        for place, here in zip(places, sharers, strict=True)
    ]


def load_share(resolved: ResolvedOptions, shares: list[dict[str, Any]], machine: Machine) -> tuple[Target, list[Place]]:
    """Loads this rank's share. All ranks call it at once, and an error on one is raised on all before weights load."""
    group, (quant, _, exact, cache) = machine.group, resolved.packing
    assert group
    (device,) = group.attempt(lambda: find_devices(machine.device, machine.kernels, group.local_rank))
    kernels = group.attempt(lambda: select_kernels(machine.kernels, machine.threads, exact, device, cache))
    # Ranks that each choose experts and positions for themselves must compute the same bits.
    facts = {"the model": fingerprint(resolved.checkpoint), "the device": device.type}
    group.agree(
        facts
        | {
            "the kernels": kernels.name + " with bfloat16" * kernels.multiplies_bf16 if machine.split == "heads" else ""
        },
        "Give every rank the same.",
    )
    hardware = group.attempt(lambda: describe_gpus([device]) if device.type == "cuda" else Hardware())
    memory = (hardware.usable, hardware.shared) if isinstance(hardware, Gpus) else (usable_now(), True)
    places = [Place(*place) for place in group.gather([f"{device} on {socket.gethostname()}", *memory])]
    here = [
        share["bytes"] for share, place in zip(shares, places, strict=True) if place.name == places[group.rank].name
    ]

    def needed(repack: Repack) -> int:
        return sum(sizes[str(repack)] for sizes in here)

    group.attempt(lambda: check_room(needed(False), hardware, machine))
    chosen = not hardware.card and choose_repack(resolved, needed, hardware)
    chosen = group.attempt(lambda: affordable(chosen, resolved, kernels))
    repack = max(group.gather(chosen), key=[*CHOICES, False].index)  # layouts round differently, so all use one
    group.attempt(lambda: check_free(repack, needed(repack), machine.overcommit))

    weights = Loader(resolved.checkpoint.weights, kernels, quant, repack)
    layers, held = range(*shares[group.rank]["layers"]), shares[group.rank]["bytes"][str(repack)]
    link = HeadsLink(group, device) if machine.split == "heads" else LayersLink(group, device, layers)

    def load() -> Target:
        share = None
        if machine.split == "heads":
            mine, tensors = sliced(resolved, group.rank, group.size, header_only=False)
            share = mine.architecture, replace(weights, tensors=tensors)
        with progress(f"Loading rank {group.rank}", len(layers)) if held > QUICK_BYTES else no_progress() as advance:
            return Target(resolved.architecture, resolved.checkpoint, weights, advance, Places(link=link, share=share))

    target = group.attempt(load)
    if not machine.overcommit:
        page_in(target)
    what = f"layers {layers[0]}-{layers[-1]}" if machine.split == "layers" else "its heads and experts"
    log.info("Rank %d of %d holds %s on %s, in at most %s.", group.rank, group.size, what, device, amount(held))
    return target, places


def check_room(needed: int, hardware: Hardware, machine: Machine) -> None:
    usable = hardware.usable
    if needed > usable and (hardware.card or not machine.overcommit):
        raise UserError(
            f"Its share does not fit {hardware.label}: {amount(needed)} is needed, so it is {amount(needed - usable)} "
            "short. Use more ranks on more devices, a shorter `context`, or a smaller file."
        )


def follow(own: TargetSettings, machine: Machine, download: bool) -> None:
    """Serves the leader until its task ends. The same file may have another path on this machine."""
    group, follower = machine.group, None
    assert group
    while (message := group.broadcast())["do"] != "stop":
        if message["do"] != "load":
            getattr(follower, message["do"])(message)
            continue
        follower = None
        gc.collect()
        settings = TargetSettings(**message["target"] | {"preset": Preset(**message["target"]["preset"])})
        settings.path = settings.path and own.path
        try:
            resolved = group.attempt(partial(resolve, settings, None, download, message["cache"]))
            target, _ = load_share(resolved, message["shares"], machine)
        except UserError:
            continue  # the leader has it too, and either stops with it or goes on without that model
        follower = Follower(target, cast(GroupLink, target.link))
        del target
    if message["error"]:
        raise UserError(message["error"])
