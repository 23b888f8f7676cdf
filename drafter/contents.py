"""A trained drafter's tensors in memory, in one form whatever file they came from."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from drafter.config import TRAINING_ONLY, TrainedConfig
from drafter.trained import BY_DRAFT_TOKEN, TrainedSpec, draft_ids
from target.checkpoint.finite import check_finite

UNREAD = "d2t", "t2d", "inv_freq", *TRAINING_ONLY
ROTATED = "q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias", "q_norm.weight", "k_norm.weight"


class Contents(NamedTuple):
    """A drafter whose rotary pairs are one from each half of a head."""

    config: TrainedConfig
    tensors: dict[str, Tensor]  # with the embedding and the head if it has its own, and without the vocabulary map
    ids: Tensor  # the target's id for each draft token, in rising order


def config_of(spec: TrainedSpec) -> TrainedConfig:
    return replace(spec.config, heads=replace(spec.config.heads, interleaved=False), mapping="offsets")


def read_contents(spec: TrainedSpec) -> Contents:
    assert spec.checkpoint
    config, names = (
        spec.config,
        [name for name in spec.weights if not name.endswith(UNREAD) and name not in spec.borrowed],
    )
    check_finite(spec.checkpoint, names)
    tensors = {name: spec.weights[name].read() for name in names}
    if config.heads.interleaved:
        for name in (name for name in names if name.endswith(ROTATED)):
            tensors[name] = tensors[name].unflatten(0, (-1, config.heads.dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if config.draft_vocab == config.vocab:
        return Contents(config_of(spec), tensors, torch.arange(config.vocab))
    ids, order = draft_ids(spec.checkpoint, config).sort()
    tensors |= {name: tensors[name][order] for name in names if name in BY_DRAFT_TOKEN}
    return Contents(config_of(spec), tensors, ids)
