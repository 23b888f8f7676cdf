"""The prompts that the search chooses on, and the others that it reports on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Generic, Protocol, TypeVar

OURS = Path(__file__).with_name("prompts.jsonl")  # model-written: twelve each of editing, chat, code and math
SEARCHED = 5, 12  # the search gets so many of every so many
FEWEST = 4  # the user's prompts are divided only if there are this many
LEAST_HEAT, MOST_HEAT = 3, 6


class Kinded(Protocol):
    """A prompt or a job."""

    @property
    def domain(self) -> str: ...


P = TypeVar("P", bound=Kinded)


@dataclass(frozen=True)
class Split(Generic[P]):
    """Two lists with no prompt in common. In each the kinds take turns, so that any start of it is a fair sample."""

    search: list[P]
    report: list[P]
    source: str  # whose prompts they are, as a sentence

    @property
    def heat(self) -> int:
        """The prompts in a heat: each kind equally often, where there are few kinds."""
        kinds = len({prompt.domain for prompt in self.search})
        return min(kinds * -(-LEAST_HEAT // kinds), MOST_HEAT)


def by_kind(prompts: Iterable[P]) -> list[list[P]]:
    kinds: dict[str, list[P]] = {}
    for prompt in prompts:
        kinds.setdefault(prompt.domain, []).append(prompt)
    return [*kinds.values()]


def mixed(prompts: Iterable[P]) -> list[P]:
    return [prompt for row in zip_longest(*by_kind(prompts)) for prompt in row if prompt is not None]


def divided(prompts: Sequence[P], source: str) -> Split[P]:
    """Divides each kind, evenly through the file. The count runs on, so that kinds of one prompt are shared out too."""
    (part, whole), sides = SEARCHED, (list[P](), list[P]())
    for number, prompt in enumerate(prompt for kind in by_kind(prompts) for prompt in kind):
        sides[number * part % whole >= part].append(prompt)
    return Split(mixed(sides[0]), mixed(sides[1]), source)


def split(given: Sequence[P], ours: Callable[[], Sequence[P]], content: Callable[[P], object]) -> Split[P]:
    """Returns the user's prompts divided, or ours. With too few of theirs, the search takes ours of the same kinds."""
    distinct = {repr(content(prompt)): prompt for prompt in given}
    if len(distinct) >= FEWEST:
        return divided([*distinct.values()], "The choice was made on some of your prompts, and timed on others.")
    others = [prompt for prompt in ours() if repr(content(prompt)) not in distinct]
    if not given:
        return divided(others, "The choice was made on some model-written prompts, and timed on others.")
    kinds = {prompt.domain for prompt in given}
    alike = [prompt for prompt in others if prompt.domain in kinds]
    search = mixed(alike if {prompt.domain for prompt in alike} == kinds else others)
    source = f"Under {FEWEST} prompts were given, so the choice was made on others, and timed on yours."
    return Split(search, [*distinct.values()], source)
