"""task=convert: a GLM's safetensors as one GGUF file. The same command resumes."""

import logging
from collections import Counter
from pathlib import Path

import torch

from spec.config import Settings
from spec.sources import name_of, open_target
from spec.tasks.common import say
from target.convert import Conversion
from target.errors import UserError

log = logging.getLogger(__name__)

MOST_THREADS = 32  # by default, as each holds a piece of a tensor in floats


def run(settings: Settings) -> None:
    target, experts = settings.target, settings.convert.experts
    if target.quant is not None:
        raise UserError("target.quant packs a model on loading. For task=convert, set convert.experts instead.")
    if target.preset.source == "standin":
        raise UserError("task=convert needs a model. Set target.path to a folder with a GLM's safetensors.")
    source = open_target(target, settings.download)
    name = target.preset.label if target.path is None else name_of(target.path, source)
    conversion = Conversion(source, name, experts)
    out = Path(settings.out or "runs").expanduser()
    path = out if out.suffix.lower() == ".gguf" else out / f"{name}-{experts.upper()}.gguf"

    sizes: Counter[str] = Counter()
    for entry in conversion.entries:
        sizes[entry.kind] += entry.size
    log.info("Writing %s: %s.", path, ", ".join(f"{size / 1e9:.3g} GB of {kind}" for kind, size in sizes.most_common()))
    if any("_exps" in entry.name and entry.kind != experts for entry in conversion.entries):
        log.warning("Some experts' rows do not fill whole %s blocks, so they get a wider type.", experts)
    conversion.write(path, settings.threads or min(torch.get_num_threads(), MOST_THREADS))
    say(f"Wrote {path}. Run it with target.path={path}")
