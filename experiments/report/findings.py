"""What a sweep found, in plain words, for the terminal and the report."""

from typing import Any

from experiments.curves import WRITE_UP
from experiments.forecast.write_up import SPEEDUP
from spec.bench import verdict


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
    spread = break_even_range(figures)
    if not figures["break_even_tps"]:
        doubt = f" The samples do not rule one out ({spread})." if spread else ""
        return f"There is no break-even: {figures['break_even_reason']}.{doubt}"
    found = f"Modelled break-even is {figures['break_even_tps']:.0f} t/s" + (f" ({spread})" if spread else "")
    if not spread:
        return f"{found}: a slower target gains, a faster one loses."
    slower = "Below the interval a target gains" if figures["break_even_low"] else "No speed is sure to gain"
    faster = "above the interval a target loses" if figures["break_even_high"] else "no speed is sure to lose"
    return f"{found}. {slower}, and {faster}." if figures["speedup_low"] else f"{found}."


def findings(curve: dict[str, Any]) -> list[str]:
    crossing = break_even_sentence(curve)
    if curve["paced_error"] is not None:
        crossing += f" Paced points lie within {curve['paced_error']:.1%} of the model."
    found = [verdict.speed_sentence(curve), verdict.acceptance_sentence(curve), crossing, verdict.text_sentence(curve)]
    if by_k := curve.get("modelled_speedup_by_k"):
        listed = ", ".join(f"{speedup:.2f}" for speedup in by_k.values())
        found.insert(1, f"K={curve['k']} was best in the search. Its modelled speedups for K from 1 up are {listed}.")
    return found


def against_write_up(curve: dict[str, Any]) -> str:
    pricing, theirs, overhead = curve["pricing"], WRITE_UP["break_even_tps"], curve["overhead_for_write_up"]
    ours = (
        f"On {curve['target']['label']} a round yields {pricing['tau']:.2f} tokens for {pricing['v']:.2f} steps of "
        f"verifying, and spends {pricing['o'] * 1e3:.2f} ms outside the target."
    )
    if overhead is None:
        return f"{ours} No overhead would put break-even at the write-up's {theirs:.0f} t/s."
    return f"{ours} With {overhead * 1e3:.2f} ms instead, break-even would be the write-up's {theirs:.0f} t/s."


def caveats(curves: list[dict[str, Any]]) -> list[str]:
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
