"""The search in this engine: which drafters fit, and which of their policies race."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from drafter.dspark.load import path_of
from drafter.settings import DrafterSettings
from experiments.best_k import other_jobs, speedups_by_k
from experiments.comparison import drafter_named, suitable
from experiments.tune.prompts import OURS, split
from experiments.tune.race import Race, Timings
from experiments.tune.samples import Drafts, Sample, Setting, speed_of
from spec.bench.learning import unseen
from spec.bench.timing import Arm, Trial, fixed_at, record_trees, rehearse, time_jobs, time_widths
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.loading.load import load
from spec.loading.resolve import ResolvedOptions, choice_for, match_for, recognised, resolve, settled
from spec.loading.tuned import Choice
from spec.policy.auto import Auto
from spec.policy.base import Fixed
from spec.prompts.files import read_prompts
from spec.prompts.records import Job, fitting
from spec.tasks.common import about_drafter, given_prompts
from spec.tasks.inputs import quiet
from spec.tasks.resume import Start, inputs_to
from target.base.errors import TooLong, UserError
from target.checkpoint.hub_ids import at_revision
from target.parallel.group import ProcessGroup

OFF, LOOKUP = Choice(DrafterSettings("none")), DrafterSettings("ngram")
LOOKUP_KS = 3, 7  # that race beside `auto` with no limit
DEEPEST, LARGE_TREE = 7, 15
MOST_POLICIES = 8  # of one drafter, which take turns in one loop
RIVAL = 0.92  # a drafter that has this share of the leader's speed in the probe races too
DEFAULT_RIVAL = 0.7  # the same for the default drafter, which a few prompts must not be enough to displace
PACE_STEPS = 8


class Candidate(NamedTuple):
    """A drafter whose headers fit the target."""

    entry: str
    settings: DrafterSettings
    resolved: ResolvedOptions


def known_drafters(settings: Settings) -> dict[str, DrafterSettings]:
    """Returns those that the user need not name: the default first, then lookup, MTP and a preset's."""
    target = resolve(settings.target, None, settings.download)
    match, preset = match_for(settings.target, target.checkpoint), recognised(settings.target, target.checkpoint).preset
    has_mtp = target.architecture.has_mtp(target.checkpoint)
    usual = settled(choice_for(settings.target, DrafterSettings(), match), target.checkpoint.config, has_mtp, True)
    found = {kind: DrafterSettings(kind) for kind in (usual.kind, "ngram", *["mtp"] * has_mtp)}
    if match.adapted and preset.drafter:
        path = at_revision(path_of(preset.drafter), preset.drafter_revision)
        found[preset.drafter] = DrafterSettings(path=path, quant=preset.drafter_quant)
    if preset.small_model:
        found["model"] = DrafterSettings("model")
    return found


def candidates(settings: Settings) -> tuple[list[Candidate], dict[str, str]]:
    """Returns the drafters that fit, and why each other known one does not. One that the user names must fit."""
    named = {entry: drafter_named(entry, settings.drafter, "tune.drafters") for entry in settings.tune.drafters}
    if settings.drafter not in (DrafterSettings(), OFF.drafter):
        named["own"] = settings.drafter
    found: dict[str, Candidate] = {}
    refused = {}
    with quiet(logging.WARNING):
        for entry, drafter in (known_drafters(settings) | named).items():
            try:
                resolved = resolve(settings.target, drafter, settings.download, settings.cache.dtype)
            except UserError as error:
                if entry in named or drafter == LOOKUP:
                    raise
                refused[entry] = str(error)
            else:
                found.setdefault(repr(drafter), Candidate(entry, drafter, resolved))
    return [*found.values()], refused


def sample_of(trial: Trial) -> Sample:
    drafts = Drafts.of([(len(round.draft), round.accepted) for round in trial.rounds])
    return Sample(trial.domain, trial.tokens, trial.seconds, trial.request.text, drafts)


