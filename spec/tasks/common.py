"""The steps that every task takes with its settings."""

import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from spec import results, teamwork
from spec.config import Settings
from spec.engine import Engine
from spec.load import load_models
from spec.loop import DEFAULT_BATCH
from spec.plan import Usage
from spec.prompts import BUNDLED, Job, Prompt, prepare, read_prompts
from target.devices import find_devices, name_of

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, end: str = "\n") -> None:
    """Prints without the control characters by which a model's text could steer a terminal."""
    print(CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text, end=end, flush=True)


def out_folder(settings: Settings) -> Path:
    settings.out = settings.out or results.default_out(settings.task)
    return Path(settings.out).expanduser()


def given_prompts(settings: Settings) -> list[Prompt]:
    if settings.prompts is not None:
        return read_prompts(Path(settings.prompts).expanduser())
    return [Prompt(content) for content in (settings.prompt, settings.prompt_ids) if content is not None]


def load_engine(settings: Settings, **options: Any) -> Engine:
    paired = settings.task in ("bench", "sweep", "peer", "replay", "ablate")
    usage = Usage(settings.context, options.get("batch_size", DEFAULT_BATCH), settings.prefill_chunk, paired)
    chosen = settings.target, settings.drafter, settings.policy.build()
    machine = settings.machine(teamwork.team)
    if machine.team and settings.task == "train":  # each rank trains on a whole target of its own
        device = find_devices(settings.device, settings.kernels, machine.team.local_rank)[0]
        machine = replace(machine, team=None, device=str(device))
    models = load_models(*chosen, machine, usage, settings.download)
    return Engine(*models, context=settings.context, prefill_chunk=settings.prefill_chunk, **options)


def begin(settings: Settings, bundled: int | None = None, **options: Any) -> tuple[Engine, list[Job], Path]:
    """Claims `out` only after every check, so that a refused run leaves nothing behind."""
    out = out_folder(settings)
    results.check_unused(out)
    prompts = given_prompts(settings) or read_prompts(BUNDLED)[:bundled]
    engine = load_engine(settings, **options)
    jobs = prepare(prompts, engine, settings.sampling(), settings.thinking)
    results.claim(out, asdict(settings))
    return engine, jobs, out


def about(engine: Engine) -> dict[str, Any]:
    """What ran, for summary.json."""
    target, drafter = engine.target, engine.drafter
    return {
        "target": {
            "label": target.label,
            "model_type": target.checkpoint.config.get("model_type", str),
            "standin": target.standin,
            "caveats": target.architecture.caveats(),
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
