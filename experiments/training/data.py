"""Gets a run its examples: it plans the run, and writes a corpus or opens another run's."""

import logging
import time
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from drafter.adapt.store import store_folder
from drafter.dspark.load import path_of
from drafter.train.examples import Example, HiddenStates
from experiments.training.corpus import Corpus, Origin, read_corpus, write_corpus
from experiments.training.earlier import CORPUS, note_seen, reused_corpus, seen_by
from experiments.training.fit import split
from experiments.training.openers import DOMAINS
from experiments.training.plan import Plan, duration, make_plan
from experiments.training.sample import count_domains, prompt_digest, prompt_of, shuffled_prompts
from experiments.training.setup import Setup
from experiments.training.writer import Prompts, Writer
from spec.results.journal import Journal
from spec.tasks.resume import Start
from target.base.errors import UserError
from target.base.files import check_space, decimal
from target.checkpoint.digests import checkpoint_digest, digest_of
from target.machine.devices import name_of
from target.models.load import fingerprint

log = logging.getLogger(__name__)

REUSED, SHUFFLED = "train.corpus has", "the order of the prompts has"  # facts in the journal
MOST_LISTED = 12  # domains in a line of text
OVERRUN = 1.25  # how far past its planned time the corpus of a timed run may go
LEAST_SHARE = 0.25  # of train.minutes that training gets, however long the rest took
CLOSING_STEPS = 2  # what checking a held-out answer costs, against training on one
LONG = 3 * 3600  # seconds from which a run suggests a limit


class Data(NamedTuple):
    """What training reads, and how long it has."""

    examples: list[Example]
    held_out: list[Example]
    states: HiddenStates
    seconds: float | None


class Clock(NamedTuple):
    """The time that a run has taken, over all its attempts."""

    began: float
    minutes: float | None
    journal: Journal

    def left(self) -> float | None:
        return 60 * self.minutes - (time.monotonic() - self.began) if self.minutes else None

    def note(self) -> None:
        if self.minutes:
            self.journal.note("spent", time.monotonic() - self.began)


def announce(setup: Setup, plan: Plan, seconds: float | None, out: Path) -> None:
    recipe, ops = setup.recipe, setup.kernels
    steps = recipe.steps or max(1, round(((seconds or 0) - plan.corpus_seconds) / plan.step_seconds))
    training = steps * plan.step_seconds
    source = "another run's" if recipe.corpus else f"{duration(plan.corpus_seconds)} to write"
    log.info(
        "Estimate: %s and %s of disk. That is %s %d conversations, and %s for %d steps on %s in %s.%s",
        duration(plan.corpus_seconds + training),
        decimal(plan.corpus_bytes + plan.other_bytes),
        source,
        plan.conversations,
        duration(training),
        steps,
        name_of(ops.device),
        str(ops.dtype).removeprefix("torch."),
        "" if plan.stored else " The hidden states are computed at each step, and not stored.",
    )
    if not recipe.minutes and plan.corpus_seconds + training > LONG:
        log.info("For a shorter run, stop this one and set train.minutes.")
    if seconds is not None and plan.corpus_seconds > (1 - LEAST_SHARE) * seconds:
        key = "adapt" if setup.settings.kind.carries else "train"
        log.warning("%s.minutes=%g is too short for that corpus, so the run may take longer.", key, recipe.minutes)
    found_again = out.is_relative_to(store_folder())  # where the main job adapts
    log.info("Training in %s. If it stops, run the same command%s.", out, "" if found_again else f" with out={out}")


def planned(setup: Setup, start: Start, writer: Writer, clock: Clock, reused: Corpus | None) -> Plan:
    """Makes the plan, or takes an earlier attempt's, says what it is, and checks that the disk has room."""
    ranks, journal = setup.ranks, start.journal
    own = journal.earlier.get("plan") or make_plan(setup, writer, start.out, clock.left(), reused)
    announce(setup, plan := Plan(*ranks.broadcast(own)), clock.left(), start.out)
    size = plan.corpus_bytes + plan.other_bytes - sum(path.stat().st_size for path in start.out.rglob("*.safetensors"))
    remedy = "Free some space, or set train.states=computed."
    ranks.attempt(partial(check_space, start.out, size, "Training", remedy))
    journal.once("plan", lambda: plan)
    return plan


def shuffles(start: Start) -> bool:
    """Returns whether the run shuffles its prompts. One that an earlier release began goes on in its own order."""
    facts = start.journal.facts
    if SHUFFLED not in facts and (REUSED in facts or any(start.out.rglob("*.safetensors"))):
        return False
    start.journal.require({SHUFFLED: "shuffled"})
    return True


