"""Loading a target across the ranks that torchrun started. Rank 0 runs the task, and the others follow it."""

import gc
import logging
import socket
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from spec.plan import Needs, Usage
from spec.policy import Fixed
from spec.repacking import CHOICES, affordable, choose_repack, room_on
from spec.sources import DrafterSettings, Preset, Sources, TargetSettings, open_sources
from target.checkpoint.loader import Loader
from target.devices import describe_gpus, find_devices
from target.errors import UserError
from target.kernels.matrix import Repack
from target.kernels.select import select_kernels
from target.load import QUICK_BYTES, fingerprint, page_in
from target.models.layers import under
from target.models.target import Places, Target
from target.parallel.links import Follower, HeadsLink, LayersLink, TeamLink
from target.parallel.slices import slice_architecture, slice_weight
from target.parallel.team import Team
from target.placement import Hardware, amount, split
from target.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """Where and how the target is to run."""

    kernels: str = "auto"
    threads: int | None = None
    device: str = "auto"
    overcommit: bool = False
    offload_experts: int | None = None
    offload_layers: int | None = None
    split: str = "layers"
    team: Team | None = None


def sliced(sources: Sources, rank: int, ranks: int, hollow: bool) -> tuple[Sources, dict[str, Any]]:
    """The sources with this rank's architecture, and its weights."""
    architecture, weights = slice_architecture(sources.architecture, rank, ranks), dict(sources.checkpoint.weights)
    for layer in range(architecture.depth):
        for name in under(f"model.layers.{layer}", architecture.layer_shapes(layer)):
            weights[name] = slice_weight(name, weights[name], rank, ranks, hollow)
    return replace(sources, architecture=architecture), weights


def divide(sources: Sources, usage: Usage, how: str, ranks: int, gpu: bool) -> list[dict[str, Any]]:
    """Each rank's layers, and the bytes that it needs under each choice of repacking."""
    depth = sources.architecture.depth
    choices = {str(repack): sources.repacked(repack) for repack in (False, *CHOICES)}
    if how == "heads":

        def share(sources: Sources, rank: int) -> int:
            needs = Needs(*sliced(sources, rank, ranks, hollow=True)).loads(usage, gpu)
            return sum(needs(range(depth + 1 + (rank == 0))).values())

        return [
            {"layers": [0, depth], "bytes": {name: share(choice, rank) for name, choice in choices.items()}}
            for rank in range(ranks)
        ]
    if depth < ranks:
        raise UserError(f"split=layers: {ranks} ranks cannot share {depth} layers. Start fewer processes.")
    needs = {name: Needs(choice).loads(usage, gpu) for name, choice in choices.items()}

    def load(layers: range, name: str = str(False)) -> int:
        pieces = range(layers.start + bool(layers.start), layers.stop + 1 + (layers.stop == depth))
        return sum(needs[name](pieces).values())

    runs = split(depth, [0] * ranks, load)
    while len(runs) < ranks:
        longest = max(runs, key=len)
        runs[runs.index(longest) : runs.index(longest) + 1] = longest[: len(longest) // 2], longest[len(longest) // 2 :]
    return [
        {"layers": [run.start, run.stop], "bytes": {name: load(run, name) for name in choices}}
        for run in (runs[-1], *runs[:-1])
    ]


def lead(settings: TargetSettings, sources: Sources, usage: Usage, machine: Machine) -> Target:
    assert machine.team
    gpu = machine.device != "cpu" and torch.cuda.is_available()
    shares = divide(sources, usage, machine.split, machine.team.size, gpu)
    machine.team.tell({"do": "load", "target": asdict(settings), "cache": sources.packing.cache, "shares": shares})
    return load_share(machine.team.attempt(lambda: sources), shares, machine)


def load_share(sources: Sources, shares: list[dict[str, Any]], machine: Machine) -> Target:
    """Every rank calls this at once. Whatever is wrong on one is raised on all, before any weight is loaded."""
    team, (quant, repack, exact, cache) = machine.team, sources.packing
    assert team
    (device,) = team.attempt(lambda: find_devices(machine.device, machine.kernels, team.local_rank))
    kernels = team.attempt(lambda: select_kernels(machine.kernels, machine.threads, exact, device, cache))
    # Ranks that each choose experts and positions for themselves must compute the same bits.
    facts = {"the model": fingerprint(sources.checkpoint), "the device": device.type}
    team.agree(facts | {"the kernels": kernels.name if machine.split == "heads" else ""}, "Give every rank the same.")
    places = team.gather([socket.gethostname(), str(device)])
    here = [share["bytes"] for share, place in zip(shares, places, strict=True) if place == places[team.rank]]

    def needed(repack: Repack) -> int:
        return sum(sizes[str(repack)] for sizes in here)

    hardware = team.attempt(lambda: describe_gpus([device]) if device.type == "cuda" else Hardware())
    team.attempt(lambda: check_room(needed(False), hardware, machine))
    repack = repack and not hardware.card and affordable(choose_repack(needed, room_on(hardware)), sources, kernels)
    repack = max(team.gather(repack), key=[*CHOICES, False].index)  # the layout decides the bits, so all take one

    weights = Loader(sources.checkpoint.weights, kernels, quant, repack)
    layers = range(*shares[team.rank]["layers"])
    link = HeadsLink(team, device) if machine.split == "heads" else LayersLink(team, device, layers)

    def load() -> Target:
        share = None
        if machine.split == "heads":
            mine, tensors = sliced(sources, team.rank, team.size, hollow=False)
            share = mine.architecture, replace(weights, tensors=tensors)
        slow = shares[team.rank]["bytes"][str(repack)] > QUICK_BYTES
        with progress(f"Loading rank {team.rank}", len(layers)) if slow else nullcontext(tuple) as advance:
            return Target(sources.architecture, sources.checkpoint, weights, advance, Places(link=link, share=share))

    target = team.attempt(load)
    if not machine.overcommit:
        page_in(target)
    what = f"layers {layers[0]}-{layers[-1]}" if machine.split == "layers" else "its heads and experts"
    log.info(
        "Rank %d of %d holds %s on %s, in at most %s.",
        team.rank,
        team.size,
        what,
        device,
        amount(shares[team.rank]["bytes"][str(repack)]),
    )
    return target


def check_room(needed: int, hardware: Hardware, machine: Machine) -> None:
    usable = hardware.usable
    if needed > usable and (hardware.card or not machine.overcommit):
        raise UserError(
            f"Its share does not fit {hardware.label}: {amount(needed)} is needed, so it is {amount(needed - usable)} "
            "short. Use more ranks on more devices, a shorter `context`, or a smaller file."
        )


def follow(own: TargetSettings, machine: Machine, download: bool) -> None:
    """Serves the leader until its task ends. The same file may have another path on this machine."""
    team, follower = machine.team, None
    assert team
    while (order := team.tell())["do"] != "stop":
        if order["do"] != "load":
            getattr(follower, order["do"])(order)
            continue
        follower = None
        gc.collect()
        settings = TargetSettings(**order["target"] | {"preset": Preset(**order["target"]["preset"])})
        settings.path = settings.path and own.path
        try:
            sources = team.attempt(
                partial(open_sources, settings, DrafterSettings("none"), Fixed(), download, order["cache"])
            )
            target = load_share(sources, order["shares"], machine)
        except UserError:
            continue  # the leader has it too, and either stops with it or goes on without that model
        follower = Follower(target, cast(TeamLink, target.link))
        del target
    if order["error"]:
        raise UserError(order["error"])
