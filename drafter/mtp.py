"""The target's own multi-token prediction layer, chained to a block of drafts.

On GLM-5.2, later drafts reuse the first one's selection of keys. GLM-5.3-Flash's MTP layer chooses its pools afresh for
each draft, as llama.cpp does. vLLM reuses the first draft's choice, so it may accept a different number.
"""

import logging
from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor

from drafter.base import chosen_block
from drafter.chain import Carried, TapChainDrafter
from drafter.config import EMBEDDING
from drafter.ends import OwnEnds
from drafter.spec import DrafterSpec
from target.base.errors import UserError
from target.checkpoint.finite import check_finite
from target.checkpoint.hf import Checkpoint
from target.kernels.matrix import Packing
from target.layers.common import Norm
from target.layers.decoder import Layer, Remembering, Step
from target.models.architecture import Architecture
from target.models.footprint import FLOAT, Footprint, weigh
from target.models.mtp import WithMtp
from target.models.target import Target
from target.step.batch import PAGE_SIZE, Batch

log = logging.getLogger(__name__)

USUAL_BLOCK = 3  # the layer is trained for one draft, and each further one is a whole pass


class Mtp(TapChainDrafter):
    """The MTP drafter, whose one tap is the target's final state."""

    name = "MTP"

    def __init__(self, target: Target, block: int, ends: OwnEnds) -> None:
        self.target, self.kernels, self.family = target, target.kernels, cast(WithMtp, target.architecture)
        self.captures, self.vocab = self.kernels.uses_graphs, self.family.vocab
        self.block, self.scratch, self.taps, self.context = block, block - 1, (self.family.depth,), self.family.context
        self.pools, self.input_width = [self.family.pools(self.family.depth)], self.family.hidden
        weights = target.weights / "model.layers" / self.family.depth
        self.layer, self.joint = cast(Layer, self.family.layer(weights, self.family.depth)), weights.matrix("eh_proj")
        self.embedding, self.head = ends.load(target, target.quant)
        self.frequencies = self.kernels.put(self.family.rotary.frequencies)
        self.token_norm, self.state_norm, self.norm = (
            Norm(weights / name, self.family.eps) for name in ("enorm", "hnorm", "shared_head.norm")
        )

    def _input(self, tokens: Tensor, states: Tensor) -> Tensor:
        ops = self.kernels
        embedded = ops.take(self.embedding, tokens)
        return ops.linear(ops.concat([self.token_norm(embedded), self.state_norm(states)]), self.joint)

    def _step(self, batch: Batch) -> Step:
        angles = self.kernels.angles(batch.positions, self.frequencies, self.family.rotary.gain)
        return Step(batch, angles, view=self.cache.store.view(self.kernels))

    def _append(self, taps: Tensor, last_pages: Tensor, *fields: Tensor) -> None:
        ops, batch, (pools,) = self.kernels, Batch(*fields), self.cache.layers
        x = self._input(batch.tokens, self.target.norm(taps))
        cast(Remembering, self.layer.attention).remember(self.layer.input_norm(x), self._step(batch), pools)
        ops.store(self.newest, last_pages, ops.take(x, batch.logit_rows))

    def run_pass(self, batch: Batch, carried: Carried) -> tuple[Tensor, Carried]:
        ops, step = self.kernels, self._step(batch)
        x = self._input(batch.tokens, carried[0]) if carried else ops.take(self.newest, batch.tokens)
        if carried[1:]:  # reuse the first draft's positions, plus the new rows
            step.selection, step.indexes = ops.extend(carried[1], batch.positions), False
        _, state = self.norm.after(self.layer(x, step, self.cache.layers[0])[1])
        shared = [step.selection] if step.selection is not None and self.family.mtp_shares_index else []
        return ops.linear(state, self.head), [state, *shared]


@dataclass(frozen=True)
class MtpSpec(DrafterSpec):
    """The spec of the MTP layer, which is part of the target and is packed as the target is."""

    checkpoint: Checkpoint
    family: WithMtp
    ends: OwnEnds

    @classmethod
    def read(cls, checkpoint: Checkpoint, architecture: Architecture, k: int | None) -> "MtpSpec":
        if not architecture.has_mtp(checkpoint):
            raise UserError(
                f"drafter=mtp needs a target with an MTP layer, and {checkpoint.path} has none. Use another drafter."
            )
        family = cast(WithMtp, architecture)
        checkpoint.expect(family.mtp_shapes(), spare=lambda name: True)
        ends = OwnEnds.read(checkpoint, f"model.layers.{family.depth}", checkpoint, family)
        return cls(checkpoint, family, ends, label="the target's MTP layer", block=chosen_block(k, USUAL_BLOCK), taps=1)

    @property
    def borrows_embedding(self) -> bool:
        return EMBEDDING not in self.ends.names

    def footprint(self, target: Packing) -> Footprint:
        family, weights = self.family, [(name, self.checkpoint.weights[name]) for name in self.family.mtp_shapes()]
        weights += self.ends.weights.items()
        layer, newest = (
            weigh(weights, target, family.pools(family.depth), 8 * family.hidden),
            FLOAT * family.hidden // PAGE_SIZE,
        )
        return replace(layer, cache=layer.cache + newest)

    def load(self, target: Target) -> Mtp:
        log.info("Drafter: %s, chained to %d drafts", self.label, self.block)
        check_finite(self.checkpoint, (name for name in self.family.mtp_shapes() if ".experts." not in name))
        return Mtp(target, self.block, self.ends)