class OwnRace(Race[Job]):
    """Every setting is an arm on one loaded target, and the arms take turns of a few tokens."""

    def __init__(self, settings: Settings, start: Start, group: ProcessGroup | None, held: ExitStack) -> None:
        self.settings, self.start, self.group, self.held = settings, start, group, held
        given = start.firsts if given_prompts(settings) else []
        prompts = split(given, self._our_jobs, lambda job: job.prompt_ids)
        super().__init__(Setting("off", OFF.words), prompts, settings.tune.minutes)
        self.arms, self.choices = {self.off: Arm(start.engine)}, {self.off: OFF}
        self.loops: dict[str, Loop] = {}
        self.trials: dict[tuple[Setting, int], Trial] = {}  # the last of each setting and prompt
        self.learns, self.rehearsed = False, min(prompts.search, key=lambda job: len(job.prompt_ids))

    def _our_jobs(self) -> list[Job]:
        engine, settings = self.start.engine, self.settings
        with quiet(logging.WARNING), suppress(TooLong):
            if engine.tokenizer.backend:
                return fitting(read_prompts(OURS), engine, settings.sampling(), settings.thinking)[1]
        return other_jobs(engine, self.start.firsts, settings)

    def charge(self, key: str, began: float) -> None:
        self.spend(self.start.journal.once(key, lambda: perf_counter() - began))

    def time(self, settings: Sequence[Setting], prompts: Sequence[Job]) -> Timings:
        arms = [self.arms[setting] for setting in settings]
        jobs = [job._replace(sampling=replace(job.sampling, max_new_tokens=self.tokens)) for job in prompts]
        for arm in arms:
            arm.trials = []

        def advance() -> None:
            self.spend(sum(arm.trials[-1].prefill_seconds + arm.trials[-1].seconds for arm in arms))

        time_jobs(arms, jobs, advance, self.start.journal, f"heat {self.heats}")
        for setting, arm in zip(settings, arms, strict=True):
            self.trials |= {(setting, id(prompt)): trial for prompt, trial in zip(prompts, arm.trials, strict=True)}
        return {setting: [*map(sample_of, arm.trials)] for setting, arm in zip(settings, arms, strict=True)}

    def pace(self) -> float:
        """Returns the plain speed, roughly."""
        plain = self.arms[self.off]
        steps = rehearse(plain.loop, self.rehearsed, [plain.applied] * PACE_STEPS, 1)
        return 1 / min((sum(step.seconds) for step in steps), default=1)

    def load(self, one: Candidate) -> None:
        engine = self.start.engine
        options, machine = replace(engine.options, batch_size=MOST_POLICIES), self.settings.machine(self.group)
        widest = Auto(nodes=LARGE_TREE) if engine.target.piecewise.uses_graphs else Fixed()  # a GPU captures it all now
        loop = load(Loop, one.resolved, widest, machine, options, target=engine.target)
        self.learns |= self.held.enter_context(unseen(loop, self.prompts.search + self.prompts.report))
        rehearse(loop, self.rehearsed, [fixed_at(k, loop) for k in range(loop.k + 1)], loop.k + 1)  # records each width
        self.loops[one.entry] = loop

    def entered(self, one: Candidate, *policies: dict[str, Any]) -> Iterator[Setting]:
        """Yields the setting for each of these policies that the drafter can take."""
        loop, names = (
            self.loops[one.entry],
            {entry: getattr(loop.drafter, "name", "") for entry, loop in self.loops.items()},
        )
        name = names.pop(one.entry)
        name += f" ({one.entry})" * (name in names.values())
        for choice in (Choice(one.settings, policy) for policy in policies):
            with quiet(logging.WARNING):
                if not [*suitable(one.entry, one.resolved, {choice.built(): None}, self.settings)]:
                    continue
            setting = Setting(f"{name}, {choice.policy_label}", choice.words, choice.built().adapts)
            if setting not in self.arms:
                self.arms[setting], self.choices[setting] = Arm(loop, policy=choice.built()), choice
                record_trees(loop, self.rehearsed, self.arms[setting].applied)
            yield setting

    def usual(self, one: Candidate) -> list[Setting]:
        """Returns `auto`, and then whole blocks, which show the acceptance at every depth."""
        assert one.resolved.drafter
        if one.settings == LOOKUP:
            return [*self.entered(one, {"name": "auto"})]
        return [*self.entered(one, {"name": "auto"}, {"name": "fixed", "k": one.resolved.drafter.block})]

    def variants(self, one: Candidate, leads: bool) -> Iterator[Setting]:
        """Yields the policies that are worth timing. The round model gives the fixed lengths."""
        auto, *whole = self.usual(one)
        yield auto
        if not whole:  # lookup at a fixed K would verify even the shortest match
            yield from self.entered(one, *({"name": "auto", "k": k} for k in LOOKUP_KS if leads))
            return
        arm = self.arms[whole[0]]

        def by_k() -> list[float]:
            return speedups_by_k([trial.request for trial in arm.trials], time_widths(arm.loop, self.rehearsed))

        modelled = self.start.journal.once(f"by K {one.entry}", by_k)
        self.note("modelled", whole[0], speedups_by_k=dict(enumerate(modelled, 1)))
        best = sorted(range(1, len(modelled) + 1), key=lambda k: -modelled[k - 1])
        yield from self.entered(one, *({"name": "fixed", "k": k} for k in best[: 1 + leads]))
        if leads and one.resolved.drafter and one.resolved.drafter.branches:
            trees = {"name": "auto", "nodes": 0}, {"name": "auto", "nodes": LARGE_TREE}, {"name": "tree", "nodes": 7}
            yield from self.entered(one, *trees)
        if leads and best[:1] == [len(modelled)]:
            yield from self.deeper(one)

    def deeper(self, one: Candidate) -> Iterator[Setting]:
        """Yields settings past the usual K of a drafter that has no trained block, which is loaded again for them."""
        assert one.resolved.drafter
        settings, usual = self.settings, one.resolved.drafter.block
        with quiet(), suppress(UserError):
            resolved = resolve(settings.target, one.settings, settings.download, settings.cache.dtype, DEEPEST)
            if resolved.drafter and resolved.drafter.block > usual:
                self.load(one := one._replace(resolved=resolved))
        if one.resolved.drafter and one.resolved.drafter.block > usual:
            yield from self.entered(
                one, {"name": "auto", "k": DEEPEST}, {"name": "fixed", "k": (usual + DEEPEST + 1) // 2}
            )

    def about(self, setting: Setting) -> dict[str, Any]:
        """Says what drafts in a setting, as every run's summary does."""
        loop, applied = self.arms[setting].loop, self.arms[setting].applied
        return {"drafter": about_drafter(loop.drafter), "k": applied.k, "lookup": applied.drafter is not loop.drafter}

    def run(self, found: Sequence[Candidate], began: float) -> tuple[Setting, Timings]:
        journal = self.start.journal
        for one in found:
            inputs = inputs_to(self.start.engine, replace(self.settings, drafter=one.settings))
            journal.require({f"for {one.entry}, {key}": digest for key, digest in inputs.items()})
        pace = self.pace()  # also after a resumption, as it records the plain step
        self.begin(journal.once("pace", lambda: pace), self.settings.max_new_tokens)
        for one in found:
            try:
                self.load(one)
            except UserError as error:
                self.fail(Setting(one.entry, Choice(one.settings).words), str(error))
        usual = [(one, self.usual(one)) for one in found if one.entry in self.loops]
        default = next((auto for one, (auto, *_) in usual if one is found[0]), None)
        with self.shown():
            self.charge("loading", began)
            return self.report(self.ranked(self.field(usual, default)))

    def field(self, usual: Sequence[tuple[Candidate, list[Setting]]], default: Setting | None) -> list[Setting]:
        """Probes each drafter, and returns the settings that are to race. The default's drafter comes first."""
        probed = self.probe([setting for _, settings in usual for setting in settings])

        began, speeds = perf_counter(), [max(speed_of(probed[s]) for s in settings) for _, settings in usual]
        order = sorted(zip(speeds, usual, strict=True), key=lambda pair: -pair[0])
        rivals = [one for speed, (one, _) in order if speed >= RIVAL * max(speeds)]
        racing = [setting for one in rivals for setting in self.variants(one, one is rivals[0])]
        self.charge("modelling", began)
        if default and speeds[0] >= DEFAULT_RIVAL * max(speeds):
            racing.insert(1, default)
            self.default = default
        return racing
