"""The cost model behind the forecast. docs/forecast.md explains each term."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from experiments.forecast.sizes import Sizes
from target.placement import Hardware

LINK_BYTES = 2  # for each value that crosses between GPUs, as most engines send them
BANDWIDTH_SHARE = 0.8  # the share of the nominal bandwidth that a good kernel reaches
KNEE = 3  # how sharply a step turns from waiting for memory to waiting for arithmetic
LAYER_SECONDS = {True: 60e-6, False: 20e-6}  # a layer's launches and small kernels, on a GPU and elsewhere


class Constants(NamedTuple):
    """The model's free parameters, fitted to published measurements by `python -m experiments.forecast.check`."""

    flops_share: float = 0.3  # the share of the nominal TFLOP/s that a few rows reach
    waste_growth: float = 0.3  # the share of a step's unexplained time that grows with its work
    routing_overlap: float = 0  # how much less than a whole row's worth of new experts a further row activates
    host_share: float = 0.2  # a round's host time, as a share of a plain step


class DrafterSizes(NamedTuple):
    """What one pass of a drafter reads and computes."""

    bytes: float = 0
    parameters: float = 0
    depth: int = 0
    chained: bool = False  # whether each draft takes a pass, rather than one pass for the block


def usual_drafter(target: Sizes, bits: float = 16, depth: int = 5) -> DrafterSizes:
    """Returns the sizes of a DSpark with five taps and layers as wide as the target, which reads the target's head."""
    parameters = (12 * depth + 5) * target.hidden**2
    return DrafterSizes((parameters * bits + target.head * target.bits) / 8, parameters + target.head, depth)


def mtp_drafter(target: Sizes) -> DrafterSizes:
    share = target.top_k / target.experts
    parameters = (target.fixed - target.head + share * target.routed) / target.depth + 2 * target.hidden**2
    size = (target.fixed_bytes - target.head * target.bits / 8 + share * target.routed_bytes) / target.depth
    return DrafterSizes(
        size + (2 * target.hidden**2 + target.head) * target.bits / 8, parameters + target.head, 1, True
    )


def model_drafter(sizes: Sizes) -> DrafterSizes:
    share = sizes.top_k / sizes.experts
    return DrafterSizes(
        sizes.fixed_bytes + share * sizes.routed_bytes, sizes.fixed + share * sizes.routed, sizes.depth, True
    )


