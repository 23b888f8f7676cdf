"""task=doctor: names the setting that keeps a drafter's drafts from passing."""

import random
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from drafter.config import TrainedConfig
from drafter.formats import read_config, read_spec
from drafter.registry import DSPARK_KINDS, DrafterChoice, DrafterSettings, Pairing, dspark_path, read_lent
from drafter.spec import DrafterSpec
from experiments.doctor import POOR, Candidate, RecordedAnswers, Score, drafter_candidates, nearby_taps
from spec.api import Engine
from spec.cli.settings import Settings
from spec.loading.options import choose_drafter
from spec.loading.resolve import match_for
from spec.prompts.files import BUNDLED, read_prompts
from spec.prompts.records import Prompt, prepare
from spec.results import folder as results
from spec.results.journal import Journal
from spec.tasks.common import given_prompts, load_engine, say
from spec.tasks.inputs import quiet
from spec.tasks.resume import resumable
from target.base.errors import UserError
from target.base.progress import progress
from target.checkpoint.hub import locate
from target.models.adaptable import check_rewinds
from target.models.load import open_checkpoint, read_tokenizer
from target.parallel.group import ProcessGroup

KINDS_EXAMINED = "task=doctor examines DSpark, DFlash and EAGLE-3 drafters. Use drafter=dspark, and set drafter.path."
LENT_SETTINGS = "drafter.aux_hidden_state_layer_ids", "drafter.quant"
MOST_FAULTS = 3
LEAST_ANCHORS = 64
MADE_UP_PROMPTS, MADE_UP_TOKENS = 9, 8  # for a target with no tokenizer


class DrafterCheck:
    """Scores a drafter under any settings, against the target's recorded answers."""

    def __init__(self, settings: Settings, group: ProcessGroup | None, engine: Engine | None = None) -> None:
        self.settings, self.group = settings, group
        self.engine = engine = engine or load_engine(
            replace(settings, drafter=DrafterSettings("none")), group, batch_size=1
        )
        target = engine.target
        self.pairing = Pairing(
            target.checkpoint, target.architecture, engine.tokenizer, target.quant, None, None, settings.download
        )
        choice = self.choice(settings.drafter)
        self.lent = read_lent(choice._replace(settings=DrafterSettings()), self.pairing)
        if self.lent and self.lent.config:
            self.checkpoint, self.config = self.lent.files, cast(TrainedConfig, self.lent.config)
        elif self.lent:
            raise UserError(KINDS_EXAMINED)
        else:
            path = dspark_path(choice, target.checkpoint, target.architecture)
            self.checkpoint = open_checkpoint(locate(path, "drafter.path", settings.download))
            self.config = read_config(self.checkpoint, target.architecture.depth)
        jobs = prepare(self._prompts(), engine, settings.sampling(), settings.thinking)
        taps = nearby_taps(settings.drafter.apply(self.config).taps, target.architecture.depth)
        self.answers = RecordedAnswers(target, engine.tokenizer, jobs, taps)

    def choice(self, drafter: DrafterSettings) -> DrafterChoice:
        chosen, target = self.settings.target, self.engine.target
        return choose_drafter(chosen, drafter, match_for(chosen, target.checkpoint).preset)

    def _prompts(self) -> list[Prompt]:
        if given := given_prompts(self.settings):
            return given
        if self.engine.tokenizer.backend:
            return read_prompts(BUNDLED)
        rng, ids = random.Random(0), range(self.engine.target.architecture.vocab)
        return [Prompt(rng.choices(ids, k=MADE_UP_TOKENS)) for _ in range(MADE_UP_PROMPTS)]

    def spec(self, drafter: DrafterSettings) -> DrafterSpec:
        target, choice = self.engine.target, self.choice(drafter)
        if self.lent and (lent := read_lent(choice._replace(kind="dspark"), self.pairing)):
            return lent
        spec = read_spec(self.checkpoint, target.checkpoint, target.architecture, drafter)
        return replace(spec, quant=choice.quant, borrow=drafter.borrow)

    def score(self, drafter: DrafterSettings) -> Score | UserError:
        try:
            spec = self.spec(drafter)
        except UserError as error:
            return error
        if not set(drafter.apply(self.config).taps) <= set(self.answers.taps):
            return UserError("Those taps were not recorded.")
        return self.answers.score(spec.load(self.engine.target), self.settings.policy.build())

    def candidates(self, drafter: DrafterSettings) -> list[Candidate]:
        """A drafter that is made of its target's layers can have only wrong taps, or too coarse a type."""
        quant = drafter.quant or self.lent.quant if self.lent else self.choice(drafter).quant
        found = drafter_candidates(drafter.apply(self.config), drafter, self.engine.target, quant)
        return [one for one in found if not self.lent or one.setting in LENT_SETTINGS]

    def text_candidates(self) -> Iterator[tuple[Candidate, "DrafterCheck"]]:
        """Yields the corrections that change the target's text, each with a check that has run the target again."""
        settings, engine, tokenizer = self.settings, self.engine, self.engine.tokenizer
        candidates = []
        if tokenizer.backend and settings.prompt_ids is None:
            for thinking in (False, True):
                if tokenizer.render("?", thinking) != tokenizer.render("?", settings.thinking):
                    changed = replace(settings, thinking=thinking)
                    yield Candidate("template", "thinking", thinking), DrafterCheck(changed, self.group, engine)
            if not self.lent and read_tokenizer(self.checkpoint).source not in ("", tokenizer.source):
                candidates.append(Candidate("template", "target.template", str(self.checkpoint.path)))
            if tokenizer.source:
                candidates.append(Candidate("template", "target.template", "none"))
        if engine.target.quant != "none":
            candidates.append(Candidate("quantization", "target.quant", "none"))
        for candidate in candidates:
            thinks = None if candidate.setting == "target.template" else settings.thinking  # it may have no switch
            changed = replace(settings, target=candidate.applied(settings.target), thinking=thinks)
            yield candidate, DrafterCheck(changed, self.group)


