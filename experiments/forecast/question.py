"""Turns the settings of task=predict into a target, the drafters to weigh, and a forecast for each."""

from contextlib import suppress
from dataclasses import replace

from drafter.lookup.drafters import USUAL_BLOCK
from drafter.registry import DSPARK_KINDS, DrafterChoice
from drafter.settings import DrafterSettings
from experiments.forecast.candidate import LLAMA_CPP_KS, LLAMA_CPP_MATCH, Candidate
from experiments.forecast.drafters import USUAL_K, DrafterSizes, drafter_sizes
from experiments.forecast.fitting import as_asked, best_that_fits
from experiments.forecast.local import with_speeds
from experiments.forecast.lookup import Lookup
from experiments.forecast.model import Forecast, length_at
from experiments.forecast.passes import BANDWIDTH_SHARE, Passes
from experiments.forecast.placing import Placed, place, unplaced
from experiments.forecast.routing import Routing, read_counts
from spec.cli.settings import Settings
from spec.cli.unused import refusal
from spec.loading.choices import choose_drafter
from spec.loading.recognition import match_of
from target.base.errors import UserError
from target.machine.placement import LLAMA_CPP

# Accepted lengths at USUAL_K where the user gives none: low, usual and high. They are assumptions.
LENGTHS = {"dspark": (2.2, 3.5, 5.5), "mix": (2.2, 3.5, 5.5), "mtp": (2, 3, 4), "model": (1.8, 2.3, 4), "ngram": ()}
# The shipped DSpark's measured lengths at that K, on public prompts. Editing is taken to be like code.
SHIPPED_LENGTHS = {None: 3.07, "chat": 2.22, "code": 3.91, "math": 3.47, "editing": 3.91}


def check_length(setting: str, length: float, k: int) -> None:
    if length > k + 1:
        raise UserError(f"{setting}={length:g} is above K + 1 = {k + 1}, the most that a round gives. Set predict.k.")


def assumed_lengths(kind: str, drafter: DrafterSizes, k: int, workload: str | None) -> list[float]:
    """A workload changes every drafter's accepted drafts by the factor that it changes the shipped one's."""
    kind = "mtp" if drafter.chained and kind in DSPARK_KINDS else kind  # EAGLE-3 is its like
    factor = (SHIPPED_LENGTHS[workload] - 1) / (SHIPPED_LENGTHS[None] - 1)
    return [length_at(k, 1 + factor * (length - 1), USUAL_K) for length in LENGTHS[kind]]


class Question:
    """What the user asks about: a target, on a machine."""

    def __init__(self, settings: Settings) -> None:
        if settings.drafter.name not in LENGTHS or settings.drafter._target_:
            raise UserError(f"task=predict needs a drafter that it can size. Choose from: {', '.join(LENGTHS)}.")
        self.settings, self.asked = settings, settings.predict
        target = (stored := as_asked(settings)).sizes
        if settings.split == "experts" and not target.routed:
            raise refusal("split", "this model has no routed experts")
        counts = {} if self.asked.distinct_experts is None else read_counts(self.asked.distinct_experts)
        self.routing = Routing(target.experts, target.top_k, counts)
        path, config = settings.target.path, target.config
        match = match_of(config, path) if path and config else None
        self.preset, self.doubt = (match.preset, match.doubt) if match else (settings.target.preset, "")
        self.hardware = with_speeds(settings.hardware, settings.threads, settings.kernels)
        self.choice = choose_drafter(settings.target, settings.drafter, self.preset)
        self.quantized = best_that_fits(settings, stored, lambda sizes: drafter_sizes(self.choice, sizes))
        self.target = self.quantized.sizes

    @property
    def ours(self) -> bool:
        """Whether this project's engine can run as the forecast assumes."""
        return self.hardware.engine_kind in ("gpu", "cpu") and self.settings.split != "experts"

    @property
    def asked_k(self) -> int | None:
        return self.asked.k or self.settings.policy.k

    @property
    def lookup(self) -> Lookup:
        """Our engine's default policy verifies only the drafts that pay. A K or a timed round means a fixed K."""
        shape = self.target.hidden, self.target.depth, self.target.vocab
        if self.hardware.engine == LLAMA_CPP:
            return Lookup(self.asked.workload, least_match=LLAMA_CPP_MATCH, shape=shape)
        adapts = self.ours and self.settings.policy.build().adapts and not (self.asked.k or self.asked.round_ms)
        return Lookup(self.asked.workload, adapts, shape=shape, block=USUAL_BLOCK * (adapts and not self.asked_k))

    def passes(self, placed: Placed) -> Passes:
        asked, split = self.asked, self.settings.split
        passes = Passes(self.target, placed.hardware, self.routing, split, asked.requests, asked.context, placed.tiers)
        return replace(passes, replays=placed.hardware.engine_kind in ("gpu", "cpu"))

    def candidate(self, choice: DrafterChoice) -> Candidate:
        """Returns the drafter with assumed lengths, and with the user's plain speed if they gave it."""
        drafter = drafter_sizes(choice, self.target)
        placed = place(self.settings, self.hardware, self.target, drafter)
        step = self.asked.requests / self.asked.baseline_tps if self.asked.baseline_tps else None
        if step and not placed.fits and step < BANDWIDTH_SHARE * self.passes(placed).ideal(1):
            placed = unplaced(self.hardware)  # the tiers that were assumed could not give that speed
        lookup = self.lookup if choice.kind == "ngram" else None
        if lookup and lookup.least_match == LLAMA_CPP_MATCH:
            drafter = drafter._replace(block=LLAMA_CPP_KS[-1])
        forecast = Forecast(self.passes(placed), drafter, step)
        lengths = assumed_lengths(choice.kind, drafter, drafter.block, self.asked.workload)
        exists = choice.kind not in DSPARK_KINDS or choice.path is not None or self.target.drafter == "dspark"
        return Candidate(choice.kind, forecast, placed, drafter.block, lengths, exists, lookup)

    def chosen(self) -> Candidate:
        """Returns the drafter that a run with these settings would load, with all that the user measured of it."""
        asked = self.asked
        found = self.candidate(self.choice)
        k = self.asked_k or found.k
        verify, draft = (None if ms is None else ms / 1e3 for ms in (asked.verify_ms, asked.draft_ms))
        forecast = replace(found.forecast, measured_k=asked.timed_k or k, measured_verify=verify, measured_draft=draft)
        lengths = assumed_lengths(found.kind, forecast.drafter, k, asked.workload)
        if asked.timed_speedup and asked.timed_length:
            check_length("predict.timed_length", asked.timed_length, forecast.measured_k)
            forecast = replace(forecast, measured_round=asked.timed_length / asked.timed_speedup)
            lengths = [length_at(k, asked.timed_length, forecast.measured_k)] * 3
        elif asked.round_ms:
            forecast = replace(forecast, measured_round=asked.round_ms / 1e3 / forecast.step)
        if asked.accepted_length:
            check_length("predict.accepted_length", asked.accepted_length, k)
            lengths = [asked.accepted_length] * 3
        return found._replace(
            forecast=forecast, k=k, lengths=lengths, lookup=None if lengths else found.lookup
        ).priced()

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
