"""A forecast's figures, with their range and assumptions."""

from collections.abc import Sequence
from typing import Any

from experiments.forecast.model import Forecast, length_at
from experiments.forecast.passes import Tiers
from experiments.forecast.question import Candidate, Question
from spec.cli.settings import Settings

# The range is a factor either way. BLIND and TIMED covered 80% of published rows, and the other two are guesses.
UNTIMED, BLIND, PARTLY_TIMED, TIMED = 1.3, 1.2, 1.12, 1.04
CHECKED_K, CHECKED_CONTEXT, CHECKED_TPS = 15, 4096, (8, 101)
SPLITS = {"layers": "by layers", "heads": "by heads", "experts": "by experts, with data-parallel attention"}
RECURRENT = "A request has one recurrent state, as in this engine. One that keeps a state for each draft is slower."


def spread_of(forecast: Forecast, k: int) -> float:
    """Returns the factor of uncertainty in a round's cost that the user's timings leave."""
    if forecast.measured_round and forecast.measured_k == k:
        return TIMED
    if forecast.measured_round or forecast.measured_verify:
        return PARTLY_TIMED
    return BLIND if forecast.measured_step else UNTIMED


def next_measurement(chosen: Candidate) -> dict[str, Any] | None:
    """Returns the one figure that would narrow the range most, with the range's top over its bottom after it."""
    spread, lengths = spread_of(chosen.forecast, chosen.k), chosen.lengths[2] / chosen.lengths[0]
    after = {"predict.accepted_length": spread**2} if chosen.assumes_length else {}
    if spread == UNTIMED:
        after["predict.baseline_tps"] = lengths * BLIND**2
    elif spread != TIMED:
        after["predict.round_ms" if chosen.forecast.measured_step else "predict.timed_speedup"] = lengths * TIMED**2
    return {"setting": (best := min(after, key=after.__getitem__)), "range_ratio": after[best]} if after else None


def by_k(forecast: Forecast, ks: Sequence[int], length: float, known_k: int) -> list[dict[str, float]]:
    return [
        {
            "k": k,
            "accepted_length": length_at(k, length, known_k),
            "experts": forecast.passes.experts(k + 1),
            "verify_bytes": forecast.passes.bytes(k + 1),
            "verify_steps": forecast.verify(k) / forecast.step,
            "draft_steps": forecast.draft(k) / forecast.step,
            "round_steps": forecast.round(k),
            "speedup": length_at(k, length, known_k) / forecast.round(k),
        }
        for k in ks
    ]


def table_of(candidate: Candidate) -> list[dict[str, float]]:
    ks = range(1, max(candidate.k, candidate.forecast.drafter.block) + 1)
    return by_k(candidate.forecast, ks, candidate.lengths[1], candidate.k)


def at_its_best(candidate: Candidate) -> dict[str, Any]:
    best = max(table_of(candidate), key=lambda row: row["speedup"])
    return {
        "drafter": candidate.kind,
        "k": best["k"],
        "speedup": best["speedup"],
        "tps": best["speedup"] * candidate.forecast.plain_tps,
        "accepted_length": best["accepted_length"],
        "length_assumed": candidate.assumes_length,
        "exists": candidate.exists,
    }


def placement(chosen: Candidate) -> dict[str, Any]:
    plan, passes = chosen.placed.plan, chosen.forecast.passes
    shares = {tier: seconds / passes.ideal(1) for tier, seconds in passes.by_tier(1).items()}
    sizes = {"device_bytes": plan.total, "host_bytes": plan.host, "disk_bytes": plan.disk} if plan else {}
    return sizes | {"step_shares": shares}


