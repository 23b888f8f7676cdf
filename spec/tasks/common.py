"""The steps that every task takes with its settings."""

import hashlib
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, cast

import torch

from spec import results, teamwork
from spec.config import Settings
from spec.context import context_for
from spec.engine import Engine
from spec.journal import Journal, first_change
from spec.load import load_models
from spec.loop import DEFAULT_BATCH
from spec.plan import Usage
from spec.precompile import precompile
from spec.prompt_files import BUNDLED, read_prompts
from spec.prompts import Job, Prompt, answer_of, every_turn, first_turns
from spec.sources import Sources, open_sources, preset_of
from target.devices import cpu_name, find_devices, name_of
from target.errors import DeviceLost, printable
from target.files import locked, read_json
from target.kernels.reference import Kernels
from target.load import fingerprint

log = logging.getLogger(__name__)


def say(text: str, end: str = "\n") -> None:
    """Prints without the control characters by which a model's text could steer a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def out_folder(settings: Settings) -> Path:
    settings.out = settings.out or results.default_out(settings.task)
    return Path(settings.out).expanduser()


def given_prompts(settings: Settings) -> list[Prompt]:
    if settings.prompts is not None:
        return read_prompts(Path(settings.prompts).expanduser())
    return [Prompt(content) for content in (settings.prompt, settings.prompt_ids) if content is not None]


def sources_of(settings: Settings) -> Sources:
    chosen = settings.target, settings.drafter, settings.policy.build()
    return open_sources(*chosen, settings.download, settings.cache.dtype, settings.sweep.most_k)


def load_engine(settings: Settings, prompts: Sequence[Prompt] = (), **options: Any) -> Engine:
    """`prompts` are all that it will be given, where those are known."""
    sources, context = sources_of(settings), settings.context
    if settings.task in ("bench", "sweep") and prompts and settings.device != "cpu" and torch.cuda.is_available():
        context = context or context_for(prompts, sources.tokenizer, settings.thinking, settings.max_new_tokens or 0)
    paired = settings.task in ("bench", "sweep", "peer", "replay", "ablate", "traffic")
    usage = Usage(
        context, options.get("batch_size", DEFAULT_BATCH), settings.prefill_chunk, paired, options.get("cache_tokens")
    )
    machine = settings.machine(teamwork.team)
    if machine.team and settings.task == "train":  # each rank trains on a whole target of its own
        device = find_devices(settings.device, settings.kernels, machine.team.local_rank)[0]
        machine = replace(machine, team=None, device=str(device))
    models = load_models(settings.target, sources, machine, usage, settings.download)
    for ops in cast(list[Kernels], models.target.relay.back_ends):
        ops.claims = usage.cache_tokens is not None  # so that a server's memory stays flat
    precompile(engine := Engine(*models, context=context, prefill_chunk=settings.prefill_chunk, **options))
    return engine


@dataclass
class Start:
    engine: Engine
    prompts: list[Prompt]
    firsts: list[Job]  # their first turns
    out: Path
    journal: Journal

    def jobs(self, thinking: bool | None) -> list[Job]:
        numbers = count()

        def answer(job: Job) -> str:
            return str(self.journal.once(f"answer {next(numbers)}", lambda: answer_of(job, self.engine)))

        return every_turn(self.prompts, self.firsts, self.engine, thinking, answer)


def differences(settings: Settings, out: Path) -> str | None:
    """The first setting that is not as in that run. A seed or a chunk that was not given becomes that run's."""
    earlier = read_json(out / results.SETTINGS).get("settings", {})
    if not settings.seeded:
        settings.seed = earlier.get("seed")
    settings.prefill_chunk = settings.prefill_chunk or earlier.get("prefill_chunk")
    return first_change(earlier, asdict(settings))


def as_begun(settings: Settings, out: Path) -> Settings:
    """A run begun before presets could pack their drafters took GLM-5.2's as stored, at its whole block.

    Naming that drafter gives the same today.
    """
    begun = read_json(out / results.SETTINGS)["settings"]["target"]["preset"]
    if "drafter_quant" in begun or settings.drafter.path or settings.drafter.name not in ("dspark", "mix"):
        return settings
    sources = sources_of(settings)
    preset = preset_of(settings.target, sources.checkpoint, sources.architecture)
    if not preset.drafter_quant or settings.drafter._target_:
        return settings
    return replace(settings, drafter=replace(settings.drafter, path=preset.drafter))


def can_resume(settings: Settings, out: Path) -> bool:
    if not (out / results.JOURNAL).exists():
        results.check_unused(out)
        return False
    if changed := differences(settings, out):
        raise results.unfinished(out, changed)
    return True


@contextmanager
def resumable(settings: Settings, bundled: int | None = None, **options: Any) -> Iterator[Start]:
    """Claims `out` only after every check, so that a refused run leaves nothing behind."""
    resuming = can_resume(settings, out := out_folder(settings))
    prompts = given_prompts(settings) or read_prompts(BUNDLED)[:bundled]
    engine = load_engine(as_begun(settings, out) if resuming else settings, prompts, **options)
    start, settings.prefill_chunk = Start(engine, prompts, [], out, Journal(out)), engine.prefill_chunk
    del engine  # a sweep frees it before it loads another
    start.firsts = first_turns(prompts, start.engine, settings.sampling(), settings.thinking)
    if not resuming:
        results.claim(out, asdict(settings))
    with locked(out, wait=False):
        if resuming and not (out / results.JOURNAL).exists():  # another run finished it meanwhile
            raise results.used(out)
        start.journal.begin(facts_of(start, timed=settings.task != "generate"))
        if resuming:
            log.info("Resuming the run in %s", out)
        try:
            yield start
        except (KeyboardInterrupt, OSError, RuntimeError, DeviceLost):
            log.warning("\nWhat had finished is kept. To resume, run the same command with out=%s", out)
            raise
        (out / results.JOURNAL).unlink()


def facts_of(start: Start, timed: bool) -> dict[str, Any]:
    """What may have changed behind the same settings."""
    target, digest = start.engine.target, hashlib.sha256()
    for prompt, job in zip(start.prompts, start.firsts, strict=True):
        digest.update(ascii((job.prompt_ids, job.domain, prompt.later)).encode())
    facts = {"the prompts have": digest.hexdigest(), "the target has": fingerprint(target.checkpoint)}
    facts["the drafter has"] = repr(about(start.engine)["drafter"])
    if timed:
        kernels = target.kernels
        facts["the machine has"] = repr([cpu_name(), kernels.name, kernels.threads, name_of(kernels.device)])
    return facts


def about(engine: Engine) -> dict[str, Any]:
    """What ran, for summary.json."""
    target, drafter = engine.target, engine.drafter
    return {
        "target": {
            "label": target.label,
            "model_type": target.checkpoint.config.get("model_type", str),
            "standin": target.standin,
            "caveats": target.caveats(),
            "cache": target.kernels.cache,
            "repack": target.weights.repack,
            "quant": target.quant,
            "kernels": target.kernels.name,
            "tuned_kernels": target.kernels.tuned,
            "threads": target.kernels.threads,
            "devices": sorted({name_of(ops.device) for ops in target.relay.back_ends}),
            "ranks": teamwork.team.size if teamwork.team else 1,
        },
        "drafter": {"name": drafter.name, "block": drafter.block, "taps": list(drafter.taps)} if drafter else None,
        "k": engine.k,
    }
