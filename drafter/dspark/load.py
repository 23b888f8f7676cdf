"""Checks a DSpark drafter against its target, estimates its memory, and loads it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from drafter.base import Drafter
from drafter.dspark.config import DSparkConfig
from drafter.dspark.corrections import Corrections
from drafter.dspark.drafter import DSpark, target_ids
from drafter.dspark.formats import read_config
from drafter.dspark.keys import check_contents
from drafter.dspark.published import PUBLISHED
from drafter.lookup import Mix
from drafter.spec import DrafterSpec
from drafter.target_view import TargetSizes
from target.checkpoint.finite import check_finite
from target.checkpoint.hf import Checkpoint
from target.checkpoint.kinds import QUANTIZED
from target.checkpoint.loader import Loader
from target.checkpoint.weight import File, Weight
from target.errors import UserError
from target.footprint import Footprint, weigh
from target.kernels.matrix import Packing
from target.models.decoder import Architecture, stored_ends
from target.models.target import Target

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("shipped")  # for SmolLM2-135M-Instruct and the stand-in
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def inspect(checkpoint: Checkpoint, corrections: Corrections | None = None) -> DSparkConfig:
    """Returns a drafter's config after every check that needs no target. It reads no tensor but the vocabulary map."""
    config = (corrections or Corrections()).apply(read_config(checkpoint))
    check_contents(checkpoint)
    own = {name: shape for name, shape in config.borrowable().items() if name in checkpoint}
    shapes = {name: shape for name, shape in config.shapes().items() if name != "t2d" or config.format != "GGUF"}
    checkpoint.expect(shapes | own, spare=lambda name: name in ("d2t", "t2d"))
    if config.draft_vocab < config.vocab:
        ids = draft_ids(checkpoint, config)
        if config.format != "GGUF" and not torch.equal(ids.sort().values, checkpoint["t2d"].nonzero()[:, 0]):
            raise UserError(
                f"{checkpoint.path}: d2t and t2d name different tokens. d2t must hold offsets, not ids. "
                "task=doctor finds the setting that reads it."
            )
        if len(ids) != config.draft_vocab or ids.min() < 0 or ids.max() >= config.vocab or len(ids.unique()) < len(ids):
            raise UserError(f"{checkpoint.path}: d2t must hold distinct target ids in a GGUF file. Convert it again.")
    return config


def draft_ids(checkpoint: Checkpoint, config: DSparkConfig) -> torch.Tensor:
    """Returns the target's id for each token of a reduced vocabulary."""
    if config.mapping == "t2d":
        return checkpoint["t2d"].nonzero()[:, 0]
    return checkpoint["d2t"].long() if config.mapping == "ids" else target_ids(checkpoint["d2t"])


