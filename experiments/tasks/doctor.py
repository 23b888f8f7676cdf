"""task=doctor: says why a drafter's drafts fail, and names the setting that would let them pass."""

import random
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from drafter.config import TrainedConfig
from drafter.formats import read_config, read_spec
from drafter.registry import DSPARK_KINDS, KINDS, DrafterChoice, Pairing, dspark_path, read_lent
from drafter.settings import DrafterSettings
from drafter.spec import DrafterSpec
from experiments.checkup import SHIFTS, check_up, findings
from experiments.doctor import POOR, Candidate, RecordedAnswers, Score, drafter_candidates, nearby_taps
from spec.api import Engine
from spec.cli.settings import Settings
from spec.cli.unsuited import check_drafter
from spec.engine.loop import Loop
from spec.loading.load import load
from spec.loading.plugins import with_own_head
from spec.loading.resolve import adapt_command, choice_for, match_for, resolve, settled, takes_usual
from spec.policy.base import Fixed
from spec.prompts.files import BUNDLED, read_prompts
from spec.prompts.records import Job, Prompt, prepare
from spec.results import folder as results
from spec.results.journal import Journal
from spec.tasks.common import about_drafter, given_prompts, load_engine, say
from spec.tasks.inputs import quiet
from spec.tasks.resume import Start, resumable
from target.base.errors import UserError, check_choice
from target.base.progress import progress
from target.checkpoint.hub import locate
from target.models.adaptable import check_rewinds
from target.models.load import open_checkpoint, read_tokenizer
from target.parallel.group import ProcessGroup

TOO_SHORT = "The answers are too short to judge by. Give more prompts, raise max_new_tokens, or set ignore_eos=true."
LOOKUP = (
    "Lookup has nothing to correct. It can draft only what the prompt or the answer already holds, so it pays on "
    "editing and quoting, and seldom on new text."
)
OWN = "Check that `propose` continues each text from its last token, and that the drafter was made for this target."
OTHER_TARGET = "It may be for another target, or another kind of text."
CAUSES = {
    "model": "A small model drafts well only if it was trained on the same kind of text as the target.",
    "mtp": "An MTP layer drafts poorly if its target was fine-tuned without it.",
}
LENT_SETTINGS = "drafter.aux_hidden_state_layer_ids", "drafter.quant"
MOST_FAULTS = 3
LEAST_ANCHORS = 64
MADE_UP_PROMPTS, MADE_UP_TOKENS = 9, 8  # for a target with no tokenizer


class DrafterCheck:
    """Scores a trained drafter under any settings, against the target's recorded answers."""

    def __init__(self, settings: Settings, group: ProcessGroup | None, engine: Engine | None = None) -> None:
        self.settings, self.group = settings, group
        self.engine = engine = engine or target_alone(settings, group)
        target, self.pairing = engine.target, pairing_of(settings, engine)
        choice = self.choice(settings.drafter)
        self.lent = read_lent(choice._replace(settings=DrafterSettings()), self.pairing)
        if self.lent and self.lent.config:
            self.checkpoint, self.config = self.lent.files, cast(TrainedConfig, self.lent.config)
        else:
            path = dspark_path(choice, target.checkpoint, target.architecture)
            self.checkpoint = open_checkpoint(locate(path, "drafter.path", settings.download))
            self.config = read_config(self.checkpoint, target.architecture.depth)
        taps = nearby_taps(settings.drafter.apply(self.config).taps, target.architecture.depth)
        self.answers = RecordedAnswers(target, engine.tokenizer, jobs_for(settings, engine), taps)

    def choice(self, drafter: DrafterSettings) -> DrafterChoice:
        chosen = self.settings.target
        return choice_for(chosen, drafter, match_for(chosen, self.engine.target.checkpoint))

    def spec(self, drafter: DrafterSettings) -> DrafterSpec:
        target, choice = self.engine.target, self.choice(drafter)
        if self.lent and (lent := read_lent(choice._replace(kind="dspark"), self.pairing)):
            return lent
        spec = read_spec(self.checkpoint, target.checkpoint, target.architecture, drafter)
        return with_own_head(replace(spec, quant=choice.quant, borrow=drafter.borrow), drafter.head)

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
        tokenizer, files = self.engine.tokenizer, self.checkpoint
        differs = tokenizer.backend and not self.lent and read_tokenizer(files).source not in ("", tokenizer.source)
        for candidate, changed in text_changes(self.settings, self.engine, [str(files.path)] if differs else []):
            engine = self.engine if changed.target is self.settings.target else None
            yield candidate, DrafterCheck(changed, self.group, engine)


