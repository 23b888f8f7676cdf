"""The target's captured step: a forward pass, and a sample for each row that has logits."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drafter.base import Drafter
from spec.engine.scheduler import SCORED_ROWS
from target.models.target import Target
from target.state.store import Cache
from target.step.batch import Batch
from target.step.capture import captured
from target.step.padding import pad_rows, padded

Verified = tuple[Tensor | None, Tensor | None, Tensor | None]  # logits, taps and samples


class Verifier:
    """Runs the target over the fields of a `Batch`, and takes the drafter's taps."""

    rows = 0  # the most that the rounds of one step have

    def __init__(self, target: Target, cache: Cache, drafter: Drafter | None) -> None:
        self.target, self.cache, self.drafter = target, cache, drafter
        self.forward, self.revision = captured(target.piecewise, self._forward), cache.store.revision

    def __call__(self, fields: Sequence[np.ndarray], sampling_inputs: Sequence[np.ndarray]) -> Verified:
        """On a GPU the rows are padded, and their count alone decides the step's shape."""
        if self.revision != self.cache.store.revision:
            self.forward = captured(self.target.piecewise, self._forward)
            self.revision = self.cache.store.revision
        if not self.target.piecewise.uses_graphs:
            return self.forward(*fields, *sampling_inputs)
        (*by_row, logit_rows), rows = fields, len(fields[0])
        by_row, wanted = pad_rows(by_row), len(logit_rows)
        room = max(self.rows + SCORED_ROWS * (wanted > self.rows), wanted)
        sampling = (padded(field, min(len(by_row[0]), room)) for field in (logit_rows, *sampling_inputs))
        logits, taps, sampled = self.forward(*by_row, *sampling)
        assert logits is not None and sampled is not None
        taps = None if taps is None else taps[:rows]
        return (logits[:wanted], taps, sampled[:wanted]) if wanted else (None, taps, None)

    def _forward(self, *inputs: Tensor) -> Verified:
        *batch, filters, keys = inputs
        logits, taps = self.target.forward(Batch(*batch), self.cache, self.drafter.taps if self.drafter else ())
        ops = self.target.kernels
        return logits, taps, None if logits is None else ops.finite(logits, ops.fused.sample(logits, filters, keys))
