"""The steps that every task takes with its settings."""

import hashlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, cast

from spec import results, teamwork
from spec.config import Settings
from spec.engine import Engine
from spec.journal import Journal, first_change
from spec.load import load_models
from spec.loop import DEFAULT_BATCH
from spec.plan import Usage
from spec.prompt_files import BUNDLED, read_prompts
from spec.prompts import Job, Prompt, answer_of, every_turn, first_turns
from target.devices import cpu_name, find_devices, name_of
from target.errors import printable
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


def load_engine(settings: Settings, **options: Any) -> Engine:
    paired = settings.task in ("bench", "sweep", "peer", "replay", "ablate", "traffic")
    usage = Usage(
        settings.context,
        options.get("batch_size", DEFAULT_BATCH),
        settings.prefill_chunk,
        paired,
        options.get("cache_tokens"),
    )
    chosen = settings.target, settings.drafter, settings.policy.build()
    machine = settings.machine(teamwork.team)
    if machine.team and settings.task == "train":  # each rank trains on a whole target of its own
        device = find_devices(settings.device, settings.kernels, machine.team.local_rank)[0]
        machine = replace(machine, team=None, device=str(device))
    models = load_models(*chosen, machine, usage, settings.download, settings.cache.dtype, settings.sweep.most_k)
    for ops in cast(list[Kernels], models.target.relay.back_ends):
        ops.claims = usage.cache_tokens is not None  # so that a server's memory stays flat
    return Engine(*models, context=settings.context, prefill_chunk=settings.prefill_chunk, **options)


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
    """The first setting that is not as in that run. A seed that was not given becomes that run's."""
    earlier = read_json(out / results.SETTINGS).get("settings", {})
    if not settings.seeded:
        settings.seed = earlier.get("seed")
    return first_change(earlier, asdict(settings))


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
    start = Start(load_engine(settings, **options), prompts, [], out, Journal(out))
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
        except (KeyboardInterrupt, OSError):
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
