"""DSpine behind the loop's interface."""

from torch import Tensor

from drafter.dspark.drafter import DSpark
from drafter.dspark.model import Attend
from drafter.dspine.config import DSpineConfig
from drafter.dspine.model import Injection, Spine
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix


class DSpine(DSpark):
    """Drafts a block in one pass. Each draft then redoes the last injection with the code of the token before it."""

    config: DSpineConfig

    def __init__(self, config: DSpineConfig, weights: Loader, head: Matrix | None = None) -> None:
        super().__init__(config, weights, head)
        self.injection, self.head_rows = Injection(config, weights), weights.table("lm_head")
        self.chain.selector = self._select

    def _hidden(self, x: Tensor, positions: Tensor, attend: Attend, anchors: Tensor) -> Tensor:
        """Each hidden state is followed by what `_select` needs of its slot."""
        spine = Spine(self.injection, anchors)
        hidden = self.backbone.block(x, positions, attend, len(x) // len(anchors), spine)
        return self.kernels.concat([hidden, *spine.receivers])

    def _select(self, h: Tensor, logits: Tensor, previous: Tensor) -> Tensor:
        """Returns logits in which only a slot's candidates have a chance.

        Upstream scores every pair of neighbouring candidates. This scores only the pairs whose first has been drafted.
        """
        ops, config, injection = self.kernels, self.config, self.injection
        _, x, gate = h.split([config.hidden, config.hidden, config.message], 1)
        redone = self.backbone.norm(injection.write(config.depth - 1, x, gate, injection.codes_of(previous)))
        _, tokens = ops.children(logits, config.candidates)
        rows = ops.take(self.head_rows, tokens.flatten()).unflatten(0, tokens.shape)
        ones = injection.ones[: config.hidden].expand_as(redone)
        return ops.rescore(tokens, ops.zeros(*tokens.shape), rows, ones, redone, logits.shape[1])
