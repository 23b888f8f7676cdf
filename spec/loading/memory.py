"""Whether a target and its drafter fit a machine, from their headers alone, and what would make them."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace

from spec.engine.options import SHORT_CONTEXT, EngineOptions
from spec.loading.options import Machine
from spec.loading.placer import Drafting, Placer, Shape
from spec.loading.plan import Plan
from spec.loading.resolve import ResolvedOptions
from target.base.constants import QUANTS
from target.base.errors import UserError
from target.checkpoint.weight import Weight
from target.kernels.matrix import Repack
from target.machine.placement import Hardware, amount
from target.models.architecture import EMBEDDING
from target.models.footprint import weigh_target

log = logging.getLogger(__name__)

MOST_SUGGESTED = 64  # GPUs


class MemoryEstimate(Placer):
    """Places the models that a run would load."""

    def __init__(
        self, resolved: ResolvedOptions, paired: bool = False, weights: Mapping[str, Weight] | None = None
    ) -> None:
        """`weights` replace the checkpoint's."""
        self.resolved, sizes, drafting = resolved, resolved.architecture, None
        target = weigh_target(sizes, weights := weights or resolved.checkpoint.weights, resolved.packing)
        if spec := resolved.drafter:
            drafts = max(spec.block, resolved.nodes)
            drafting = Drafting(
                spec.footprint(resolved.packing), drafts, spec.taps, spec.borrows_embedding, spec.embedding_bytes
            )
        shape = Shape(
            sizes.hidden,
            sizes.vocab,
            sizes.context,
            sizes.scores_positions,
            sizes.span,
            sizes.last_cut,
            not sizes.recurrent,
            0 if sizes.tied else weights[f"{EMBEDDING}.weight"].size,
        )
        super().__init__(target, shape, drafting, paired)

    def repacked(self, repack: Repack) -> "MemoryEstimate":
        return MemoryEstimate(self.resolved.repacked(repack), self.paired)

    def remedies(self, options: EngineOptions, hardware: Hardware) -> list[str]:
        """Returns the single changes that would each make the models fit."""
        plan, found = self.plan(options, hardware), []
        if plan.fits:
            return ["other values for `offload`, or none"]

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
        rest: Plan | None = plan
        if hardware.card and hardware.usable:
            counts = range(max(hardware.count + 1, plan.total // hardware.usable), MOST_SUGGESTED + 1)
            enough = next((n for n in counts if not self.plan(options, replace(hardware, count=n)).shortfall), None)
            if enough:
                found.append(f"hardware.count={enough}")
            if (rest := self.offloaded(options, hardware)) and rest.fits:
                found.append(f"{rest.offload.describe()} on the CPU ({amount(rest.host)}), as a run does unasked")
        if rest and not rest.fits and (streamed := self.streamed(options, rest)):
            found.append(f"{streamed.offload.setting} or less, which reads experts from disk")
        room = min(sum(hardware.rooms) - plan.total, -plan.shortfall) + self.weights[-1]
        if room > 1e8:
            found.append(f"a target whose weights take at most {room / 1e9:,.1f} GB")
        return found or ["a machine with more memory"]

    def _lighter(self) -> Iterator[tuple[str, ResolvedOptions]]:
        resolved, drafter, packing = self.resolved, self.resolved.drafter, self.resolved.packing
        quants = [] if packing.exact else QUANTS
        if drafter:
            yield from ((name, replace(resolved, drafter=spec)) for name, spec in drafter.lighter(quants).items())
        if resolved.settings.repack:
            yield "target.repack=false", resolved.repacked(False)
        if packing.cache == "f32" and not packing.exact:
            yield "cache.dtype=auto", replace(resolved, packing=packing._replace(cache="auto"))
        if drafter:
            yield "drafter=none", replace(resolved, drafter=None)
        yield from ((f"target.quant={q}", replace(resolved, packing=packing._replace(quant=q))) for q in quants)


def advice(remedies: list[str]) -> str:
    return f"Any one of these would fit: {'; '.join(remedies)}."


def check_fit(estimate: MemoryEstimate, options: EngineOptions, machine: Machine) -> tuple[Plan, bool]:
    """Returns this CPU's plan, and whether the weights and one request fit. If not, only `overcommit` lets it go on.

    A run that would not fit with full KV caches only gets a warning, as it may never fill them.
    """
    here = Hardware()
    full, least = estimate.place(options, here, machine), options.least
    if full.fits:
        log.info("Memory: at most %s of a usable %s.", amount(full.total), amount(here.usable))
        return full, True
    if (plan := estimate.place(least, here, machine)).fits:
        log.warning(
            "If every request fills its context of %d tokens, memory will be %s short. %s",
            *(full.context, amount(full.shortfall), advice(estimate.remedies(options, here))),
        )
        return full, True
    if not machine.overcommit:
        raise UserError(
            f"{estimate.resolved.label}: {plan.verdict()}\n{advice(estimate.remedies(least, here))}\n"
            "task=plan shows every part. overcommit=true runs it anyway, reading weights from disk at each step."
        )
    log.warning("%s Weights will be read from disk at each step, so timings will measure the disk.", plan.verdict())
    return full, False
