"""The built-in kinds of drafter, and how each one's headers are read. A new kind is a module and a row here."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from drafter.deepseek_v4.files import holds_v4_layers, open_drafter
from drafter.deepseek_v4.load import V4Spec, check_kind, kind_in
from drafter.dspark.load import DSparkSpec
from drafter.dspark.published import PUBLISHED
from drafter.formats import is_trained, read_json_config, read_spec
from drafter.lookup.drafters import NgramSpec
from drafter.mtp import MtpSpec
from drafter.settings import DrafterSettings
from drafter.small_model import SmallModelSpec
from drafter.spec import DrafterSpec
from drafter.target_view import SIZE_KEYS, TargetSizes
from drafter.trained import TrainedSpec, check_pair
from target.base.errors import UserError
from target.base.files import read_json
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.hub import cached, locate, locate_header, short_name
from target.checkpoint.hub_ids import at_revision
from target.checkpoint.outline import Outline
from target.checkpoint.remote import locate_headers
from target.checkpoint.shards import read_shards
from target.models.architecture import Architecture
from target.models.deepseek_v4 import DeepSeekV4
from target.models.load import label_of, open_checkpoint, open_unfetched, shapes_in
from target.models.registry import family_of
from target.text.tokenizer import Tokenizer


class DrafterChoice(NamedTuple):
    """The settings, with what the target's preset adds to them."""

    settings: DrafterSettings
    kind: str  # which under drafter=mix may be that of lookup's partner
    path: str | None
    quant: str
    usual: bool = False  # whether `path` is the preset's DSpark drafter, and so is known to fit
    usual_k: int | None = None  # the preset's K, which holds only for its own drafter
    doubt: str = ""  # why the drafter of a preset with the target's shape was not chosen
    revision: str | None = None  # the commit of `path` that the preset pins
    config: Config | None = None  # a small model's, if a preset has it


class Pairing(NamedTuple):
    """What a drafter must fit: the target's headers, and the run's settings."""

    checkpoint: Checkpoint
    architecture: Architecture
    tokenizer: Tokenizer
    quant: str
    k: int | None
    most_k: int | None  # the largest K that a sweep will try
    download: bool
    planned: bool = False  # whether only a memory plan is wanted, which downloads no weights

    def open(self, path: str, shapes_of: Callable[[Config], Shapes], size: int = 0) -> Checkpoint:
        if self.planned:
            return open_unfetched(path, "drafter.path", shapes_of)
        return open_checkpoint(locate(path, "drafter.path", self.download, size))


def no_drafter(choice: DrafterChoice, has_mtp: bool) -> UserError:
    own = "drafter=mtp for its own MTP layer, or " if has_mtp else ""
    return UserError(
        f"No drafter is known for this target. {choice.doubt}Set drafter.path, make one with task=adapt, or use {own}"
        "drafter=ngram or drafter=none."
    )


def dspark_path(choice: DrafterChoice, checkpoint: Checkpoint, architecture: Architecture) -> str:
    if choice.path is None or choice.kind not in DSPARK_KINDS:
        raise no_drafter(choice, architecture.has_mtp(checkpoint))
    return at_revision(choice.path, choice.revision)


def small_model_path(choice: DrafterChoice) -> str:
    if choice.path is None:
        raise UserError("drafter=model needs drafter.path, a small model with the target's vocabulary.")
    return at_revision(choice.path, choice.revision)


def lends_layers(target: Config) -> bool:
    return bool((family := family_of(target)) and family.architecture.lends_layers)


def own_kind(target: Config, has_mtp: bool) -> str | None:
    """Returns the kind of drafter that a target's own files hold."""
    return "dspark" if lends_layers(target) and "dspark_block_size" in target else "mtp" if has_mtp else None


def is_small_model(path: str) -> bool:
    """Tells a language model from a trained drafter, by its header alone."""
    file = locate_headers(path, "drafter.path")
    if file.suffix.lower() == ".json":
        return not (is_trained(config := Config(read_json(file), file)) or lends_layers(config))
    header = read_shards(file)
    return header.metadata.get("general.architecture") not in ("dflash", "eagle3") and not holds_v4_layers(header)


def check_ahead(choice: DrafterChoice, target: Config, has_mtp: bool, download: bool) -> None:
    """Makes the checks that need only the target's config, for a target that would take long to fetch or load."""
    if lends_layers(target) and choice.kind in (*DSPARK_KINDS, "mtp"):
        if choice.path is None:
            check_kind("mtp" if choice.kind == "mtp" else "dspark", own_kind(target, has_mtp), target)
        return
    if choice.kind == "mtp" and not has_mtp:
        raise UserError(
            f"drafter=mtp needs a target with an MTP layer, and {target.path} has none. Use another drafter."
        )
    if choice.kind == "model":
        locate_header(small_model_path(choice), "drafter.path", download)
    if choice.kind not in DSPARK_KINDS or (choice.usual and choice.path):
        return
    if choice.path is None:
        raise no_drafter(choice, has_mtp)
    header = locate_header(choice.path, "drafter.path", download)
    if header.suffix == ".json" and all(key in target for key in SIZE_KEYS):
        sizes = TargetSizes(*map(target.size, SIZE_KEYS))
        config = choice.settings.apply(read_json_config(Config(read_json(header), header), sizes.depth))
        check_pair(config, sizes, choice.path)


