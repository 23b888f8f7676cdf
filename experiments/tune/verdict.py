"""The answer of a search, as figures and in words."""

from collections.abc import Sequence
from typing import Any

from experiments.tune.samples import Sample
from spec.bench.departure import common_prefix
from spec.bench.verdict import interval, samples_sentence

WORTH, PLAINLY_WORTH = 1.02, 1.15
QUOTED = 24  # characters of each text, from where they part
REPORTED = """
    speedup speedup_low speedup_high samples sample_unit samples_needed baseline_tps spec_tps accepted_length
    acceptance_rate round_steps domains prompts
""".split()

Figures = dict[str, Any]


def beats_undrafted(row: Figures) -> bool:
    return (row["over_undrafted"] or 0) > WORTH


def pays(row: Figures) -> bool:
    """A small gain must be sure, overall or on one kind of prompt. Kinds that differ widen the overall interval.

    A speedup above the tokens that a pass gives is only noise. Where few passes have drafts, the others show the gain
    more surely than the baseline, which then only has to show that speculation has not slowed them by as much.
    """
    speedup, sure = row["speedup"] or 0, any((part["speedup_low"] or 0) > 1 for part in (row, *row["domains"].values()))
    if speedup > 1 and beats_undrafted(row):
        return True
    return min(speedup, row["accepted_length"] or speedup) > (WORTH if sure else PLAINLY_WORTH)


def why(row: Figures) -> str:
    if not row["acceptance_rate"]:
        return f"Even the best setting, {row['setting']}, had no draft accepted."
    trade = f"gives {row['accepted_length']:.2f} tokens for the time of {row['round_steps']:.2f} plain steps"
    if not pays(row):
        return f"Even with the best setting, {row['setting']}, a pass of the model {trade}, which is no sure gain."
    kinds = {kind: part for kind, part in row["domains"].items() if part["speedup"]}
    best = max(kinds, key=lambda kind: kinds[kind]["speedup"])
    most = f", and it gains most on {best}, where a pass gives {kinds[best]['accepted_length']:.2f}"
    reason = f"It pays because a pass of the model {trade}{most if len(kinds) > 1 else ''}."
    if (row["speedup_low"] or 0) <= 1 and beats_undrafted(row):
        return f"{reason} Against its own passes that had no draft, it measured {row['over_undrafted']:.2f}x."
    return reason


def answer(rows: Sequence[Figures]) -> Figures:
    """The speedup is the best setting's, on prompts that it was not chosen on, even if it is to be left off."""
    if not (row := next((row for row in rows if row["stage"] == "report"), None)):
        reason = "No setting with speculation worked, and the rows say why."
        return dict.fromkeys(REPORTED) | {"domains": {}, "pays": False, "best": None, "why": reason, "rows": rows}
    figures = {key: row[key] for key in REPORTED}
    return figures | {"pays": pays(row), "best": row["setting"], "why": why(row), "rows": rows}


def differences(plain: Sequence[Sample], spec: Sequence[Sample], prompts: int) -> list[Figures]:
    """Returns where each prompt's text first parts from the baseline's."""
    found: dict[int, Figures] = {}
    for number, (theirs, ours) in enumerate(zip(plain, spec, strict=True)):
        if (theirs.text, theirs.tokens) != (ours.text, ours.tokens):
            at = common_prefix([*map(ord, theirs.text)], [*map(ord, ours.text)])
            texts = {"before": theirs.text[max(at - QUOTED, 0) : at]}
            texts |= {"baseline": theirs.text[at : at + QUOTED], "speculative": ours.text[at : at + QUOTED]}
            found.setdefault(number % prompts, {"prompt": number % prompts, "character": at} | texts)
    return [*found.values()]


def text_sentence(figures: Figures) -> str:
    if figures["identical"] is None:
        return "The texts were sampled, so they were not compared." if figures["best"] else ""
    if figures["identical"]:
        return "The text equals the baseline's."
    first, repeats = figures["differences"][0], figures.get("baseline_repeats")
    cause = {
        True: " The baseline repeats its own text, so a wider pass has probably tipped a near tie.",
        False: " The baseline does not repeat its own text either.",
        None: "",
    }
    return (
        f"The text differs from the baseline's on {len(figures['differences'])} of {figures['prompts']} prompts. "
        f"In the first, after {first['character']} characters, {first['before']!r} goes on with "
        f"{first['speculative']!r} in place of {first['baseline']!r}.{cause[repeats]}"
    )


def headline(figures: Figures) -> str:
    if not figures["best"]:
        return "Leave speculation off."
    spread = f"95% interval {interval(figures)}" if figures["speedup_low"] else "too few samples for an interval"
    spread += ", for these prompts only" * bool(figures["speedup_low"] and figures["sample_unit"] == "pairs")
    speeds = f"{figures['baseline_tps']:.1f} to {figures['spec_tps']:.1f} t/s"
    measured = f"measured {figures['speedup'] or 0:.2f}x ({spread}), from {speeds}"
    if not figures["pays"]:
        return f"Leave speculation off. The best setting {measured}."
    return f"Use {figures['best']}. It {measured}. {samples_sentence(figures)}".rstrip()
