"""The page, the tables and the closing sentences of task=traffic's replay."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.report.charts import interval_chart
from experiments.report.figures import COLOURS, canvas, finished
from experiments.report.page import Chart, Passage, Section, Span, write_page
from experiments.report.table import Table, fixed
from experiments.traffic.figures import AIM_SECONDS, AIM_TIMES
from spec.bench import verdict
from spec.bench.intervals import LEAST_SAMPLES
from spec.results import folder as results

AIM = f"{AIM_TIMES} times that prefill plus {AIM_SECONDS * 1000:.0f} ms"
MOST_SHOWN = 12  # conversations whose turns and replies are on the page

Json = dict[str, Any]


def write_report(out: Path, figures: Json) -> tuple[Table, list[str]]:
    table, notes = time_table(figures), notes_of(figures)
    table.save(out, notes[0])
    results.write_table(out / "table.csv", pd.DataFrame(figures["turns"], dtype=object).drop(columns="reply"))
    title = "Whole conversations, against plain decoding (measured)"
    sections = [Section("Whole conversations", "", Chart("speedup", speedup_chart(figures, title)), table)]
    if server := figures["server"]:
        chart = speedup_chart(figures, f"Whole conversations, against {server['name']} (measured)", "theirs")
        sections.append(Section(f"Beside {server['name']}", "", Chart("theirs", chart), texts=[server["command"]]))
    names = [one["name"] for one in figures["conversations"][:MOST_SHOWN]]
    rows = [row for row in figures["turns"] if row["repeat"] == 1 and row["conversation"] in names]
    first = Chart("first_token", first_token_chart(figures["turns"])) if figures["first_token"] else None
    key = "The table has the first replay, and table.csv has them all. New tokens are those after the last reply."
    sections.append(Section("Each turn", key, first, turn_table(rows, figures)))
    sections.append(Section("The speculative arm's replies", texts=[replies_of(name, rows) for name in names]))
    write_page(out / "report.html", f"Conversations with {figures['target']['label']}", sections, notes)
    return table, notes


def labels_of(figures: Json) -> dict[str, str]:
    return {"plain": "Plain", "spec": "Speculative"} | ({"theirs": own["name"]} if (own := figures["server"]) else {})


def groups_of(figures: Json) -> list[Json]:
    return [*figures["conversations"], figures | {"name": "All"}]


def time_table(figures: Json) -> Table:
    """Seconds and tokens are those of one replay, on average."""

    def arm(totals: Json) -> list[str]:
        return [fixed(totals["seconds"] / figures["repeats"], 1), fixed(totals["reply_tokens"] / figures["repeats"], 0)]

    def ratio(found: Json) -> list[str]:
        text = "equal" if found["identical"] else "differs"
        return [fixed(found["speedup"]), verdict.interval(found) if found["speedup_low"] else "-", text]

    def cells(group: Json) -> list[str]:
        ours = [group["name"], *arm(group["arms"]["plain"]), *arm(group["arms"]["spec"]), *ratio(group)]
        return [*ours, *arm(group["arms"]["theirs"]), *ratio(group["theirs"])] if "theirs" in group else ours

    header = ["Conversation", "Plain s", "Tokens", "Speculative s", "Tokens", "Speedup", "95% interval", "Text"]
    if server := figures["server"]:
        header += [f"{server['name']} s", "Tokens", "Our speedup", "95% interval", "Text"]
    return Table(header, [*map(cells, groups_of(figures))])


def turn_table(rows: list[Json], figures: Json) -> Table:
    columns = {"Prompt": "prompt_tokens", "Cached": "cached_tokens", "New": "new_tokens", "Reply": "reply_tokens"}
    columns |= {"First token s": "first_seconds", "Prefill of the new s": "prefill_seconds", "Whole s": "seconds"}
    labels, names = labels_of(figures), [one["name"] for one in figures["conversations"]]
    rows = sorted(rows, key=lambda row: (names.index(row["conversation"]), row["turn"], [*labels].index(row["arm"])))

    def cells(row: Json) -> list[str]:
        return [
            row["conversation"],
            str(row["turn"]),
            labels[row["arm"]],
            *(fixed(row[key]) for key in columns.values()),
        ]

    return Table(["Conversation", "Turn", "Server", *columns], [*map(cells, rows)])


def replies_of(name: str, rows: list[Json]) -> Passage:
    spans: list[Span] = []
    for row in (row for row in rows if row["conversation"] == name and row["arm"] == "spec"):
        text = row["reply"].get("reasoning_content", "") + row["reply"]["content"]
        spans += Span("prompt", f"Turn {row['turn']}\n"), Span("plain", f"{text}\n\n")
    return Passage(name, spans, folded=True)


def speedup_chart(figures: Json, title: str, key: str | None = None) -> Figure:
    found = [(group["name"], group[key] if key else group) for group in groups_of(figures)]
    lines = [(name, one["speedup"], one["speedup_low"], one["speedup_high"]) for name, one in found]
    return interval_chart(lines, title, "Speedup, prefill included")


def first_token_chart(rows: list[Json]) -> Figure:
    points = [(row["prefill_seconds"], row["first_seconds"]) for row in rows if row["prefill_seconds"] is not None]
    axes = canvas("A later turn's first token (measured)", "Prefill of its new tokens, s", "First token, s")
    ends = [0, 1.05 * max(prefill for prefill, _ in points)]
    axes.plot(ends, [AIM_TIMES * end + AIM_SECONDS for end in ends], "--", color="black", label=f"The aim: {AIM}")
    axes.plot(*zip(*points, strict=True), "o", color=COLOURS[0], markersize=4, label="A turn of the speculative arm")
    axes.set(xlim=ends, ylim=(0, None))
    return finished(axes, axes.lines)


def ratio_of(found: Json) -> str:
    if not found["speedup_low"]:
        return f"{found['speedup']:.2f}x, with no interval, which needs {LEAST_SAMPLES} replays: raise `repeats`"
    scope = ", for these conversations only" * (found["sample_unit"] == "replays")
    return f"{found['speedup']:.2f}x (95% interval {verdict.interval(found)}{scope})"


def arm_sentence(label: str, totals: Json) -> str:
    drafts = f" It accepted {totals['accepted']:,} of {totals['drafted']:,} drafts." if totals["drafted"] else ""
    cached = "an unknown share" if totals["cached_tokens"] is None else f"{totals['cached_tokens']:,}"
    return (
        f"{label}: {totals['first_seconds']:.1f} s until first tokens, with {cached} of {totals['prompt_tokens']:,} "
        f"prompt tokens cached, and {totals['reply_tokens']:,} tokens written at {fixed(totals['decode_tps'], 1)} t/s."
        f"{drafts}"
    )


def their_sentences(figures: Json) -> list[str]:
    found, name = figures["theirs"], figures["server"]["name"]
    ours, theirs = figures["arms"]["spec"], figures["arms"]["theirs"]
    notes = [f"{name} took {theirs['seconds']:.1f} s, so this engine's speedup over it is {ratio_of(found)}."]
    if not found["identical"]:
        notes.append(f"Its text differs from ours in {found['replies'] - found['equal_replies']} of the replies.")
    if theirs["reply_tokens"] != ours["reply_tokens"]:
        note = f"It wrote {theirs['reply_tokens']:,} tokens, and this engine {ours['reply_tokens']:,}."
        if levelled := found["modelled_at_equal_tokens"]:
            note += f" Had it written as many at its own speed, the speedup would be {levelled:.2f}x (modelled)."
        notes.append(note)
    if figures["server"]["lossy"]:
        notes.append("Its command may accept drafts that its target would not have written.")
    return notes


def first_token_sentence(found: Json) -> str:
    late = f" The worst missed it by {found['most_over_aim_seconds'] * 1000:.0f} ms."
    return (
        f"A later turn's first token took {found['ratio']:.2f} times as long as the target alone needs to prefill its "
        f"new tokens. The server read {found['read_tokens']:,} tokens where {found['new_tokens']:,} were new. "
        f"{found['within_aim']} of {found['turns']} turns met the aim of {AIM}."
        f"{late * (found['within_aim'] < found['turns'])}"
    )


def notes_of(figures: Json) -> list[str]:
    arms, count = figures["arms"], len(figures["conversations"])
    kind = f"{'model-written ' * figures['model_written']}conversation{'s' * (count > 1)}"
    times = f", {figures['repeats']} times each" * (figures["repeats"] > 1)
    drafter = verdict.drafter_phrase(figures)
    differing = figures["replies"] - figures["equal_replies"]
    notes = [
        f"Measured through the server on {count} {kind}{times}, prefill included. "
        "Each began with nothing cached or remembered, so every server read each opening anew.",
        f"They took {arms['plain']['seconds']:.1f} s with plain decoding and {arms['spec']['seconds']:.1f} s with "
        f"{drafter}, a speedup of {ratio_of(figures)}. "
        + (f"The text differs in {differing} of {figures['replies']} replies." if differing else "The text is equal."),
        *(their_sentences(figures) if figures["server"] else []),
        *(arm_sentence(label, arms[arm]) for arm, label in labels_of(figures).items()),
        *([first_token_sentence(figures["first_token"])] if figures["first_token"] else []),
    ]
    if figures["skipped_turns"]:
        notes.append(f"The context had no room for {figures['skipped_turns']} of the turns, which are left out.")
    return notes + verdict.caveats(figures)
