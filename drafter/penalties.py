"""Applies the requests' bias, penalties and min_p to a drafter's logits, within its captured step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from drafter.base import Text
from target.kernels.ops import Kernels
from target.step.penalties import FIELDS, NUMBER, PATH, blank_tables


class Penalties:
    """Puts the texts' tables in terms of the drafter's columns, and follows each row's drafts on the device."""

    numbers: np.ndarray  # from a token's number to its column's, which is 0 if the drafter lacks it
    by_token: Tensor  # the same on the device, as [vocab, 1] by id

    def __init__(self, ops: Kernels, vocab: int, ids: Tensor | None) -> None:
        self.ops, self.vocab, self.ids, self.numbered = ops, vocab, ids, False

    def _number(self) -> None:
        ids = np.arange(self.vocab) if self.ids is None else np.array(self.ops.read([self.ids])[0])
        self.numbers = np.zeros(1 + self.vocab, np.float32)
        self.numbers[1 + ids] = 1 + np.arange(len(ids))
        self.by_token, self.numbered = self.ops.put(torch.from_numpy(self.numbers[1:, None].copy())), True

    def tables(self, texts: Sequence[Text]) -> np.ndarray:
        """Returns [texts, FIELDS, size]. The size is 0 if there is nothing to apply."""
        own = {n: text.penalties() for n, text in enumerate(texts) if text.penalises_drafts and text.sampling.adjusted}
        if not own:
            return np.empty((len(texts), FIELDS, 0), np.float32)
        if not self.numbered:
            self._number()
        tables = blank_tables(len(texts), max([table.shape[1] for table in own.values()]))
        for line, table in own.items():
            tables[line, :, : table.shape[1]] = table
        tables[:, NUMBER] = self.numbers[tables[:, NUMBER].astype(np.intp)]
        return tables

    def apply(self, logits: Tensor, tables: Tensor, above: Tensor | None, tokens: Tensor | None) -> Tensor:
        """Penalises in place the rows that follow `tokens`, and returns their paths.

        `above` are the paths of the rows that drafted those tokens, or None for the anchors.
        """
        ops = self.ops
        if above is None or tokens is None:
            paths = ops.zeros(len(logits), PATH)
        else:
            paths = ops.concat([ops.take(self.by_token, tokens), above[:, :-1]])
        ops.penalise(logits, tables, paths)
        return paths


def is_penalised(tables: Tensor) -> bool:
    """A step is recorded by its inputs' shapes, so one with no penalties holds no operation for them."""
    return tables.shape[2] > 0
