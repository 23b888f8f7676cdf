"""A user's own head on a block drafter, which is trained with it and then drafts with it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from drafter.base import Drafter
from drafter.draws import Link
from drafter.dspark.config import OWN, DSparkConfig
from drafter.dspark.drafter import DSpark
from target.base.errors import mistake_of, shown
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.state.store import Store


class Head(torch.nn.Module):
    """Changes a block drafter's logits, given the token before. docs/training.md says how to name your own.

    A subclass is built as `Class(hidden, vocab, **options)`, with the target's sizes.
    """

    def __init__(self, hidden: int, vocab: int) -> None:
        super().__init__()

    def forward(self, hidden: Tensor, previous: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
        """Returns new logits [rows, columns], from hidden [rows, hidden] and previous [rows].

        `ids` [columns] are the tokens that the columns stand for.
        """
        return logits


def checked_logits(head: Head, hidden: Tensor, previous: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
    changed = head(hidden, previous, logits, ids)
    if not (isinstance(changed, Tensor) and changed.shape == logits.shape):
        raise mistake_of(head, f"returned {shown(changed)}. Return logits {list(logits.shape)}.")
    return changed.float()


def load_head(head: Head, tensors: Mapping[str, Tensor]) -> None:
    try:
        head.load_state_dict({name.removeprefix(OWN): value for name, value in tensors.items() if name.startswith(OWN)})
    except RuntimeError as error:
        raise mistake_of(head, f"is not the head that this drafter was trained with. {error}") from error


class DSparkWithHead(DSpark):
    """A block drafter with a user's head. That runs in torch, so the drafts are chains, and are not captured."""

    branches, propose_tree = False, Drafter.propose_tree

    def __init__(self, config: DSparkConfig, weights: Loader, head: Matrix | None, own: Head) -> None:
        super().__init__(config, weights, head)
        load_head(own, {name: weights[name] for name in weights.tensors if name.startswith(OWN)})
        self.own, self.captures = own.to(self.kernels.device).eval(), False
        self.columns = self.kernels.put(torch.arange(config.vocab)) if self.ids is None else self.ids

    def attach(self, store: Store) -> None:
        super().attach(store)
        self.draft = self._draft_with_head  # type: ignore[assignment]

    @torch.no_grad()
    def _draft_with_head(self, *arrays: np.ndarray) -> tuple[Tensor, list[Link]]:
        *block, filters, keys, tables = (self.kernels.put(torch.tensor(array)) for array in arrays)
        hidden, anchors = self._block(len(filters), *block)
        tokens, draw = [anchors], self.drawer.chooser(filters, keys, tables)

        def choose(position: int, logits: Tensor) -> Tensor:
            h = hidden[:, self.config.first_slot + position]
            logits.copy_(checked_logits(self.own, h, tokens[-1], logits, self.columns))
            tokens.append(draw(position, logits))
            return tokens[-1]

        return hidden, self.chain(hidden, anchors, len(keys), choose)
