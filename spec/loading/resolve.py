"""From names and paths to a target and a drafter whose headers have passed every check. No weight is read."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from drafter.adapt.store import adapted_for, any_adapted
from drafter.base import Drafter
from drafter.dspark.formats import FORMAT_KEYS
from drafter.eagle3.formats import is_eagle3
from drafter.registry import (
    DSPARK_KINDS,
    KINDS,
    DrafterChoice,
    Pairing,
    check_ahead,
    is_small_model,
    lends_layers,
    own_kind,
    read_drafter,
)
from drafter.settings import DrafterSettings
from drafter.spec import DrafterSpec
from spec.loading.choices import choose_drafter, choose_packing
from spec.loading.options import TargetSettings, checked_quant, preset_file, presets
from spec.loading.plugins import PluginSpec, own_drafter, with_own_head
from spec.loading.recognition import Match, match_of
from spec.policy.base import Policy
from target.base.errors import Unsupported, UserError, check_choice, check_least
from target.base.files import read_bytes
from target.checkpoint.config import Config
from target.checkpoint.deepseek_v4 import refuse_v4_1
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint, Shapes, check_quantization, refuse_mlx
from target.checkpoint.hub import Check, cached, locate, locate_tokenizer, short_name
from target.checkpoint.hub_ids import hub_id
from target.checkpoint.outline import Outline
from target.kernels.matrix import Packing, Repack
from target.models.adaptable import check_adaptable, check_rewinds, rewind_obstacle
from target.models.adapter import Foreign
from target.models.architecture import Architecture
from target.models.load import label_of, open_checkpoint, open_unfetched, read_architecture, read_tokenizer, shapes_in
from target.models.registry import FAMILIES, family_of
from target.models.standin import standin_folder
from target.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FOLDER_ONLY = "A target that transformers runs is a folder of safetensors, and takes no target.quant."
APART = "The target's release has a drafter in a file of its own, which drafter.path can name.\n"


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
    nodes: int = 0  # the drafts that every request verifies, if they are a tree
    with_lookup: bool = False  # whether lookup drafts beside the drafter under any policy, as in drafter=mix

    def under(self, policy: Policy) -> "ResolvedOptions":
        if policy.needs_trees and self.drafter and self.architecture.tree_obstacle:
            raise UserError(self.architecture.tree_obstacle)
        return replace(self, nodes=max(policy.tree_sizes(1, 0)) if policy.needs_trees and self.drafter else 0)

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
    planned: bool = False,
    or_lookup: bool = False,
) -> ResolvedOptions:
    """Checks both models' headers. `k`, or else a sweep's `most_k`, sets the block of a drafter with no trained one.

    `planned` asks only for a memory plan, which needs no weights. A target that transformers runs cannot have one.
    If no drafter is known, a plan and a drafter that nobody asked for use the target's MTP layer, or else lookup.
    `or_lookup` is for a run that wants only the text. Then drafter=dspark falls back too, and a drafter that nobody
    asked for is left out where the target can take none.
    """
    if isinstance(drafter, DrafterSettings) and drafter._target_:
        drafter = own_drafter(drafter)
    if isinstance(drafter, DrafterSettings):
        check_choice("drafter", drafter.name, [*KINDS, "none"])
        checked_quant("drafter.quant", drafter.quant or "none", target)
    check_least("target.latent_eps", target.latent_eps, 0)
    packing, chosen = choose_packing(target, cache), drafter if isinstance(drafter, DrafterSettings) else None
    template = None if target.template is None else read_template(target.template, download)
    drafts = drafter is not None and not (chosen and chosen.name == "none")

    def gives_way(obstacle: str | None) -> bool:
        """Returns whether there is an obstacle to all drafts, and refuses it if they were asked for."""
        if drafts and not (chosen and chosen.optional and or_lookup):
            check_rewinds(obstacle)
        return bool(obstacle)

    def choose(drafter: DrafterSettings, match: Match, config: Config, has_mtp: bool) -> DrafterChoice:
        return settled(choice_for(target, drafter, match), config, has_mtp, or_lookup or planned)

    def check_config(config: Config, native: bool) -> None:
        """Refuses all that the config shows to be wrong, ahead of a long download or load."""
        if not native:
            check_foreign(target, config, cache, planned)
            if gives_way(rewind_obstacle(config)):
                return
        if chosen and not planned and not (takes_usual(chosen) and any_adapted(config)):
            has_mtp = native and FAMILIES[config.get("model_type", str)].architecture.declares_mtp(config)
            check_ahead(choose(chosen, match_for(target, config), config, has_mtp), config, has_mtp, download)

    def check(config: Config) -> None:
        check_config(config, runs_natively(target, config))

    checkpoint = outline_target(target, check) if planned else open_target(target, download, check)
    if not (architecture := read_native(target, checkpoint)):
        check_config(checkpoint.config, native=False)
        architecture = Foreign(checkpoint, target.dtype == "float32", drafts)
    tokenizer = read_tokenizer(checkpoint)
    tokenizer.parse_special = target.parse_special
    if template is not None:
        tokenizer.source = template
    label = target.preset.label if target.path is None else label_of(short_name(target.path), checkpoint)
    label = presets()["glm_standin"].label if "standin" in checkpoint.config else label
    resolved = ResolvedOptions(target, label, checkpoint, architecture, tokenizer, packing)
    if drafts and gives_way(architecture.rewind_obstacle):
        log.warning("%s runs with drafter=none, as %s.", label, architecture.rewind_obstacle)
        return resolved
    if isinstance(drafter, Drafter):
        return replace(resolved, drafter=PluginSpec.of(drafter, architecture))
    if drafter is None or drafter.name == "none":
        return resolved
    match = match_for(target, checkpoint)
    choice = choose(drafter, match, checkpoint.config, architecture.has_mtp(checkpoint))
    if match.adapted and takes_usual(drafter):
        log.info("Using the drafter that task=adapt made for this target, in %s", choice.path)
    elif takes_usual(drafter) and choice.kind != drafter.name:
        uses = f"{choice.kind} with lookup" if drafter.name == "mix" and choice.kind != "ngram" else choice.kind
        log.warning(
            "No DSpark drafter is known for %s, so this uses drafter=%s. %sTo make one in five minutes, run:\n    %s",
            *(label, uses, choice.doubt, adapt_command(target)),
        )
    elif target.path is not None and takes_usual(drafter) and choice.path:
        log.info("The target has %s's config, so it gets that drafter. A fine-tune needs its own.", match.preset.label)
    pairing = Pairing(checkpoint, architecture, tokenizer, packing.quant, k, most_k, download, planned)
    spec = with_own_head(read_drafter(choice, pairing), drafter.head)
    return replace(resolved, drafter=spec, usual_k=choice.usual_k, with_lookup=drafter.name == "mix")


def settled(choice: DrafterChoice, target: Config, has_mtp: bool, falls_back: bool = False) -> DrafterChoice:
    """Returns the choice with the kind that will really draft. drafter=mix takes any partner for lookup."""
    asked, own = choice.settings, own_kind(target, has_mtp)
    if choice.kind not in DSPARK_KINDS:
        return choice
    if asked.name == "mix" and asked.path is not None and is_small_model(asked.path):
        return choice._replace(kind="model")
    if choice.path is not None or own == "dspark" or not (falls_back or asked.optional or asked.name == "mix"):
        return choice
    doubt = APART if lends_layers(target) and not own else choice.doubt
    return choice._replace(kind=own or "ngram", doubt=doubt)


def adapt_command(target: TargetSettings) -> str:
    return f"python -m spec.run task=adapt {shlex.quote(setting_for(target))}"


def setting_for(target: TargetSettings) -> str:
    if target.path is None:
        return f"target={next((name for name, own in presets().items() if own == target.preset), target.name)}"
    return f"target.path={hub_id(target.path) or target.path}"


def takes_usual(drafter: DrafterSettings) -> bool:
    return drafter.name in DSPARK_KINDS and drafter.path is None and not drafter._target_


def lacks_drafter(choice: DrafterChoice, target: Config) -> bool:
    """Returns whether the settings ask for the target's own DSpark drafter, and none is known."""
    asked = choice.settings
    return takes_usual(asked) and not (choice.kind in DSPARK_KINDS and choice.path) and not lends_layers(target)


