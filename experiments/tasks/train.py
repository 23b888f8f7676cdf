"""task=train: the target writes a corpus, and a DSpark drafter learns from it. The same command resumes."""

import json
import logging
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from drafter.dspark.recipe import read_start
from drafter.dspark.trainer import Trainer
from drafter.train.examples import Example
from experiments.training.corpus import Writer, read_corpus, write_corpus
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.tasks.common import about, say
from spec.tasks.resume import resumable
from target.errors import UserError
from target.files import write_text
from target.parallel.group import ProcessGroup, SingleProcess
from target.progress import progress
from target.standin import SOURCE

log = logging.getLogger(__name__)

HELD_OUT = 32  # conversations, at most a tenth of them
CHECKS = 12  # how often a run measures the held-out accepted length
SAVE_SECONDS = 120
STATE, LOG = "state.safetensors", "log.jsonl"


def run(settings: Settings, group: ProcessGroup | None) -> None:
    """Trains a drafter. Under torchrun the ranks split the corpus and each batch, and need one shared folder."""
    recipe, ranks = settings.train, group or SingleProcess()
    if recipe.batch < ranks.size:
        raise UserError(f"{ranks.size} ranks cannot share train.batch={recipe.batch}. Raise it, or start fewer.")
    with resumable(settings, group, bundled=0, drafts=False, batch_size=1) as start:
        engine, target, out = start.engine, start.engine.target, start.out
        taps, prompts = recipe.taps_for(target.architecture), [job.prompt_ids for job in start.firsts]
        if recipe.start:  # before the corpus, which takes long
            ranks.attempt(partial(read_start, recipe.start, recipe.config(target.architecture, mask_token=0)))
        writer = Writer(target, engine.tokenizer, taps, prompts, recipe.answer_tokens, settings.thinking)
        log.info("Training in %s. If it stops, run the same command with out=%s.", out, out)
        ranks.attempt(
            partial(write_corpus, out / "corpus", writer, recipe.conversations, recipe.seed, ranks.rank, ranks.size)
        )
        del writer

        examples, held_out = split(read_corpus(out / "corpus"))
        trainer = Trainer(target, examples, recipe, ranks)
        history = fit(trainer, held_out, out)
        if ranks.rank:
            return
        if not (out / "drafter").exists():
            trainer.export(out / "drafter", source_of(settings, target.standin))
        answers = sum(len(example.tokens) - example.prompt for example in examples)
        ran = about(engine, settings)
        ran["target"]["ranks"] = ranks.size
        results.write_summary(out, asdict(settings), ran | history[-1] | {"training_tokens": answers})
    accepted = history[-1]["accepted_length"]
    say(f"Accepted length {accepted:.2f} with {recipe.block} drafts, on {len(held_out)} held-out conversations.")
    say(f"Use it with drafter.path={out / 'drafter'} drafter.quant=q8_0, and find its best policy.k with task=bench.")
    say(f"For llama.cpp, task=convert convert.drafter=q8_0 drafter.path={out / 'drafter'} writes it as GGUF.")
    say(f"The corpus in {out / 'corpus'} is no longer needed.")


def source_of(settings: Settings, standin: bool) -> str:
    return SOURCE if standin else settings.target.path or settings.target.preset.source


def split(corpus: list[Example]) -> tuple[list[Example], list[Example]]:
    """Holds out whole prompts, so that no answer to a held-out prompt is trained on."""
    usable = [example for example in corpus if len(example.tokens) - example.prompt > 1]
    if len(usable) < 2:
        raise UserError("The target's answers are too short to learn from. Give other prompts, or more conversations.")
    prompts = [tuple(example.tokens[: example.prompt].tolist()) for example in usable]
    distinct = list(dict.fromkeys(prompts))
    if len(distinct) == 1:
        log.warning("There is one prompt, so the held-out answer is to a prompt that training sees too.")
        return usable[1:], usable[:1]
    kept = distinct[: max(1, min(HELD_OUT, len(distinct) // 10))]
    training = [example for example, prompt in zip(usable, prompts, strict=True) if prompt not in kept]
    return training, [usable[prompts.index(prompt)] for prompt in kept]


def fit(trainer: Trainer, held_out: list[Example], out: Path, checks: int = CHECKS) -> list[dict[str, float]]:
    steps, history = trainer.recipe.steps, []
    if (out / STATE).exists():
        trainer.load_state(out / STATE)
    if (out / LOG).exists():
        history = [
            entry for entry in map(json.loads, (out / LOG).read_text().splitlines()) if entry["step"] <= trainer.done
        ]
    saved = time.monotonic()
    with progress("Training", steps, trainer.done) as advance:
        while trainer.done < steps:
            trainer.losses.append(trainer.step())
            loss = sum(trainer.losses) / len(trainer.losses)
            if trainer.group.rank:
                continue
            checking = trainer.done % max(1, steps // checks) == 0 or trainer.done == steps
            if checking:
                history.append(
                    {"step": trainer.done, "loss": loss, "accepted_length": trainer.accepted_length(held_out)}
                )
                write_text(out / LOG, "".join(json.dumps(entry) + "\n" for entry in history))
                trainer.losses.clear()
            if checking or time.monotonic() - saved > SAVE_SECONDS:
                trainer.save_state(out / STATE)
                saved = time.monotonic()
            accepted = f", held-out accepted length {history[-1]['accepted_length']:.2f}" if history else ""
            advance(note=f"loss {loss:.3f}{accepted}")
    return history
