"""Turns the settings of task=predict into a target, the drafters to weigh, and a forecast for each."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from drafter.registry import DSPARK_KINDS, DrafterChoice, DrafterSettings
from experiments.forecast.configs import from_config
from experiments.forecast.drafters import USUAL_K, DrafterSizes, bits_of, drafter_sizes
from experiments.forecast.headers import read_sizes
from experiments.forecast.local import with_speeds
from experiments.forecast.model import Forecast, chance_of, length_at, lookup_share
from experiments.forecast.passes import BANDWIDTH_SHARE, Passes
from experiments.forecast.placing import Placed, place, unplaced
from experiments.forecast.routing import Routing, read_counts
from experiments.forecast.sizes import Sizes
from spec.cli.settings import Settings
from spec.cli.unused import refusal
from spec.loading.options import choose_drafter, choose_packing
from spec.loading.recognition import match_of
from target.base.errors import UserError
from target.checkpoint.config import Config
from target.kernels.matrix import CACHE_BYTES

# Accepted lengths at USUAL_K where the user gives none: low, usual and high. They are assumptions.
LENGTHS = {
    "dspark": (2.2, 3.5, 5.5),
    "mix": (2.2, 3.5, 5.5),
    "mtp": (2, 3, 4),
    "model": (1.8, 2.3, 4),
    "ngram": (1.1, 1.5, 2),
}


class Candidate(NamedTuple):
    """A drafter for the target, with its forecast."""

    kind: str
    forecast: Forecast
    placed: Placed
    k: int
    lengths: list[float]  # at K: low, usual and high
    exists: bool  # or else it would have to be trained

    @property
    def assumes_length(self) -> bool:
        return self.lengths[0] != self.lengths[2]

    def priced(self) -> "Candidate":
        """Adds the costs that depend on the accepted length: lookup's matches, and our small model's last pass."""
        forecast, length = self.forecast, self.lengths[1]
        if self.kind == "ngram":
            forecast = replace(forecast, drafting=lookup_share(forecast.machine.context, self.k, length))
        if self.kind == "model" and forecast.machine.hardware.engine_kind == "cpu":
            forecast = replace(forecast, chance=chance_of(length, self.k))
        return self._replace(forecast=forecast)


def target_sizes(settings: Settings) -> Sizes:
    target, asked = settings.target, settings.predict
    if target.path is None:
        sizes = from_config(Config(target.preset.config, Path(f"target={target.name}")))
    else:
        sizes = read_sizes(target.path, "target.path", stored=not asked.bits)
    packing = choose_packing(target, settings.cache.dtype)
    packed = bits_of(packing.quant) if min(sizes.bits, sizes.expert_bits) >= 16 else None
    if target.quant not in (None, "none") and not packed:
        raise refusal("target.quant", "this model is quantized already, and predict.bits describes another type")
    for name in ("expert_bits", "distinct_experts"):
        if getattr(asked, name) and not sizes.routed:
            raise refusal(f"predict.{name}", "this model has no routed experts")
    sizes = sizes if target.indexer else sizes.without_indexer()
    return replace(sizes.with_bits(asked.bits or packed, asked.expert_bits), cache_bytes=CACHE_BYTES[packing.cache])


def check_length(setting: str, length: float, k: int) -> None:
    if length > k + 1:
        raise UserError(f"{setting}={length:g} is above K + 1 = {k + 1}, the most that a round gives. Set predict.k.")


def assumed_lengths(kind: str, drafter: DrafterSizes, k: int) -> list[float]:
    kind = "mtp" if drafter.chained and kind in DSPARK_KINDS else kind  # EAGLE-3 is its like
    return [length_at(k, length, USUAL_K) for length in LENGTHS[kind]]


class Question:
    """What the user asks about: a target, on a machine."""

    def __init__(self, settings: Settings) -> None:
        if settings.drafter.name not in LENGTHS or settings.drafter._target_:
            raise UserError(f"task=predict needs a drafter that it can size. Choose from: {', '.join(LENGTHS)}.")
        self.settings, self.asked = settings, settings.predict
        self.target = target = target_sizes(settings)
        if settings.split == "experts" and not target.routed:
            raise refusal("split", "this model has no routed experts")
        counts = {} if self.asked.distinct_experts is None else read_counts(self.asked.distinct_experts)
        self.routing = Routing(target.experts, target.top_k, counts)
        path, config = settings.target.path, target.config
        match = match_of(config, path) if path and config else None
        self.preset, self.doubt = (match.preset, match.doubt) if match else (settings.target.preset, "")
        self.hardware = with_speeds(settings.hardware, settings.threads, settings.kernels)

    def passes(self, placed: Placed) -> Passes:
        asked, split = self.asked, self.settings.split
        passes = Passes(self.target, placed.hardware, self.routing, split, asked.requests, asked.context, placed.tiers)
        return replace(passes, replays=placed.hardware.engine_kind != "metal")

    def candidate(self, choice: DrafterChoice) -> Candidate:
        """Returns the drafter with assumed lengths, and with the user's plain speed if they gave it."""
        drafter = drafter_sizes(choice, self.target)
        placed = place(self.settings, self.hardware, self.target, drafter)
        step = self.asked.requests / self.asked.baseline_tps if self.asked.baseline_tps else None
        if step and not placed.fits and step < BANDWIDTH_SHARE * self.passes(placed).ideal(1):
            placed = unplaced(self.hardware)  # the tiers that were assumed could not give that speed
        forecast = Forecast(self.passes(placed), drafter, step)
        lengths = assumed_lengths(choice.kind, drafter, drafter.block)
        exists = choice.kind not in DSPARK_KINDS or choice.path is not None or self.target.drafter == "dspark"
        return Candidate(choice.kind, forecast, placed, drafter.block, lengths, exists)

    def chosen(self) -> Candidate:
        """Returns the drafter that a run with these settings would load, with all that the user measured of it."""
        asked = self.asked
        found = self.candidate(choose_drafter(self.settings.target, self.settings.drafter, self.preset))
        k = asked.k or self.settings.policy.k or found.k
        verify, draft = (None if ms is None else ms / 1e3 for ms in (asked.verify_ms, asked.draft_ms))
        forecast = replace(found.forecast, measured_k=asked.timed_k or k, measured_verify=verify, measured_draft=draft)
        lengths = assumed_lengths(found.kind, forecast.drafter, k)
        if asked.timed_speedup and asked.timed_length:
            check_length("predict.timed_length", asked.timed_length, forecast.measured_k)
            forecast = replace(forecast, measured_round=asked.timed_length / asked.timed_speedup)
            lengths = [length_at(k, asked.timed_length, forecast.measured_k)] * 3
        elif asked.round_ms:
            forecast = replace(forecast, measured_round=asked.round_ms / 1e3 / forecast.step)
        if asked.accepted_length:
            check_length("predict.accepted_length", asked.accepted_length, k)
            lengths = [asked.accepted_length] * 3
        return found._replace(forecast=forecast, k=k, lengths=lengths).priced()

    def others(self, chosen: Candidate) -> list[Candidate]:
        """Returns the other drafters that are known for the target, and that fit."""
        known = {
            "dspark": self.preset.drafter or self.target.drafter == "dspark",
            "mtp": self.target.drafter == "mtp",
            "model": self.preset.small_model,
            "ngram": True,
        }
        found, timed = [], {name: getattr(chosen.forecast, name) for name in ("measured_k", "measured_verify")}
        for kind in (kind for kind in known if known[kind] and kind != chosen.kind):
            with suppress(UserError):
                other = self.candidate(choose_drafter(self.settings.target, DrafterSettings(kind), self.preset))
                found.append(other._replace(forecast=replace(other.forecast, **timed)).priced())
        return found
