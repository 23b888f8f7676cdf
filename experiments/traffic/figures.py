"""The figures of replayed conversations, for summary.json."""

from collections.abc import Iterator, Sequence
from typing import Any

from experiments.traffic.conversations import Trial, Turn
from spec.bench.intervals import Samples
from spec.bench.metrics import share

# A later turn's first token should come within so many times the prefill of its new tokens, plus so many seconds.
AIM_TIMES, AIM_SECONDS = 1.2, 0.05
COUNTS = "prompt_tokens", "cached_tokens", "reply_tokens", "drafted", "accepted"

Json = dict[str, Any]


def totals(trials: Sequence[Trial], arm: str) -> Json:
    """Returns an arm's sums. `decode_tps` is of what follows each reply's first token."""
    turns = [turn for trial in trials for turn in trial.arms[arm]]
    columns = {name: [getattr(turn, name) for turn in turns] for name in ("seconds", "first_seconds", *COUNTS)}
    sums: Json = {name: None if None in column else sum(column) for name, column in columns.items()}
    decoded = sum(max(turn.reply_tokens - 1, 0) for turn in turns)
    return sums | {"decode_tps": share(decoded, sums["seconds"] - sums["first_seconds"])}


def against(trials: Sequence[Trial], arm: str, conversations: int | None) -> Json:
    """Compares the speculative arm with another. `conversations` is given where the trials are passes over several."""
    rows = [[sum(turn.seconds for turn in trial.arms[name]) for name in (arm, "spec")] for trial in trials]
    samples = Samples.of(rows, conversations, "replays")
    samples = samples._replace(unit=samples.unit.replace("prompts", "conversations"))
    other, ours = samples.table.sum(0).tolist()
    pairs: list[tuple[Turn, Turn]] = [
        pair for trial in trials for pair in zip(trial.arms[arm], trial.arms["spec"], strict=True)
    ]
    equal = sum(a.reply == b.reply for a, b in pairs)
    figures = {"speedup": other / ours, "identical": equal == len(pairs), "replies": len(pairs), "equal_replies": equal}
    return figures | samples.ratio("speedup", lambda other, ours: other / ours)


def compared(trials: Sequence[Trial], conversations: int | None = None) -> Json:
    arms = {arm: totals(trials, arm) for arm in trials[0].arms}
    figures = {"arms": arms} | against(trials, "plain", conversations)
    if theirs := arms.get("theirs"):
        ours, speed = arms["spec"], theirs["decode_tps"]
        levelled = speed and (theirs["seconds"] + (ours["reply_tokens"] - theirs["reply_tokens"]) / speed)
        modelled = {"modelled_at_equal_tokens": levelled / ours["seconds"] if levelled else None}
        figures["theirs"] = against(trials, "theirs", conversations) | modelled
    return figures


def turn_rows(names: Sequence[str], trials: Sequence[Trial]) -> Iterator[Json]:
    for number, trial in enumerate(trials):
        repeat, place = divmod(number, len(names))
        for arm, turns in trial.arms.items():
            for at, turn in enumerate(turns):
                row = {"conversation": names[place], "repeat": repeat + 1, "arm": arm, "turn": at + 1} | turn._asdict()
                new = trial.prefills[at - 1] if at and arm == "spec" else (None, None)
                yield row | {"new_tokens": new[0], "prefill_seconds": new[1]}


def first_tokens(rows: Sequence[Json]) -> Json | None:
    """Holds the later turns to their aim."""
    if not (later := [row for row in rows if row["prefill_seconds"] is not None]):
        return None
    over = [row["first_seconds"] - AIM_TIMES * row["prefill_seconds"] - AIM_SECONDS for row in later]
    keys = "first_seconds", "prefill_seconds", "new_tokens"
    sums = {key: sum(row[key] for row in later) for key in keys}
    return sums | {
        "turns": len(later),
        "ratio": sums["first_seconds"] / sums["prefill_seconds"],
        "read_tokens": sum(row["prompt_tokens"] - row["cached_tokens"] for row in later),
        "within_aim": sum(seconds <= 0 for seconds in over),
        "most_over_aim_seconds": max(over),
    }


def figures_of(names: Sequence[str], trials: Sequence[Trial]) -> Json:
    """The trials come in passes over the conversations with these names."""
    rows = [*turn_rows(names, trials)]
    each = [{"name": name} | compared(trials[place :: len(names)]) for place, name in enumerate(names)]
    whole = compared(trials, len(names)) | {"repeats": len(trials) // len(names), "first_token": first_tokens(rows)}
    return whole | {"conversations": each, "turns": rows}
