"""Peers at their settings: a short trial leaves out those that are far behind, and the best of the rest counts."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from experiments.llama_cpp import REPACK, LlamaCpp
from experiments.turns import in_turns
from spec.bench import metrics
from spec.prompts.records import Job
from target.base.errors import UserError
from target.checkpoint.shards import read_shards
from target.machine.limits import free_host_memory

log = logging.getLogger(__name__)

MOST_KEPT, CLOSE = 2, 0.8  # a rival stays if it is among so many of the fastest, and has this share of the best speed
WARM_TOKENS = 4


class Timed(NamedTuple):
    """Tokens, and the seconds that they took."""

    tokens: int
    seconds: float


Measures = dict[str, Timed]  # by name. Names that begin with the same word are of one kind, as "verify 4" is.
Turn = dict[str, Measures]  # by rival
Speeds = dict[str, dict[str, float]]  # by rival, and then by kind of measure


class Text(NamedTuple):
    """What a rival is timed on: a job, the tokens that we decoded after it, and blocks of tokens to verify."""

    job: Job
    decoded: Sequence[int] = ()
    blocks: Sequence[Sequence[int]] = ()


def speed(times: Iterable[Timed]) -> float:
    tokens, seconds = map(sum, zip((0, 0), *times, strict=True))
    return metrics.share(tokens, seconds) or 0


class Rival(ABC):
    """A peer at one setting. It takes memory from its first timing until it is closed."""

    def __init__(self, peer: str, setting: str) -> None:
        self.peer, self.setting, self.label = peer, setting, f"{peer} {setting}"

    @abstractmethod
    def time(self, text: Text) -> Measures:
        """Raises UserError if it cannot."""

    @abstractmethod
    def close(self) -> None: ...


def check_room(size: int, reason: str) -> None:
    if size > (free := free_host_memory()):
        raise UserError(f"{reason} takes {size / 2**30:.1f} GiB more memory, and {free / 2**30:.1f} GiB is free.")


def weight_bytes(model: Path) -> int:
    return sum(weight.size for weight in read_shards(model).weights.values())


class Passes(Rival):
    """A peer's library. It decodes our tokens and samples nothing, which is in its favour."""

    def __init__(self, library: LlamaCpp, setting: str) -> None:
        super().__init__(library.build.name, setting)
        self.library = library

    def time(self, text: Text) -> Measures:
        library, run = self.library, partial(self.library.run, self.setting)
        start, prompt = library.blank, text.job.prompt_ids
        if self.setting not in library.open:
            if REPACK in self.setting and not any(REPACK in other for other in library.open):
                check_room(weight_bytes(library.model), "Repacking the weights")
            run(start, [(prompt[start:][:WARM_TOKENS], False), (prompt[-1:], False)])  # which pages the weights in
        prefill, *steps = run(start, [(prompt[start:], False), *(([token], False) for token in text.decoded)])
        measures = {"decode": Timed(len(steps), sum(steps)), "prefill": Timed(len(prompt) - start, prefill)}
        return measures | {f"verify {len(b)}": Timed(len(b), *run(len(prompt), [(b, True)])) for b in text.blocks}

    def close(self) -> None:
        self.library.release(self.setting)


def contenders(speeds: Speeds, kinds: Collection[str] = (), most: int = MOST_KEPT) -> set[str]:
    """Returns the rivals that may be the fastest in one of these kinds of measure, or by default in any."""
    kept = set()
    for kind in kinds or {kind for found in speeds.values() for kind in found}:
        ranked = sorted(((found[kind], label) for label, found in speeds.items() if kind in found), reverse=True)
        kept |= {label for rate, label in ranked[:most] if rate >= CLOSE * ranked[0][0]}
    return kept


class Rivals(ExitStack):
    """The rivals that are still in a comparison. One that fails is left out, but not the last if one is `needed`."""

    def __init__(self, rivals: Iterable[Rival], needed: bool = True) -> None:
        super().__init__()
        self.left, self.needed = {rival.label: rival for rival in rivals}, needed
        self.failures: dict[str, str] = {}
        for rival in self.left.values():
            self.callback(rival.close)

    def _attempt(self, label: str, text: Text) -> Measures:
        if label not in self.left:
            return {}
        try:
            return self.left[label].time(text)
        except UserError as error:
            self.left.pop(label).close()
            self.failures[label] = str(error).partition("\n")[0]
            if self.needed and not self.left:
                raise
            log.warning("%s is left out. %s", label, self.failures[label])
            return {}

    def try_out(self, texts: Sequence[Text], kinds: Collection[str] = ()) -> Speeds:
        """Tries one rival at a time, and at once closes any that is out of the race, so that few are in memory."""
        speeds: Speeds = {}
        for label in [*self.left]:
            times = defaultdict(list)
            for turn in [in_turns({label: partial(self._attempt, label, text)}) for text in texts]:
                for measure, timed in turn[label].items():
                    times[measure.split()[0]].append(timed)
            if label in self.left:
                speeds[label] = {kind: speed(each) for kind, each in times.items()}
                for behind in speeds.keys() - contenders(speeds, kinds):
                    self.left[behind].close()
        self.keep(contenders(speeds, kinds))
        return speeds

    def keep(self, labels: Collection[str]) -> None:
        for label in self.left.keys() - {*labels}:
            self.left.pop(label).close()

    def time(self, text: Text, number: int = 0) -> Turn:
        return in_turns({label: partial(self._attempt, label, text) for label in self.left}, number)


def against_best(ours: Sequence[Timed], turns: Sequence[Turn], measures: Sequence[str], prompts: int) -> dict[str, Any]:
    """Returns our speed over that of the fastest rival, in any of these measures, that ran every turn."""
    found = {
        label: [Timed(*turn[label][measure]) for turn in turns]
        for label in turns[-1]
        for measure in measures
        if all(measure in turn.get(label, ()) for turn in turns)
    }
    if not found:
        raise UserError(f"No setting of a peer ran every trial of {measures[0]}. Try another peer.build.")
    ranked, by_peer = sorted(found, key=lambda label: -speed(found[label])), defaultdict[str, dict[str, float]](dict)
    for label in ranked:
        peer, _, setting = label.partition(" ")
        by_peer[peer][setting] = speed(found[label])
    names = {"spec_tps": "our_tps", "baseline_tps": "peer_tps", "speedup": "ratio"}
    speeds, (peer, _, setting) = metrics.speeds(found[ranked[0]], ours, prompts), ranked[0].partition(" ")
    return {names.get(key, key.removeprefix("speedup_")): value for key, value in speeds.items()} | {
        "peer": peer,
        "peer_setting": setting,
        "peer_tps_by_setting": by_peer[peer],
        "tps_by_peer": dict(by_peer),
    }
