"""Gives a trained drafter a new target: that target's token ids, and a projection of its taps.

A drafter meets its target only in `fc`. So its layers serve another target if a new `fc` gives them the context
that they are used to, and that is a linear regression.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from drafter.adapt.regression import MOST_SIDE, PIECE, ridge
from drafter.adapt.tokens import Translation
from drafter.config import EMBEDDING, HEAD, TrainedConfig
from drafter.contents import Contents
from drafter.dspark.config import DSparkConfig
from drafter.dspine.config import CODEBOOK
from drafter.eagle3.config import Eagle3Config
from drafter.train.dspark import PREDECESSORS, SUCCESSORS, W1, W2
from drafter.trained import alike
from target.checkpoint.weight import Weight
from target.kernels.ops import Kernels
from target.models.architecture import Architecture

FC = "fc.weight"
BY_TOKEN_READ, BY_TOKEN_DRAFTED = (EMBEDDING, W1, PREDECESSORS, CODEBOOK), (HEAD, W2, SUCCESSORS)
TAP_NORMS = "input_norm.", "fc_norm."  # EAGLE-3's, which a carried drafter does without
TABLE_RIDGE = 0.1


def carried_config(
    source: TrainedConfig,
    source_depth: int,
    target: Architecture,
    tokens: Translation,
    taps: Sequence[int],
    draft_vocab: int | None,
) -> TrainedConfig:
    """Without `taps`, each lies as far through the new target as it did through the old."""
    spread = [min(round(tap * target.depth / source_depth), max(target.depth - 1, 1)) for tap in source.taps]
    whole = source.draft_vocab == source.vocab and not draft_vocab
    config = replace(
        source,
        format="speculators",
        vocab=target.vocab,
        draft_vocab=target.vocab if whole else min(draft_vocab or source.draft_vocab, target.vocab),
        taps=tuple(taps or spread),
        target_depth=target.depth,
    )
    if isinstance(config, Eagle3Config):
        return replace(config, tap_width=target.hidden, norm_before_fc=False, fc_norm=False)
    assert isinstance(config, DSparkConfig)
    return replace(
        config,
        mask_token=tokens.spare(config.mask_token),
        tap_width=None if target.hidden == config.hidden else target.hidden,
        context=target.context if all(mask.window for mask in config.masks) else config.context,
        draft_vocab=target.vocab if config.whole_vocabulary else config.draft_vocab,
    )


def keeps_size(config: TrainedConfig) -> bool:
    """Returns whether a drafter's layers see the size of its context, and not only the direction."""
    return isinstance(config, Eagle3Config) and not config.norm_before_residual


def context_of(source: Contents, taps: Tensor) -> Tensor:
    """Returns what the source makes of its own target's taps, without any scale that its layers ignore."""
    config, tensors = source.config, source.tensors
    if norms := [tensors[name].float() for name in sorted(tensors) if name.startswith(TAP_NORMS)]:
        parts = zip(taps.chunk(len(norms), 1), norms, strict=True)
        taps = torch.cat([F.rms_norm(part, norm.shape, norm, config.eps) for part, norm in parts], 1)
    context = taps @ tensors[FC].float().T
    return context if keeps_size(config) else F.rms_norm(context, (config.hidden,), eps=config.eps)


def with_one(rows: Tensor) -> Tensor:
    return F.pad(rows.float(), (0, 1), value=1)


def fitted(theirs: Weight, tokens: Tensor, table: Tensor, ops: Kernels) -> Tensor:
    """Returns the affine map from the new target's rows for these tokens to the table's."""
    some = slice(None, None, -(-len(tokens) // MOST_SIDE))
    return ridge(with_one(theirs.read_rows(tokens[some].numpy())), table[some].float(), TABLE_RIDGE, ops).cpu()


def carried_table(table: Tensor, rows: Tensor, theirs: Weight, tokens: Tensor, ops: Kernels) -> Tensor:
    """Returns a row for each new token: the table's own where `rows` has one, or else a guess from the target's."""
    carried, known = table[rows.clamp(min=0)], rows >= 0
    if not known.all():
        weights = fitted(theirs, tokens[known], carried[known], ops)
        for places in (~known).nonzero()[:, 0].split(PIECE):
            carried[places] = (with_one(theirs.read_rows(tokens[places].numpy())) @ weights.T).to(table.dtype)
    return carried


def guessed_fc(source: Contents, config: TrainedConfig, tokens: Translation, embedding: Weight, ops: Kernels) -> Tensor:
    """Returns an `fc` without the old target, supposing that the two residual streams relate as the embeddings do."""
    old, taps = source.config, len(config.taps)
    fc = source.tensors[FC].float().unflatten(1, (len(old.taps), -1))[:, torch.arange(taps) * len(old.taps) // taps]
    own, known = source.tensors[EMBEDDING], (tokens.ids >= 0).nonzero()[:, 0]
    as_wide = old.target_hidden == config.target_hidden
    if as_wide and (
        old.hidden != old.target_hidden or (own.shape == embedding.shape and alike(Weight.of(own), embedding))
    ):
        return fc.flatten(1)
    if old.hidden != old.target_hidden:  # then its embedding says nothing of its target's
        shape = old.hidden, taps * config.target_hidden
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)) / shape[1] ** 0.5
    return (fc @ fitted(embedding, known, own[tokens.ids[known]], ops)[:, :-1]).flatten(1)


def carry(
    source: Contents,
    config: TrainedConfig,
    tokens: Translation,
    ends: tuple[Weight, Weight],
    counts: Tensor,
    fc: Tensor | None,
    ops: Kernels,
) -> Contents:
    """Returns the source in the new target's ids. `ends` are that target's embedding and head.

    It drafts the tokens that have `counts` in the new target's text, and then those that the source could draft.
    """
    every, old_ids = torch.arange(config.vocab), tokens.ids
    column_of = torch.full((source.config.vocab + 1,), -1).index_copy(0, source.ids, torch.arange(len(source.ids)))
    ranked = (2 * counts + (column_of[old_ids] >= 0)).argsort(descending=True, stable=True)
    ids = ranked[: config.draft_vocab].sort().values
    tensors = {name: tensor for name, tensor in source.tensors.items() if not name.startswith(TAP_NORMS)}
    for name in tensors.keys() & BY_TOKEN_READ:
        tensors[name] = carried_table(tensors[name], old_ids, ends[0], every, ops)
    for name in tensors.keys() & BY_TOKEN_DRAFTED:
        tensors[name] = carried_table(tensors[name], column_of[old_ids[ids]], ends[1], ids, ops)
    if isinstance(config, DSparkConfig) and isinstance(source.config, DSparkConfig):
        tensors[EMBEDDING][config.mask_token] = source.tensors[EMBEDDING][source.config.mask_token]
    tensors[FC] = guessed_fc(source, config, tokens, ends[0], ops) if fc is None else fc
    return Contents(config, tensors, ids)
