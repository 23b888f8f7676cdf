"""A trained drafter's tensors in memory, in one form whatever file they came from."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from drafter.config import TRAINING_ONLY, TrainedConfig
from drafter.trained import BY_DRAFT_TOKEN, TrainedSpec, draft_ids
from target.checkpoint.finite import check_finite
from target.checkpoint.hf import Checkpoint

UNREAD = "d2t", "t2d", "inv_freq", *TRAINING_ONLY
ROTATED = "q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias", "q_norm.weight", "k_norm.weight"


class Contents(NamedTuple):
    """A drafter whose rotary pairs are one from each half of a head."""

    config: TrainedConfig
    tensors: dict[str, Tensor]  # with the embedding and the head if it has its own, and without the vocabulary map
    ids: Tensor  # the target's id for each draft token, in rising order


def plain_config(config: TrainedConfig) -> TrainedConfig:
    return replace(config, heads=replace(config.heads, interleaved=False), mapping="offsets")


def read_contents(spec: TrainedSpec) -> Contents:
    assert spec.checkpoint
    return contents_in(spec.checkpoint, spec.config, spec.borrowed)


def contents_in(checkpoint: Checkpoint, config: TrainedConfig, without: Collection[str] = ()) -> Contents:
    names = [name for name in checkpoint.weights if not name.endswith(UNREAD) and name not in without]
    check_finite(checkpoint, names)
    tensors = {name: checkpoint.weights[name].read() for name in names}
    if config.heads.interleaved:
        for name in (name for name in names if name.endswith(ROTATED)):
            tensors[name] = tensors[name].unflatten(0, (-1, config.heads.dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if config.draft_vocab == config.vocab:
        return Contents(plain_config(config), tensors, torch.arange(config.vocab))
    ids, order = draft_ids(checkpoint, config).sort()
    tensors |= {name: tensors[name][order] for name in names if name in BY_DRAFT_TOKEN}
    return Contents(plain_config(config), tensors, ids)
