"""A forecast in plain words."""

from typing import Any

from experiments.forecast.candidate import Candidate
from target.machine.placement import amount

WORTHWHILE = 1.05  # a smaller speedup is within the error of any forecast
TIERS = {"host": "reading the host's memory", "disk": "reading the disk"}
MEASUREMENTS = {
    "predict.accepted_length": "the accepted length on your prompts, which needs no fast machine (task=bench)",
    "predict.baseline_tps": "the plain speed (drafter=none)",
    "predict.round_ms": "the time of one round (task=bench)",
    "predict.timed_speedup": "one workload's speedup and accepted length (task=bench)",
}


def speed(tps: float) -> str:
    return f"{tps:,.0f} t/s" if tps >= 100 else f"{tps:.3g} t/s" if tps >= 0.1 else f"a token in {1 / tps:,.0f} s"


def on_quantization(chosen: Candidate, quantization: dict[str, Any]) -> list[str]:
    if not quantization["chosen"]:
        return []
    name, placed = quantization["name"] or "the published quantization", chosen.placed
    why = "the best usual one that fits" if placed.fits else "as no usual one fits, and it is the smallest"
    if placed.fits and placed.plan and placed.plan.other_tiers:
        why = "the best usual one that suits a model with weights outside the devices' memory"
    return [f"The type is {name}, {why}. Give predict.bits for another."]


def on_memory(chosen: Candidate, quantization: dict[str, Any]) -> list[str]:
    plan, target = chosen.placed.plan, chosen.forecast.passes.target
    stored = f"as {quantization['name']}" if quantization["name"] else f"at {quantization['bits']:.3g} bits"
    weights = f"The target's weights take {amount(int(target.bytes))} {stored}"
    if plan is None:
        return [f"{weights}. Whether they fit was not {'checked' if chosen.placed.fits else 'settled'}."]
    if chosen.placed.fits:
        return [f"{weights}. {plan.verdict()}", *plan.elsewhere()]
    needs = f"{weights}. It does not fit {plan.hardware.described} alone, and needs {plan.other_tiers}."
    return [f"{needs} {amount(plan.total)} stays in its own memory.", *plan.elsewhere()]


def on_plain(chosen: Candidate, figures: dict[str, Any]) -> str:
    shares, plain = figures["placement"]["step_shares"], speed(figures["baseline_tps"])
    spent = "".join(f" {shares[tier]:.0%} of a step goes on {what}." for tier, what in TIERS.items() if shares[tier])
    given = f"{plain}, as you measured" if chosen.forecast.measured_step else f"about {plain}"
    return f"Plain decoding gives {given}.{spent} This assumes {chosen.forecast.passes.engine.described}."


def recommended(figures: dict[str, Any]) -> dict[str, Any]:
    """Returns the fastest drafter that exists. Lookup always does."""
    return dict(next(row for row in figures["drafters"] if row["exists"]))


def named(row: dict[str, Any]) -> str:
    return f"drafter={row['drafter']} " + ("under policy=auto" if row["adaptive"] else f"at K={row['k']}")


def in_brief(row: dict[str, Any]) -> str:
    return f"{named(row)} ({row['speedup']:.2f}x, {speed(row['tps'])})"


def in_full(row: dict[str, Any]) -> str:
    gain = f"{row['speedup']:.2f}x ({row['speedup_low']:.2f} to {row['speedup_high']:.2f}), or {speed(row['tps'])}."
    assumed = f" That assumes {row['accepted_length']:.1f} tokens a round." * row["length_assumed"]
    if tps := row["break_even_tps"]:
        return f"{gain}{assumed} Its break-even is {speed(tps)}: a slower target gains, and a faster one loses."
    return f"{gain}{assumed} It has no break-even: {row['break_even_reason']}."


def on_drafters(figures: dict[str, Any]) -> list[str]:
    best, drafters = recommended(figures), figures["drafters"]
    lead = "No known drafter is likely to pay here. The nearest" if best["speedup"] < WORTHWHILE else "The best choice"
    lines = [f"{lead} is {named(best)}, which gives {in_full(best)}"]
    if rest := [row for row in drafters if row["exists"] and row != best]:
        lines.append(f"After it: {', '.join(map(in_brief, rest))}.")
    for row in (row for row in drafters if not row["exists"]):
        lines.append(f"No DSpark is known for this target. With one (drafter.path, or task=train): {in_brief(row)}.")
    if named(figures) != named(best):
        lines.append(f"With {named(figures)}, the table's drafter, expect {in_full(figures)}")
    return lines


def on_workloads(figures: dict[str, Any]) -> list[str]:
    gains = [f"{row['speedup']:.2f}x on {name}" for name, row in figures["lookup_by_workload"].items()]
    return [f"Lookup alone gives {', '.join(gains)}. predict.workload says which is yours."] if gains else []


def on_measuring(figures: dict[str, Any]) -> list[str]:
    if not (best := figures["next_measurement"]):
        return []
    now = figures["speedup_high"] / figures["speedup_low"]
    return [
        f"To narrow the range of {named(figures)}, measure {MEASUREMENTS[best['setting']]}, and give "
        f"{best['setting']} with predict.k={figures['k']}. The range then spans a factor of "
        f"{best['range_ratio']:.2f}, where it now spans {now:.2f}."
    ]


def verdict(chosen: Candidate, figures: dict[str, Any]) -> list[str]:
    return [
        *on_memory(chosen, figures["quantization"]),
        on_plain(chosen, figures),
        *on_quantization(chosen, figures["quantization"]),
        *on_drafters(figures),
        *on_workloads(figures),
        *on_measuring(figures),
    ]
