"""From names and paths to a target and a drafter whose headers have passed every check. No weight is read."""

import logging
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from drafter.base import Drafter
from drafter.dspark.corrections import Corrections
from drafter.dspark.load import SHIPPED, DSparkBlueprint
from drafter.dspark.published import PUBLISHED
from drafter.mtp import MtpBlueprint, has_mtp
from drafter.ngram import NgramBlueprint
from drafter.small_model import SmallModelBlueprint
from spec.plugins import OwnBlueprint, instantiate
from spec.policy import Fixed
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import cached, locate
from target.errors import Unsupported, UserError, check_choice, check_least
from target.files import read_bytes
from target.kernels.matrix import CACHE_BYTES, QUANTS, Packing, Repack
from target.load import NATIVE, open_checkpoint, read_architecture, read_tokenizer
from target.models.adapter import Foreign
from target.models.decoder import Architecture
from target.models.glm import LATENT_EPS
from target.placement import Hardware
from target.standin import standin_folder
from target.tokenizer import Tokenizer

log = logging.getLogger(__name__)

ADAPTED = "qwen2", "qwen3_moe", "granitemoe"  # with a feature that the engine lacks, these still run in transformers


@dataclass
class Preset:
    """What conf/target says about a model."""

    label: str = ""
    source: str = ""  # a hub id or folder, or `standin`
    gigabytes: float = 0
    model_type: str = ""
    shape: list[int] = field(default_factory=list)  # hidden size, layers and vocabulary, to recognise its files by
    quant: str = "none"
    drafter: str | None = None  # a hub id or folder, or `shipped`
    drafter_quant: str | None = None  # of that drafter, if not as the target's
    small_model: str | None = None  # a hub id or folder for drafter=model
    without_dspark: str | None = None  # what drafts when `drafter` names none: `model` or `ngram`
    k: int | None = None  # a good K with that drafter
    sizes: dict[str, int] = field(default_factory=dict)  # from its config.json, for a forecast with no download


@dataclass
class TargetSettings:
    name: str = ""
    preset: Preset = field(default_factory=Preset)
    path: str | None = None
    dtype: str = "auto"
    quant: str | None = None
    latent_eps: float = LATENT_EPS
    indexer: bool = True
    repack: bool | None = None
    adapter: bool | None = None
    template: str | None = None


@dataclass
class DrafterSettings(Corrections):
    name: str = "dspark"
    path: str | None = None
    quant: str | None = None
    borrow: bool = False
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


Blueprint = DSparkBlueprint | MtpBlueprint | NgramBlueprint | SmallModelBlueprint | OwnBlueprint


@dataclass(frozen=True)
class Sources:
    label: str
    checkpoint: Checkpoint
    architecture: Architecture
    tokenizer: Tokenizer
    packing: Packing
    policy: Fixed
    drafter: Blueprint | None = None
    absent: str | None = None  # the hub id of a drafter that is planned for, and has yet to be fetched
    corrections: Corrections | None = None  # of its config
    mixed: bool = False  # whether lookup goes before the drafter

    def repacked(self, repack: Repack) -> "Sources":
        return replace(self, packing=self.packing._replace(repack=repack))


def conf_folder() -> Path:
    return Path(str(resources.files("conf")))


def presets() -> dict[str, Preset]:
    files = sorted((conf_folder() / "target").glob("*.yaml"))
    return {file.stem: Preset(**OmegaConf.load(file).preset) for file in files}


def hardware_named(name: str, count: int = 1) -> Hardware:
    values: Any = OmegaConf.load(conf_folder() / "hardware" / f"{name}.yaml")
    return Hardware(**values, count=count)


def recognise(checkpoint: Checkpoint, architecture: Architecture) -> Preset:
    """The preset whose shape these files have, for its usual drafter."""
    found = checkpoint.config.get("model_type", str), [architecture.hidden, architecture.depth, architecture.vocab]
    return next((preset for preset in presets().values() if (preset.model_type, list(preset.shape)) == found), Preset())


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


def choose_quants(target: TargetSettings, drafter: DrafterSettings) -> tuple[str, str]:
    check_choice("target.dtype", target.dtype, ["auto", "float32"])
    exact = target.dtype == "float32"
    usual = "none" if exact or target.path is not None else target.preset.quant
    quants = target.quant or usual, drafter.quant or (usual if drafter.path is None else "none")
    for setting, quant in zip(("target.quant", "drafter.quant"), quants, strict=True):
        check_choice(setting, quant, [*QUANTS, "none"])
        if exact and quant != "none":
            raise UserError(f"{setting}={quant} rounds, and target.dtype=float32 asks for no rounding. Drop one.")
    return quants


