"""What loading any drafter that is trained on a target's hidden states involves: checks, borrowing and memory."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drafter.base import Drafter
from drafter.config import EMBEDDING, HEAD, TrainedConfig
from drafter.dspark.keys import check_contents
from drafter.spec import DrafterSpec
from drafter.target_view import TargetSizes
from target.base.errors import UserError
from target.checkpoint.finite import check_finite
from target.checkpoint.hf import Checkpoint
from target.checkpoint.kinds import QUANTIZED
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix, Packing
from target.models.architecture import Architecture, stored_ends
from target.models.footprint import Footprint, weigh
from target.models.target import Target

log = logging.getLogger(__name__)

BY_DRAFT_TOKEN = HEAD, "markov_head.markov_w2.weight"  # the matrices with a row for each


def check_files(checkpoint: Checkpoint, config: TrainedConfig) -> None:
    """Makes every check that needs no target. It reads no tensor but the vocabulary map."""
    check_contents(checkpoint)
    own = {
        name: shape
        for name, shape in config.borrowable().items()
        if name in checkpoint or config.target_hidden != config.hidden
    }
    shapes = config.shapes()
    if "t2d" not in checkpoint and config.mapping != "t2d":  # only training reads it, so some exports leave it out
        shapes.pop("t2d", None)
    checkpoint.expect(shapes | own, spare=config.spare)
    if config.draft_vocab < config.vocab:
        ids = draft_ids(checkpoint, config)
        if "t2d" in shapes and not torch.equal(ids.sort().values, checkpoint["t2d"].nonzero()[:, 0]):
            raise UserError(
                f"{checkpoint.path}: d2t and t2d name different tokens. d2t must hold offsets, not ids. "
                "task=doctor finds the setting that reads it."
            )
        check_ids(checkpoint, config, ids)
    elif "d2t" in checkpoint:
        reorder(checkpoint, config)


def check_ids(checkpoint: Checkpoint, config: TrainedConfig, ids: Tensor) -> None:
    if len(ids) == config.draft_vocab == len(ids.unique()) and ids.min() >= 0 and ids.max() < config.vocab:
        return
    if config.format == "GGUF":
        raise UserError(f"{checkpoint.path}: d2t must hold distinct target ids in a GGUF file. Convert it again.")
    raise UserError(
        f"{checkpoint.path}: d2t, read as {config.mapping}, does not give distinct tokens of the target. "
        "task=doctor finds the setting that reads it."
    )


def reorder(checkpoint: Checkpoint, config: TrainedConfig) -> None:
    """Puts a whole vocabulary in the target's order, if its d2t gives another."""
    d2t, weights = checkpoint["d2t"].flatten(), checkpoint.weights
    if not d2t.any() or torch.equal(d2t.long(), torch.arange(len(d2t))):  # no change, as offsets or as ids
        return
    check_ids(checkpoint, config, ids := d2t.long() if config.mapping == "ids" else target_ids(d2t))
    weights |= {name: weights[name].gather(ids.argsort().numpy()) for name in BY_DRAFT_TOKEN if name in weights}
    del weights["d2t"]


def target_ids(d2t: Tensor) -> Tensor:
    """Returns each draft token's target id, from the offsets that the files store in d2t."""
    return torch.arange(len(d2t)) + d2t.long()


def draft_ids(checkpoint: Checkpoint, config: TrainedConfig) -> Tensor:
    """Returns the target's id for each token of a reduced vocabulary."""
    if config.mapping == "t2d":
        return checkpoint["t2d"].nonzero()[:, 0]
    return checkpoint["d2t"].long() if config.mapping == "ids" else target_ids(checkpoint["d2t"])


def check_pair(config: TrainedConfig, target: Architecture | TargetSizes, name: str) -> None:
    problems = [
        f"its {size} is {ours}, and the target's is {theirs}"
        for size, ours, theirs in (
            ("hidden size", config.target_hidden, target.hidden),
            ("vocabulary", config.vocab, target.vocab),
            ("target's layer count", config.target_depth or target.depth, target.depth),
        )
        if ours != theirs
    ]
    if max(config.taps) > target.depth:
        problems.append(f"it taps layer {max(config.taps)}, and the target has {target.depth}")
    if problems:
        raise UserError(
            f"The drafter {name} was trained for another target: {'; '.join(problems)}.\n"
            "Set drafter.path to this target's drafter, make one with task=adapt, or use drafter=none."
        )


