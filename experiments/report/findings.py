"""What a sweep found, in plain words, for the terminal and the report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from experiments.curves import WRITE_UP
from experiments.forecast.write_up import SPEEDUP
from experiments.pricing import Pricing
from spec.bench import verdict

Points = Sequence[Mapping[Any, Any]]  # rows of sweep.csv

MOST_MISS = 0.05  # the share by which a paced point may miss its speed without remark
AGAIN = "run it again on an idle machine, or with more prompts"


def break_even_range(figures: dict[str, Any]) -> str:
    """Words break-even's 95% interval. It is empty for a run that was saved without one, and where none can exist."""
    if "break_even_low" not in figures or figures.get("adaptive"):
        return ""
    low, high = figures["break_even_low"], figures["break_even_high"]
    if not figures["speedup_low"]:
        return "too few samples for an interval"
    if not figures["break_even_possible"]:
        return ""
    if low and high:
        return f"95% interval {low:.0f}-{high:.0f} t/s"
    ends = f"{low:.0f} t/s or more" if low else f"{high:.0f} t/s or less" if high else "any speed"
    return f"95% interval: {ends}"


def break_even_label(figures: dict[str, Any]) -> str:
    found = f"break-even {figures['break_even_tps']:.0f} t/s" if figures["break_even_tps"] else "no break-even"
    return f"{found} ({spread})" if (spread := break_even_range(figures)) else found


def break_even_sentence(figures: dict[str, Any]) -> str:
    """An open end says that the model has no bound on that side, and nothing of whether a target there gains."""
    spread = break_even_range(figures)
    if not figures["break_even_tps"]:
        doubt = f" The samples do not rule one out ({spread})." if spread else ""
        return f"The model gives no break-even: {figures['break_even_reason']}.{doubt}"
    found = f"Modelled break-even is {figures['break_even_tps']:.0f} t/s" + (f" ({spread})" if spread else "")
    if not spread:
        return f"{found}: by the model, a slower target gains and a faster one loses."
    if not figures["speedup_low"]:
        return f"{found}."
    low, high = figures["break_even_low"], figures["break_even_high"]
    sure = ["below the interval a target gains"] * bool(low) + ["above the interval a target loses"] * bool(high)
    found += f". By the model, {' and '.join(sure)}." if sure else "."
    if unbounded := ["from below"] * (not low) + ["from above"] * (not high):
        found += f" The samples vary too much to bound it {' or '.join(unbounded)}: give more prompts."
    return found


def speeds_of(points: Points) -> str:
    *others, last = (
        f"{speed:.3g}" if speed < 100 else f"{speed:.0f}" for speed in sorted(p["target_tps"] for p in points)
    )
    return f"{', '.join(others)} and {last} t/s" if others else f"{last} t/s"


def outcome(point: Mapping[Any, Any], mark: float = 1) -> int:
    """Returns 1 for a point whose whole interval lies above the mark, -1 if it lies below, and otherwise 0."""
    return int(point["speedup_low"] > mark) - int(point["speedup_high"] < mark) if point["speedup_low"] else 0


def modelled_outcome(curve: dict[str, Any], speed: float) -> int:
    """Returns the same for the model, which is sure only outside break-even's interval."""
    if curve.get("break_even_possible") is False:
        return 1 if Pricing(**curve["pricing"]).speedup(speed) > 1 else -1
    return int(speed < (curve.get("break_even_low") or 0)) - int(speed > (curve.get("break_even_high") or math.inf))


def timed_sentence(curve: dict[str, Any], timed: Points) -> str:
    """Says what the measured and paced points show by themselves, and where that is against the model."""
    timed = [point for point in timed if point["speedup_low"] > 0]
    words = {1: "gains", 0: "is too close to call", -1: "loses"}
    groups = {word: [point for point in timed if outcome(point) == sign] for sign, word in words.items()}
    if not (found := [f"{word} at {speeds_of(points)}" for word, points in groups.items() if points]):
        return ""
    sentence = f"At the measured and paced points, speculation {'; '.join(found)}."
    if against := [point for point in timed if outcome(point) * modelled_outcome(curve, point["target_tps"]) < 0]:
        sentence += f" The model says the opposite at {speeds_of(against)}, so trust neither there: {AGAIN}."
    return sentence