def scored(check: DrafterCheck, drafter: DrafterSettings, journal: Journal) -> Score | UserError:
    """Scores the drafter on the first check's answers, or takes the score from an earlier attempt."""
    if earlier := journal.earlier.get(key := repr(drafter)):
        return Score(earlier[0], np.array(earlier[1]))
    if isinstance(found := check.score(drafter), Score) and len(found.runs) >= LEAST_ANCHORS:
        journal.note(key, [found.length, found.runs.tolist()])
    return found


def examine(check: DrafterCheck, journal: Journal) -> dict[str, Any]:
    faults: list[Candidate] = []
    drafter, tried = check.settings.drafter, []
    first = score = scored(check, drafter, journal)
    if isinstance(first, Score) and len(first.runs) < LEAST_ANCHORS:
        raise UserError("The answers are too short to judge by. Give more prompts, or set ignore_eos=true.")
    for _ in range(MOST_FAULTS):
        candidates, scores = check.candidates(drafter), []
        with progress("Trying candidate corrections", len(candidates)) as advance:
            for candidate in candidates:
                if isinstance(found := scored(check, candidate.applied(drafter), journal), Score):
                    scores.append((candidate, found))
                advance()
        tried += [{"override": candidate.override, "accepted_length": found.length} for candidate, found in scores]
        better = [pair for pair in scores if not isinstance(score, Score) or pair[1].beats(score)]
        if not better:
            break
        candidate, score = max(better, key=lambda pair: pair[1].runs.mean())
        drafter = candidate.applied(drafter)
        faults = [*(f for f in faults if f.setting != candidate.setting), candidate]
    if not isinstance(score, Score):
        raise score
    if score.length < POOR:
        check.settings = replace(check.settings, drafter=drafter)
        for candidate, other in check.text_candidates():
            if isinstance(found := other.score(drafter), Score):
                tried.append({"override": candidate.override, "accepted_length": found.length})
                if found.length - 1 > max(2 * (score.length - 1), POOR - 1):
                    score, faults = found, [*faults, candidate]
                    break
    return {
        "sound": not faults and score.length >= POOR,
        "accepted_length": first.length if isinstance(first, Score) else None,
        "corrected_length": score.length,
        "faults": [{"fault": f.fault, "key": f.setting.rpartition(".")[2], "override": f.override} for f in faults],
        "tried": tried,
    }


def run(settings: Settings, group: ProcessGroup | None) -> None:
    if settings.drafter.name not in DSPARK_KINDS or settings.drafter._target_:
        raise UserError(KINDS_EXAMINED)
    with resumable(settings, group, bundled=0, drafts=False, batch_size=1) as start:
        check_rewinds(start.engine.target.architecture.rewind_obstacle)
        check, out = DrafterCheck(settings, group, start.engine), start.out
        with quiet():
            figures = examine(check, start.journal)
        results.write_summary(out, asdict(settings), {"kind": "measured", "skipped_prompts": start.skipped} | figures)
    before, after = figures["accepted_length"], figures["corrected_length"]
    say(f"As configured, the accepted length is {before:.2f}." if before else "As configured, it does not load.")
    if figures["sound"]:
        return say(f"The pair is sound: none of {len(figures['tried'])} corrections does better. Results are in {out}")
    for fault in figures["faults"]:
        say(f"Fault: {fault['fault']}, in `{fault['key']}`.")
    if figures["faults"]:
        say(f"It becomes {after:.2f} with:\n    {' '.join(fault['override'] for fault in figures['faults'])}")
    if after < POOR:
        say("That is poor, and no known correction helps. It may be for another target, or another kind of text.")
    sys.exit(f"The pair is not sound. Results are in {out}")
