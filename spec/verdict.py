"""A benchmark's figures in plain words."""

from typing import Any

from spec.load import STANDIN_NOTE

TWINS_NOTE = "This ran on the torch twins, whose slow baseline flatters the speedup."


def label(figures: dict[str, Any]) -> str:
    """A sweep names each of its curves. Runs that were saved without such a name have one curve for each target."""
    return str(figures.get("curve") or figures["target"]["label"])


def interval(figures: dict[str, Any]) -> str:
    return f"{figures['speedup_low']:.2f}-{figures['speedup_high']:.2f}" if figures["speedup_low"] else "none"


def speed_sentence(figures: dict[str, Any]) -> str:
    low, high = figures["speedup_low"] or figures["speedup"], figures["speedup_high"] or figures["speedup"]
    answer = "speculation pays" if low > 1 else "speculation loses" if high < 1 else "too close to call"
    answer = answer if figures["k"] else "nothing was drafted, so this is the baseline against itself"
    return (
        f"{label(figures)}: {answer}. Measured {figures['speedup']:.2f}x "
        f"(95% interval {interval(figures)}), {figures['baseline_tps']:.0f} t/s plain "
        f"and {figures['spec_tps']:.0f} with {setup(figures)}."
    )


def setup(figures: dict[str, Any]) -> str:
    lengths = f"policy=auto (K up to {figures['k']})" if figures.get("policy") == "auto" else f"K={figures['k']}"
    return f"{figures['drafter_name']} and {lengths}" if figures.get("drafter_name") else lengths


def acceptance_sentence(figures: dict[str, Any]) -> str:
    if figures["acceptance_rate"] is None:
        found = "No draft was sent to the target."
    elif figures["acceptance_rate"] == 0:
        found = "No draft was accepted. Check that the drafter was trained for this target, or run task=doctor."
    else:
        found = (
            f"Accepted length {figures['accepted_length']:.2f} (tokens per round, the target's own included); "
            f"acceptance rate {figures['acceptance_rate']:.2f} (accepted drafts over drafts verified)."
        )
    if figures.get("policy") == "auto" and figures["k"] and (figures["drafting_share"] or 0) < 0.5:
        found += (
            " Most rounds verified nothing, as it would not have paid. policy=fixed shows the drafter's own figures."
        )
    return found


def text_sentence(figures: dict[str, Any]) -> str:
    if figures["identical"]:
        return "The text equals the baseline's."
    if not figures["mismatches"]:
        return "The text differs from the baseline's, as verify.rule=ratio keeps only the distribution."
    first = figures["mismatches"][0]
    return (
        f"The text differs from the baseline's on {len(figures['mismatches'])} prompts, "
        f"first in prompt {first['prompt']} at new token {first['position']}, "
        f"where the two tokens' logits are {first['logit_gap']:.2g} apart."
    )


def caveats(target: dict[str, Any]) -> list[str]:
    return [STANDIN_NOTE] * target["standin"] + [TWINS_NOTE] * (not target["tuned_kernels"]) + target.get("caveats", [])
