"""Loads a target and its drafter: headers, then the plan, then bytes."""

import logging
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

from drafter.base import Drafter
from spec.plan import Needs, Usage, check_fit
from spec.policy import Fixed
from spec.sources import DrafterSettings, Sources, TargetSettings, fetch_drafter, open_sources
from target.checkpoint.loader import Loader
from target.footprint import Footprint
from target.kernels.matrix import NATIVE
from target.kernels.select import select_kernels
from target.models.decoder import Target
from target.progress import progress
from target.tokenizer import Tokenizer

log = logging.getLogger(__name__)

STANDIN_NOTE = "The stand-in is SmolLM2-135M-Instruct in GLM's architecture. Its figures are not GLM-5.2's."
QUICK_BYTES = 2 << 30  # less than this loads with no progress bar


class Models(NamedTuple):
    target: Target
    tokenizer: Tokenizer
    drafter: Drafter | None
    policy: Fixed


def load_models(
    target: TargetSettings,
    drafter: DrafterSettings,
    policy: Fixed,
    kernels: str,
    threads: int | None,
    download: bool,
    usage: Usage | None = None,
    overcommit: bool = False,
) -> Models:
    sources, usage = open_sources(target, drafter, policy, download), usage or Usage()
    if sources.absent:
        check_fit(Needs(sources), usage, overcommit)
        sources = fetch_drafter(sources, download)
    fits = check_fit(needs := Needs(sources), usage, overcommit)

    architecture, (quant, repack, exact) = sources.architecture, sources.packing
    weights = Loader(sources.checkpoint.weights, select_kernels(kernels, threads, exact), quant, repack)
    slow = sum(piece.copied for piece in needs.target) > QUICK_BYTES
    with progress("Packing the target", architecture.depth) if slow else nullcontext(tuple) as advance:
        model = Target(architecture, sources.checkpoint, weights, advance)
    model.label = sources.label
    log.info("Target: %s, %s", model.label, describe(sources, model))
    if model.standin:
        log.info(STANDIN_NOTE)
    for caveat in architecture.caveats():
        log.warning(caveat)
    if slow_kinds := sorted({weight.kind for piece in needs.target for weight in piece.mapped} - NATIVE):
        log.warning("No tuned kernel reads %s, so each step expands those weights, slowly.", " or ".join(slow_kinds))
    loaded = sources.drafter.load(model) if sources.drafter else None
    if fits:
        page_in([*needs.target, needs.drafter])
    return Models(model, sources.tokenizer, loaded, sources.policy)


def page_in(pieces: list[Footprint]) -> None:
    """Otherwise whichever timed run first needed an expert would wait for the disk."""
    weights = [weight for piece in pieces for weight in piece.mapped]
    total, unshown = sum(weight.size for weight in weights), 0
    with progress("Reading the weights", total) if total > QUICK_BYTES else nullcontext(int) as advance:
        for weight in weights:
            weight.page_in()
            if (unshown := unshown + weight.size) > total // 500 or weight is weights[-1]:
                advance(unshown)
                unshown = 0


def stored_kinds(sources: Sources) -> str:
    """The types that hold at least a hundredth of the bytes, the commonest first."""
    sizes: Counter[str] = Counter()
    for weight in sources.checkpoint.weights.values():
        sizes[weight.kind] += weight.size
    return " + ".join(kind for kind, size in sizes.most_common() if 100 * size >= sizes.total())


def describe(sources: Sources, target: Target) -> str:
    stored = f"stored as {stored_kinds(sources)}"
    weights = stored if target.quant == "none" else f"{stored}, floats packed to {target.quant}"
    kernels = f"{target.kernels.name} kernels on {target.kernels.threads} threads"
    return (
        f"{target.checkpoint.config.get('model_type', str)}, {target.architecture.depth} layers, {weights}, {kernels}"
    )
