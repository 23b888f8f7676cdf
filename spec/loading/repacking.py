"""Decides how much of a model is copied into the CPU kernels' tiles.

Layouts round differently, so the choice follows the settings and the machine's total memory, and never what is free.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from spec.engine.options import EngineOptions
from spec.loading.memory import MemoryEstimate
from spec.loading.resolve import ResolvedOptions
from target.base.errors import UserError
from target.kernels.matrix import Repack
from target.kernels.ops import Kernels
from target.machine.limits import free_host_memory
from target.machine.placement import Hardware, amount

log = logging.getLogger(__name__)

CHOICES: tuple[Repack, ...] = True, "compact"  # fastest first
MOST_EXPANDED = 1 << 30  # weights that the torch kernels may copy, as they keep them in float32


def choose_repack(resolved: ResolvedOptions, needed: Callable[[Repack], int], hardware: Hardware) -> Repack:
    """Returns `target.repack`, or else the fastest choice whose bytes fit, with a warning unless that is the first."""
    if resolved.settings.repack is not None or not resolved.packing.repack:
        return resolved.packing.repack
    chosen = next((repack for repack in CHOICES if needed(repack) <= hardware.usable), False)
    if chosen is not True:
        log.warning(
            "Repacking %s would need %s, and %s is usable. They stay in the mapped file, where verifying costs more.%s",
            "the IQ1, IQ2 and IQ3 matrices" if chosen else "the matrices",
            *(amount(needed(True if chosen else "compact")), amount(hardware.usable)),
            " So do any TQ or Q1_0 matrices." if chosen else "",
        )
    return chosen


def repacked_for(estimate: MemoryEstimate, options: EngineOptions, hardware: Hardware) -> MemoryEstimate:
    """Returns the estimate under the fastest repacking that fits.

    A copy that is larger than the file must leave room for one whole context. A GPU has a layout of its own, of the
    file's size.
    """
    if hardware.card or not estimate.resolved.packing.repack:
        return estimate.repacked(False)
    one = options if options.cache_tokens else replace(options, batch_size=1)
    choices = {repack: estimate.repacked(repack) for repack in CHOICES}
    grows = len({choice.weights[-1] + choice.drafter_weights for choice in choices.values()}) > 1

    def needed(repack: Repack) -> int:
        return choices[repack].plan(one if grows and repack is True else options.least, hardware).total

    return estimate.repacked(choose_repack(estimate.resolved, needed, hardware))


def affordable(repack: Repack, resolved: ResolvedOptions, kernels: Kernels) -> Repack:
    """Returns `repack`, or False for a large model on kernels that are not tuned, which would copy it as float32."""
    weights = sum(math.prod(weight.shape) for weight in resolved.checkpoint.weights.values())
    if kernels.tuned or weights <= MOST_EXPANDED:
        return repack
    if repack and resolved.settings.repack:
        raise UserError(
            f"target.repack=true would copy this model as float32, in {amount(4 * weights)}, as the reference kernels "
            "have no tiles. Drop it, or use the compiled kernels."
        )
    return False


def check_free(repack: Repack, needed: int, overcommit: bool) -> None:
    """Refuses copies for which other programs leave no room. Unlike a mapped file, a copy cannot give way to them."""
    if not repack or needed <= (free := free_host_memory()):
        return
    problem = f"With its weights repacked this run needs {amount(needed)} of memory, and {amount(free)} is free."
    if not overcommit:
        raise UserError(
            f"{problem} Close other programs, or set target.repack=false, which reads the weights in place and may "
            "change a near-tie. overcommit=true runs it anyway."
        )
    log.warning("%s The system may swap, or end a program.", problem)
