"""task=doctor: names the setting that keeps a drafter's drafts from passing."""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from drafter.dspark.formats import read_config
from drafter.dspark.load import DSparkBlueprint
from experiments.doctor import POOR, Score, Suspect, Witness, drafter_suspects, nearby_taps
from spec import results
from spec.config import Settings
from spec.engine import Engine
from spec.prompt_files import BUNDLED, read_prompts
from spec.prompts import Prompt, prepare
from spec.sources import DrafterSettings, choose_quants, dspark_path
from spec.tasks.common import given_prompts, load_engine, out_folder, say
from target.checkpoint.hub import locate
from target.errors import UserError
from target.load import open_checkpoint, read_tokenizer
from target.progress import progress

MOST_FAULTS = 3
LEAST_ANCHORS = 64
MADE_UP_PROMPTS, MADE_UP_TOKENS = 9, 8  # for a target with no tokenizer


@contextmanager
def quiet() -> Iterator[None]:
    """Each suspect would otherwise log its loading."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class Patient:
    """A target with its text, and the drafter's files."""

    def __init__(self, settings: Settings, engine: Engine | None = None) -> None:
        self.settings = settings
        self.engine = engine = engine or load_engine(replace(settings, drafter=DrafterSettings("none")), batch_size=1)
        target = engine.target
        path = dspark_path(settings.target, settings.drafter, target.checkpoint, target.architecture)
        self.checkpoint = open_checkpoint(locate(path, "drafter.path", settings.download))
        self.config = settings.drafter.apply(read_config(self.checkpoint))
        jobs = prepare(self._prompts(), engine, settings.sampling(), settings.thinking)
        self.witness = Witness(target, engine.tokenizer, jobs, nearby_taps(self.config.taps, target.architecture.depth))

    def _prompts(self) -> list[Prompt]:
        if given := given_prompts(self.settings):
            return given
        if self.engine.tokenizer.backend:
            return read_prompts(BUNDLED)
        rng, ids = random.Random(0), range(self.engine.target.architecture.vocab)
        return [Prompt(rng.choices(ids, k=MADE_UP_TOKENS)) for _ in range(MADE_UP_PROMPTS)]

    def score(self, drafter: DrafterSettings) -> Score | UserError:
        target, quant = self.engine.target, choose_quants(self.settings.target, drafter)[1]
        try:
            blueprint = DSparkBlueprint.read(self.checkpoint, target.checkpoint, target.architecture, drafter)
        except UserError as error:
            return error
        if not set(blueprint.config.taps) <= set(self.witness.taps):
            return UserError("Those taps were not recorded.")
        return self.witness.score(replace(blueprint, quant=quant, borrow=drafter.borrow).load(target))

    def suspects(self, drafter: DrafterSettings) -> list[Suspect]:
        config, quant = drafter.apply(read_config(self.checkpoint)), choose_quants(self.settings.target, drafter)[1]
        return list(drafter_suspects(config, drafter, self.engine.target, quant))

    def text_suspects(self) -> Iterator[tuple[Suspect, "Patient"]]:
        """These change the target's text, so each runs the target again."""
        settings, engine, tokenizer = self.settings, self.engine, self.engine.tokenizer
        suspects = []
        if tokenizer.backend and settings.prompt_ids is None:
            for thinking in (False, True):
                if tokenizer.render("?", thinking) != tokenizer.render("?", settings.thinking):
                    yield (
                        Suspect("template", "thinking", thinking),
                        Patient(replace(settings, thinking=thinking), engine),
                    )
            if read_tokenizer(self.checkpoint).source not in ("", tokenizer.source):
                suspects.append(Suspect("template", "target.template", str(self.checkpoint.path)))
            suspects += [Suspect("template", "target.template", "none")] * bool(tokenizer.source)
        suspects += [Suspect("quantization", "target.quant", "none")] * (engine.target.quant != "none")
        for suspect in suspects:
            yield suspect, Patient(replace(settings, target=suspect.applied(settings.target)))


def examine(patient: Patient) -> dict[str, Any]:
    faults: list[Suspect] = []
    drafter, tried = patient.settings.drafter, []
    first = score = patient.score(drafter)
    if isinstance(first, Score) and len(first.runs) < LEAST_ANCHORS:
        raise UserError("The answers are too short to judge by. Give more prompts, or set ignore_eos=true.")
    for _ in range(MOST_FAULTS):
        suspects, scores = patient.suspects(drafter), []
        with progress("Trying the usual suspects", len(suspects)) as advance:
            for suspect in suspects:
                if isinstance(found := patient.score(suspect.applied(drafter)), Score):
                    scores.append((suspect, found))
                advance()
        tried += [{"override": suspect.override, "accepted_length": found.length} for suspect, found in scores]
        better = [pair for pair in scores if not isinstance(score, Score) or pair[1].beats(score)]
        if not better:
            break
        suspect, score = max(better, key=lambda pair: pair[1].runs.mean())
        drafter, faults = suspect.applied(drafter), [*(f for f in faults if f.setting != suspect.setting), suspect]
    if not isinstance(score, Score):
        raise score
    if score.length < POOR:
        patient.settings = replace(patient.settings, drafter=drafter)
        for suspect, other in patient.text_suspects():
            if isinstance(found := other.score(drafter), Score):
                tried.append({"override": suspect.override, "accepted_length": found.length})
                if found.length - 1 > max(2 * (score.length - 1), POOR - 1):
                    score, faults = found, [*faults, suspect]
                    break
    return {
        "sound": not faults and score.length >= POOR,
        "accepted_length": first.length if isinstance(first, Score) else None,
        "corrected_length": score.length,
        "faults": [{"fault": f.fault, "key": f.setting.rpartition(".")[2], "override": f.override} for f in faults],
        "tried": tried,
    }


def run(settings: Settings) -> None:
    if settings.drafter.name not in ("dspark", "mix") or settings.drafter._target_:
        raise UserError("task=doctor examines DSpark and DFlash drafters. Use drafter=dspark, and set drafter.path.")
    results.check_unused(out := out_folder(settings))
    patient = Patient(settings)
    with quiet():
        figures = examine(patient)
    results.claim(out, asdict(settings))
    results.write_summary(out, asdict(settings), {"kind": "measured"} | figures)
    before, after = figures["accepted_length"], figures["corrected_length"]
    say(f"As configured, the accepted length is {before:.2f}." if before else "As configured, it does not load.")
    if figures["sound"]:
        return say(f"The pair is sound: none of {len(figures['tried'])} corrections does better. Results are in {out}")
    for fault in figures["faults"]:
        say(f"Fault: {fault['fault']}, in `{fault['key']}`.")
    if figures["faults"]:
        say(f"It becomes {after:.2f} with:\n    {' '.join(fault['override'] for fault in figures['faults'])}")
    if after < POOR:
        say("That is poor, and no usual suspect explains it. It may be for another target, or another kind of text.")
    sys.exit(f"The pair is not sound. Results are in {out}")
