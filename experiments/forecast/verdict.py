"""A forecast in plain words."""

from typing import Any

from experiments.forecast.question import Candidate
from target.machine.placement import amount

WORTHWHILE = 1.05  # a smaller speedup is within the error of any forecast
TIERS = {"host": "reading the host's memory", "disk": "reading the disk"}
MEASUREMENTS = {
    "predict.accepted_length": "the accepted length on your prompts, which needs no fast machine (task=bench)",
    "predict.baseline_tps": "the plain speed (drafter=none)",
    "predict.round_ms": "the time of one round at this K (task=bench)",
    "predict.timed_speedup": "one workload's speedup and accepted length at this K (task=bench)",
}


def speed(tps: float) -> str:
    return f"{tps:,.0f} t/s" if tps >= 100 else f"{tps:.3g} t/s" if tps >= 0.1 else f"a token in {1 / tps:,.0f} s"


def on_memory(chosen: Candidate) -> list[str]:
    plan, target = chosen.placed.plan, chosen.forecast.passes.target
    weights = f"The target's weights take {amount(int(target.bytes))}"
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


def on_drafters(drafters: list[dict[str, Any]]) -> list[str]:
    def told(row: dict[str, Any]) -> str:
        return f"drafter={row['drafter']} at K={row['k']} ({row['speedup']:.2f}x, {speed(row['tps'])})"

    best, *rest = (row for row in drafters if row["exists"])
    if best["speedup"] < WORTHWHILE:
        lines = [f"No known drafter is likely to pay here. The nearest is {told(best)}."]
    else:
        lines = [f"The best choice is {told(best)}."]
    if best["length_assumed"]:
        lines[0] += f" That assumes {best['accepted_length']:.1f} tokens a round."
    if rest:
        lines.append(f"After it: {', '.join(map(told, rest))}.")
    for row in (row for row in drafters if not row["exists"]):
        lines.append(f"No DSpark is known for this target. With one (drafter.path, or task=train): {told(row)}.")
    return lines


def on_break_even(figures: dict[str, Any]) -> str:
    if tps := figures["break_even_tps"]:
        return f"There, break-even is {speed(tps)}: a slower target gains, a faster one loses."
    return f"There is no break-even at that K: {figures['break_even_reason']}."


def on_measuring(figures: dict[str, Any]) -> str:
    if not (best := figures["next_measurement"]):
        return "No one figure would narrow the range further. Run task=bench on your prompts."
    now = figures["speedup_high"] / figures["speedup_low"]
    return (
        f"To narrow the range most, measure {MEASUREMENTS[best['setting']]}, and give {best['setting']}. Its top would "
        f"then be {best['range_ratio']:.2f} times its bottom, from {now:.2f}."
    )


def verdict(chosen: Candidate, figures: dict[str, Any]) -> list[str]:
    asked = (
        f"At K={figures['k']}, drafter={chosen.kind} gives {figures['speedup']:.2f}x "
        f"({figures['speedup_low']:.2f} to {figures['speedup_high']:.2f}). {on_break_even(figures)}"
    )
    return [
        *on_memory(chosen),
        on_plain(chosen, figures),
        *on_drafters(figures["drafters"]),
        asked,
        on_measuring(figures),
    ]
