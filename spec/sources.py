"""From names and paths to a target and a drafter whose headers have passed every check. No weight is read."""

from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path

from omegaconf import OmegaConf

from drafter.dspark.load import SHIPPED, DSparkBlueprint
from drafter.dspark.published import PUBLISHED
from drafter.mtp import MtpBlueprint, has_mtp
from drafter.ngram import NgramBlueprint
from spec.policy import Fixed, Usual
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import cached, locate
from target.errors import UserError, check_choice, check_least
from target.kernels.matrix import QUANTS, Packing
from target.load import open_checkpoint, read_architecture, read_tokenizer
from target.models.decoder import Architecture
from target.models.glm import LATENT_EPS
from target.standin import standin_folder
from target.tokenizer import Tokenizer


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
    k: int | None = None  # a good K with that drafter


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


@dataclass
class DrafterSettings:
    name: str = "dspark"
    path: str | None = None
    quant: str | None = None
    borrow: bool = False


@dataclass(frozen=True)
class Sources:
    label: str
    checkpoint: Checkpoint
    architecture: Architecture
    tokenizer: Tokenizer
    packing: Packing
    policy: Fixed
    drafter: DSparkBlueprint | MtpBlueprint | NgramBlueprint | None = None
    absent: str | None = None  # the hub id of a drafter that is planned for, and has yet to be fetched
    mixed: bool = False  # whether lookup goes before the drafter


def conf_folder() -> Path:
    return Path(str(resources.files("conf")))


def presets() -> dict[str, Preset]:
    files = sorted((conf_folder() / "target").glob("*.yaml"))
    return {file.stem: Preset(**OmegaConf.load(file).preset) for file in files}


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


def open_sources(target: TargetSettings, drafter: DrafterSettings, policy: Fixed, download: bool) -> Sources:
    """A published drafter that is not here yet is left `absent`, so that the plan comes before its download."""
    check_choice("drafter", drafter.name, ["dspark", "mtp", "ngram", "mix", "none"])
    check_least("target.latent_eps", target.latent_eps, 0)
    quant, drafter_quant = choose_quants(target, drafter)
    checkpoint = open_target(target, download)
    architecture = read_architecture(checkpoint, target.latent_eps, target.indexer)
    packing = Packing(quant, checkpoint.small if target.repack is None else target.repack, target.dtype == "float32")
    label = target.preset.label if target.path is None else name_of(target.path, checkpoint)
    label = presets()["glm_standin"].label if "standin" in checkpoint.config else label
    sources = Sources(
        label, checkpoint, architecture, read_tokenizer(checkpoint), packing, policy, mixed=drafter.name == "mix"
    )
    if drafter.name == "none":
        return sources
    if drafter.name == "ngram":
        if drafter.path is not None or drafter.quant is not None:
            raise UserError("drafter=ngram has no weights. Drop drafter.path and drafter.quant, or use drafter=mix.")
        return replace(sources, drafter=NgramBlueprint.read(policy.k))
    if drafter.name == "mtp":
        if drafter.path is not None or drafter.quant not in (None, quant):
            raise UserError("drafter=mtp is a layer of the target. Drop drafter.path and drafter.quant.")
        policy.check(mtp := MtpBlueprint.read(checkpoint, architecture, policy.k))
        return replace(sources, drafter=mtp)

    preset = target.preset if target.path is None else recognise(checkpoint, architecture)
    path = drafter.path if drafter.path is not None else str(SHIPPED) if preset.drafter == "shipped" else preset.drafter
    if path is None:
        own = "drafter=mtp for its own MTP layer, or " * has_mtp(checkpoint, architecture)
        raise UserError(
            f"No drafter is known for this target. Set drafter.path, train one with task=train, or use {own}"
            "drafter=ngram or drafter=none."
        )
    if drafter.path is None:
        usual = {Fixed(): Fixed(preset.k), Usual(): Usual(under_ratio=Fixed(preset.k))}
        sources = replace(sources, policy=next((new for old, new in usual.items() if policy == old), policy))
    if path == preset.drafter and path in PUBLISHED and not Path(path).exists() and not cached(path):
        blueprint, sources = DSparkBlueprint.published(path, checkpoint, architecture), replace(sources, absent=path)
    else:
        blueprint = read_drafter(path, sources, download)
    return replace(sources, drafter=replace(blueprint, quant=drafter_quant, borrow=drafter.borrow))


def name_of(path: str, checkpoint: Checkpoint) -> str:
    """A download's folder is named by its hash."""
    return checkpoint.label if checkpoint.path.is_file() else Path(path).absolute().name


def read_drafter(path: str, sources: Sources, download: bool, size: int = 0) -> DSparkBlueprint:
    checkpoint = open_checkpoint(locate(path, "drafter.path", download, size))
    blueprint = DSparkBlueprint.read(checkpoint, sources.checkpoint, sources.architecture)
    sources.policy.check(blueprint)
    return replace(blueprint, label=name_of(path, checkpoint))


def fetch_drafter(sources: Sources, download: bool) -> Sources:
    planned = sources.drafter
    assert sources.absent and isinstance(planned, DSparkBlueprint)
    found = read_drafter(sources.absent, sources, download, sum(weight.size for weight in planned.weights.values()))
    return replace(sources, drafter=replace(found, quant=planned.quant, borrow=planned.borrow), absent=None)
