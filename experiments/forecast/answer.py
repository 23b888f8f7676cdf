"""A forecast's figures, with their range and assumptions."""

from dataclasses import replace
from typing import Any

from experiments.forecast.candidate import Candidate
from experiments.forecast.lookup import by_position
from experiments.forecast.model import Forecast, length_at
from experiments.forecast.passes import Tiers
from experiments.forecast.question import Question
from spec.cli.predicting import WORKLOADS
from target.machine.placement import LLAMA_CPP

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


def next_measurement(chosen: Candidate, k: int) -> dict[str, Any] | None:
    """Returns the one figure that would narrow the range most, with the range's top over its bottom after it."""
    if chosen.lookup:  # its range is mostly that of the texts, which no one figure describes
        return None
    spread, (low, high) = spread_of(chosen.forecast, k), chosen.bounds(k, 1)
    after = {"predict.accepted_length": spread**2} if chosen.assumes_length else {}
    if spread == UNTIMED:
        after["predict.baseline_tps"] = high / low * BLIND**2
    elif spread != TIMED:
        after["predict.round_ms" if chosen.forecast.measured_step else "predict.timed_speedup"] = high / low * TIMED**2
    return {"setting": (best := min(after, key=after.__getitem__)), "range_ratio": after[best]} if after else None


def table_row(candidate: Candidate, k: int) -> dict[str, float]:
    forecast, outcome = candidate.forecast, candidate.outcome(k)
    return {
        "k": k,
        "accepted_length": outcome.length,
        "experts": forecast.passes.experts(k + 1),
        "verify_bytes": forecast.passes.bytes(k + 1),
        "verify_steps": forecast.verify(k) / forecast.step,
        "draft_steps": forecast.draft(k) / forecast.step,
        "round_steps": outcome.steps,
        "speedup": outcome.speedup,
    }


def at_k(candidate: Candidate, k: int) -> dict[str, Any]:
    """Returns a drafter's figures at one K, to which its range and its break-even belong too."""
    outcome, (tps, reason) = candidate.outcome(k), candidate.break_even(k)
    low, high = candidate.bounds(k, spread_of(candidate.forecast, k))
    return {
        "drafter": candidate.kind,
        "described": candidate.forecast.drafter.described,
        "k": k,
        "adaptive": candidate.adapts,
        "accepted_length": outcome.length,
        "length_assumed": candidate.assumes_length,
        "speedup": outcome.speedup,
        "speedup_low": low,
        "speedup_high": high,
        "tps": outcome.speedup * candidate.forecast.plain_tps,
        "break_even_tps": tps,
        "break_even_reason": reason,
        "exists": candidate.exists,
    }


def by_workload(candidate: Candidate) -> dict[str, dict[str, Any]]:
    """Returns lookup's figures on every workload, each at its own best K."""
    assert candidate.lookup
    found = {}
    for workload in WORKLOADS:
        there = candidate._replace(lookup=(lookup := replace(candidate.lookup, workload=workload)))
        outcome = there.outcome(k := there.best_k)
        found[workload] = {
            "k": k,
            "speedup": outcome.speedup,
            "accepted_length": outcome.length,
            "drafting_share": outcome.drafting,
            "accepted_by_position": by_position(lookup.rounds(there.costs(k))),
        }
    return found


def placement(chosen: Candidate) -> dict[str, Any]:
    plan, passes = chosen.placed.plan, chosen.forecast.passes
    shares = {tier: seconds / passes.ideal(1) for tier, seconds in passes.by_tier(1).items()}
    sizes = {"device_bytes": plan.total, "host_bytes": plan.host, "disk_bytes": plan.disk} if plan else {}
    return sizes | {"step_shares": shares}


def answer(question: Question, candidates: list[Candidate]) -> dict[str, Any]:
    """The headline is the first candidate's, at the K that was asked for, or else at its best."""
    chosen, quantized, target = candidates[0], question.quantized, question.target
    drafters, forecast = [at_k(each, each.best_k) for each in candidates], chosen.forecast
    k = question.asked_k or drafters[0]["k"]
    doubts = [question.doubt.strip()] if question.doubt and not chosen.exists else []
    return {
        "kind": "modelled",
        **at_k(chosen, k),
        "workload": question.asked.workload,
        "best_k": drafters[0]["k"],
        "best_speedup": drafters[0]["speedup"],
        "baseline_tps": forecast.plain_tps,
        "step_bytes": forecast.passes.bytes(1),
        "sizes": {"parameters": target.parameters, "routed_parameters": target.routed, "bytes": target.bytes},
        "quantization": {"name": quantized.name, "bits": target.mean_bits, "chosen": quantized.open},
        "fits": chosen.placed.fits,
        "placement": placement(chosen),
        "engine": forecast.passes.hardware.engine_kind,
        "drafters": sorted(drafters, key=lambda row: -row["tps"]),
        "lookup_by_workload": next((by_workload(each) for each in candidates if each.lookup), {}),
        "next_measurement": next_measurement(chosen, k),
        "by_k": [table_row(chosen, each) for each in chosen.ks],
        "assumptions": assumptions(chosen, k),
        "warnings": [*doubts, *outside(chosen, k)],
    }