def match_for(target: TargetSettings, source: Checkpoint | Config) -> Match:
    """A drafter that task=adapt made for this target comes before any preset's."""
    match = recognised(target, source)
    if isinstance(source, Config) or not (folder := adapted_for(source)):
        return match
    own = {"drafter": str(folder), "drafter_revision": None, "drafter_quant": "q8_0", "without_dspark": None, "k": None}
    return Match(replace(match.preset, **own), adapted=True)  # type: ignore[arg-type]


def recognised(target: TargetSettings, source: Checkpoint | Config) -> Match:
    if target.path is None:
        return Match(target.preset)
    if isinstance(source, Config):
        return match_of(source, target.path)
    metadata = source.metadata if isinstance(source, GgufCheckpoint) else None
    return match_of(source.config, target.path, metadata)


def choice_for(target: TargetSettings, drafter: DrafterSettings, match: Match) -> DrafterChoice:
    return choose_drafter(target, drafter, match.preset)._replace(doubt=match.doubt)


def open_target(settings: TargetSettings, download: bool, check: Check | None = None) -> Checkpoint:
    preset = settings.preset
    if settings.path is not None:
        return open_checkpoint(locate(settings.path, "target.path", download, 0, check))
    if preset.source == "standin":
        folder = standin_folder()
        try:
            return Checkpoint(folder)
        except UserError as error:
            raise UserError(
                f"{error}\nThis is the stand-in: delete {folder}, and the next run builds it again."
            ) from error
    return open_checkpoint(locate(preset.pinned, "target.path", download, int(preset.gigabytes * 1e9), check))


