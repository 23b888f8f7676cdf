"""The training loop, with its held-out checks, its log and its saves."""

import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from drafter.train.allocator import keeping_memory
from drafter.train.examples import Example, HiddenStates
from drafter.train.student import Student
from drafter.train.trainer import Trainer, count_rounds
from experiments.training.sample import prompt_of
from spec.results.journal import whole_lines
from target.base.errors import UserError
from target.base.files import write_text
from target.base.progress import do_nothing, progress
from target.parallel.group import SingleProcess

CHECKS, CHECKED = 12, 32  # how often a run logs its loss and accepted length, and on how many held-out answers
CHECK_SHARE = 0.05  # of a timed run; a check is left out while more has gone on them
SAVE_SECONDS = 120
STATE, LOG = "state.safetensors", "log.jsonl"
TICKS = 1000  # of the progress bar


def split(corpus: Sequence[Example], most: int, seen: Collection[str] = ()) -> tuple[list[Example], list[Example]]:
    """Returns what to train on, and an answer to each of the first prompts, which are kept from training whole.

    `seen` are the digests of prompts that the drafter has met before, which therefore cannot judge it.
    """
    usable = [example for example in corpus if example.anchors]
    if len(usable) < 2:
        raise UserError(
            f"{len(corpus) - len(usable)} of the corpus's {len(corpus)} answers are empty or too short to learn from, "
            "and training needs two. Give other prompts, or more conversations."
        )
    prompts = [*map(prompt_of, usable)]
    distinct = list(dict.fromkeys(prompts))
    count = min(most, max(1, len(distinct) // 10), len(distinct) - 1)
    kept = dict.fromkeys([prompt for prompt in distinct if prompt not in seen][:count])
    training = [example for example, prompt in zip(usable, prompts, strict=True) if prompt not in kept]
    return training, [usable[prompts.index(prompt)] for prompt in kept]


def accepted(
    student: Student, states: HiddenStates, examples: Sequence[Example], ranks: SingleProcess
) -> dict[str, Any]:
    """Returns the accepted length of greedy rounds with the whole block, in all and by domain. The ranks share it."""
    mine = examples[ranks.rank :: ranks.size]
    counts = [(example.domain, len(example.anchors), count_rounds(student, states, example)) for example in mine]
    tokens, rounds = Counter[str](), Counter[str]()
    for domain, length, count in (row for rows in ranks.gather(counts) for row in rows):
        tokens[domain] += length
        rounds[domain] += count
    domains = {domain: tokens[domain] / rounds[domain] for domain in sorted(tokens) if domain}
    return {"accepted_length": tokens.total() / rounds.total() if rounds else None, "accepted_by_domain": domains}


@keeping_memory()
def fit(
    trainer: Trainer,
    held_out: Sequence[Example],
    out: Path,
    seconds: float | None = None,
    checks: int = CHECKS,
    checked: Callable[[float], object] = do_nothing,
) -> list[dict[str, float]]:
    """Trains for the recipe's steps, or else for `seconds`, and returns the log, which has an entry for each check.

    A state is saved only once the next loss has shown it to be good. `checked` gets each held-out accepted length.
    """
    steps, ranks = trainer.recipe.steps, trainer.group
    if (out / STATE).exists():
        trainer.load_state(out / STATE)
    position = trainer.position
    history = ranks.broadcast(None if ranks.rank else [e for e in whole_lines(out / LOG) if e["step"] <= position.done])
    began, saved = time.monotonic() - position.seconds, time.monotonic()
    checking, logged, note = 0.0, False, ""

    def reached() -> float:
        if steps or not position.done:
            return position.done / (steps or 1)
        return min(position.seconds / seconds, 1) if seconds else 1

    with progress("Training", TICKS, shown := int(TICKS * (share := reached()))) as advance:
        while True:
            trainer.student.progress = share
            trainer.backward()
            if ranks.broadcast(logged or time.monotonic() - saved > SAVE_SECONDS):
                ranks.attempt(lambda: None if ranks.rank else trainer.save_state(out / STATE))
                saved = time.monotonic()
            if share >= 1:
                return list(history)
            position.seconds = ranks.broadcast(time.monotonic() - began)
            ends = (position.done + 1) / steps if steps else min(position.seconds / (seconds or 1), 1)
            trainer.update(share, ends)
            before, share = share, reached()
            loss = fmean(position.losses)
            if logged := share >= 1 or int(share * checks) > int(before * checks):
                history.append({"step": position.done, "loss": loss})
                if held_out and (share >= 1 or steps or checking <= CHECK_SHARE * position.seconds):
                    length = accepted(trainer.student, trainer.states, held_out[:CHECKED], ranks)["accepted_length"]
                    history[-1]["accepted_length"], note = length, f", held-out accepted length {length:.2f}"
                    checked(length)
                    checking += ranks.broadcast(time.monotonic() - began) - position.seconds
                lines = "".join(json.dumps(entry) + "\n" for entry in history)
                ranks.attempt(lambda: None if ranks.rank else write_text(out / LOG, lines))  # noqa: B023
                position.losses.clear()
            advance(int(TICKS * share) - shown, note=f"loss {loss:.3f}{note}")
            shown = int(TICKS * share)
