"""task=adapt: carries a trained drafter to this target, and distils it for the time that is left.

A drafter meets its target in one place: a matrix projects the target's taps to the drafter's context. So a trained
drafter can serve another model if a new matrix gives it the context that it is used to.

1. The target writes a corpus, as large a one as leaves time to train on it three and a half times. Its taps lie as far
   through its layers as the source's did through its own target's.
2. The source's own target reads the same text, for at most 5% of the time. With another tokenizer, positions are paired
   where both models' tokens end at the same byte.
3. A ridge regression maps the new taps to the old context. A ridge shrinks what is hard to predict, so its outputs are
   then stretched until they vary as much as the old context did. It solves a system of at most 16,384 rows, so a target
   of GLM-5.2's width takes no tensor over 1 GiB.
4. The vocabulary is rebuilt in the target's ids. A token with the same bytes keeps its rows. Any other gets rows that
   are predicted from the target's own embedding and head. The drafter drafts the tokens of the corpus, and then those
   that the source could draft.
5. Distillation takes the time that is left, with the `overlap` loss. Half of the held-out answers choose among the
   regression's own state, up to four later ones, and the mean of the first and the last. The other half give the
   accepted lengths that are printed.

The gain follows the logarithm of the text that the target has written, and more steps on the same text soon learn it by
heart. In single trials, the number of taps, the ridge's strength, the optimizer and the loss each moved the accepted
length by 0.03 or less. Freezing parts, training the head and dropout gained nothing.
"""

import logging
import math
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from drafter.adapt.carry import FC
from drafter.adapt.store import folder_for, keep, store_folder
from drafter.train.build import contents_of
from drafter.train.trainer import Diverged, Trainer
from experiments.tasks.train import DRAFTER, WEAK, sizes_of
from experiments.training.data import LEAST_SHARE, Data, gather_data
from experiments.training.earlier import CORPUS
from experiments.training.fit import CHECKED, accepted, fit
from experiments.training.setup import FirstDrafter, Setup
from experiments.training.source import Source
from spec.cli.settings import Settings
from spec.loading.resolve import ResolvedOptions, choice_for, lacks_drafter, match_for, resolve, takes_usual
from spec.results import folder as results
from spec.results.format import JOURNAL
from spec.tasks.common import given_prompts, out_folder, say
from spec.tasks.inputs import quiet
from spec.tasks.resume import Start, can_resume, resumable
from target.base.errors import UserError
from target.base.files import remove
from target.base.tensor_files import load_tensors, save_tensors
from target.checkpoint.digests import digest_of
from target.models.adaptable import check_rewinds
from target.parallel.group import ProcessGroup, SingleProcess

log = logging.getLogger(__name__)

PROJECTION, BEST = "projection.safetensors", "best.safetensors"
VERSION = "1"  # of those two
AGAIN = "Remove it, and run the same command."
# The recipe, where the settings give no other. The drafter stays small, whatever the target's size.
USUAL = {"answer_tokens": 192, "batch": 8, "scored": 2048, "loss": "overlap", "lr": 0.003}
SHARED = "target cache adapt thinking device split offload kernels threads download overcommit".split()
EPOCHS = 3.5  # after which a small corpus is learnt by heart
CHECKS = 4  # each takes time, and is one more chance for a worse state to win by luck
READING_SHARE = 0.05  # of the time, at most, in which the source's own target reads the corpus


class Best:
    """The parameters that have done best on some held-out answers, kept on disk so that a run can resume."""

    def __init__(self, trainer: Trainer, path: Path) -> None:
        self.trainer, self.path, self.length, self.step = trainer, path, -math.inf, 0
        if path.exists():
            about = load_tensors(path, [VERSION], AGAIN)[1]
            self.length, self.step = float(about["accepted_length"]), int(about["step"])

    def offer(self, length: float) -> None:
        if length >= self.length:
            self.length, self.step = length, self.trainer.done
            tensors = {name: parameter.detach() for name, parameter in self.trainer.student.parameters.items()}
            about = {"format_version": VERSION, "accepted_length": repr(length), "step": str(self.step)}
            save_tensors(self.path, tensors, about)

    def restore(self) -> None:
        for name, value in load_tensors(self.path, [VERSION], AGAIN)[0].items():
            self.trainer.student.parameters[name].data.copy_(value)


def projection(source: Source, setup: Setup, data: Data, path: Path) -> Tensor | None:
    """Returns the regression's `fc`, which an earlier attempt may have left."""
    if not path.exists():
        seconds = 60 * READING_SHARE * (setup.recipe.minutes or math.inf)
        fc = source.regress(data.examples, data.states, setup.kernels, seconds)
        save_tensors(path, {} if fc is None else {FC: fc}, {"format_version": VERSION})
    return load_tensors(path, [VERSION], AGAIN)[0].get(FC)


