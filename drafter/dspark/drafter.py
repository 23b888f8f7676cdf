"""DSpark behind the loop's interface, with its paged context cache."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from drafter.base import Drafter, Proposal, Text
from drafter.dspark.config import DSparkConfig
from drafter.dspark.heads import Chain, Link
from drafter.dspark.model import Backbone
from target.batch import PAGE_SIZE, Chunk, lay_out
from target.capture import Captured
from target.checkpoint.loader import Loader
from target.sampling import Stream


class DSpark(Drafter):
    """The block's own keys go in the slots past the context, where the next committed rows overwrite them."""

    def __init__(self, config: DSparkConfig, weights: Loader) -> None:
        self.config, self.kernels = config, weights.kernels
        self.name = "DSpark" if config.markov else "DFlash"
        self.block, self.taps, self.scratch = config.block, config.taps, config.slots
        self.context, self.confident = config.context, config.confidence
        self.embedding = weights.table("embed_tokens")
        self.backbone, self.chain = Backbone(config, weights), Chain(config, weights)
        self.ids = target_ids(weights["d2t"]) if config.draft_vocab < config.vocab else None
        self.sights = list(dict.fromkeys(config.sights))

    def allocate(self, pages: int) -> None:
        shape = pages * PAGE_SIZE, self.config.heads.keys, self.config.heads.dim
        self.cache = [[torch.empty(shape, dtype=self.kernels.dtype) for _ in "kv"] for _ in self.config.sights]
        self.append, self.draft = Captured(self.kernels, self._append), Captured(self.kernels, self._draft)

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:
        assert taps is not None
        _, positions, slots, *_ = lay_out(chunks)
        self.append(taps.numpy(), positions, slots)

    def _append(self, taps: Tensor, positions: Tensor, slots: Tensor) -> None:
        for pools, rows in zip(self.cache, self.backbone.context(taps, positions), strict=True):
            for pool, part in zip(pools, rows, strict=True):
                self.kernels.store(pool, slots, part)

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        config, width = self.config, self.config.slots_for(k)
        masks = [config.mask_token] * (width - 1)
        chunks = [Chunk([text.tokens[-1], *masks], len(text.tokens) - 1, text.pages) for text in texts]
        tokens, positions, slots, _, pages, _ = lay_out(chunks)
        reaches = [
            [
                (line, *sight.reach(chunk.start, slot, width))
                for line, chunk in enumerate(chunks)
                for slot in range(width)
            ]
            for sight in self.sights
        ]
        filters = np.array([text.sampling.filters for text in texts], np.float32)
        keys = np.array([[noise_key(text, position) for text in texts] for position in range(k)], np.int64)
        _, links = self.draft(tokens, positions, slots, pages, np.array(reaches, np.int64), filters, keys)

        drafts = zip(*(link.token.tolist() for link in links), strict=True)
        logits = [link.confidence.tolist() for link in links if link.confidence is not None]
        return [
            Proposal(
                list(draft),
                [0.5 + 0.5 * math.tanh(logit[line][0] / 2) for logit in logits] or None,
                self._probabilities(links, line, text),
            )
            for line, (text, draft) in enumerate(zip(texts, drafts, strict=True))
        ]

    def _draft(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        pages: Tensor,
        reaches: Tensor,
        filters: Tensor,
        keys: Tensor,
    ) -> tuple[Tensor, list[Link]]:
        ops, blocks = self.kernels, len(pages)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            (key_pool, value_pool), reach = self.cache[layer], reaches[self.sights.index(self.config.sights[layer])]
            ops.store(key_pool, slots, k)
            ops.store(value_pool, slots, v)
            return ops.attention(q, key_pool, value_pool, pages, reach, self.config.heads.dim**-0.5)

        def choose(position: int, logits: Tensor) -> Tensor:
            return ops.sample(logits, filters, keys[position], self.ids)

        hidden = self.backbone.block(ops.take(self.embedding, tokens), positions, attend).unflatten(0, (blocks, -1))
        return hidden, self.chain(hidden, tokens.view(blocks, -1)[:, 0], len(keys), choose)

    def _probabilities(self, links: list[Link], line: int, text: Text) -> Tensor | None:
        if text.sampling.greedy or text.sampling.rule != "ratio":
            return None
        filters = torch.tensor([text.sampling.filters], dtype=torch.float32)
        q = np.zeros((len(links), self.config.vocab), np.float32)
        columns = slice(None) if self.ids is None else self.ids.numpy()
        for row, link in zip(q, links, strict=True):
            row[columns] = self.kernels.distribution(link.logits[line : line + 1], filters)[0].numpy()
        return torch.from_numpy(q)


def target_ids(d2t: Tensor) -> Tensor:
    """The files store each draft token's offset from its target id."""
    return torch.arange(len(d2t)) + d2t.long()


def noise_key(text: Text, position: int) -> int:
    """Under `match` the drafter shares the target's noise; under `ratio` it must not."""
    sampling = text.sampling
    stream = Stream.TARGET if sampling.rule == "match" else Stream.DRAFT
    return 0 if sampling.greedy else sampling.key(stream, len(text.tokens) + position)
