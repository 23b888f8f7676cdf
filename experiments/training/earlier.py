"""What a run takes from earlier runs: the corpus that it reuses, and the prompts that its first drafter has seen."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from drafter.train.examples import Example
from drafter.train.recipe import VERSION_1, Recipe
from experiments.training.corpus import Corpus, Origin, read_corpus
from experiments.training.fit import split
from experiments.training.sample import prompt_of, shuffled_examples
from spec.engine.loop import Loop
from spec.results.format import SETTINGS
from target.base.errors import UserError
from target.base.files import read_json, write_json

log = logging.getLogger(__name__)

CORPUS, SEEN = "corpus", "trained-prompts.json"
MOST_DRIFT = 0.03  # of a hidden state, between the kernels of two machines


def corpus_folder(name: str | Path) -> Path:
    """Returns the folder of a corpus, given it or the run that holds it."""
    folder = Path(name).expanduser()
    return folder / CORPUS if (folder / CORPUS).is_dir() else folder


def settings_of(run: Path) -> dict[str, Any]:
    """Returns a run's settings, or none for any other folder, whose settings.json may be another program's."""
    with suppress(UserError, OSError):
        if isinstance(settings := read_json(run / SETTINGS).get("settings"), dict):
            return settings
    return {}


def in_domains(examples: Iterable[Example], domains: Collection[str]) -> list[Example]:
    return [example for example in examples if not domains or example.domain in domains]


def is_ours(corpus: Corpus, ours: Origin, loop: Loop) -> bool:
    """Returns whether this target wrote a corpus. One of version 1 does not say, but its hidden states show it."""
    if origin := corpus.origin:
        return origin.target == ours.target and (origin.digest == ours.digest or not origin.digest)
    sizes, (tokens, _, states, _) = loop.target.architecture, corpus.examples[0]
    with torch.no_grad():
        last = loop.target.hidden_states(tokens[:-1].tolist(), [sizes.last_tap], loop.prefill_chunk)[:, 0]
    stored = states[:, -sizes.hidden :].float()
    return stored.shape == last.shape and float(((stored - last).norm(dim=1) / last.norm(dim=1)).mean()) < MOST_DRIFT


def reused_corpus(recipe: Recipe, ours: Origin, loop: Loop) -> Corpus:
    """Opens train.corpus. A run that is not `ours.shuffled` goes on with the conversations that it began with."""
    examples, origin = corpus = read_corpus(folder := corpus_folder(str(recipe.corpus)))
    if not examples:
        raise UserError(f"train.corpus={recipe.corpus} holds no corpus. Give the folder of a run of task=train.")
    if max(int(example.tokens.max()) for example in examples) >= loop.target.architecture.vocab:
        raise UserError(f"train.corpus={recipe.corpus} has another vocabulary than this target. Drop it.")
    foreign = ours.shuffled and not is_ours(corpus, ours, loop)
    if foreign and not recipe.any_corpus:
        raise UserError(
            f"train.corpus={recipe.corpus} was written by another target or weight type, whose answers differ from "
            "this one's. Drop it, so that this target writes its own, or set train.any_corpus=true."
        )
    if foreign:
        log.warning("train.corpus is another target's, so the accepted lengths here are on that one's answers.")
    if not ours.shuffled:
        examples = examples[: recipe.conversations]
    elif not (origin and origin.shuffled) and not wrote_its_prompts(settings_of(folder.parent)):
        examples = shuffled_examples(examples, recipe.seed)
    if not (examples := in_domains(examples, recipe.domains)[: recipe.conversations]):
        raise UserError(f"train.corpus has no conversation in train.domains={recipe.domains}. Change one of them.")
    return Corpus(examples, origin if origin and origin.target == ours.target and not foreign else None)


def wrote_its_prompts(settings: Mapping[str, Any]) -> bool:
    """Such a corpus is in random order already, and only its first conversations have passages of their own."""
    return bool(settings) and not settings.get("prompts")


def note_seen(out: Path, seen: Iterable[str]) -> None:
    """The digests lie beside the drafter, and not in it, as they would tell whether a given prompt was trained on."""
    write_json(out / SEEN, {"format_version": 1, "prompts": sorted(seen)})


def seen_by(drafter: Path) -> Sequence[str]:
    """Returns the digests of the prompts that a drafter was trained on, if it still lies in its run's folder."""
    for run in drafter.resolve().parents[:2]:  # task=ablate has a folder for each drafter
        if (run / SEEN).is_file():
            return [*map(str, read_json(run / SEEN).get("prompts", ()))]
        if (settings := settings_of(run)).get("task") in ("train", "ablate"):  # by a release that kept no such list
            train = VERSION_1 | {"domains": []} | settings["train"]
            corpus = read_corpus(corpus_folder(train["corpus"] or run / CORPUS)).examples[: train["conversations"]]
            examples = in_domains(corpus, train["domains"] if train["corpus"] else ())
            return sorted({*map(prompt_of, split(examples, train["held_out"])[0])}) if examples else []
    return []
