"""A benchmark's figures in plain words."""

import math
from collections.abc import Iterable
from typing import Any

from spec.bench.intervals import LEAST_SAMPLES

STANDIN_NOTE = "The stand-in is SmolLM2-135M-Instruct in GLM's architecture. Its figures are not GLM-5.2's."
REFERENCE_NOTE = "This ran on the torch reference kernels, whose slow baseline flatters the speedup."
LOSSY_NOTE = "The rule `{rule}` is lossy: it keeps neither the target's text nor its distribution."
CORPUS_NOTE = "Lookup could draw on lookup.corpus, which flatters the speed if it holds these answers."
LEARNING_NOTE = (
    "The drafter may learn from requests. Each prompt was timed with what it had learnt from the prompts before it, "
    "and with nothing from that prompt itself."
)
MORE_PAIRS = "give more prompts, or raise `repeats`"


def label(figures: dict[str, Any]) -> str:
    """Returns a sweep's name for the curve, or the target's label for a run that was saved without such a name."""
    return str(figures.get("curve") or figures["target"]["label"])


def interval(figures: dict[str, Any], low: str = "speedup_low", high: str = "speedup_high", digits: int = 2) -> str:
    return f"{figures[low]:.{digits}f}-{figures[high]:.{digits}f}" if figures[low] else "too few"


def samples_sentence(figures: dict[str, Any], low: str = "speedup_low", high: str = "speedup_high") -> str:
    """Says how many samples would settle a ratio that has no interval, or whose interval holds 1."""
    if "samples" not in figures or (figures[low] and not figures[low] <= 1 <= figures[high]):
        return ""
    count, unit, needed = figures["samples"], figures["sample_unit"], figures["samples_needed"]
    found = "" if figures[low] else f"An interval needs {LEAST_SAMPLES} {unit}, and this has {count}. "
    if not needed:
        return f"{found}The difference is too small for any feasible run to settle."
    remedy = "give more prompts" if unit == "prompts" else "raise `repeats`" if unit == "bursts" else MORE_PAIRS
    return f"{found}About {needed} {unit} would settle it: {remedy}."


def too_few_sentence(rows: Iterable[dict[str, Any]], low: str = "speedup_low") -> str:
    """Explains the rows of a table that have no interval."""
    if not (short := [row for row in rows if row.get("samples") and not row[low]]):
        return ""
    fewest = min(short, key=lambda row: row["samples"])
    return (
        f"Too few: an interval needs {LEAST_SAMPLES} {fewest['sample_unit']}, and a row has {fewest['samples']}. "
        f"With {math.ceil(LEAST_SAMPLES / fewest['samples'])} times the `repeats`, each row would have one."
    )


def speed_sentence(figures: dict[str, Any]) -> str:
    low, high = figures["speedup_low"], figures["speedup_high"]
    if not low:
        answer, spread = "too few samples to call", "no interval"
    else:
        answer = "speculation pays" if low > 1 else "speculation loses" if high < 1 else "too close to call"
        spread = f"95% interval {interval(figures)}"
        if figures.get("sample_unit") == "pairs":
            spread += ", for these prompts only"
    answer = answer if figures["k"] else "nothing was drafted, so this is the baseline against itself"
    if figures.get("lossy"):
        answer += ", by a lossy rule"
    return (
        f"{label(figures)}: {answer}. Measured {figures['speedup']:.2f}x ({spread}), "
        f"{figures['baseline_tps']:.0f} t/s plain and {figures['spec_tps']:.0f} with {setup(figures)}. "
        + (samples_sentence(figures) if figures["k"] or not low else "")
    ).rstrip()


def setup(figures: dict[str, Any]) -> str:
    lengths = f"policy={figures['policy']} (K up to {figures['k']})" if figures.get("adaptive") else f"K={figures['k']}"
    if nodes := figures.get("nodes"):
        lengths = f"policy={figures['policy']} (trees of up to {nodes})" if figures["adaptive"] else f"trees of {nodes}"
    return f"{figures['drafter_name']} and {lengths}" if figures.get("drafter_name") else lengths


def acceptance_sentence(figures: dict[str, Any]) -> str:
    if figures["acceptance_rate"] is None:
        found = "No draft was sent to the target."
    elif figures["acceptance_rate"] == 0:
        lookup, cause = figures.get("drafter_name") == "n-gram", "task=doctor, with the same models, says why."
        found = f"No draft was accepted. {'Lookup can draft only what the text repeats.' if lookup else cause}"
    else:
        found = (
            f"Accepted length {figures['accepted_length']:.2f} (tokens per round, the target's own included); "
            f"acceptance rate {figures['acceptance_rate']:.2f} (accepted drafts over drafts verified)."
        )
    if figures.get("adaptive") and figures["k"] and (figures["drafting_share"] or 0) < 0.5:
        found += (
            " Most rounds verified nothing, as it would not have paid. policy=fixed shows the drafter's own figures."
        )
    return found


def text_sentence(figures: dict[str, Any]) -> str:
    if figures["identical"]:
        return "The text equals the baseline's."
    if departure := figures.get("departure"):
        return (
            f"The lossy text differs from the baseline's on {departure['changed_share']:.0%} of the prompts, "
            f"on average after {departure['first_difference'] or 0:.1f} tokens. Its perplexity under the target is "
            f"{departure['spec_perplexity']:.3g}, and the baseline's is {departure['baseline_perplexity']:.3g}."
        )
    if not figures["mismatches"]:
        return f"The text differs from the baseline's, as the rule `{figures['rule']}` keeps only the distribution."
    first = figures["mismatches"][0]
    return (
        f"The text differs from the baseline's on {len(figures['mismatches'])} prompts, "
        f"first in prompt {first['prompt']} at new token {first['position']}, "
        f"where the two tokens' logits are {first['logit_gap']:.2g} apart."
    )


def drafter_phrase(figures: dict[str, Any]) -> str:
    if not figures["drafter"]:
        return "no drafter"
    return f"the drafter {figures['drafter']['name']}" + " and lookup" * bool(figures.get("lookup"))


def caveats(figures: dict[str, Any]) -> list[str]:
    target = figures["target"]
    notes = [LOSSY_NOTE.format(rule=figures["rule"])] if figures.get("lossy") else []
    if figures.get("drafter_learns"):
        notes.append(LEARNING_NOTE)
    if figures.get("lookup_corpus"):
        notes.append(CORPUS_NOTE)
    if target.get("standin"):
        notes.append(STANDIN_NOTE)
    if not target.get("tuned_kernels", True):
        notes.append(REFERENCE_NOTE)
    return notes + target.get("caveats", [])