def target_alone(settings: Settings, group: ProcessGroup | None) -> Engine:
    return load_engine(replace(settings, drafter=DrafterSettings("none")), group, batch_size=1)


def jobs_for(settings: Settings, engine: Engine) -> list[Job]:
    prompts = given_prompts(settings) or (read_prompts(BUNDLED) if engine.tokenizer.backend else [])
    rng, ids = random.Random(0), range(engine.target.architecture.vocab)
    prompts = prompts or [Prompt(rng.choices(ids, k=MADE_UP_TOKENS)) for _ in range(MADE_UP_PROMPTS)]
    return prepare(prompts, engine, settings.sampling(), settings.thinking)


def text_changes(settings: Settings, engine: Engine, templates: list[str]) -> Iterator[tuple[Candidate, Settings]]:
    """Yields the corrections that change the target's text, each with the settings that result."""
    tokenizer, candidates = engine.tokenizer, []
    if tokenizer.backend and settings.prompt_ids is None:
        for thinking in (False, True):
            if tokenizer.render("?", thinking) != tokenizer.render("?", settings.thinking):
                yield Candidate("template", "thinking", thinking), replace(settings, thinking=thinking)
        others = [*templates, "none"] if tokenizer.source else templates
        candidates += [Candidate("template", "target.template", template) for template in others]
    if engine.target.quant != "none":
        candidates.append(Candidate("quantization", "target.quant", "none"))
    for candidate in candidates:
        thinks = None if candidate.setting == "target.template" else settings.thinking  # it may have no switch
        yield candidate, replace(settings, target=candidate.applied(settings.target), thinking=thinks)


def rescues(found: float, poor: float) -> bool:
    """Returns whether an accepted length is so far above a poor one that it needs no paired test."""
    return found - 1 > max(2 * (poor - 1), POOR - 1)


def described(faults: list[Candidate]) -> list[dict[str, str]]:
    return [{"fault": f.fault, "key": f.setting.rpartition(".")[2], "override": f.override} for f in faults]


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
        raise UserError(TOO_SHORT)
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
                if rescues(found.length, score.length):
                    score, faults = found, [*faults, candidate]
                    break
    return {
        "drafter": {"name": check.config.name, "block": check.config.block, "taps": list(check.config.taps)},
        "sound": not faults and score.length >= POOR,
        "accepted_length": first.length if isinstance(first, Score) else None,
        "corrected_length": score.length,
        "faults": described(faults),
        "tried": tried,
    }


def tried_out(settings: Settings, group: ProcessGroup | None, engine: Engine) -> dict[str, Any]:
    """Runs a drafter on the engine's target, with whole blocks or the policy's trees."""
    policy = built if (built := settings.policy.build()).needs_trees else Fixed()
    resolved = resolve(settings.target, settings.drafter, settings.download, settings.cache.dtype, policy.k)
    check_drafter(settings, resolved)
    loop = load(Loop, resolved, policy, settings.machine(group), engine.options, target=engine.target)
    return {"drafter": about_drafter(loop.drafter)} | check_up(loop, jobs_for(settings, engine))


