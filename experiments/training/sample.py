"""Puts prompts in an order of which every start is a fair sample, as files are often sorted by their category."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from drafter.train.examples import Example
from experiments.training.writer import Prompts
from target.checkpoint.digests import digest_of

T = TypeVar("T")


def prompt_digest(ids: Sequence[int]) -> str:
    return digest_of(list(ids))[:16]


def prompt_of(example: Example) -> str:
    """Returns the digest of a conversation's prompt."""
    return prompt_digest(example.tokens[: example.prompt].tolist())


def shuffled(items: Iterable[T], domain_of: Callable[[T], str], seed: int) -> list[T]:
    """Shuffles each domain and spaces it evenly, so that any start of the list has the domains in proportion."""
    rng, domains, placed = random.Random(f"{seed} sample"), defaultdict[str, list[T]](list), []
    for item in items:
        domains[domain_of(item)].append(item)
    for own in domains.values():
        rng.shuffle(own)
        offset = rng.random()
        placed += [((number + offset) / len(own), item) for number, item in enumerate(own)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def shuffled_prompts(prompts: Prompts, seed: int) -> Prompts:
    """A prompt that is given twice counts once, as its greedy answer would be the same."""
    return shuffled({tuple(ids): (ids, domain) for ids, domain in prompts}.values(), lambda prompt: prompt[1], seed)


def shuffled_examples(examples: Sequence[Example], seed: int) -> list[Example]:
    """Each prompt's first answer, which is the greedy one, stays ahead of all the later answers."""
    firsts, later = dict[str, Example](), []
    for example in examples:
        if firsts.setdefault(prompt_of(example), example) is not example:
            later.append(example)
    return [example for part in (firsts.values(), later) for example in shuffled(part, lambda e: e.domain, seed)]


def count_domains(examples: Iterable[Example]) -> dict[str, int]:
    return dict(sorted(Counter(example.domain for example in examples if example.domain).items()))
