"""Decides how much of a model is copied into the CPU kernels' tiles, from the memory that there is for it."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from spec.engine.options import EngineOptions
from spec.loading.memory import MemoryEstimate
from spec.loading.resolve import ResolvedOptions
from target.kernels.matrix import Repack
from target.kernels.reference import Kernels
from target.placement import Hardware, amount, free_host_memory

log = logging.getLogger(__name__)

CHOICES: tuple[Repack, ...] = True, "compact"  # fastest first
MOST_EXPANDED = 1 << 30  # weights that the torch kernels may copy, as they keep them in float32


def room_on(hardware: Hardware) -> int:
    """Returns the bytes that repacked copies may take.

    Unlike a mapped file, a copy cannot give way to other programs, so on this machine it must fit beside them.
    """
    return (
        min(hardware.usable, free_host_memory()) if not (hardware.memory_gib or hardware.host_gib) else hardware.usable
    )


def choose_repack(needed: Callable[[Repack], int], room: int) -> Repack:
    """Returns the fastest choice of repacking whose bytes fit, and warns unless that is the first."""
    chosen = next((repack for repack in CHOICES if needed(repack) <= room), False)
    if chosen is not True:
        log.warning(
            "Repacking %s would need %s, and %s is free. They stay in the mapped file, where verifying costs more.%s",
            "the IQ1, IQ2 and IQ3 matrices" if chosen else "the matrices",
            *(amount(needed(True if chosen else "compact")), amount(room)),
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

    return estimate.repacked(choose_repack(needed, room_on(hardware)))


def affordable(repack: Repack, resolved: ResolvedOptions, kernels: Kernels) -> Repack:
    """Returns `repack`, or False for a large model on kernels that are not tuned, which would copy it as float32."""
    weights = sum(math.prod(weight.shape) for weight in resolved.checkpoint.weights.values())
    return repack if kernels.tuned or weights <= MOST_EXPANDED else False
