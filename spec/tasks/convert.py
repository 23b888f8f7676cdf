"""task=convert: a GLM's safetensors, or a drafter, as one GGUF file, or a drafter as a speculators folder."""

import logging
from collections import Counter
from pathlib import Path

import torch

from drafter.contents import read_contents
from drafter.dspark.export import FILE_TYPES, export_gguf
from drafter.dspark.load import DSparkSpec
from drafter.folder import obstacles, with_head_rows, write_folder
from drafter.trained import TrainedSpec
from spec.cli.settings import Settings
from spec.loading.resolve import ResolvedOptions, open_target, resolve
from spec.tasks.common import say, source_of
from target.base.errors import UserError, check_choice
from target.models.load import conversion_of, label_of
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)

FOLDER = "speculators"  # the value of convert.drafter that writes no GGUF file
MOST_THREADS = 32  # by default, as each holds a piece of a tensor in floats


def run(settings: Settings, group: ProcessGroup | None) -> None:
    threads = settings.threads or min(torch.get_num_threads(), MOST_THREADS)
    if settings.convert.drafter is None:
        convert_target(settings, threads)
    else:
        convert_drafter(settings, settings.convert.drafter, threads)


def file_for(settings: Settings, name: str, kind: str) -> Path:
    out = Path(settings.out or "runs").expanduser()
    return out if out.suffix.lower() == ".gguf" else out / f"{name}-{kind.upper()}.gguf"


def convert_drafter(settings: Settings, kind: str, threads: int) -> None:
    check_choice("convert.drafter", kind, [*FILE_TYPES, FOLDER])
    resolved = resolve(settings.target, settings.drafter, settings.download).fetched()
    if kind == FOLDER and isinstance(resolved.drafter, TrainedSpec):
        return convert_to_folder(settings, resolved, resolved.drafter)
    if not isinstance(resolved.drafter, DSparkSpec):
        raise UserError("convert.drafter writes a DSpark or DFlash drafter. Use drafter=dspark.")
    path = file_for(settings, "drafter", kind)
    export_gguf(resolved.drafter, resolved.tokenizer, kind, path, threads)
    say(f"Wrote {path}. Run it with drafter.path={path}, or as llama.cpp's draft model.")


def convert_to_folder(settings: Settings, resolved: ResolvedOptions, drafter: TrainedSpec) -> None:
    folder, checkpoint = Path(settings.out or "runs/drafter-speculators").expanduser(), resolved.checkpoint
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists, and results are never overwritten. Choose another `out`.")
    contents = with_head_rows(read_contents(drafter), checkpoint, resolved.architecture)
    for sentence in obstacles(contents.config, resolved.architecture).values():
        log.warning("%s This engine can.", sentence)
    write_folder(folder, contents, checkpoint, resolved.architecture, source_of(settings, checkpoint), {})
    say(f"Wrote {folder}. Run it with drafter.path={folder}")


def convert_target(settings: Settings, threads: int) -> None:
    target, experts = settings.target, settings.convert.experts
    if target.quant is not None:
        raise UserError("target.quant packs a model on loading. For task=convert, set convert.experts instead.")
    if target.preset.source == "standin":
        raise UserError("task=convert needs a model. Set target.path to a folder with a GLM's safetensors.")
    source = open_target(target, settings.download)
    name = target.preset.label if target.path is None else label_of(target.path, source)
    conversion = conversion_of(source, name, experts)
    path = file_for(settings, name, experts)

    sizes: Counter[str] = Counter()
    for entry in conversion.entries:
        sizes[entry.kind] += entry.size
    log.info("Writing %s: %s.", path, ", ".join(f"{size / 1e9:.3g} GB of {kind}" for kind, size in sizes.most_common()))
    if any("_exps" in entry.name and entry.kind != experts for entry in conversion.entries):
        log.warning("Some experts' rows do not fill whole %s blocks, so they get a wider type.", experts)
    conversion.write(path, threads)
    say(f"Wrote {path}. Run it with target.path={path}")