def outline_target(settings: TargetSettings, check: Check) -> Checkpoint:
    """Opens the target for a plan. A preset that has not been downloaded needs no network."""

    def shapes_of(config: Config) -> Shapes:
        check(config)
        return shapes_in(config, settings.latent_eps, settings.indexer)

    preset = settings.preset
    if settings.path is None and preset.source == "standin":
        return open_target(settings, download=False)
    if settings.path is None and preset.sizes and hub_id(preset.source) and not cached(preset.pinned):
        config = Config(preset.config, preset_file(settings.name))
        return Outline(config, shapes_of(config))
    return open_unfetched(preset.pinned if settings.path is None else settings.path, "target.path", shapes_of)


def try_native(settings: TargetSettings, config: Config, read: Callable[[], Architecture]) -> Architecture | str:
    """Returns what `read` gives where the family and its features allow, and otherwise why transformers runs it."""
    family = family_of(config)
    refuse_mlx(config)
    if not settings.adapter:
        refuse_v4_1(config)
    if settings.adapter or (settings.adapter is None and not family and "model_type" in config):
        return ""
    falls_back = True  # for a quantization that we lack, in any family
    try:
        check_quantization(config)
        falls_back = family is not None and family.falls_back
        return read()
    except Unsupported as error:
        if not (falls_back and settings.adapter is None and settings.quant in (None, "none")):
            raise
        return str(error)


def runs_natively(settings: TargetSettings, config: Config) -> bool:
    """Reads a config whose tensors have not been fetched."""

    def read() -> Architecture:
        config.require("model_type", *FAMILIES)
        return FAMILIES[config.get("model_type", str)].architecture.read(config, settings.latent_eps, settings.indexer)

    if any(key in config for key in FORMAT_KEYS) or is_eagle3(config):
        raise config.error("this is a drafter, not a target. Give it as drafter.path.")
    return isinstance(try_native(settings, config, read), Architecture)


def read_native(settings: TargetSettings, checkpoint: Checkpoint) -> Architecture | None:
    """Returns the architecture on our kernels, or None if transformers is to run it."""
    read = partial(read_architecture, checkpoint, settings.latent_eps, settings.indexer)
    if checkpoint.path.is_file() and settings.adapter:
        raise UserError(FOLDER_ONLY)
    if checkpoint.path.is_file() or "fc.weight" in checkpoint:
        return read()
    if isinstance(found := try_native(settings, checkpoint.config, read), Architecture):
        return found
    if found:
        log.warning("%s It runs in transformers instead.", found)
    return None


def check_foreign(settings: TargetSettings, config: Config, cache: str, planned: bool) -> None:
    check_adaptable(config)
    if planned:
        raise config.error(
            f"transformers runs this {config.get('model_type', str)!r} model, so its memory cannot be planned. "
            "task=predict sizes it from this config."
        )
    if settings.quant not in (None, "none"):
        raise UserError(FOLDER_ONLY)
    if cache != "auto":
        raise UserError("A target that transformers runs keeps its cache in the model's own type. Drop cache.dtype.")


def read_template(source: str, download: bool = False) -> str:
    """Reads a chat template from a Jinja file, or from another checkpoint."""
    path = Path(source).expanduser()
    if source == "none":
        return ""
    if path.is_file() and path.suffix.lower() != ".gguf":
        return read_bytes(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    found = locate_tokenizer(source, "target.template", download)
    if template := (Tokenizer(found) if found.is_dir() else read_tokenizer(open_checkpoint(found))).source:
        return template
    raise UserError(f"target.template={source} holds no chat template. Give a Jinja file, or `none`.")
