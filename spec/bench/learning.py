"""Keeps a timed trial from using anything that was learnt from its own prompt."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from drafter.base import Drafter
from drafter.snapshot import is_plugin
from spec.engine.loop import Loop
from spec.engine.memory import State
from spec.policy.applied import AppliedPolicy
from spec.policy.base import Fixed
from spec.prompts.records import Job
from target.base.errors import mistake_of
from target.offload.cache import Contents
from target.step.sampling import Sampling

log = logging.getLogger(__name__)

PROBE_PROMPT, PROBE_TOKENS = 16, 32
GAIN = 0.25  # a drafter that saves this many more rounds for each token of the probe has remembered it


class History:
    """What one arm has learnt in a benchmark: its planner, its plug-ins' state, and the experts that it has cached.

    It learns from prompt to prompt as in real use, and starts again from nothing when a prompt comes a second time.
    Between trials the plug-ins are as the benchmark found them.
    """

    def __init__(self, loop: Loop, applied: AppliedPolicy) -> None:
        self.loop, self.applied, self.expert_cache = loop, applied, loop.target.expert_cache
        self.has_plugin = bool(loop.drafter and (loop.memory.drafter or is_plugin(applied.policy)))
        # Trials that a journal holds without this mark may have seen their answers, and are timed again.
        self.journal_mark = " unseen" if self.has_plugin or self.expert_cache else ""
        self.prompts: set[tuple[int, ...]] = set()
        self.plugins: State | None = None
        self.experts: Contents | None = None

    def forget(self) -> None:
        self.prompts, self.plugins, self.experts = set(), None, None
        self.applied.forget()

    @contextmanager
    def trial(self, jobs: Sequence[Job]) -> Iterator[None]:
        if self.prompts & (prompts := {tuple(job.prompt_ids) for job in jobs}):
            self.forget()
        self.prompts |= prompts
        memory, policy = self.loop.memory, self.applied.policy
        if self.expert_cache:
            self.expert_cache.restore(self.experts)
        with memory.aside(policy) if self.has_plugin else nullcontext():
            if self.plugins:
                self.plugins()
            yield
            self.plugins = memory.save(policy) if self.has_plugin else None
        self.experts = self.expert_cache.contents() if self.expert_cache else None


def probe(loop: Loop, prompt_ids: list[int], sampling: Sampling) -> list[list[int]]:
    """Returns each round's drafts, for whole blocks."""
    request, whole_blocks = loop.add(prompt_ids, sampling), AppliedPolicy(Fixed(), loop.drafter)
    try:
        while not request.finish_reason:
            loop.step(request, whole_blocks)
    finally:
        loop.abort(request)
    return [round.draft for round in request.rounds]


def new_text(loop: Loop, tokens: Sequence[int]) -> tuple[list[int], Sampling]:
    """Returns a prompt and a sampling that no drafter has met, even one that keeps a file from run to run."""
    prompt_ids = random.Random().choices(tokens, k=min(PROBE_PROMPT, max(loop.context - PROBE_TOKENS, 1)))
    return prompt_ids, Sampling(max_new_tokens=PROBE_TOKENS, temperature=1, ignore_eos=True)


def crosses_salts(loop: Loop) -> bool:
    """Returns whether a plug-in's drafts for one `cache_salt` change with what it has seen under another."""
    if not loop.memory.drafter:
        return False
    prompt_ids, sampling = new_text(loop, range(loop.target.architecture.vocab))
    with loop.memory.aside():
        first, second = (probe(loop, prompt_ids, replace(sampling, cache_salt=salt)) for salt in "ab")
    return len(first) - len(second) >= GAIN * PROBE_TOKENS


def settings_of(drafter: Drafter) -> set[tuple[str, object]]:
    return {(name, value) for name, value in vars(drafter).items() if isinstance(value, int | float | str)}


@contextmanager
def unseen(loop: Loop, jobs: Sequence[Job]) -> Iterator[bool]:
    """Holds a benchmark of these jobs, after which the drafter is as it was. Lookup knows no earlier reply in it.

    Yields whether the drafter may learn, which shows in other drafts when it gets a text again.
    """
    with loop.sources.forgetful(), plugin_unseen(loop, jobs) as learns:
        yield learns


@contextmanager
def plugin_unseen(loop: Loop, jobs: Sequence[Job]) -> Iterator[bool]:
    if not (drafter := (memory := loop.memory).drafter):
        yield False
        return
    text, settings = new_text(loop, jobs[0].prompt_ids), settings_of(drafter)
    with memory.aside():
        first, second = probe(loop, *text), probe(loop, *text)
        settings &= settings_of(drafter)
    with memory.aside():
        forgotten = probe(loop, *text)
    if len(first) - len(forgotten) >= GAIN * PROBE_TOKENS:
        place = "although `forget` was called" if memory.hooked else "in a file or a compiled library, say"
        raise mistake_of(
            drafter,
            f"remembers its answers, {place}, so a benchmark would show it what it has to guess. "
            "Define `learnt` and `forget` so that they cover all that it keeps.",
        )
    with memory.aside():
        if first != second and any(memory.has_answered(job.prompt_ids) for job in jobs):
            if not memory.unused:
                raise mistake_of(drafter, "learns, and has answered one of these prompts. Load a new one to time them.")
            log.info("The drafter has answered some of these prompts, so it is timed as it was before any request.")
            memory.unused()
            vars(drafter).update(settings)  # which the user may have changed since
        yield first != second