def outside(chosen: Candidate, k: int) -> list[str]:
    passes, speed, block = chosen.forecast.passes, chosen.forecast.plain_tps, chosen.forecast.drafter.block
    checked = {
        f"K above {CHECKED_K}": k > CHECKED_K,
        "several requests at once": passes.requests > 1,
        f"a context above {CHECKED_CONTEXT:,} tokens": passes.context > CHECKED_CONTEXT,
        "weights in the host's memory or on disk": passes.tiers != Tiers(),
        "a CPU": passes.hardware.processor_kind == "cpu",
        "llama.cpp on a GPU": (passes.hardware.engine, passes.hardware.processor_kind) == (LLAMA_CPP, "gpu"),
        "a plain speed outside {} to {} t/s".format(*CHECKED_TPS): not CHECKED_TPS[0] <= speed <= CHECKED_TPS[1],
        "a target of under a billion weights": passes.target.parameters < 1e9,
    }
    notes = [f"This is outside the checked range: {what}." for what, applies in checked.items() if applies]
    if not chosen.placed.fits:
        notes.append("The weights do not fit this hardware's memory, as it was described.")
    if k > block:
        notes.append(f"K={k} is past this drafter's block of {block}.")
    return notes


def on_acceptance(chosen: Candidate, k: int) -> list[str]:
    drafting = f"Lookup drafts in {chosen.outcome(k).drafting:.0%} of rounds."
    if lookup := chosen.lookup:
        texts = lookup.workload or "chat, code and math alike; give predict.workload"
        policy = ["Under policy=auto, a round verifies only the drafts that pay."] * lookup.adapts
        models = " and ".join(dict.fromkeys(each.model for each in lookup.nearest))
        return [f"Acceptance was counted on the greedy answers of {models}, for {texts}.", drafting, *policy]
    low, _, high = (length_at(k, length, chosen.k) for length in chosen.lengths)
    length = f"The accepted length at K={k} is assumed, from {low:.1f} to {high:.1f}; give predict.accepted_length."
    return [
        *([drafting] if chosen.kind == "ngram" else []),
        length if chosen.assumes_length else f"Your accepted length is taken to be that at K={chosen.k} (predict.k).",
        "At other K, each draft is taken to have the same chance.",
    ]


def assumptions(chosen: Candidate, k: int) -> list[str]:
    forecast, passes = chosen.forecast, chosen.forecast.passes
    target, hardware, drafter = passes.target, passes.hardware, forecast.drafter
    experts = f", and {target.top_k} of {target.experts} experts at {target.expert_bits:.3g}" if target.routed else ""
    gpus = hardware.described + (f", split {SPLITS[passes.split]}" if hardware.count > 1 else "")
    timings = {"step": "plain speed", "verify": "verify pass", "draft": "draft", "round": "whole round"}
    given = [name for key, name in timings.items() if getattr(forecast, f"measured_{key}") is not None]
    overlap = "by your counts" if passes.routing.measured else "as in other mixtures; give predict.distinct_experts"
    routing = f"A layer activates {passes.experts(k + 1):.1f} experts in a verify pass, {overlap}."
    return [
        f"A plain step reads {passes.bytes(1) / 1e9:.3g} GB: weights at {target.bits:.3g} bits{experts}, "
        f"and the cache of {passes.requests} x {passes.context:,} tokens.",
        f"Hardware: {gpus}; {hardware.bandwidth_gbs:,.0f} GB/s and {hardware.tflops:.3g} TFLOP/s nominal.",
        f"Drafter: {drafter.described}; {drafter.bytes / 1e9:.3g} GB a pass.",
        f"Engine: {passes.engine.described}. hardware.engine may be gpu, metal, cpu or llama.cpp.",
        *([RECURRENT] if target.recurrence.state and passes.replays else []),
        *chosen.placed.assumed,
        f"Your timings give the {', '.join(given)}. The rest is estimated." if given else "Every time is estimated.",
        *([routing] if target.routed else []),
        *on_acceptance(chosen, k),
    ]