def examine_other(settings: Settings, group: ProcessGroup | None, start: Start, kind: str | None) -> dict[str, Any]:
    """Examines a drafter that has no config, of that kind or else a user's own.

    Lookup gets no corrections, as whatever spoils the text also makes it repeat. Nor does a user's drafter, which may
    remember the prompts of its first trial.
    """
    settings = replace(settings, drafter=replace(settings.drafter, name=kind or settings.drafter.name))

    def as_configured() -> dict[str, Any]:
        if (figures := tried_out(settings, group, start.engine))["anchors"] < LEAST_ANCHORS:
            raise UserError(TOO_SHORT)
        return figures

    figures = start.journal.once("as configured", as_configured)
    length, changes, tried, faults = figures["accepted_length"], [], [], []
    if kind == "model" and choice_of(settings, start.engine).quant != "none":
        unpacked = Candidate("quantization", "drafter.quant", "none")
        changes.append((unpacked, replace(settings, drafter=unpacked.applied(settings.drafter))))
    if kind in ("model", "mtp"):
        changes += text_changes(settings, start.engine, [])
    for candidate, changed in changes if length < POOR else ():
        engine = start.engine if changed.target is settings.target else target_alone(changed, group)
        found = tried_out(changed, group, engine)["accepted_length"] or 1.0
        tried.append({"override": candidate.override, "accepted_length": found})
        if rescues(found, length):
            length, faults = found, [candidate]
            break
    sound = kind == "ngram" or (not faults and not figures["shift"] and length >= POOR)
    return figures | {"sound": sound, "corrected_length": length, "faults": described(faults), "tried": tried}


def choice_of(settings: Settings, engine: Engine) -> DrafterChoice:
    checkpoint = engine.target.checkpoint
    choice = choice_for(settings.target, settings.drafter, match_for(settings.target, checkpoint))
    return settled(choice, checkpoint.config, engine.target.architecture.has_mtp(checkpoint))


def kind_of(settings: Settings, engine: Engine) -> str | None:
    """Returns the kind that other tasks would draft with under these settings, or None for a user's class."""
    if settings.drafter._target_:
        return None
    check_choice("drafter", settings.drafter.name, KINDS)
    choice = choice_of(settings, engine)._replace(settings=DrafterSettings())
    lent = read_lent(choice, pairing_of(settings, engine))
    return "mtp" if lent and not lent.config else choice.kind


def pairing_of(settings: Settings, engine: Engine) -> Pairing:
    target = engine.target
    return Pairing(
        target.checkpoint, target.architecture, engine.tokenizer, target.quant, None, None, settings.download
    )


def advice(settings: Settings, engine: Engine, kind: str | None, figures: dict[str, Any]) -> list[str]:
    """Says what to do about an accepted length that no correction has raised."""
    doubt = choice_of(settings, engine).doubt if takes_usual(settings.drafter) else ""
    adapting = f"{doubt}This makes a drafter for the target in five minutes:\n    {adapt_command(settings.target)}"
    if kind == "ngram":
        return [LOOKUP, adapting]
    if figures.get("shift"):
        return [f"Fault: its first draft is often {SHIFTS[figures['shift']]}."]
    if figures["corrected_length"] >= POOR:
        return []
    if kind is None:
        return [f"That is poor. {OWN}"]
    return [f"That is poor, and no known correction helps. {CAUSES.get(kind, OTHER_TARGET)}", adapting]


def run(settings: Settings, group: ProcessGroup | None) -> None:
    if settings.drafter.name == "none":
        raise UserError("task=doctor examines a drafter. Drop drafter=none.")
    with resumable(settings, group, bundled=0, drafts=False, batch_size=1) as start:
        check_rewinds(start.engine.target.architecture.rewind_obstacle)
        kind, out = kind_of(settings, start.engine), start.out
        with quiet():
            if kind in DSPARK_KINDS:
                figures = examine(DrafterCheck(settings, group, start.engine), start.journal)
            else:
                figures = examine_other(settings, group, start, kind)
        results.write_summary(out, asdict(settings), {"kind": "measured", "skipped_prompts": start.skipped} | figures)
    name, before, after = figures["drafter"]["name"], figures["accepted_length"], figures["corrected_length"]
    found = f"the accepted length is {before:.2f}" if before else "it does not load"
    say(f"The drafter is {name}. As configured, {found}.")
    lines = [] if kind in DSPARK_KINDS else findings(figures)
    lines += [f"Fault: {fault['fault']}, in `{fault['key']}`." for fault in figures["faults"]]
    if figures["faults"]:
        lines.append(f"It becomes {after:.2f} with:\n    {' '.join(fault['override'] for fault in figures['faults'])}")
    for line in (*lines, *advice(settings, start.engine, kind, figures)):
        say(line)
    if not figures["sound"]:
        sys.exit(f"The pair is not sound. Results are in {out}")
    tried = f": none of {len(figures['tried'])} corrections does better" if figures["tried"] else ""
    say(f"The pair is sound{tried}. Results are in {out}")
