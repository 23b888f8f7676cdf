"""GLM's own multi-token prediction layer, chained to a block of drafts."""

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
from target.layers.decoder import Step
from target.layers.mla import LatentAttention
from target.models.architecture import Architecture
from target.models.footprint import FLOAT, Footprint, weigh
from target.models.glm import Glm
from target.models.target import Target
from target.step.batch import PAGE_SIZE, Batch

log = logging.getLogger(__name__)

USUAL_BLOCK = 3  # the layer is trained for one draft, and each further one is a whole pass


class Mtp(TapChainDrafter):
    """The MTP drafter, whose one tap is the target's final state."""

    name = "MTP"

    def __init__(self, target: Target, block: int, ends: OwnEnds) -> None:
        self.target, self.kernels, self.glm = target, target.kernels, cast(Glm, target.architecture)
        self.captures, self.vocab = self.kernels.uses_graphs, self.glm.vocab
        self.block, self.scratch, self.taps, self.context = block, block - 1, (self.glm.depth,), self.glm.context
        self.pools, self.input_width = [self.glm.pools(self.glm.depth)], self.glm.hidden
        weights = target.weights / "model.layers" / self.glm.depth
        self.layer, self.joint = self.glm.layer(weights, self.glm.depth), weights.matrix("eh_proj")
        self.embedding, self.head = ends.load(target, target.quant)
        self.frequencies = self.kernels.put(self.glm.rotary.frequencies)
        self.token_norm, self.state_norm, self.norm = (
            Norm(weights / name, self.glm.eps) for name in ("enorm", "hnorm", "shared_head.norm")
        )

    def _input(self, tokens: Tensor, states: Tensor) -> Tensor:
        ops = self.kernels
        embedded = ops.take(self.embedding, tokens)
        return ops.linear(ops.concat([self.token_norm(embedded), self.state_norm(states)]), self.joint)

    def _step(self, batch: Batch) -> Step:
        return Step(batch, self.kernels.angles(batch.positions, self.frequencies, self.glm.rotary.gain))

    def _append(self, taps: Tensor, last_pages: Tensor, *fields: Tensor) -> None:
        ops, batch, (pools,) = self.kernels, Batch(*fields), self.cache.layers
        x = self._input(batch.tokens, self.target.norm(taps))
        cast(LatentAttention, self.layer.attention).remember(self.layer.input_norm(x), self._step(batch), pools)
        ops.store(self.newest, last_pages, ops.take(x, batch.logit_rows))

    def run_pass(self, batch: Batch, carried: Carried) -> tuple[Tensor, Carried]:
        ops, step = self.kernels, self._step(batch)
        x = self._input(batch.tokens, carried[0]) if carried else ops.take(self.newest, batch.tokens)
        if carried[1:]:  # reuse the first draft's positions, plus the new rows
            step.selection, step.indexes = ops.extend(carried[1], batch.positions), False
        _, state = self.norm.after(self.layer(x, step, self.cache.layers[0])[1])
        shared = [step.selection] if step.selection is not None and self.glm.mtp_shares_index else []
        return ops.linear(state, self.head), [state, *shared]


@dataclass(frozen=True)
class MtpSpec(DrafterSpec):
    """The spec of the MTP layer, which is part of the target and is packed as the target is."""

    checkpoint: Checkpoint
    glm: Glm
    ends: OwnEnds

    @classmethod
    def read(cls, checkpoint: Checkpoint, architecture: Architecture, k: int | None) -> "MtpSpec":
        if not architecture.has_mtp(checkpoint):
            raise UserError(f"drafter=mtp needs GLM's MTP layer, and {checkpoint.path} has none. Use another drafter.")
        glm = cast(Glm, architecture)
        checkpoint.expect(glm.mtp_shapes(), spare=lambda name: True)
        ends = OwnEnds.read(checkpoint, f"model.layers.{glm.depth}", checkpoint, glm)
        return cls(checkpoint, glm, ends, label="the target's MTP layer", block=chosen_block(k, USUAL_BLOCK), taps=1)

    @property
    def borrows_embedding(self) -> bool:
        return EMBEDDING not in self.ends.names

    def footprint(self, target: Packing) -> Footprint:
        glm, weights = self.glm, [(name, self.checkpoint.weights[name]) for name in self.glm.mtp_shapes()]
        weights += self.ends.weights.items()
        layer, newest = weigh(weights, target, glm.pools(glm.depth), 8 * glm.hidden), FLOAT * glm.hidden // PAGE_SIZE
        return replace(layer, cache=layer.cache + newest)

    def load(self, target: Target) -> Mtp:
        log.info("Drafter: %s, chained to %d drafts", self.label, self.block)
        check_finite(self.checkpoint, (name for name in self.glm.mtp_shapes() if ".experts." not in name))
        return Mtp(target, self.block, self.ends)
