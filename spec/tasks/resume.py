"""Starts a task in a new folder, or resumes it in the folder that it left unfinished."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from drafter.registry import DSPARK_KINDS
from drafter.settings import DrafterSettings
from drafter.train.recipe import inherit
from spec.api import Engine
from spec.cli.settings import Settings
from spec.cli.unused import UNCONSTRAINED
from spec.loading.resolve import match_for, resolve
from spec.prompts.files import BUNDLED, read_prompts
from spec.prompts.records import Job, Prompt, answer_of, every_turn, fitting
from spec.results import folder as results
from spec.results.format import JOURNAL, SETTINGS, SUMMARY
from spec.results.journal import FREE, Journal, first_change
from spec.tasks.common import about, about_drafter, given_prompts, load_engine, out_folder, resolve_settings, with_tools
from spec.tasks.inputs import Facts, inputs_of, quiet, sampling_digest
from target.base.errors import DeviceLost, UserError
from target.base.files import PARTIAL, locked, read_json, remove
from target.kernels.source import source_digest
from target.machine.devices import name_of
from target.machine.names import cpu_name
from target.models.load import fingerprint
from target.parallel.group import ProcessGroup, SingleProcess
from target.state.pools import USUAL_CACHE
from target.step.sampling import ExactSeed

log = logging.getLogger(__name__)

T = TypeVar("T")

# Training times nothing, so it may go on elsewhere. Its seed is train.seed.
FREE_IN_TRAINING = *FREE, *"seed device kernels threads split offload.experts offload.layers prefill_chunk".split()
FREE_IN_TRAINING += "train.device", "train.precision", "offload.cache_gib"


@dataclass
class Start:
    """What a task has once its models are loaded and its folder is claimed."""

    engine: Engine
    prompts: list[Prompt]
    firsts: list[Job]  # each prompt's first turn
    out: Path
    journal: Journal
    skipped: int = 0  # prompts that do not fit the context

    def about(self, settings: Settings) -> dict[str, Any]:
        return about(self.engine, settings) | {"skipped_prompts": self.skipped}

    def jobs(self, thinking: bool | None) -> list[Job]:
        numbers = count()

        def answer(job: Job) -> str:
            return str(self.journal.once(f"answer {next(numbers)}", lambda: answer_of(job, self.engine)))

        with self.engine.memory.aside(self.engine.policy):
            return every_turn(self.prompts, self.firsts, self.engine, thinking, answer)


def changed_setting(settings: Settings, out: Path) -> str | None:
    """Returns the first setting that differs from the run in `out`. An unset seed or prefill chunk takes that run's."""
    earlier = read_json(out / SETTINGS).get("settings", {})
    if earlier.get("server", {}).get("cache_tokens") == USUAL_CACHE:  # which earlier releases stored as the default
        settings.server.cache_tokens = settings.server.cache_tokens or USUAL_CACHE
    if settings.kind.trains:
        inherit(settings.train, earlier.get("train", {}))
        return first_change(earlier, asdict(settings), FREE_IN_TRAINING)
    if not settings.seeded:
        settings.seed = None if (seed := earlier.get("seed")) is None else ExactSeed(seed)
    settings.prefill_chunk = settings.prefill_chunk or earlier.get("prefill_chunk")
    return first_change(earlier, asdict(settings))


def differences(settings: Settings, out: Path) -> str | None:
    """Returns the first setting that differs from a multirun's finished job, and refuses one of other inputs."""
    if (setting := changed_setting(settings, out)) or not (earlier := read_json(out / SETTINGS).get("inputs")):
        return setting
    with quiet(logging.WARNING):
        found = resolve(settings.target, None, settings.download)
        now = inputs_of(settings, found.checkpoint, found.tokenizer, given_prompts(settings))
    if changed := first_change(earlier, now):
        raise UserError(f"out={out} holds a finished job, but {changed} changed since. Choose a new folder.")
    return None


def as_begun(settings: Settings, out: Path) -> Settings:
    """Returns settings that load the models as the unfinished run in `out` did.

    A run begun before presets could pack their drafters took GLM-5.2's as stored, at its whole block. Naming that
    drafter's path gives the same.
    """
    begun = read_json(out / SETTINGS)["settings"]["target"]["preset"]
    if "revision" not in begun:  # it followed the hub's main branch
        preset = replace(settings.target.preset, revision=None, drafter_revision=None)
        settings = replace(settings, target=replace(settings.target, preset=preset))
    if "drafter_quant" in begun or settings.drafter.path or settings.drafter.name not in DSPARK_KINDS:
        return settings
    preset = match_for(settings.target, resolve_settings(settings).checkpoint).preset
    if not preset.drafter_quant or settings.drafter._target_:
        return settings
    return replace(settings, drafter=replace(settings.drafter, path=preset.drafter))


def is_unfinished(settings: Settings, out: Path) -> bool:
    """A run has no journal before its first step, nor had training in the releases that kept only its state."""
    names = results.contents(out)
    unjournaled = names == {SETTINGS} or (settings.kind.trains and SUMMARY not in names)
    return SETTINGS in names and (JOURNAL in names or unjournaled)


def can_resume(settings: Settings, out: Path) -> bool:
    if not is_unfinished(settings, out):
        results.check_unused(out)
        return False
    if changed := changed_setting(settings, out):
        raise results.unfinished(out, changed)
    return True