def misses(asked: Mapping[str, Any]) -> bool:
    return bool(asked["target_tps"]) and abs(asked["target_tps"] / asked["asked_tps"] - 1) > MOST_MISS


def pacing_sentence(curve: dict[str, Any]) -> str:
    """Names the speeds of `sweep.speeds` that pacing missed, or left out."""
    asked, found = curve.get("asked_speeds", []), []
    if missed := [f"{one['target_tps']:.1f} for {one['asked_tps']:g}" for one in asked if misses(one)]:
        found.append(
            f"Pacing missed a speed by more than {MOST_MISS:.0%}, and gave {', '.join(missed)} t/s. Each point is "
            f"shown at the speed that it had. To come closer, {AGAIN}."
        )
    if absent := [f"{one['asked_tps']:g}" for one in asked if not one["target_tps"]]:
        found.append(f"There is no point at {', '.join(absent)} t/s, as the loop alone is too slow for that.")
    return " ".join(found)


def timed_points(curve: dict[str, Any], points: pd.DataFrame) -> Points:
    """Returns a curve's measured and paced rows of the sweep's table. The ends of a missing interval are 0."""
    timed = points[(points["curve"] == verdict.label(curve)) & (points["kind"] != "modelled")]
    return timed.fillna({"speedup_low": 0, "speedup_high": 0}).to_dict("records")


def findings(curve: dict[str, Any], points: pd.DataFrame) -> list[str]:
    crossing = break_even_sentence(curve)
    if curve["paced_error"] is not None:
        crossing += f" Paced points lie within {curve['paced_error']:.1%} of the model."
    found = [verdict.speed_sentence(curve), verdict.acceptance_sentence(curve)]
    found += [timed_sentence(curve, timed_points(curve, points)), crossing, pacing_sentence(curve)]
    if by_k := curve.get("modelled_speedup_by_k"):
        listed = ", ".join(f"{speedup:.2f}" for speedup in by_k.values())
        found.insert(1, f"K={curve['k']} was best in the search. Its modelled speedups for K from 1 up are {listed}.")
    return [*filter(None, found), verdict.text_sentence(curve)]


def against_write_up(curve: dict[str, Any]) -> str:
    pricing, theirs, overhead = curve["pricing"], WRITE_UP["break_even_tps"], curve["overhead_for_write_up"]
    ours = (
        f"On {curve['target']['label']} a round yields {pricing['tau']:.2f} tokens for {pricing['v']:.2f} steps of "
        f"verifying, and spends {pricing['o'] * 1e3:.2f} ms outside the target."
    )
    if overhead is None:
        return f"{ours} No overhead would put break-even at the write-up's {theirs:.0f} t/s."
    return f"{ours} With {overhead * 1e3:.2f} ms instead, break-even would be the write-up's {theirs:.0f} t/s."


def caveats(curves: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(note for curve in curves for note in verdict.caveats(curve)))


def on_the_forecast(forecast: dict[str, Any]) -> str:
    usual = {f"{row['drafter']} on {row['workload']}": max(row["speedups"]) for row in forecast["rows"]}
    shared = dict(zip(usual, (row["shared"] for row in forecast["rows"]), strict=True))

    def reaching(bests: dict[str, float]) -> str:
        return ", ".join(name for name, best in bests.items() if best >= SPEEDUP) or "no workload"

    return (
        f"At their best K, these reach it: {reaching(usual)}. That takes the port's slow step to grow with the bytes "
        f"read. If instead it is overhead, which more rows share, these do: {reaching(shared)}."
    )