@dataclass(frozen=True)
class TrainedSpec(DrafterSpec):
    """What the headers say of a drafter that fits its target, and how it is to be loaded."""

    config: TrainedConfig
    weights: Mapping[str, Weight]
    target_head: Weight
    checkpoint: Checkpoint | None  # None for a drafter that is not on this machine
    quant: str = "none"
    borrow: bool = False  # whether the target's embedding and head replace the file's own

    def __post_init__(self) -> None:
        if self.borrow and self.config.target_hidden != self.config.hidden:
            raise UserError("This drafter is not as wide as its target, so it cannot borrow. Drop drafter.borrow.")

    @abstractmethod
    def own_footprint(self, weights: Mapping[str, Weight], packing: Packing) -> Footprint:
        """Returns the footprint without what it borrows."""

    @abstractmethod
    def facts(self) -> list[str]:
        """Returns what the log should say of its kind's own sizes."""

    @abstractmethod
    def build(self, weights: Loader, head: Matrix | None) -> Drafter:
        """`head` is the target's LM head, if the two share one."""

    @property
    def borrowed(self) -> list[str]:
        return [name for name in (EMBEDDING, HEAD) if self.borrow or name not in self.weights]

    @property
    def borrows_embedding(self) -> bool:
        return EMBEDDING in self.borrowed

    @property
    def embedding_bytes(self) -> int:
        return 0 if self.borrows_embedding else self.weights[EMBEDDING].size

    def shares_head(self, target_quant: str) -> bool:
        """Returns whether the drafter can use the target's loaded head, with no copy of its own."""
        same = self.quant == target_quant or self.target_head.kind in QUANTIZED
        return HEAD in self.borrowed and self.config.draft_vocab == self.config.vocab and same

    def footprint(self, target: Packing) -> Footprint:
        config, packing = self.config, target._replace(quant=self.quant)
        own = self.own_footprint({name: w for name, w in self.weights.items() if name not in self.borrowed}, packing)
        if HEAD not in self.borrowed or self.shares_head(target.quant):
            return own
        rows = weigh([(HEAD, replace(self.target_head, shape=(config.draft_vocab, config.hidden)))], packing)
        return replace(own, copied=own.copied + (rows.weights if config.draft_vocab < config.vocab else rows.copied))

    def lighter(self, quants: Sequence[str]) -> dict[str, DrafterSpec]:
        packed: dict[str, DrafterSpec] = {f"drafter.quant={quant}": replace(self, quant=quant) for quant in quants}
        as_wide = self.config.target_hidden == self.config.hidden
        return {"drafter.borrow=true": replace(self, borrow=True), **packed} if as_wide else packed

    def load(self, target: Target) -> Drafter:
        assert self.checkpoint is not None
        config, weights = self.config, dict(self.weights)
        check_finite(self.checkpoint, (name for name in weights if name not in self.borrowed))
        embedding, head = stored_ends(target.checkpoint, target.architecture)
        if config.draft_vocab < config.vocab:
            ids = draft_ids(self.checkpoint, config)
            weights["d2t"] = Weight.of(ids - torch.arange(len(ids)))
            head = head.gather(ids.numpy()) if HEAD in self.borrowed else head
        suspect = EMBEDDING in weights and config.target_hidden == config.hidden and not is_carried(self.checkpoint)
        if suspect and not alike(weights[EMBEDDING], embedding):
            log.warning(
                "The drafter's embedding is not this target's. If it was trained for another, few drafts will pass."
            )
        weights |= {name: weight for name, weight in ((EMBEDDING, embedding), (HEAD, head)) if name in self.borrowed}
        log.info("Drafter: %s", self.describe())
        shared = target.head if self.shares_head(target.quant) else None
        return self.build(replace(target.weights, tensors=weights, quant=self.quant), shared)

    def describe(self) -> str:
        config = self.config
        facts = [f"{config.name} in the {config.format} format", f"taps {list(config.taps)}", *self.facts()]
        facts += [f"{config.draft_vocab} of {config.vocab} tokens"]
        facts += ["weights as stored" if self.quant == "none" else f"packed to {self.quant}"]
        if shared := " and ".join(name.removesuffix(".weight") for name in self.borrowed):
            facts.append(f"{shared} from the target")
        return ", ".join(facts)


def is_carried(checkpoint: Checkpoint) -> bool:
    """Returns whether task=adapt brought this drafter from another target, whose embedding it then keeps."""
    return checkpoint.config.section("spec").get("carried", bool, False)


def alike(ours: Weight, theirs: Weight) -> bool:
    """Returns whether two matrices hold about the same values. The test is loose, so that a 2-bit copy passes."""
    sample = np.arange(0, ours.rows, max(1, ours.rows // 256))
    first, second = (weight.read_rows(sample).float().flatten() for weight in (ours, theirs))
    return float(torch.cosine_similarity(first, second, 0)) > 0.8
