"""The built-in kinds of drafter, and how each one's headers are read. A new kind is a module and a row here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from drafter.dspark.corrections import Corrections
from drafter.dspark.load import DSparkSpec
from drafter.dspark.published import PUBLISHED
from drafter.lookup import NgramSpec
from drafter.mtp import MtpSpec
from drafter.small_model import SmallModelSpec
from drafter.spec import DrafterSpec
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import cached, locate
from target.errors import UserError
from target.load import label_of, open_checkpoint
from target.models.decoder import Architecture
from target.tokenizer import Tokenizer


@dataclass
class DrafterSettings(Corrections):
    """The `drafter.*` settings."""

    name: str = "dspark"
    path: str | None = None
    quant: str | None = None
    borrow: bool = False
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


class DrafterChoice(NamedTuple):
    """The settings, with what the target's preset adds to them."""

    settings: DrafterSettings
    kind: str
    path: str | None
    quant: str
    usual: bool = False  # whether `path` is the preset's DSpark drafter, and so is known to fit
    usual_k: int | None = None  # the preset's K, which holds only for its own drafter


class Pairing(NamedTuple):
    """What a drafter must fit: the target's headers, and the run's settings."""

    checkpoint: Checkpoint
    architecture: Architecture
    tokenizer: Tokenizer
    quant: str
    k: int | None
    most_k: int | None  # the largest K that a sweep will try
    download: bool


def dspark_path(choice: DrafterChoice, checkpoint: Checkpoint, architecture: Architecture) -> str:
    if choice.path is None or choice.kind not in DSPARK_KINDS:
        own = "drafter=mtp for its own MTP layer, or " if architecture.has_mtp(checkpoint) else ""
        raise UserError(
            f"No drafter is known for this target. Set drafter.path, train one with task=train, or use {own}"
            "drafter=ngram or drafter=none."
        )
    return choice.path


def read_dspark(choice: DrafterChoice, target: Pairing) -> DSparkSpec:
    """Returns a DSpark drafter's spec. A published one is downloaded only once the plan has found room for it."""
    settings, pair = choice.settings, (target.checkpoint, target.architecture)
    path = dspark_path(choice, *pair)

    def as_chosen(spec: DSparkSpec) -> DSparkSpec:
        return replace(spec, quant=choice.quant, borrow=settings.borrow, with_lookup=choice.kind == "mix")

    def read(size: int = 0) -> DSparkSpec:
        checkpoint = open_checkpoint(locate(path, "drafter.path", target.download, size))
        return as_chosen(replace(DSparkSpec.read(checkpoint, *pair, settings), label=label_of(path, checkpoint)))

    if not choice.usual or path not in PUBLISHED or Path(path).exists() or cached(path):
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
    if choice.path is None:
        raise UserError("drafter=model needs drafter.path, a small model with the target's vocabulary.")
    checkpoint, k = open_checkpoint(locate(choice.path, "drafter.path", target.download)), target.k or target.most_k
    spec = SmallModelSpec.read(checkpoint, target.architecture, target.tokenizer, k, choice.quant)
    return replace(spec, label=label_of(choice.path, checkpoint))


KINDS: dict[str, Callable[[DrafterChoice, Pairing], DrafterSpec]] = {
    "dspark": read_dspark,
    "mtp": read_mtp,
    "ngram": read_lookup,
    "mix": read_dspark,
    "model": read_small_model,
}
DSPARK_KINDS = [kind for kind, read in KINDS.items() if read is read_dspark]


def read_drafter(choice: DrafterChoice, target: Pairing) -> DrafterSpec:
    if choice.settings.corrects and choice.kind not in DSPARK_KINDS:
        raise UserError(f"drafter={choice.kind} has no config to correct. Those settings are for drafter=dspark.")
    return KINDS[choice.kind](choice, target)
