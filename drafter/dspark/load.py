"""Checks a drafter against its target, then loads it."""

import logging
from collections import ChainMap
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from drafter.dspark.config import DSparkConfig
from drafter.dspark.drafter import DSpark, target_ids
from drafter.dspark.formats import read_config
from target.checkpoint.hf import Checkpoint
from target.checkpoint.loader import Loader
from target.errors import UserError
from target.models.decoder import Architecture, Target

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("shipped")  # for SmolLM2-135M-Instruct and the stand-in


def inspect(checkpoint: Checkpoint) -> DSparkConfig:
    """Every check that needs no target and no weights."""
    config = read_config(checkpoint.config)
    own = {name: shape for name, shape in config.borrowable().items() if name in checkpoint}
    checkpoint.expect(config.shapes() | own, spare=lambda name: name in ("d2t", "t2d"))
    if config.draft_vocab < config.vocab:
        ids = target_ids(checkpoint["d2t"])
        if not torch.equal(ids.sort().values, checkpoint["t2d"].nonzero()[:, 0]):
            raise UserError(f"{checkpoint.folder}: d2t and t2d name different tokens. d2t must hold offsets, not ids.")
    return config


def check_pair(config: DSparkConfig, target: Architecture, name: str) -> None:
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


def load_dspark(checkpoint: Checkpoint, target: Target, quant: str = "none") -> DSpark:
    config = inspect(checkpoint)
    check_pair(config, target.architecture, str(checkpoint.folder))
    borrowed: dict[str, Tensor] = {}
    if "embed_tokens.weight" not in checkpoint:
        borrowed["embed_tokens.weight"] = target.embedding
    elif not alike(checkpoint["embed_tokens.weight"], target.embedding):
        log.warning(
            "The drafter's embedding is not this target's. If it was trained for another, few drafts will pass."
        )
    if "lm_head.weight" not in checkpoint:
        head = target.head_weight()
        borrowed["lm_head.weight"] = head[target_ids(checkpoint["d2t"])] if config.draft_vocab < config.vocab else head
    log.info("Drafter: %s", describe(config, quant, list(borrowed)))
    return DSpark(config, Loader(ChainMap(borrowed, cast(Any, checkpoint)), target.kernels, quant))


def alike(ours: Tensor, theirs: Tensor) -> bool:
    sample = slice(None, None, max(1, len(ours) // 256))
    return float(torch.cosine_similarity(ours[sample].float().flatten(), theirs[sample].float().flatten(), 0)) > 0.9


def describe(config: DSparkConfig, quant: str, borrowed: list[str]) -> str:
    windows = [sight.window for sight in config.sights if sight.window]
    facts = [
        f"{'DSpark' if config.markov else 'DFlash'} in the {config.format} format",
        f"{len(config.sights)} layers" + (f" ({len(windows)} sliding over {windows[0]})" if windows else ""),
        f"taps {list(config.taps)}",
        f"{'anchor-first' if config.anchor_first else 'fill-in'} layout with {config.block} drafts",
        f"{config.markov} Markov head of rank {config.rank}" if config.markov else "no Markov head",
        "confidence head" if config.confidence else "no confidence head",
        f"{config.draft_vocab} of {config.vocab} tokens",
        "weights as stored" if quant == "none" else f"packed to {quant}",
    ]
    shared = " and ".join(name.removesuffix(".weight") for name in borrowed)
    return ", ".join(facts + [f"{shared} from the target"] * bool(borrowed))
