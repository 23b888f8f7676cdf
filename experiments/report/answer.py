"""A sweep's answer in three sentences, and what it says of the write-up's bet on 1.7x at 16 t/s."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from experiments.forecast.write_up import PLAIN_TPS, SPEEDUP
from experiments.pricing import Pricing
from experiments.report.findings import MOST_MISS, break_even_range, outcome, timed_points
from spec.bench import verdict

BET = f"The write-up of GLM-5.2's port to the ds4 engine expected {SPEEDUP}x from DSpark at {PLAIN_TPS} t/s."
SIDES = {1: "is more than", 0: "cannot be told from", -1: "is less than"}


def times(point: Mapping[Any, Any]) -> str:
    spread = (
        f"95% interval {verdict.interval({**point})}" if point["speedup_low"] else "too few samples for an interval"
    )
    return f"{point['speedup']:.2f} times as fast as plain decoding ({spread})"


def opening(curve: dict[str, Any], points: pd.DataFrame) -> str:
    """Says whether speculation pays, what a slower target would gain, and where the gain ends."""
    pays = {1: "Speculation pays", 0: "It is not clear whether speculation pays", -1: "Speculation does not pay"}
    text = "the same text" if curve["identical"] else "a different text"
    found = [
        f"{pays[outcome(curve)]} on {verdict.label(curve)}, where it wrote {text} {times(curve)}, "
        f"from a plain speed of {curve['baseline_tps']:.0f} tokens a second."
    ]
    if paced := [point for point in timed_points(curve, points) if point["kind"] == "paced"]:
        slowest = min(paced, key=lambda point: point["target_tps"])
        found.append(f"With the target paced to {slowest['target_tps']:.0f} tokens a second, it was {times(slowest)}.")
    if speed := curve["break_even_tps"]:
        ending = f"By the model, the gain ends where a target passes {speed:.0f} tokens a second"
        found.append(f"{ending} ({spread})." if (spread := break_even_range(curve)) else f"{ending}.")
    else:
        found.append(f"The model gives no break-even, because {curve['break_even_reason']}.")
    return " ".join(found)


def on_the_bet(curve: dict[str, Any], points: pd.DataFrame) -> list[str]:
    """Says what this run showed at the speed of the bet."""
    name, found = verdict.label(curve), [BET]
    near = [point for point in timed_points(curve, points) if abs(point["target_tps"] / PLAIN_TPS - 1) <= MOST_MISS]
    if near:
        point = min(near, key=lambda point: point["kind"] == "paced")
        found.append(
            f"{'Paced to' if point['kind'] == 'paced' else 'Measured at'} {point['target_tps']:.1f} t/s, {name} was "
            f"{times(point)}, which {SIDES[outcome(point, SPEEDUP)]} {SPEEDUP}x."
        )
    else:
        found.append(f"This run has no point at {PLAIN_TPS} t/s. `sweep.speeds=[{PLAIN_TPS}]` paces one.")
    if not curve.get("adaptive"):
        pricing = Pricing(**curve["pricing"])
        found.append(
            f"Pacing changes neither the {pricing.tau:.2f} tokens that a round of {name} yields, nor the "
            f"{pricing.v:.2f} steps that verifying them costs. So by the model, its speedup at this K tends to "
            f"{pricing.tau / pricing.v:.2f}x as the target slows. Another target has other figures."
        )
    return found


def on_the_forecast(forecast: dict[str, Any]) -> str:
    bests = [max(row["speedups"]) for row in forecast["rows"] if row["drafter"] == "DSpark"]
    return (
        "The bet was on 2-bit GLM-5.2 on two H200s, and for that there is only the forecast below. It gives DSpark "
        f"{min(bests):.2f}x to {max(bests):.2f}x, depending on the workload, and reaches {SPEEDUP}x on "
        f"{sum(best >= SPEEDUP for best in bests)} of its {len(bests)} workloads. Only a run of GLM-5.2 can settle it."
    )
