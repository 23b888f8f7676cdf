"""What a user asks to load, and what the presets add to it. Nothing here opens a checkpoint."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf import OmegaConf

from target.base.constants import CACHE_BYTES, LATENT_EPS, QUANTS
from target.base.errors import UserError, check_choice
from target.checkpoint.hub_ids import at_revision
from target.machine.placement import Hardware

if TYPE_CHECKING:
    from target.parallel.group import ProcessGroup

YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Preset:
    """What conf/target says about a model."""

    label: str = ""
    source: str = ""  # a hub id or folder, or `standin`
    revision: str | None = None  # the commit of that hub id
    gigabytes: float = 0
    model_type: str = ""
    shape: list[int] = field(default_factory=list)  # hidden size, layers and vocabulary, to recognise its files by
    quant: str = "none"
    drafter: str | None = None  # a hub id or folder, or `shipped`
    drafter_revision: str | None = None
    drafter_quant: str | None = None  # that drafter's quantization, if it differs from the target's
    small_model: str | None = None  # a hub id or folder for drafter=model, pinned by its own preset
    without_dspark: str | None = None  # what drafts when `drafter` names none: `model` or `ngram`
    k: int | None = None  # a good K with that drafter
    sizes: dict[str, int] = field(default_factory=dict)  # from its config.json, for a forecast with no download
    traits: dict[str, int] = field(default_factory=dict)  # more of it, which tells it from other models of its shape
    other_names: str = ""  # a pattern for the names of other models whose config may be the same
    rest: dict[str, Any] = field(default_factory=dict)  # the rest of it that a plan needs, which files may differ in

    @property
    def pinned(self) -> str:
        return at_revision(self.source, self.revision)

    @property
    def config(self) -> dict[str, Any]:
        return {"model_type": self.model_type, **self.sizes, **self.traits, **self.rest}


@dataclass
class TargetSettings:
    """The `target.*` settings."""

    name: str = ""
    """A preset model. `smollm2` and `smollm2_360m` are small too. With `download=true` there are also `smollm2_1_7b`,
    `granite_moe`, and presets of Qwen, Gemma, GLM and DeepSeek. See docs/models.md#presets."""
    preset: Preset = field(default_factory=Preset)
    """What the preset's file in `conf/target/` says of the model. Choose a preset with `target`."""
    path: str | None = None
    """A model of your own, as a folder, a GGUF file or a hub id. Its usual drafter is recognised from its config and
    name. See docs/models.md."""
    dtype: str = "auto"
    """`float32` rounds no activation or cache, in either model."""
    quant: str | None = None
    """The type that float matrices are packed to on loading: `q8_0`, `q4_0` or `none`. The default is `q8_0` for
    `glm_standin`, `granite_moe` and the presets of SmolLM2, and otherwise `none`."""
    latent_eps: float = LATENT_EPS
    """The epsilon of GLM's latent norms. The default is that of vLLM and llama.cpp, and transformers uses 1e-6."""
    indexer: bool = True
    """false makes GLM's attention dense, which changes the text past `index_topk` tokens."""
    repack: bool | None = None
    """Whether the weights are copied into a layout that verifies several rows for little more than one. By default they
    are if the machine's total memory allows. See docs/models.md#weight-types."""
    adapter: bool | None = None
    """true makes transformers run the target, and false forbids that. By default it runs the models that this engine
    cannot. See docs/extending.md#any-transformers-model-as-the-target."""
    template: str | None = None
    """Another chat template: a Jinja file, another checkpoint, or `none`."""
    parse_special: bool = False
    """true lets a message's text become control tokens, such as `<|im_end|>`."""


@dataclass(frozen=True)
class Machine:
    """Where and how the target is to run."""

    kernels: str = "auto"
    threads: int | None = None
    device: str = "auto"
    overcommit: bool = False
    offload_experts: int | None = None
    offload_layers: int | None = None
    split: str = "layers"
    group: "ProcessGroup | None" = None
    offload_cache_gib: float | None = None


def conf_folder() -> Path:
    return Path(str(resources.files("conf")))


def preset_file(name: str) -> Path:
    return conf_folder() / "target" / f"{name}.yaml"


@cache
def preset_values(name: str) -> dict[str, Any]:
    """A later release of one shape lists the first in its `defaults`, as Hydra reads them.

    Every start reads all the presets, and OmegaConf would take a quarter of a second over them.
    """
    file, found = yaml.load(preset_file(name).read_bytes(), YAML_LOADER), dict[str, Any]()
    for values in (*(preset_values(base) for base in file.get("defaults", []) if base != "_self_"), file["preset"]):
        found |= {key: found.get(key, {}) | own if isinstance(own, dict) else own for key, own in values.items()}
    return found


def presets() -> dict[str, Preset]:
    files = sorted((conf_folder() / "target").glob("*.yaml"))
    return {file.stem: Preset(**deepcopy(preset_values(file.stem))) for file in files}


def hardware_named(name: str, count: int = 1) -> Hardware:
    values: Any = OmegaConf.load(conf_folder() / "hardware" / f"{name}.yaml")
    return Hardware(**values, count=count)


def usual_quant(target: TargetSettings) -> str:
    return "none" if target.dtype == "float32" or target.path is not None else target.preset.quant


def checked_quant(setting: str, quant: str, target: TargetSettings) -> str:
    check_choice(setting, quant, [*QUANTS, "none"])
    if target.dtype == "float32" and quant != "none":
        raise UserError(f"{setting}={quant} rounds, and target.dtype=float32 asks for no rounding. Drop one.")
    return quant


def choose_quant(target: TargetSettings) -> str:
    check_choice("target.dtype", target.dtype, ["auto", "float32"])
    return checked_quant("target.quant", target.quant or usual_quant(target), target)


def choose_cache(target: TargetSettings, cache: str) -> str:
    check_choice("cache.dtype", cache, list(CACHE_BYTES))
    if target.dtype != "float32":
        return cache
    if cache not in ("auto", "f32"):
        raise UserError(f"cache.dtype={cache} rounds, and target.dtype=float32 asks for no rounding. Drop one.")
    return "f32"