def check_pair(config: DSparkConfig, target: Architecture | TargetSizes, name: str) -> None:
    problems = [
        f"its {size} is {ours}, and the target's is {theirs}"
        for size, ours, theirs in (
            ("hidden size", config.hidden, target.hidden),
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
            "Set drafter.path to this target's drafter, train one with task=train, or use drafter=none."
        )


@dataclass(frozen=True)
class DSparkSpec(DrafterSpec):
    """What the headers say of a drafter that fits its target, and how it is to be loaded."""

    config: DSparkConfig
    weights: Mapping[str, Weight]
    target_head: Weight
    checkpoint: Checkpoint | None  # None for a drafter that is not on this machine
    quant: str = "none"
    borrow: bool = False  # whether the target's embedding and head replace the file's own
    with_lookup: bool = False  # whether lookup goes first, as in drafter=mix

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        target: Checkpoint,
        architecture: Architecture,
        corrections: Corrections | None = None,
    ) -> "DSparkSpec":
        config = inspect(checkpoint, corrections)
        check_pair(config, architecture, str(checkpoint.path))
        return cls.of(checkpoint.label, config, checkpoint.weights, stored_ends(target, architecture)[1], checkpoint)

    @classmethod
    def published(cls, repo: str, target: Checkpoint, architecture: Architecture) -> "DSparkSpec":
        config = PUBLISHED[repo]
        shapes = config.shapes() | config.borrowable()
        weights = {name: Weight(File(Path(repo)), 0, "bf16", shape) for name, shape in shapes.items()}
        label = f"{repo} (not downloaded; planned from its published sizes)"
        return cls.of(label, config, weights, stored_ends(target, architecture)[1], None)

    @classmethod
    def of(
        cls, label: str, config: DSparkConfig, weights: Mapping[str, Weight], head: Weight, files: Checkpoint | None
    ) -> "DSparkSpec":
        block, confident, taps = config.block, config.confidence, len(config.taps)
        return cls(config, weights, head, files, label=label, block=block, confident=confident, taps=taps)

    @property
    def borrowed(self) -> list[str]:
        return [name for name in (EMBEDDING, HEAD) if self.borrow or name not in self.weights]

    @property
    def borrows_embedding(self) -> bool:
        return EMBEDDING in self.borrowed

    def shares_head(self, target_quant: str) -> bool:
        """Returns whether the drafter can use the target's loaded head, with no copy of its own."""
        same = self.quant == target_quant or self.target_head.kind in QUANTIZED
        return HEAD in self.borrowed and self.config.draft_vocab == self.config.vocab and same

    def footprint(self, target: Packing) -> Footprint:
        config, packing = self.config, target._replace(quant=self.quant)
        weights = [(name, weight) for name, weight in self.weights.items() if name not in self.borrowed]
        pools = config.heads.pools * len(config.masks)
        floats = config.heads.floats + 3 * config.width + 5 * config.hidden + 2 * sum(h * dim for h, dim in pools)
        footprint = weigh(weights, packing, pools, floats)
        # The context's keys and values have a matrix of their own.
        context = weigh([item for item in weights if item[0].endswith(("k_proj.weight", "v_proj.weight"))], packing)
        extra = context.copied
        if HEAD in self.borrowed and not self.shares_head(target.quant):
            rows = weigh([(HEAD, replace(self.target_head, shape=(config.draft_vocab, config.hidden)))], packing)
            extra += rows.weights if config.draft_vocab < config.vocab else rows.copied
        return replace(footprint, copied=footprint.copied + extra, repeated=context.weights - context.copied)

    def lighter(self, quants: Sequence[str]) -> dict[str, DrafterSpec]:
        packed: dict[str, DrafterSpec] = {f"drafter.quant={quant}": replace(self, quant=quant) for quant in quants}
        return {"drafter.borrow=true": replace(self, borrow=True), **packed}

    def load(self, target: Target) -> Drafter:
        return Mix(self.load_alone(target)) if self.with_lookup else self.load_alone(target)

    def load_alone(self, target: Target) -> DSpark:
        assert self.checkpoint is not None
        config, weights = self.config, dict(self.weights)
        check_finite(self.checkpoint, (name for name in weights if name not in self.borrowed))
        embedding, head = stored_ends(target.checkpoint, target.architecture)
        if config.draft_vocab < config.vocab:
            ids = draft_ids(self.checkpoint, config)
            weights["d2t"] = Weight.of(ids - torch.arange(len(ids)))
            head = head.gather(ids.numpy()) if HEAD in self.borrowed else head
        if EMBEDDING in weights and not alike(weights[EMBEDDING], embedding):
            log.warning(
                "The drafter's embedding is not this target's. If it was trained for another, few drafts will pass."
            )
        weights |= {name: weight for name, weight in ((EMBEDDING, embedding), (HEAD, head)) if name in self.borrowed}
        log.info("Drafter: %s", describe(config, self.quant, self.borrowed))
        shared = target.head if self.shares_head(target.quant) else None
        return DSpark(config, Loader(weights, target.kernels, self.quant, target.weights.repack), shared)


def load_dspark(checkpoint: Checkpoint, target: Target, quant: str = "none") -> DSpark:
    return replace(DSparkSpec.read(checkpoint, target.checkpoint, target.architecture), quant=quant).load_alone(target)


def alike(ours: Weight, theirs: Weight) -> bool:
    """Returns whether two matrices hold about the same values. The test is loose, so that a 2-bit copy passes."""
    sample = np.arange(0, ours.rows, max(1, ours.rows // 256))
    first, second = (weight.read_rows(sample).float().flatten() for weight in (ours, theirs))
    return float(torch.cosine_similarity(first, second, 0)) > 0.8


def describe(config: DSparkConfig, quant: str, borrowed: list[str]) -> str:
    windows = [mask.window for mask in config.masks if mask.window]
    facts = [
        f"{'DSpark' if config.markov else 'DFlash'} in the {config.format} format",
        f"{len(config.masks)} layers" + (f" ({len(windows)} sliding over {windows[0]})" if windows else ""),
        f"taps {list(config.taps)}",
        f"{'anchor-first' if config.anchor_first else 'fill-in'} layout with {config.block} drafts",
        f"{config.markov} Markov head of rank {config.rank}" if config.markov else "no Markov head",
        "confidence head" if config.confidence else "no confidence head",
        f"{config.draft_vocab} of {config.vocab} tokens",
        "weights as stored" if quant == "none" else f"packed to {quant}",
    ]
    if borrowed:
        shared = " and ".join(name.removesuffix(".weight") for name in borrowed)
        facts.append(f"{shared} from the target")
    return ", ".join(facts)