def adapt(source: Source, setup: Setup, start: Start, began: float) -> dict[str, Any]:
    out, journal, ranks = start.out, start.journal, setup.ranks
    data = gather_data(setup, start, [(job.prompt_ids, job.domain) for job in start.firsts], began)
    gathered = time.monotonic()
    setup.first = source.carried(data.examples, fc := projection(source, setup, data, out / PROJECTION), setup.kernels)
    trainer = setup.trainer(data.states, data.examples)
    choosing, judging = data.held_out[::2][:CHECKED], data.held_out[1::2]

    def judged() -> dict[str, Any]:
        return accepted(trainer.student, data.states, judging, ranks)

    figures = {"regressed": fc is not None, "before": journal.once("before", judged), "judged_on": len(judging)}
    best, parameters = Best(trainer, out / BEST), trainer.student.parameters
    first = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    def offer() -> None:
        best.offer(accepted(trainer.student, data.states, choosing, ranks)["accepted_length"] or 0)

    if not best.path.exists():
        offer()
    if seconds := data.seconds:
        left = max(seconds - (time.monotonic() - gathered), LEAST_SHARE * seconds)
        seconds = journal.once("distilling seconds", lambda: left)
    try:
        fit(trainer, choosing, out, seconds, CHECKS, best.offer)
        if choosing:  # halfway back to the start, it regains what a small corpus has made it forget
            for name, parameter in parameters.items():
                parameter.data.lerp_(first[name], 0.5)
            offer()
            best.restore()
    except Diverged as error:
        log.warning("%s The best drafter so far is kept. A lower train.lr may do better.", error)
        best.restore()
    figures |= judged() | {"step": trainer.done, "kept_step": best.step if choosing else trainer.done}
    if not (out / DRAFTER).exists():
        setup.export(out / DRAFTER, contents_of(trainer.student, setup.first), trainer)
    try:
        figures["kept_in"] = str(keep(out / DRAFTER, start.engine.target.checkpoint))
    except OSError as error:
        raise UserError(
            f"The drafter is in {out / DRAFTER}, but cannot be copied to SPEC_CACHE: {error}. "
            f"Free some space there, and run the same command with out={out}."
        ) from error
    return figures | sizes_of(setup, data, trainer)


def run(settings: Settings, group: ProcessGroup | None, brief: bool = False) -> None:
    began = time.monotonic()
    can_resume(settings, out_folder(settings))  # which gives the unset settings an unfinished run's values
    vars(settings.train).update({key: value for key, value in USUAL.items() if getattr(settings.train, key) is None})
    with quiet(logging.WARNING):
        target = resolve(settings.target, None, settings.download)
    check_rewinds(target.architecture.rewind_obstacle)
    source = Source(settings, target)
    setup = Setup.of(
        settings, SingleProcess(), FirstDrafter(source.config, source.checkpoint, partial(source.carried, [], None))
    )
    setup = replace(setup, recipe=replace(setup.recipe, draft_vocab=None), epochs=EPOCHS)
    with resumable(settings, group, bundled=0, drafts=False, batch_size=1) as start:
        figures = adapt(source, setup, start, began)
        results.write_summary(start.out, asdict(settings), start.about(settings) | figures)
    report(setup, figures)
    if not brief:
        say(f"The drafter is in {start.out / DRAFTER}. This target uses it from now on, and task=bench times it.")
        for sentence in setup.obstacles().values():
            say(sentence)
        if not setup.recipe.corpus:
            say(f"Remove {start.out / CORPUS}, unless another run is to take it as train.corpus.")


def needs_adapting(settings: Settings, target: ResolvedOptions) -> bool:
    check_rewinds(target.architecture.rewind_obstacle)
    choice = choice_for(settings.target, settings.drafter, match_for(settings.target, target.checkpoint))
    return bool(target.tokenizer.backend) and lacks_drafter(choice, target.checkpoint.config)


def adapt_if_needed(settings: Settings, group: ProcessGroup | None) -> None:
    """Makes a drafter for a run that asks for the target's DSpark, if none is known. It sees none of its prompts."""
    if not takes_usual(settings.drafter) or settings.target.preset.drafter:
        return
    given_prompts(settings)  # for its errors, which should not wait
    with quiet(logging.WARNING):
        target = resolve(settings.target, None, settings.download)
    if not needs_adapting(settings, target):
        return
    log.info("No DSpark drafter is known for %s, so task=adapt makes one first.", target.label)
    shared = {name: getattr(settings, name) for name in SHARED}
    out = store_folder() / "unfinished" / digest_of([folder_for(target.checkpoint).name, shared])[:16]
    if not (out / JOURNAL).exists():
        remove(out)
    run(Settings("adapt", **shared, out=str(out)), group, brief=True)
    remove(out)


def report(setup: Setup, figures: dict[str, Any]) -> None:
    if length := figures["accepted_length"]:
        start = "the regression" if figures["regressed"] else "a guess"
        say(
            f"Accepted length {figures['before']['accepted_length']:.2f} from {start}, and {length:.2f} after "
            f"{figures['kept_step']} steps of distillation, with {setup.recipe.block} drafts. That is measured on "
            f"{figures['judged_on']} conversations that neither trained nor chose it."
        )
        if length < WEAK:
            say("That is too little to pay. A longer adapt.minutes, or a source from a closer model, may do better.")
    else:
        say("The accepted length is not measured, as there were too few prompts to hold any out.")
