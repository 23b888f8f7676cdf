"""The loop of the drafters that need one pass for each draft."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from drafter.base import Drafter, Proposal, Text
from drafter.draws import drawn_from, sampling_inputs
from target.batch import Batch, lay_out_chain
from target.capture import Captured
from target.kernels.reference import Kernels
from target.padding import pad_requests


class ChainDrafter(Drafter):
    """A drafter with one pass for each draft. All K passes are captured as one step, so the host reads only once."""

    kernels: Kernels
    vocab: int
    draft: Captured[tuple[list[Tensor], list[Tensor]]]  # `_draft`, which `allocate` captures

    @abstractmethod
    def first_input(self, text: Text) -> int:
        """Returns what the first pass gets as its token."""

    @abstractmethod
    def run_pass(self, batch: Batch, carried: Any) -> tuple[Tensor, Any]:
        """Runs one row for each text. Returns the logits, and what the next pass gets; the first gets None."""

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        lines = pad_requests(texts) if self.captures else texts
        fields = lay_out_chain([(len(text.tokens) - 1 - self.lookahead, text.pages) for text in lines], k)
        firsts = np.array([self.first_input(text) for text in lines], np.int64)
        tokens, logits = self.draft(firsts, *fields, np.arange(len(lines)), *sampling_inputs(lines, k))
        drafts = zip(*self.kernels.read(tokens), strict=True)
        return [
            Proposal(list(draft), None, drawn_from(self.kernels, logits, line, text, self.vocab))
            for line, (text, draft) in enumerate(zip(texts, drafts, strict=False))
        ]

    def _draft(self, firsts: Tensor, *inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        positions, slots, ranges, pages, every_row, filters, keys = inputs
        tokens, logits, carried = [firsts], [], None
        for n in range(len(keys)):
            batch = Batch(tokens[-1], positions[n], slots[n], ranges[n], pages, every_row)
            scores, carried = self.run_pass(batch, carried)
            logits.append(scores)
            tokens.append(self.kernels.sample(scores, filters, keys[n]))
        return tokens[1:], logits