@contextmanager
def journaled(settings: Settings, resuming: bool, facts: Facts, inputs: Facts | None = None) -> Iterator[Journal]:
    """Claims and locks `out`, and keeps a journal there until the task ends. `inputs` stay in settings.json."""
    out = out_folder(settings)
    journal, existed = Journal(out), out.exists()
    if not resuming:
        results.claim(out, asdict(settings), inputs)
    with locked(out, wait=False):
        if not is_unfinished(settings, out):  # another run finished it meanwhile
            raise results.used(out)
        for partial in out.glob(f"*/{PARTIAL}"):
            remove(partial)
        begun = results.contents(out) != {SETTINGS}
        if begun and inputs and "inputs" not in read_json(out / SETTINGS):
            log.warning("An earlier release began this run, and noted too little to show every change to its inputs.")
        try:
            journal.begin(facts | (inputs or {}))
            if resuming:
                log.info("Resuming the run in %s", out)
            yield journal
        except (KeyboardInterrupt, OSError, RuntimeError, DeviceLost):
            log.warning("\nWhat had finished is kept. To resume, run the same command with out=%s", out)
            raise
        except UserError:
            if not resuming:
                give_up(out, keep_folder=existed)
            raise
        (out / JOURNAL).unlink()


def give_up(out: Path, keep_folder: bool) -> None:
    """Clears a new run that was refused before it had any result, so that the corrected command can have its folder."""
    files = {file.name for file in out.rglob("*") if not file.is_dir()}
    if files == {SETTINGS, JOURNAL} and (out / JOURNAL).read_bytes().count(b"\n") == 1:
        for path in [*out.iterdir()] if keep_folder else [out]:
            remove(path)


@contextmanager
def resumable(
    settings: Settings,
    group: ProcessGroup | None,
    bundled: int | None = None,
    *,
    drafts: bool = True,
    facts: Facts | None = None,
    room: int = 1,
    **options: Any,
) -> Iterator[Start]:
    """Loads a task's engine, and then claims `out`, so that a refused run leaves nothing behind.

    With no prompts given, it takes `bundled` of ours. Without `drafts` it loads the target alone. `facts` are the
    task's own inputs. A prompt that leaves no `room` for new tokens is skipped. In a data-parallel task every rank
    calls this, and the first holds the folder.
    """
    ranks, out = group if group and settings.kind.data_parallel else SingleProcess(), out_folder(settings)

    def on_every_rank(work: Callable[[], T]) -> T:
        return ranks.attempt(work) if ranks.size > 1 else work()  # `attempt` keeps only an error's message

    def load() -> tuple[Start, bool, Facts]:
        resuming, given = can_resume(settings, out), given_prompts(settings)
        prompts = [with_tools(prompt, settings) for prompt in given or read_prompts(BUNDLED)[:bundled]]
        loaded = settings if drafts else replace(settings, drafter=DrafterSettings("none"))
        engine = load_engine(as_begun(loaded, out) if resuming else loaded, group, prompts, **options)
        settings.prefill_chunk = engine.prefill_chunk
        kept, firsts = fitting(prompts, engine, settings.sampling(), settings.thinking, room)
        check_constraints(settings, kept, firsts)
        start = Start(engine, kept, firsts, out, Journal(), len(prompts) - len(kept))
        return start, resuming, inputs_to(engine, settings, given)

    start, resuming, inputs = on_every_rank(load)
    ranks.agree({key.rpartition(" ")[0]: digest for key, digest in inputs.items()}, "Give all the same.")
    every = facts_of(start, settings.kind.timed and drafts, settings.kind.trains) | (facts or {})
    with ExitStack() as stack:

        def hold() -> None:
            if not ranks.rank:
                start.journal = stack.enter_context(journaled(settings, resuming, every, inputs))

        on_every_rank(hold)
        ranks.agree({f"whether they see {out}": (out / SETTINGS).exists()}, "Put `out` on a shared disk.")
        yield start


def check_constraints(settings: Settings, prompts: Sequence[Prompt], firsts: Sequence[Job]) -> None:
    """A file's records may ask for constrained calls, which only some tasks can make."""
    for prompt, job in zip(prompts, firsts, strict=True):
        if job.sampling.constrained and not settings.constrains:
            raise UserError(
                f"{prompt.origin} has a json_schema, regex, strict tool or required call, but {UNCONSTRAINED}."
            )


def inputs_to(engine: Engine, settings: Settings, prompts: Sequence[Prompt] = ()) -> Facts:
    return inputs_of(settings, engine.target.checkpoint, engine.tokenizer, prompts)


def facts_of(start: Start, timed: bool, trains: bool = False) -> Facts:
    """Returns what else a resumed run must share with its first attempt, and only a loaded engine shows.

    Version 1 journals hold those on the prompts, the target, the drafter and the machine, so they keep their form.
    """
    target, digest = start.engine.target, hashlib.sha256()
    for prompt, job in zip(start.prompts, start.firsts, strict=True):
        digest.update(ascii((job.prompt_ids, job.domain, prompt.later)).encode())
    facts = {"the prompts have": digest.hexdigest(), "the target has": fingerprint(target.checkpoint)}
    facts["the drafter has"] = repr(about_drafter(start.engine.drafter))
    facts["the prompts' sampling has"] = sampling_digest(job.sampling for job in start.firsts)
    if not trains:
        facts["the weights' layout has"] = repr([target.weights.repack, target.kernels.cache])
    if timed:
        kernels, devices = target.kernels, [name_of(ops.device) for ops in target.piecewise.back_ends]
        facts["the machine has"] = repr([cpu_name(), kernels.name, kernels.threads, name_of(kernels.device)])
        facts["the kernels have"] = source_digest()
        layers = [len(stage.layers) for stage in target.stages]
        facts["the weights' placement has"] = repr([devices, layers, target.link.ranks, target.weights.repack])
    return facts
