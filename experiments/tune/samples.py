"""What the search keeps of a timed reply, from any engine, and the figures of a setting beside its baseline."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from spec.bench import metrics


class Setting(NamedTuple):
    """One way to run the model: its name, and the words that a command needs for it."""

    label: str
    words: tuple[str, ...]
    adapts: bool = False  # whether it follows the text and the load, and so wins a tie


class Drafts(NamedTuple):
    """The drafts of one reply."""

    drafted: int = 0
    accepted: int = 0
    rounds: Sequence[int] = ()  # of those that had drafts, how many accepted 0, 1, 2, ...; empty if it is not told

    @classmethod
    def of(cls, rounds: Sequence[tuple[int, int]]) -> "Drafts":
        """Takes each round's drafted and accepted tokens."""
        kept = [accepted for drafted, accepted in rounds if drafted]
        counts = [kept.count(accepted) for accepted in range(max(kept, default=-1) + 1)]
        return cls(sum(drafted for drafted, _ in rounds), sum(kept), counts)


class Sample(NamedTuple):
    """One reply. Its first token comes from the prompt's pass, so `tokens` and `seconds` leave that out."""

    domain: str
    tokens: int
    seconds: float
    text: str
    drafts: Drafts | None  # None if the server does not tell
    drafting: float | None = None  # the seconds of the rounds that had drafts, where those can be told apart

    @classmethod
    def restored(cls, stored: Sequence[Any]) -> "Sample":
        sample = cls(*stored)
        return sample._replace(drafts=Drafts(*sample.drafts) if sample.drafts else None)

    @property
    def passes(self) -> int:
        """The target's passes. Drafts that were accepted past the reply's end saved none."""
        drafts = self.drafts or Drafts()
        return max(self.tokens - drafts.accepted, sum(drafts.rounds), min(self.tokens, 1))


def speed_of(samples: Sequence[Sample]) -> float:
    return metrics.share(sum(sample.tokens for sample in samples), sum(sample.seconds for sample in samples)) or 0


def drafts_of(samples: Sequence[Sample]) -> Drafts:
    each = [sample.drafts or Drafts() for sample in samples]
    rounds = [*map(sum, zip_longest(*(drafts.rounds for drafts in each), fillvalue=0))]
    return Drafts(sum(drafts.drafted for drafts in each), sum(drafts.accepted for drafts in each), rounds)


def undrafted_speed(samples: Sequence[Sample]) -> float | None:
    """Returns the speed of the passes that had no draft, if those are most of them, as under lookup.

    They share a launch and a moment with the other passes, so they are a far steadier baseline than another server.
    """
    rounds, passes = sum(drafts_of(samples).rounds), sum(sample.passes for sample in samples)
    if not 0 < 2 * rounds < passes or any(sample.tokens and sample.drafting is None for sample in samples):
        return None
    return metrics.share(passes - rounds, sum(sample.seconds - (sample.drafting or 0) for sample in samples))


def acceptance(samples: Sequence[Sample]) -> dict[str, Any]:
    """The figures leave out the replies whose drafts are not told."""
    told = [sample for sample in samples if sample.drafts]
    drafts, passes = drafts_of(told), sum(sample.passes for sample in told)
    rounds = sum(drafts.rounds)
    return {
        "accepted_length": metrics.share(sum(sample.tokens for sample in told), passes),
        "acceptance_rate": metrics.share(drafts.accepted, drafts.drafted),
        "drafting_share": metrics.share(rounds, passes) if rounds or not drafts.drafted else None,
        "drafts_per_round": metrics.share(drafts.drafted, rounds),
        # Of the rounds that had drafts, the share that kept at least 1, 2, ...
        "kept_by_position": [sum(drafts.rounds[k:]) / rounds for k in range(1, len(drafts.rounds)) if rounds],
    }


def figures_of(plain: Sequence[Sample], spec: Sequence[Sample], kinds: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the speedup and the acceptance. Given each prompt's kind, for one pass, it adds those of each kind."""
    figures = metrics.speeds(plain, spec, len(kinds) or None) | acceptance(spec)
    length, speedup = figures["accepted_length"], figures["speedup"]
    figures |= {"round_steps": length / speedup if length and speedup else None, "domains": {}}
    figures["over_undrafted"] = metrics.share(speed_of(spec), undrafted_speed(spec) or 0)
    for kind in sorted({*kinds}):
        ours, theirs = ([sample for sample in arm if sample.domain == kind] for arm in (spec, plain))
        figures["domains"][kind] = metrics.speeds(theirs, ours, kinds.count(kind)) | acceptance(ours)
    return figures