def read_dspark(choice: DrafterChoice, target: Pairing) -> TrainedSpec:
    """Returns the spec of whatever kind the files hold. A published one is downloaded once the plan has room for it."""
    settings, pair = choice.settings, (target.checkpoint, target.architecture)
    source, path = dspark_path(choice, *pair), str(choice.path)

    def as_chosen(spec: TrainedSpec) -> TrainedSpec:
        return replace(spec, quant=choice.quant, borrow=settings.borrow)

    def shapes_of(stored: Config) -> Shapes:
        config = settings.apply(read_json_config(stored, target.architecture.depth))
        return config.shapes() | config.borrowable()

    def read(size: int = 0) -> TrainedSpec:
        checkpoint = target.open(source, shapes_of, size)
        spec = read_spec(checkpoint, *pair, settings, target.k or target.most_k)
        return as_chosen(replace(spec, label=label_of(short_name(path), checkpoint)))

    if not choice.usual or path not in PUBLISHED or Path(path).exists() or cached(source):
        return read()
    planned = as_chosen(DSparkSpec.published(path, *pair))
    return replace(planned, fetch=lambda: read(sum(weight.size for weight in planned.weights.values())))


def read_lookup(choice: DrafterChoice, target: Pairing) -> NgramSpec:
    if choice.settings.path is not None or choice.settings.quant is not None:
        raise UserError("drafter=ngram has no weights. Drop drafter.path and drafter.quant, or use drafter=mix.")
    return NgramSpec.of(target.k)


def read_mtp(choice: DrafterChoice, target: Pairing) -> MtpSpec:
    if choice.settings.path is not None or choice.settings.quant not in (None, target.quant):
        raise UserError("drafter=mtp is a layer of the target. Drop drafter.path and drafter.quant.")
    return MtpSpec.read(target.checkpoint, target.architecture, target.k or target.most_k)


def read_small_model(choice: DrafterChoice, target: Pairing) -> SmallModelSpec:
    source, k = small_model_path(choice), target.k or target.most_k
    if target.planned and choice.config and not cached(source):
        checkpoint: Checkpoint = Outline(choice.config, shapes_in(choice.config))
    else:
        checkpoint = target.open(source, shapes_in)
    spec = SmallModelSpec.read(checkpoint, target.architecture, target.tokenizer, k, choice.quant)
    return replace(spec, label=label_of(short_name(str(choice.path)), checkpoint))


KINDS: dict[str, Callable[[DrafterChoice, Pairing], DrafterSpec]] = {
    "dspark": read_dspark,
    "mtp": read_mtp,
    "ngram": read_lookup,
    "mix": read_dspark,
    "model": read_small_model,
}
DSPARK_KINDS = [kind for kind, read in KINDS.items() if read is read_dspark]


def read_lent(choice: DrafterChoice, target: Pairing) -> V4Spec | None:
    """Returns a drafter that is made of its target's layers, or None for one of the usual kinds."""
    if not (target.architecture.lends_layers and choice.kind in (*DSPARK_KINDS, "mtp")):
        return None
    files = target.checkpoint
    if path := choice.path:
        file = locate_headers(path, "drafter.path")
        if file.suffix.lower() == ".json":
            if not lends_layers(Config(read_json(file), file)):
                return None
            files = target.open(path, shapes_in)
        elif holds_v4_layers(read_shards(file)):
            files = open_drafter(file if target.planned else locate(path, "drafter.path", target.download))
        else:
            return None
    if replace(choice.settings, aux_hidden_state_layer_ids=None).corrects:
        raise UserError("Of DeepSeek V4's own DSpark only the taps can be corrected. Drop the other corrections.")
    kind, quant = "mtp" if choice.kind == "mtp" else "dspark", choice.settings.quant or target.quant
    if path and choice.kind in DSPARK_KINDS:  # under which the files tell their kind
        kind = kind_in(files) or kind
    spec = V4Spec.read(
        files, target.checkpoint, cast(DeepSeekV4, target.architecture), kind, target.k or target.most_k, quant
    )
    if spec.config:
        check_pair(config := choice.settings.apply(spec.config), target.architecture, spec.label)
        return replace(spec, config=config)
    if choice.settings.corrects:
        raise UserError("An MTP layer has no config to correct. Drop drafter.aux_hidden_state_layer_ids.")
    return spec


def read_drafter(choice: DrafterChoice, target: Pairing) -> DrafterSpec:
    if choice.settings.corrects and choice.kind not in DSPARK_KINDS:
        raise UserError(f"drafter={choice.kind} has no config to correct. Those settings are for drafter=dspark.")
    return read_lent(choice, target) or KINDS[choice.kind](choice, target)