@dataclass(frozen=True)
class Forecast:
    """The modelled times of a target and drafter on a machine, in seconds. A measured time replaces its estimate."""

    target: Sizes
    drafter: DrafterSizes
    hardware: Hardware
    split: str = "layers"
    requests: int = 1
    context: int = 1024
    measured_step: float | None = None
    measured_k: int = 1  # the K at which the next three were measured
    measured_verify: float | None = None
    measured_draft: float | None = None
    measured_round: float | None = None  # in plain steps
    constants: Constants = Constants()  # noqa: RUF009

    def experts(self, width: int) -> float:
        """Returns how many distinct experts a layer is expected to activate in a pass of this width."""
        target, rows = self.target, self.requests * (1 + (width - 1) * (1 - self.constants.routing_overlap))
        return target.experts * (1 - (1 - target.top_k / target.experts) ** rows)

    def bytes(self, width: int) -> float:
        target = self.target
        cache = self.requests * min(self.context, target.seen * width) * target.cached * target.cache_bytes
        return target.fixed_bytes + target.routed_bytes * self.experts(width) / target.experts + cache

    def _ideal(self, size: float, multiply_adds: float, gpus: int = 1) -> float:
        hardware = self.hardware
        assert hardware.bandwidth_gbs and hardware.tflops
        memory = size / (BANDWIDTH_SHARE * hardware.bandwidth_gbs * 1e9)
        arithmetic = 2 * multiply_adds / (self.constants.flops_share * hardware.tflops * 1e12)
        return float((memory**KNEE + arithmetic**KNEE) ** (1 / KNEE) / gpus)

    def links(self, width: int) -> float:
        hardware, target = self.hardware, self.target
        crossings = 2 * target.depth if self.split == "heads" and hardware.count > 1 else hardware.count - 1
        size = self.requests * width * target.hidden * LINK_BYTES
        return crossings * (hardware.link_us * 1e-6 + size / (hardware.link_gbs * 1e9))

    def ideal(self, width: int) -> float:
        """Returns the hardware's least time for a pass. Pipeline-parallel GPUs take turns, so they add no speed."""
        target = self.target
        row = target.fixed + target.routed * target.top_k / target.experts
        row += min(self.context, target.seen) * target.attending
        gpus = self.hardware.count if self.split == "heads" else 1
        return self._ideal(self.bytes(width), self.requests * width * row, gpus)

    @cached_property
    def latency(self) -> float:
        return self.links(1) + self.target.depth * LAYER_SECONDS[self.hardware.card]

    @cached_property
    def step(self) -> float:
        return self.measured_step or self.ideal(1) + self.latency

    def _real(self, ideal: float, layers: float) -> float:
        """Adds overhead to an ideal time.

        A plain step's time beyond its ideal is paid for each layer, except for a share that grows with the work.
        """
        waste = self.step - self.ideal(1)
        growing = min(waste, self.constants.waste_growth * max(waste - self.latency, 0))
        return ideal + growing * ideal / self.ideal(1) + (waste - growing) * layers / self.target.depth

    def _verify(self, k: int) -> float:
        return self._real(self.ideal(k + 1), self.target.depth) + self.links(k + 1) - self.links(1)

    def _draft(self, k: int) -> float:
        drafter = self.drafter
        passes, rows = (k, 1) if drafter.chained else (1, k)
        gpus = self.hardware.count if self.split == "heads" else 1
        ideal = self._ideal(drafter.bytes, self.requests * rows * drafter.parameters, gpus)
        return passes * self._real(ideal, drafter.depth)

    def verify(self, k: int) -> float:
        if self.measured_verify is None:
            return self._verify(k)
        return self.step + stretched(self._verify(k), self._verify(self.measured_k), self.measured_verify, self.step)

    def draft(self, k: int) -> float:
        if self.measured_draft is None:
            return self._draft(k)
        return stretched(self._draft(k), self._draft(self.measured_k), self.measured_draft, 0)

    def _round(self, k: int) -> float:
        host = self.constants.host_share if self.drafter.bytes else 0
        return (self.verify(k) + self.draft(k)) / self.step + host

    def round(self, k: int) -> float:
        """Returns the cost of a round with k drafts, in plain steps."""
        if self.measured_round is None:
            return self._round(k)
        return 1 + stretched(self._round(k), self._round(self.measured_k), self.measured_round, 1)

    def break_even(self, k: int, length: float) -> tuple[float | None, str | None]:
        """Returns the plain speed above which speculation loses, or why there is none. Only target time varies."""
        verify = min(self.verify(k) / self.step, self.round(k))
        if length <= verify:
            return None, f"a verify pass costs {verify:.2f} steps and yields {length:.2f} tokens, so any speed loses"
        if (outside := (self.round(k) - verify) * self.step) <= 1e-12:
            return None, "drafting costs nothing, so any speed wins"
        return self.requests * (length - verify) / outside, None


def stretched(estimate: float, there: float, measured: float, base: float) -> float:
    """Returns an estimate's excess over the base, scaled so that it is right at the one point that was measured."""
    excess = measured - base
    return excess * (estimate - base) / (there - base) if excess > 0 and there - base > 1e-12 else excess


def length_at(k: int, length: float, known_k: int) -> float:
    """Returns the accepted length at k from that at `known_k`, if each draft has the same chance."""
    low, high = 0.0, 1.0
    while high - low > 1e-9:
        chance = (low + high) / 2
        low, high = (chance, high) if sum(chance**n for n in range(known_k + 1)) < length else (low, chance)
    return length if k == known_k else math.fsum(low**n for n in range(k + 1))
