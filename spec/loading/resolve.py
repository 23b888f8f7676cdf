"""From names and paths to a target and a drafter whose headers have passed every check. No weight is read."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from drafter.base import Drafter
from drafter.registry import KINDS, DrafterSettings, Pairing, read_drafter
from drafter.spec import DrafterSpec
from drafter.target_view import TargetSizes
from spec.loading.options import (
    Preset,
    TargetSettings,
    checked_quant,
    choose_drafter,
    choose_packing,
    presets,
    recognise,
)
from spec.loading.plugins import PluginSpec, own_drafter
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import locate
from target.errors import Unsupported, UserError, check_choice, check_least
from target.files import read_bytes
from target.kernels.matrix import Packing, Repack
from target.load import label_of, open_checkpoint, read_architecture, read_tokenizer
from target.models.adapter import Foreign
from target.models.decoder import Architecture
from target.models.registry import FAMILIES
from target.standin import standin_folder
from target.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedOptions:
    """Everything that the plan and the loader need."""

    settings: TargetSettings
    label: str
    checkpoint: Checkpoint
    architecture: Architecture
    tokenizer: Tokenizer
    packing: Packing
    drafter: DrafterSpec | None = None
    usual_k: int | None = None  # what `Fixed()` means for this pair, if not the whole block

    def repacked(self, repack: Repack) -> "ResolvedOptions":
        return replace(self, packing=self.packing._replace(repack=repack))

    def fetched(self) -> "ResolvedOptions":
        """Downloads a drafter that was planned from its published sizes."""
        return replace(self, drafter=self.drafter.fetch()) if self.drafter and self.drafter.fetch else self


def resolve(
    target: TargetSettings,
    drafter: DrafterSettings | Drafter | None = None,
    download: bool = False,
    cache: str = "auto",
    k: int | None = None,
    most_k: int | None = None,
) -> ResolvedOptions:
    """Checks both models' headers. `k`, or else a sweep's `most_k`, sets the block of a drafter with no trained one."""
    if isinstance(drafter, DrafterSettings) and drafter._target_:
        drafter = own_drafter(drafter)
    if isinstance(drafter, DrafterSettings):
        check_choice("drafter", drafter.name, [*KINDS, "none"])
        checked_quant("drafter.quant", drafter.quant or "none", target)
    check_least("target.latent_eps", target.latent_eps, 0)
    packing, checkpoint = choose_packing(target, cache), open_target(target, download)
    architecture, tokenizer = choose_architecture(target, checkpoint), read_tokenizer(checkpoint)
    if not architecture.native and cache != "auto":
        raise UserError("A target that transformers runs keeps its cache in the model's own type. Drop cache.dtype.")
    tokenizer.parse_special = target.parse_special
    if target.template is not None:
        tokenizer.source = read_template(target.template)
    label = target.preset.label if target.path is None else label_of(target.path, checkpoint)
    label = presets()["glm_standin"].label if "standin" in checkpoint.config else label
    resolved = ResolvedOptions(target, label, checkpoint, architecture, tokenizer, packing)
    if isinstance(drafter, Drafter):
        return replace(resolved, drafter=PluginSpec.of(drafter, architecture))
    if drafter is None or drafter.name == "none":
        return resolved
    choice = choose_drafter(target, drafter, preset_of(target, checkpoint, architecture))
    pairing = Pairing(checkpoint, architecture, tokenizer, packing.quant, k, most_k, download)
    return replace(resolved, drafter=read_drafter(choice, pairing), usual_k=choice.usual_k)


def preset_of(target: TargetSettings, checkpoint: Checkpoint, architecture: Architecture) -> Preset:
    if target.path is None:
        return target.preset
    return recognise(TargetSizes.of(architecture), checkpoint.config.get("model_type", str))


def open_target(settings: TargetSettings, download: bool) -> Checkpoint:
    preset = settings.preset
    if settings.path is not None:
        return open_checkpoint(locate(settings.path, "target.path", download))
    if preset.source == "standin":
        folder = standin_folder()
        try:
            return Checkpoint(folder)
        except UserError as error:
            raise UserError(
                f"{error}\nThis is the stand-in: delete {folder}, and the next run builds it again."
            ) from error
    return open_checkpoint(locate(preset.source, "target.path", download, int(preset.gigabytes * 1e9)))


def choose_architecture(settings: TargetSettings, checkpoint: Checkpoint) -> Architecture:
    """Uses our kernels where the family and its features allow, and otherwise transformers."""
    config = checkpoint.config
    family = FAMILIES.get(config.get("model_type", str, ""))
    foreign = not family and "model_type" in config and "fc.weight" not in checkpoint
    adaptable = checkpoint.path.is_dir() and settings.quant in (None, "none")
    if not (foreign if settings.adapter is None else settings.adapter):
        try:
            return read_architecture(checkpoint, settings.latent_eps, settings.indexer)
        except Unsupported as error:
            if not (adaptable and settings.adapter is None and family and family.falls_back):
                raise
            log.warning("%s It runs in transformers instead.", error)
    if not adaptable:
        raise UserError("A target that transformers runs is a folder of safetensors, and takes no target.quant.")
    return Foreign(checkpoint, exact=settings.dtype == "float32")


def read_template(source: str) -> str:
    """Reads a chat template from a Jinja file, or from another checkpoint."""
    path = Path(source).expanduser()
    if source == "none":
        return ""
    if path.is_file() and path.suffix.lower() != ".gguf":
        return read_bytes(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    found = locate(source, "target.template")
    if template := (Tokenizer(found) if found.is_dir() else read_tokenizer(open_checkpoint(found))).source:
        return template
    raise UserError(f"target.template={source} holds no chat template. Give a Jinja file, or `none`.")
