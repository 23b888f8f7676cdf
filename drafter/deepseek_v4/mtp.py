"""The MTP layer of DeepSeek V4's previews, chained to a block of drafts."""

from torch import Tensor

from drafter.chain import Carried, TapChainDrafter
from drafter.deepseek_v4.stages import Stages
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.layers.common import Norm
from target.models.deepseek_v4 import DeepSeekV4
from target.step.batch import Batch


class V4Mtp(TapChainDrafter):
    """It reads the last layer's streams, and hands its own on to the next draft, unmerged."""

    name = "MTP"

    def __init__(self, v4: DeepSeekV4, weights: Loader, embedding: Matrix, head: Matrix, block: int) -> None:
        self.kernels, self.embedding, self.head, own = weights.kernels, embedding, head, weights / "mtp.0"
        self.captures, self.vocab, self.context = self.kernels.uses_graphs, v4.vocab, v4.context
        self.block, self.scratch, self.taps = block, block - 1, range(v4.depth + 1, v4.last_tap)
        self.stages = Stages(v4, weights, 1)
        self.token_proj, self.state_proj = own.matrix("e_proj"), own.matrix("h_proj")
        self.token_norm, self.state_norm = (Norm(own / name, v4.eps) for name in ("enorm", "hnorm"))
        self.pools, self.input_width = self.stages.pools, len(self.taps) * v4.hidden

    def _input(self, tokens: Tensor, streams: Tensor) -> Tensor:
        ops, hidden = self.kernels, self.stages.v4.hidden
        embedded = ops.linear(self.token_norm(ops.take(self.embedding, tokens)), self.token_proj)
        each = ops.concat([embedded] * len(self.taps)).view(-1, hidden)
        return ops.linear(self.state_norm(streams.view(-1, hidden)), self.state_proj, each).view(len(tokens), -1)

    def _append(self, taps: Tensor, last_pages: Tensor, *fields: Tensor) -> None:
        ops, batch, (layer,) = self.kernels, Batch(*fields), self.stages.layers
        streams = self._input(batch.tokens, taps)
        self.stages.remember(layer.input_norm(layer.attention_streams.merged(streams)), batch, self.cache)
        ops.store(self.newest, last_pages, ops.take(streams, batch.logit_rows))

    def run_pass(self, batch: Batch, carried: Carried) -> tuple[Tensor, Carried]:
        ops, stages = self.kernels, self.stages
        streams = stages(
            self._input(batch.tokens, carried[0]) if carried else ops.take(self.newest, batch.tokens), batch, self.cache
        )
        return ops.linear(stages.norm(stages.readout(streams)), self.head), [streams]
