"""task=train: the target writes a corpus, and a drafter learns from it. The same command resumes."""

import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from drafter.train.build import contents_of
from drafter.train.trainer import Diverged, Trainer
from experiments.report.charts import training_chart
from experiments.report.figures import save
from experiments.training.data import MOST_LISTED, Data, gather_data
from experiments.training.earlier import CORPUS
from experiments.training.fit import STATE, accepted, fit
from experiments.training.sample import count_domains
from experiments.training.setup import Setup
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.tasks.common import say
from spec.tasks.resume import resumable
from target.base.errors import UserError
from target.base.files import remove
from target.parallel.group import ProcessGroup, SingleProcess

log = logging.getLogger(__name__)

DRAFTER, LAST_GOOD, CHART = "drafter", "last-good", "training"
WEAK = 1.3  # an accepted length under which speculation seldom pays


def run(settings: Settings, group: ProcessGroup | None) -> None:
    """Trains a drafter. Under torchrun the ranks split the corpus and each batch, and need one shared folder."""
    began, ranks = time.monotonic(), group or SingleProcess()
    setup = ranks.attempt(lambda: Setup.of(settings, ranks)) if group else Setup.of(settings, ranks)
    for sentence in setup.obstacles().values():
        log.warning("%s This engine can.", sentence)
    with resumable(settings, group, bundled=0, drafts=False, batch_size=1) as start:
        out = start.out
        data = gather_data(setup, start, [(job.prompt_ids, job.domain) for job in start.firsts], began)
        figures: dict[str, Any] = {}
        if setup.start and data.held_out:
            figures["before"] = accepted(setup.unchanged(data.states, data.examples), data.states, data.held_out, ranks)
        trainer = setup.trainer(data.states, data.examples)
        try:
            history = fit(trainer, data.held_out, out, data.seconds)
        except Diverged as error:
            raise keep_last_good(setup, trainer, out, error) from error
        figures |= history[-1] | accepted(trainer.student, data.states, data.held_out, ranks)
        if ranks.rank:
            return
        better = "before" not in figures or figures["accepted_length"] > figures["before"]["accepted_length"]
        if not (out / DRAFTER).exists():
            kept = setup.first if setup.first and not better else contents_of(trainer.student, setup.first)
            setup.export(out / DRAFTER, kept, trainer)
        save(training_chart(history, setup.config().name), out, CHART)
        figures |= {"kept": "trained" if better else "start"} | sizes_of(setup, data, trainer)
        ran = start.about(settings)
        ran["target"]["ranks"] = ranks.size
        results.write_summary(out, asdict(settings), ran | figures)
    report(setup, figures, out)


def sizes_of(setup: Setup, data: Data, trainer: Trainer) -> dict[str, Any]:
    return {
        "conversations": len(data.examples),
        "held_out": len(data.held_out),
        "conversations_by_domain": count_domains(data.examples),
        "held_out_by_domain": count_domains(data.held_out),
        "training_tokens": sum(len(example.tokens) - example.prompt for example in data.examples),
        "training_seconds": trainer.position.seconds,
        "training_device": str(setup.kernels.device),
        "training_dtype": str(setup.kernels.dtype).removeprefix("torch."),
    }


def keep_last_good(setup: Setup, trainer: Trainer, out: Path, error: Diverged) -> UserError:
    """Writes the last saved state as a drafter, and returns the error that says how to go on."""
    corpus = f"train.corpus={setup.recipe.corpus or out / CORPUS}"
    corpus += " train.any_corpus=true" * setup.recipe.any_corpus
    if not trainer.done:
        return UserError(
            f"{error} No weight has changed yet, so train.lr is not the cause. "
            "Check the corpus and its hidden states, train.start, and any loss or head of your own."
        )
    if not (out / STATE).exists():
        return UserError(f"{error} Start a new run with a lower train.lr, and {corpus}.")
    trainer.load_state(out / STATE)
    if not setup.ranks.rank:
        remove(out / LAST_GOOD)
        setup.export(out / LAST_GOOD, contents_of(trainer.student, setup.first), trainer)
    return UserError(
        f"{error} The drafter after step {trainer.done} is kept. "
        f"Go on in a new folder, with a lower train.lr, train.start={out / LAST_GOOD} and {corpus}."
    )


def report(setup: Setup, figures: dict[str, Any], out: Path) -> None:
    recipe, length, before = setup.recipe, figures["accepted_length"], figures.get("before")
    if length is None:
        say("The accepted length is not measured, as the drafter has been trained on every prompt. Give more prompts.")
    else:
        change = f"{before['accepted_length']:.3f} before and {length:.3f} after," if before else f"{length:.2f}"
        say(f"Accepted length {change} with {recipe.block} drafts, on {figures['held_out']} held-out conversations.")
    if len(domains := figures["accepted_by_domain"]) > 1:
        listed = ", ".join(f"{domain} {value:.2f}" for domain, value in [*domains.items()][:MOST_LISTED])
        say(f"By domain: {listed}.")
    if figures["kept"] == "start":
        say("That is no gain, so the drafter is the one that the run started from. Try a lower train.lr, or more time.")
    elif length and length < WEAK:
        say(f"That is too little to pay. To train it for longer, give train.start={out / DRAFTER} and train.minutes.")
    head = f" drafter.head={recipe.head}" if recipe.head and figures["kept"] == "trained" else ""
    say(f"Use it with drafter.path={out / DRAFTER}{head} drafter.quant=q8_0, and time it with task=bench.")
    if "llama.cpp" not in setup.obstacles():
        say(f"For llama.cpp, task=convert convert.drafter=q8_0 drafter.path={out / DRAFTER} writes it as GGUF.")
    say(f"The chart is {out / CHART}.png.")
    if not recipe.corpus:
        say(f"Remove {out / CORPUS}, unless another run is to take it as train.corpus.")
