"""From names and paths to a loaded target and drafter. Both are checked from their headers before either is read."""

import logging
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from omegaconf import OmegaConf

from drafter.base import Drafter
from drafter.dspark.load import SHIPPED, check_pair, inspect, load_dspark
from spec.policy import Fixed
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import locate
from target.errors import UserError, check_choice, check_least
from target.kernels.select import select_kernels
from target.load import load_target, read_architecture
from target.models.decoder import Architecture, Target
from target.models.glm import LATENT_EPS
from target.standin import standin_folder
from target.tokenizer import Tokenizer

log = logging.getLogger(__name__)

QUANTS = ["q8_0", "none"]
STANDIN_NOTE = "The stand-in is SmolLM2-135M-Instruct in GLM's architecture. Its figures are not GLM-5.2's."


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


@dataclass
class DrafterSettings:
    name: str = "dspark"
    path: str | None = None
    quant: str | None = None


class Models(NamedTuple):
    target: Target
    tokenizer: Tokenizer
    drafter: Drafter | None
    policy: Fixed


def presets() -> dict[str, Preset]:
    files = sorted(Path(str(resources.files("conf") / "target")).glob("*.yaml"))
    return {file.stem: Preset(**OmegaConf.load(file).preset) for file in files}


def recognise(checkpoint: Checkpoint, architecture: Architecture) -> Preset:
    """The preset whose shape these files have, for its usual drafter."""
    found = checkpoint.config.get("model_type", str), [architecture.hidden, architecture.depth, architecture.vocab]
    return next((preset for preset in presets().values() if (preset.model_type, list(preset.shape)) == found), Preset())


def open_target(settings: TargetSettings, download: bool) -> Checkpoint:
    preset = settings.preset
    if settings.path is not None:
        return Checkpoint(locate(settings.path, "target.path", download))
    if preset.source == "standin":
        folder = standin_folder()
        try:
            return Checkpoint(folder)
        except UserError as error:
            raise UserError(
                f"{error}\nThis is the stand-in: delete {folder}, and the next run builds it again."
            ) from error
    return Checkpoint(locate(preset.source, "target.path", download, int(preset.gigabytes * 1e9)))


def open_drafter(path: str | None, usual: str | None, download: bool) -> Checkpoint:
    if path is not None:
        return Checkpoint(locate(path, "drafter.path", download))
    if usual is None:
        raise UserError(
            "No drafter is known for this target. Set drafter.path, train one with task=train, or use drafter=none."
        )
    return Checkpoint(SHIPPED if usual == "shipped" else locate(usual, "drafter.path", download))


def choose_quants(target: TargetSettings, drafter: DrafterSettings) -> tuple[str, str]:
    check_choice("target.dtype", target.dtype, ["auto", "float32"])
    exact = target.dtype == "float32"
    usual = "none" if exact or target.path is not None else target.preset.quant
    quants = target.quant or usual, drafter.quant or (usual if drafter.path is None else "none")
    for setting, quant in zip(("target.quant", "drafter.quant"), quants, strict=True):
        check_choice(setting, quant, QUANTS)
        if exact and quant != "none":
            raise UserError(f"{setting}={quant} rounds, and target.dtype=float32 asks for no rounding. Drop one.")
    return quants


def load_models(
    target: TargetSettings, drafter: DrafterSettings, policy: Fixed, kernels: str, threads: int | None, download: bool
) -> Models:
    check_choice("drafter", drafter.name, ["dspark", "none"])
    check_least("target.latent_eps", target.latent_eps, 0)
    quant, drafter_quant = choose_quants(target, drafter)
    checkpoint = open_target(target, download)
    architecture, tokenizer = read_architecture(checkpoint), Tokenizer(checkpoint.folder)
    draft_files = None
    if drafter.name == "dspark":
        preset = target.preset if target.path is None else recognise(checkpoint, architecture)
        draft_files = open_drafter(drafter.path, preset.drafter, download)
        config = inspect(draft_files)
        check_pair(config, architecture, str(draft_files.folder))
        if drafter.path is None and policy == Fixed():
            policy = replace(policy, k=preset.k)
        policy.most(config.block)

    model = load_target(checkpoint, select_kernels(kernels, threads), quant, target.latent_eps)
    named = target.preset.label if target.path is None else Path(target.path).absolute().name
    model.label = presets()["glm_standin"].label if model.standin else named
    log.info("Target: %s, %s", model.label, describe(model))
    if model.standin:
        log.info(STANDIN_NOTE)
    return Models(model, tokenizer, load_dspark(draft_files, model, drafter_quant) if draft_files else None, policy)


def describe(target: Target) -> str:
    weights = "weights as stored" if target.quant == "none" else f"packed to {target.quant}"
    kernels = f"{target.kernels.name} kernels on {target.kernels.threads} threads"
    return (
        f"{target.checkpoint.config.get('model_type', str)}, {target.architecture.depth} layers, {weights}, {kernels}"
    )