def choose_cache(target: TargetSettings, cache: str) -> str:
    check_choice("cache.dtype", cache, list(CACHE_BYTES))
    if target.dtype != "float32":
        return cache
    if cache not in ("auto", "f32"):
        raise UserError(f"cache.dtype={cache} rounds, and target.dtype=float32 asks for no rounding. Drop one.")
    return "f32"


def choose_architecture(settings: TargetSettings, checkpoint: Checkpoint) -> Architecture:
    foreign = checkpoint.config.get("model_type", str, NATIVE[0]) not in NATIVE and "fc.weight" not in checkpoint
    adaptable = checkpoint.path.is_dir() and settings.quant in (None, "none")
    if not (foreign if settings.adapter is None else settings.adapter):
        try:
            return read_architecture(checkpoint, settings.latent_eps, settings.indexer)
        except Unsupported as error:
            if not adaptable or settings.adapter is not None or checkpoint.config.values["model_type"] not in ADAPTED:
                raise
            log.warning("%s It runs in transformers instead.", error)
    if not adaptable:
        raise UserError("A target that transformers runs is a folder of safetensors, and takes no target.quant.")
    return Foreign(checkpoint, exact=settings.dtype == "float32")


def read_template(source: str) -> str:
    """From a file, or from another checkpoint."""
    path = Path(source).expanduser()
    if source == "none":
        return ""
    if path.is_file() and path.suffix.lower() != ".gguf":
        return read_bytes(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    found = locate(source, "target.template")
    if template := (Tokenizer(found) if found.is_dir() else read_tokenizer(open_checkpoint(found))).source:
        return template
    raise UserError(f"target.template={source} holds no chat template. Give a Jinja file, or `none`.")


def open_sources(
    target: TargetSettings,
    drafter: DrafterSettings,
    policy: Fixed,
    download: bool,
    cache: str = "auto",
    chain: int | None = None,
) -> Sources:
    """A published drafter that is not here yet is left `absent`, so that the plan comes before its download.

    `chain` is the block of MTP or a small model, where the policy has no K.
    """
    if not drafter._target_:
        check_choice("drafter", drafter.name, ["dspark", "mtp", "ngram", "mix", "model", "none"])
    check_least("target.latent_eps", target.latent_eps, 0)
    (quant, drafter_quant), stored = choose_quants(target, drafter), choose_cache(target, cache)
    checkpoint = open_target(target, download)
    architecture, tokenizer = choose_architecture(target, checkpoint), read_tokenizer(checkpoint)
    if isinstance(architecture, Foreign) and cache != "auto":
        raise UserError("A target that transformers runs keeps its cache in the model's own type. Drop cache.dtype.")
    if target.template is not None:
        tokenizer.source = read_template(target.template)
    packing = Packing(quant, target.repack is not False, target.dtype == "float32", stored)
    label = target.preset.label if target.path is None else name_of(target.path, checkpoint)
    label = presets()["glm_standin"].label if "standin" in checkpoint.config else label
    sources = Sources(label, checkpoint, architecture, tokenizer, packing, policy, mixed=drafter.name == "mix")
    drafter = usual_drafter(drafter, preset_of(target, checkpoint, architecture), packing.exact)
    drafter_quant = drafter.quant or drafter_quant
    if drafter.name in ("dspark", "mix") and not drafter._target_:
        return with_dspark(sources, target, drafter, drafter_quant, download)
    if blueprint := other_drafter(sources, drafter, drafter_quant, download, chain):
        policy.check(blueprint)
    return replace(sources, drafter=blueprint)


def usual_drafter(drafter: DrafterSettings, preset: Preset, exact: bool) -> DrafterSettings:
    """Fills in what the preset says of a target that has no DSpark drafter."""
    if drafter.path is not None or drafter._target_:
        return drafter
    if drafter.name == "dspark" and preset.without_dspark:
        log.info("No DSpark drafter is known for %s, so this uses drafter=%s.", preset.label, preset.without_dspark)
        drafter = replace(drafter, name=preset.without_dspark)
    if drafter.name == "model" and preset.small_model:
        return replace(drafter, path=preset.small_model, quant=drafter.quant or ("none" if exact else "q8_0"))
    return drafter


def other_drafter(
    sources: Sources, drafter: DrafterSettings, quant: str, download: bool, chain: int | None
) -> Blueprint | None:
    k = sources.policy.k
    if drafter._target_:
        return OwnBlueprint(instantiate("drafter", drafter._target_, Drafter, drafter.options))  # type: ignore[type-abstract]
    if drafter.name == "none":
        return None
    if drafter.corrects:
        raise UserError(f"drafter={drafter.name} has no config to correct. Those settings are for drafter=dspark.")
    if drafter.name == "ngram":
        if drafter.path is not None or drafter.quant is not None:
            raise UserError("drafter=ngram has no weights. Drop drafter.path and drafter.quant, or use drafter=mix.")
        return NgramBlueprint(k)
    if drafter.name == "mtp":
        if drafter.path is not None or drafter.quant not in (None, sources.packing.quant):
            raise UserError("drafter=mtp is a layer of the target. Drop drafter.path and drafter.quant.")
        return MtpBlueprint.read(sources.checkpoint, sources.architecture, k or chain)
    if drafter.path is None:
        raise UserError("drafter=model needs drafter.path, a small model with the target's vocabulary.")
    checkpoint = open_checkpoint(locate(drafter.path, "drafter.path", download))
    blueprint = SmallModelBlueprint.read(checkpoint, sources.architecture, sources.tokenizer, k or chain, quant)
    return replace(blueprint, label=name_of(drafter.path, checkpoint))


def preset_of(target: TargetSettings, checkpoint: Checkpoint, architecture: Architecture) -> Preset:
    return target.preset if target.path is None else recognise(checkpoint, architecture)


def dspark_path(
    target: TargetSettings, drafter: DrafterSettings, checkpoint: Checkpoint, architecture: Architecture
) -> str:
    usual = preset_of(target, checkpoint, architecture).drafter
    path = drafter.path if drafter.path is not None else str(SHIPPED) if usual == "shipped" else usual
    if path is None:
        own = "drafter=mtp for its own MTP layer, or " * has_mtp(checkpoint, architecture)
        raise UserError(
            f"No drafter is known for this target. Set drafter.path, train one with task=train, or use {own}"
            "drafter=ngram or drafter=none."
        )
    return path


def with_dspark(
    sources: Sources, target: TargetSettings, drafter: DrafterSettings, quant: str, download: bool
) -> Sources:
    pair = sources.checkpoint, sources.architecture
    preset, path, policy = preset_of(target, *pair), dspark_path(target, drafter, *pair), sources.policy
    if drafter.path is None and policy == Fixed():
        policy = Fixed(preset.k)
    if drafter.path is None and drafter.quant is None and not sources.packing.exact:
        quant = preset.drafter_quant or quant
    sources = replace(sources, policy=policy, corrections=drafter)
    if path == preset.drafter and path in PUBLISHED and not Path(path).exists() and not cached(path):
        blueprint, sources = DSparkBlueprint.published(path, *pair), replace(sources, absent=path)
    else:
        blueprint = read_drafter(path, sources, download)
    return replace(sources, drafter=replace(blueprint, quant=quant, borrow=drafter.borrow))


def name_of(path: str, checkpoint: Checkpoint) -> str:
    """A download's folder is named by its hash."""
    return checkpoint.label if checkpoint.path.is_file() else Path(path).absolute().name


def read_drafter(path: str, sources: Sources, download: bool, size: int = 0) -> DSparkBlueprint:
    checkpoint = open_checkpoint(locate(path, "drafter.path", download, size))
    blueprint = DSparkBlueprint.read(checkpoint, sources.checkpoint, sources.architecture, sources.corrections)
    sources.policy.check(blueprint)
    return replace(blueprint, label=name_of(path, checkpoint))


def fetch_drafter(sources: Sources, download: bool) -> Sources:
    planned = sources.drafter
    assert sources.absent and isinstance(planned, DSparkBlueprint)
    found = read_drafter(sources.absent, sources, download, sum(weight.size for weight in planned.weights.values()))
    return replace(sources, drafter=replace(found, quant=planned.quant, borrow=planned.borrow), absent=None)
