"""Starts a task in a new folder, or resumes it in the folder that it left unfinished."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from drafter.registry import DSPARK_KINDS
from spec.api import Engine
from spec.cli.settings import Settings
from spec.loading.resolve import preset_of
from spec.prompts.files import BUNDLED, read_prompts
from spec.prompts.records import Job, Prompt, answer_of, every_turn, first_turns
from spec.results import folder as results
from spec.results.format import JOURNAL, SETTINGS
from spec.results.journal import Journal, first_change
from spec.tasks.common import about_drafter, given_prompts, load_engine, out_folder, resolve_settings
from target.devices import cpu_name, name_of
from target.errors import DeviceLost
from target.files import locked, read_json
from target.load import fingerprint
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)


@dataclass
class Start:
    """What a task has once its models are loaded and its folder is claimed."""

    engine: Engine
    prompts: list[Prompt]
    firsts: list[Job]  # each prompt's first turn
    out: Path
    journal: Journal

    def jobs(self, thinking: bool | None) -> list[Job]:
        numbers = count()

        def answer(job: Job) -> str:
            return str(self.journal.once(f"answer {next(numbers)}", lambda: answer_of(job, self.engine)))

        return every_turn(self.prompts, self.firsts, self.engine, thinking, answer)


def differences(settings: Settings, out: Path) -> str | None:
    """Returns the first setting that differs from the run in `out`. An unset seed or prefill chunk takes that run's."""
    earlier = read_json(out / SETTINGS).get("settings", {})
    if not settings.seeded:
        settings.seed = earlier.get("seed")
    settings.prefill_chunk = settings.prefill_chunk or earlier.get("prefill_chunk")
    return first_change(earlier, asdict(settings))


def as_begun(settings: Settings, out: Path) -> Settings:
    """Returns settings that load the drafter as the unfinished run in `out` did.

    A run begun before presets could pack their drafters took GLM-5.2's as stored, at its whole block. Naming that
    drafter's path gives the same.
    """
    begun = read_json(out / SETTINGS)["settings"]["target"]["preset"]
    if "drafter_quant" in begun or settings.drafter.path or settings.drafter.name not in DSPARK_KINDS:
        return settings
    resolved = resolve_settings(settings)
    preset = preset_of(settings.target, resolved.checkpoint, resolved.architecture)
    if not preset.drafter_quant or settings.drafter._target_:
        return settings
    return replace(settings, drafter=replace(settings.drafter, path=preset.drafter))


def can_resume(settings: Settings, out: Path) -> bool:
    if not (out / JOURNAL).exists():
        results.check_unused(out)
        return False
    if changed := differences(settings, out):
        raise results.unfinished(out, changed)
    return True


@contextmanager
def resumable(
    settings: Settings, group: ProcessGroup | None, bundled: int | None = None, **options: Any
) -> Iterator[Start]:
    """Claims `out` only after every check, so that a refused run leaves nothing behind."""
    resuming = can_resume(settings, out := out_folder(settings))
    prompts = given_prompts(settings) or read_prompts(BUNDLED)[:bundled]
    engine = load_engine(as_begun(settings, out) if resuming else settings, group, prompts, **options)
    start, settings.prefill_chunk = Start(engine, prompts, [], out, Journal(out)), engine.prefill_chunk
    del engine  # a sweep frees it before it loads another
    start.firsts = first_turns(prompts, start.engine, settings.sampling(), settings.thinking)
    if not resuming:
        results.claim(out, asdict(settings))
    with locked(out, wait=False):
        if resuming and not (out / JOURNAL).exists():  # another run finished it meanwhile
            raise results.used(out)
        start.journal.begin(facts_of(start, timed=settings.kind.timed))
        if resuming:
            log.info("Resuming the run in %s", out)
        try:
            yield start
        except (KeyboardInterrupt, OSError, RuntimeError, DeviceLost):
            log.warning("\nWhat had finished is kept. To resume, run the same command with out=%s", out)
            raise
        (out / JOURNAL).unlink()


def facts_of(start: Start, timed: bool) -> dict[str, Any]:
    """Returns what a resumed run must share with its first attempt, and could change under the same settings."""
    target, digest = start.engine.target, hashlib.sha256()
    for prompt, job in zip(start.prompts, start.firsts, strict=True):
        digest.update(ascii((job.prompt_ids, job.domain, prompt.later)).encode())
    facts = {"the prompts have": digest.hexdigest(), "the target has": fingerprint(target.checkpoint)}
    facts["the drafter has"] = repr(about_drafter(start.engine.drafter))
    if timed:
        kernels = target.kernels
        facts["the machine has"] = repr([cpu_name(), kernels.name, kernels.threads, name_of(kernels.device)])
    return facts
