"""How a drafter that has logits draws its tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafter.base import Proposal, Text
from drafter.penalties import Penalties, is_penalised
from target.kernels.ops import Kernels
from target.kernels.reference.trees import NO_CHANCE, SURE
from target.step.sampling import Stream

RIVALS = 4  # the tokens whose noise a sampled draft's confidence weighs, its own included
HEAD_SHARE = 0.25  # of that confidence's log odds, the part from a confidence head, which cannot see the noise


class Link(NamedTuple):
    """One position of a chain, for each of a batch of chains."""

    logits: Tensor  # [chains, draft vocabulary]
    confidence: Tensor | None  # [chains, 1], before the sigmoid
    token: Tensor  # [chains], target ids


def noise_key(text: Text, position: int) -> int:
    """Returns the key of a draft's sampling noise.

    A drafter that shares the target's noise tends to pick its token, but rejection sampling needs independent noise.
    """
    sampling = text.sampling
    if sampling.greedy:
        return 0
    if text.fresh_noise:
        return sampling.key(Stream.ROUND, len(text.tokens) << 16 | position)
    return sampling.key(Stream.TARGET if text.shares_noise else Stream.DRAFT, len(text.tokens) + position)


class Drawer:
    """Turns one drafter's logits into drafts, by each request's own bias, penalties, filters and noise.

    `ids` are the target's tokens that a reduced vocabulary's columns stand for.
    """

    def __init__(self, ops: Kernels, vocab: int, ids: Tensor | None) -> None:
        self.ops, self.vocab, self.ids = ops, vocab, ids
        self.penalties = Penalties(ops, vocab, ids)

    def inputs(self, texts: Sequence[Text], k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the filters [texts, 3], the noise keys [k, texts] and the penalties' tables."""
        keys = [[noise_key(text, position) for text in texts] for position in range(k)]
        filters = np.array([text.sampling.filters for text in texts], np.float32)
        return filters, np.array(keys, np.int64), self.penalties.tables(texts)

    def chooser(self, filters: Tensor, keys: Tensor, tables: Tensor) -> Callable[[int, Tensor], Tensor]:
        """Returns a function from each position of a chain, in turn, and its logits to its drafts.

        It penalises the logits in place, so that they are those that the drafts are drawn from.
        """
        paths = tokens = None

        def choose(position: int, logits: Tensor) -> Tensor:
            nonlocal paths, tokens
            if is_penalised(tables):
                paths = self.penalties.apply(logits, tables, paths, tokens)
            tokens = self.ops.fused.sample(logits, filters, keys[position], self.ids)
            return tokens

        return choose

    def children(
        self, logits: Tensor, width: int, filters: Tensor, keys: Tensor, drawn: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the log chances and tokens of each row's children, among which is the draft of a chain."""
        drawn = self.ops.fused.sample(logits, filters, keys, self.ids) if drawn is None else drawn
        return self.ops.children(logits, min(width, logits.shape[1]), filters, keys, self.ids, drawn)

    def proposals(
        self, texts: Sequence[Text], links: Sequence[Link], filters: np.ndarray, keys: np.ndarray
    ) -> list[Proposal]:
        """Reads a chain for each text, in one transfer. Its confidences use the noise, where the target shares it."""
        weighed = [text.weighs_noise and not text.sampling.greedy for text in texts]
        rivals = self._rivals(links, filters, keys) if any(weighed) else []
        heads = [link.confidence for link in links if link.confidence is not None]
        read, k = self.ops.read([*(link.token for link in links), *heads, *rivals]), len(links)
        proposals = []
        for line, text in enumerate(texts):
            own = [values[line] for values in read]
            drafts, odds, found = own[:k], [head[0] for head in own[k : k + len(heads)]], own[k + len(heads) :]
            if weighed[line]:
                noisy = [*map(odds_among, drafts, found[0::2], found[1::2])]
                odds = [a + HEAD_SHARE * (b - a) for a, b in zip(noisy, odds or noisy, strict=True)]
            confidences = [0.5 + 0.5 * math.tanh(logit / 2) for logit in odds]
            proposals.append(Proposal(drafts, confidences or None, self._probabilities(links, line, text)))
        return proposals

    def _rivals(self, links: Sequence[Link], filters: np.ndarray, keys: np.ndarray) -> list[Tensor]:
        """Returns each position's `children`. This is outside the captured step, which greedy requests share."""
        settings, noise = (self.ops.put(torch.from_numpy(array)) for array in (filters, keys))
        pairs = zip(links, noise, strict=True)
        return [part for link, key in pairs for part in self.children(link.logits, RIVALS, settings, key, link.token)]

    def _probabilities(self, links: Sequence[Link], line: int, text: Text) -> Tensor | None:
        if not text.needs_probabilities:
            return None
        ops, k = self.ops, len(links)
        filters = ops.put(torch.tensor([text.sampling.filters] * k, dtype=torch.float32))
        chances = ops.distribution(ops.concat([link.logits[line : line + 1] for link in links]).view(k, -1), filters)
        q = ops.zeros(k, self.vocab)
        plain(q)[:, slice(chances.shape[1]) if self.ids is None else plain(self.ids)] = plain(chances)
        return q


def odds_among(token: int, chances: list[float], tokens: list[int]) -> float:
    """Returns the log odds of a token, from the log chances of some children."""
    chance = min(chances[tokens.index(token)] if token in tokens else NO_CHANCE, -SURE)
    return chance - math.log(-math.expm1(chance))


def plain(tensor: Tensor) -> Any:
    """Returns a CPU tensor as an array, as torch's threads would compete with the kernels'. Others stay tensors."""
    return tensor.numpy() if tensor.is_cpu else tensor


def rows_of(tensor: Tensor, rows: list[int]) -> Tensor:
    """Copies rows, on the CPU in NumPy, as torch's threads would compete with the kernels'."""
    return torch.from_numpy(tensor.numpy()[rows]) if tensor.is_cpu else tensor[rows]