def origin_of(setup: Setup, start: Start) -> Origin:
    """Returns the origin of a corpus that this run writes."""
    ranks, target = setup.ranks, start.engine.target
    origin = Origin(f"{fingerprint(target.checkpoint)} {target.quant}", list(setup.config().taps))
    if not ranks.broadcast(ranks.attempt(lambda: None if ranks.rank else shuffles(start))):
        return origin
    return origin._replace(digest=checkpoint_digest(target.checkpoint, portable=True), shuffled=True)


def obtain_corpus(setup: Setup, start: Start, ours: Origin, prompts: Prompts, clock: Clock) -> tuple[Corpus, Plan]:
    """Writes the corpus, unless it is another run's. Its origin has only the taps that this run can use."""
    recipe, ranks, engine, journal = setup.recipe, setup.ranks, start.engine, start.journal
    if reused := reused_corpus(recipe, ours, engine) if recipe.corpus else None:
        facts = {REUSED: digest_of([example.tokens.tolist() for example in reused.examples])}
        ranks.attempt(lambda: None if ranks.rank else journal.require(facts))
        prompts = [(example.tokens[: example.prompt].tolist(), "") for example in reused.examples]  # for the timing
    elif prompts and ours.shuffled:
        given, prompts = len(prompts), shuffled_prompts(prompts, recipe.seed)
        log.info("%d of the %d prompts are distinct. They are answered in a seeded, random order.", len(prompts), given)
    words = prompts, recipe.domains or [*DOMAINS], recipe.answer_tokens, recipe.seed, setup.settings.thinking
    writer = Writer(engine.target, engine.tokenizer, ours.taps, *words)
    plan = planned(setup, start, writer, clock, reused)
    if reused:
        return reused, plan
    folder, origin = start.out / CORPUS, ours if plan.stored else ours._replace(taps=[])
    deadline = float("inf") if recipe.conversations else clock.began + OVERRUN * plan.corpus_seconds
    if not ranks.broadcast("training seconds" in journal.earlier):  # after which a corpus that was cut short stays so
        ranks.attempt(partial(write_corpus, folder, writer, origin, plan.conversations, ranks, deadline, clock.note))
    return read_corpus(folder)._replace(origin=origin), plan


def counted(examples: Sequence[Example]) -> str:
    domains = [f"{domain} {count}" for domain, count in count_domains(examples).items()]
    listed = ", ".join(domains[:MOST_LISTED] + ["and more"] * (len(domains) > MOST_LISTED))
    return f"{len(examples)} conversations" + (f" ({listed})" if listed else "")


def divide(setup: Setup, start: Start, corpus: Sequence[Example], anew: bool) -> tuple[list[Example], list[Example]]:
    """Splits the corpus, and holds out no prompt that train.start was trained on.

    A run that an earlier release began does not choose `anew`, and only leaves such prompts out of its figures.
    """
    ranks, first, seen = setup.ranks, setup.recipe.start, set[str]()
    if first:
        known = partial(start.journal.once, "seen", lambda: seen_by(Path(path_of(first)).expanduser()))
        seen = set(ranks.broadcast(ranks.attempt(lambda: None if ranks.rank else known())))
    examples, held_out = split(corpus, setup.recipe.held_out, seen if anew else ())
    held_out = [example for example in held_out if prompt_of(example) not in seen]
    ranks.attempt(lambda: None if ranks.rank else note_seen(start.out, seen.union(map(prompt_of, examples))))
    log.info("Training on %s, and holding out %s.", counted(examples), counted(held_out))
    return examples, held_out


def gather_data(
    setup: Setup, start: Start, prompts: Prompts, began: float, judged: Collection[Sequence[int]] = ()
) -> Data:
    """`began` is when this attempt did. No conversation is kept whose prompt the drafter will be `judged` on."""
    recipe, ranks, engine, journal = setup.recipe, setup.ranks, start.engine, start.journal
    clock = Clock(began - ranks.broadcast(journal.earlier.get("spent", 0)), recipe.minutes, journal)
    (corpus, origin), plan = obtain_corpus(setup, start, ours := origin_of(setup, start), prompts, clock)
    judging = {*map(prompt_digest, judged)}
    if not (others := [example for example in corpus if prompt_of(example) not in judging]):
        raise UserError("The corpus has only the prompts that are to judge the drafters. Give other `prompts`.")
    if len(others) < len(corpus):
        log.warning("%d conversations are left out, as their prompts judge the drafters.", len(corpus) - len(others))
    examples, held_out = divide(setup, start, others, ours.shuffled)
    if (seconds := clock.left()) is not None and recipe.minutes:
        closing = CLOSING_STEPS * plan.step_seconds / recipe.batch * len(held_out) * (2 if recipe.start else 1)
        allowed = max(seconds - closing, LEAST_SHARE * 60 * recipe.minutes)
        seconds = ranks.broadcast(journal.once("training seconds", lambda: allowed))
    stored = origin.taps if origin and recipe.states != "computed" else []
    return Data(
        examples, held_out, HiddenStates(engine.target, setup.config().taps, stored, engine.prefill_chunk), seconds
    )