def answer(settings: Settings) -> tuple[Candidate, dict[str, Any]]:
    question = Question(settings)
    chosen, target = question.chosen(), question.target
    forecast, k, lengths = chosen.forecast, chosen.k, chosen.lengths
    low, speedup, high = (length / forecast.round(k) for length in lengths)
    drafters, spread = [*map(at_its_best, [chosen, *question.others(chosen)])], spread_of(forecast, k)
    break_even, reason = forecast.break_even(k, lengths[1])
    return chosen, {
        "kind": "modelled",
        "k": k,
        "accepted_length": lengths[1],
        "speedup": speedup,
        "speedup_low": low / spread,
        "speedup_high": high * spread,
        "best_k": drafters[0]["k"],
        "best_speedup": drafters[0]["speedup"],
        "break_even_tps": break_even,
        "break_even_reason": reason,
        "baseline_tps": forecast.plain_tps,
        "step_bytes": forecast.passes.bytes(1),
        "sizes": {"parameters": target.parameters, "routed_parameters": target.routed, "bytes": target.bytes},
        "fits": chosen.placed.fits,
        "placement": placement(chosen),
        "engine": forecast.passes.hardware.engine_kind,
        "drafters": sorted(drafters, key=lambda row: -row["tps"]),
        "next_measurement": next_measurement(chosen),
        "by_k": table_of(chosen),
        "assumptions": assumptions(chosen),
        "warnings": [*([question.doubt.strip()] if question.doubt and not chosen.exists else []), *outside(chosen)],
    }


def outside(chosen: Candidate) -> list[str]:
    passes, speed, block = chosen.forecast.passes, chosen.forecast.plain_tps, chosen.forecast.drafter.block
    checked = {
        f"K above {CHECKED_K}": chosen.k > CHECKED_K,
        "several requests at once": passes.requests > 1,
        f"a context above {CHECKED_CONTEXT:,} tokens": passes.context > CHECKED_CONTEXT,
        "weights in the host's memory or on disk": passes.tiers != Tiers(),
        "a CPU": passes.hardware.engine_kind == "cpu",
        "a plain speed outside {} to {} t/s".format(*CHECKED_TPS): not CHECKED_TPS[0] <= speed <= CHECKED_TPS[1],
        "a target of under a billion weights": passes.target.parameters < 1e9,
    }
    notes = [f"This is outside the checked range: {what}." for what, applies in checked.items() if applies]
    if not chosen.placed.fits:
        notes.append("The weights do not fit this hardware's memory, as it was described.")
    if chosen.k > block:
        notes.append(f"K={chosen.k} is past this drafter's block of {block}.")
    return notes


def assumptions(chosen: Candidate) -> list[str]:
    forecast, passes, (low, _, high) = chosen.forecast, chosen.forecast.passes, chosen.lengths
    target, hardware, drafter = passes.target, passes.hardware, forecast.drafter
    experts = f", and {target.top_k} of {target.experts} experts at {target.expert_bits:.3g}" if target.routed else ""
    gpus = hardware.described + (f", split {SPLITS[passes.split]}" if hardware.count > 1 else "")
    timings = {"step": "plain speed", "verify": "verify pass", "draft": "draft", "round": "whole round"}
    given = [name for key, name in timings.items() if getattr(forecast, f"measured_{key}") is not None]
    overlap = "by your counts" if passes.routing.measured else "as in other mixtures; give predict.distinct_experts"
    routing = f"A layer activates {passes.experts(chosen.k + 1):.1f} experts in a verify pass, {overlap}."
    length = f"The accepted length is assumed, from {low:.1f} to {high:.1f}; give predict.accepted_length."
    return [
        f"A plain step reads {passes.bytes(1) / 1e9:.3g} GB: weights at {target.bits:.3g} bits{experts}, "
        f"and the cache of {passes.requests} x {passes.context:,} tokens.",
        f"Hardware: {gpus}; {hardware.bandwidth_gbs:,.0f} GB/s and {hardware.tflops:.3g} TFLOP/s nominal.",
        f"Drafter: {drafter.described}; {drafter.bytes / 1e9:.3g} GB a pass.",
        f"Engine: {passes.engine.described}. hardware.engine may be gpu, metal or cpu.",
        *([RECURRENT] if target.recurrence.state and passes.replays else []),
        *chosen.placed.assumed,
        f"Your timings give the {', '.join(given)}. The rest is estimated." if given else "Every time is estimated.",
        *([f"Lookup finds a match in {forecast.drafting:.0%} of rounds."] if chosen.kind == "ngram" else []),
        *([routing] if target.routed else []),
        *([length] if chosen.assumes_length else []),
        "At other K, each draft is taken to have the same chance.",
    ]
