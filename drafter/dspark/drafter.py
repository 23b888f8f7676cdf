"""DSpark behind the loop's interface, with a paged KV cache of its context."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drafter.base import Proposal, Text
from drafter.cached import CachedDrafter
from drafter.draws import Drawer, Link, plain
from drafter.dspark.config import DSparkConfig
from drafter.dspark.heads import Chain
from drafter.dspark.model import Attend, Backbone
from drafter.penalties import is_penalised
from drafter.trained import target_ids
from drafter.tree import WIDTH, Pick, best_first, grown, search_inputs
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.state.store import Store
from target.step.batch import Chunk, Visible, lay_out
from target.step.capture import captured
from target.step.padding import pad_requests, pad_rows

FEW = 8


class DSpark(CachedDrafter):
    """Drafts a whole block in one pass.

    The block's own keys and values go in the slots past the context, where the next committed rows overwrite them.
    """

    on_device = branches = True
    width = WIDTH

    def __init__(self, config: DSparkConfig, weights: Loader, head: Matrix | None = None) -> None:
        self.config, self.kernels = config, weights.kernels
        self.captures = self.kernels.uses_graphs
        self.name = config.name
        self.block, self.taps, self.scratch = config.block, config.taps, config.slots
        self.context, self.confident = config.context, config.confidence
        self.embedding = weights.table("embed_tokens")
        self.backbone, self.chain = Backbone(config, weights), Chain(config, weights, head)
        self.ids: Tensor | None = (
            self.kernels.put(target_ids(weights["d2t"])) if config.draft_vocab < config.vocab else None
        )
        self.masks, self.pools = list(dict.fromkeys(config.masks)), [config.heads.pools] * config.depth

    def attach(self, store: Store) -> None:
        super().attach(store)
        self.append, self.draft = captured(self.kernels, self._append), captured(self.kernels, self._draft)
        self.grow, self.drawer = captured(self.kernels, self._grow), Drawer(self.kernels, self.config.vocab, self.ids)

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:
        assert taps is not None
        _, positions, slots, *_ = lay_out(chunks)
        if self.captures:
            self.append(*pad_rows([taps, positions, slots]))
            return
        rows, cut = plain(taps), len(positions) // FEW * FEW  # in two parts, so that few shapes have to be recorded
        for part in (slice(cut), slice(cut, None)):
            if len(positions[part]):
                self.append(rows[part], positions[part], slots[part])

    def _append(self, taps: Tensor, positions: Tensor, slots: Tensor) -> None:
        for pools, rows in zip(self.cache.layers, self.backbone.context(taps, positions), strict=True):
            for pool, part in zip(pools, rows, strict=True):
                self.kernels.store(pool, slots, part)

    def _block_inputs(self, lines: Sequence[Text], k: int) -> list[np.ndarray]:
        config, width = self.config, self.config.slots_for(k)
        fillers = [config.mask_token] * (width - 1)
        chunks = [Chunk([text.tokens[-1], *fillers], len(text.tokens) - 1, text.pages) for text in lines]
        tokens, positions, slots, _, pages, _ = lay_out(chunks)
        mask_ranges = [
            [
                (line, *mask.attention_range(chunk.start, slot, width))
                for line, chunk in enumerate(chunks)
                for slot in range(width)
            ]
            for mask in self.masks
        ]
        return [tokens, positions, slots, pages, np.array(mask_ranges, np.int64)]

    def _block(self, blocks: int, tokens: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the hidden states [blocks, slots, hidden], and the anchors."""
        ops, config, (positions, slots, pages, mask_ranges) = self.kernels, self.config, inputs

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            key_pool, value_pool = self.cache.layers[layer]
            ranges = mask_ranges[self.masks.index(config.masks[layer])]
            ops.store(key_pool, slots, k)
            ops.store(value_pool, slots, v)
            return ops.attention(q, key_pool, value_pool, Visible(pages, ranges), config.heads.dim**-0.5)

        x = ops.take(self.embedding, tokens)
        x = x if config.embedding_scale == 1 else ops.scale(x, config.embedding_scale)
        anchors = tokens.view(blocks, -1)[:, 0]
        return self._hidden(x, positions, attend, anchors).unflatten(0, (blocks, -1)), anchors

    def _hidden(self, x: Tensor, positions: Tensor, attend: Attend, anchors: Tensor) -> Tensor:
        return self.backbone.block(x, positions, attend, len(x) // len(anchors))

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        lines = pad_requests(texts) if self.captures else texts
        filters, keys, tables = self.drawer.inputs(lines, k)
        _, links = self.draft(*self._block_inputs(lines, k), filters, keys, tables)
        return self.drawer.proposals(texts, links, filters, keys)

    def _draft(self, *inputs: Tensor) -> tuple[Tensor, list[Link]]:
        *block, filters, keys, tables = inputs
        hidden, anchors = self._block(len(filters), *block)
        return hidden, self.chain(hidden, anchors, len(keys), self.drawer.chooser(filters, keys, tables))

    def propose_tree(self, texts: Sequence[Text], k: int, nodes: int) -> list[Proposal]:
        lines = pad_requests(texts) if self.captures else texts
        filters, keys, tables = self.drawer.inputs(lines, k)
        count = np.zeros(nodes, np.int64)  # a step is captured by its inputs' shapes
        found = self.grow(count, filters, tables, *self._block_inputs(lines, k), *search_inputs(lines, keys))
        return [*map(grown, self.kernels.read([found])[0][: len(texts)])]

    def _grow(self, count: Tensor, filters: Tensor, tables: Tensor, *inputs: Tensor) -> Tensor:
        ops, (*block, frontier, roots, keys, calibration) = self.kernels, inputs
        logits_after = self.chain.branching(*self._block(len(filters), *block), keys.shape[1])
        paths: list[Tensor] = []  # of each node so far

        def expand(pick: Pick) -> tuple[Tensor, Tensor]:
            logits = logits_after(pick)
            if is_penalised(tables):
                above = pick.parents_of(ops, paths) if paths else None
                paths.append(self.drawer.penalties.apply(logits, tables, above, pick.tokens))
            return self.drawer.children(logits, self.width, filters, pick.keys)

        return best_first(ops, expand, len(count), (frontier, roots, keys, calibration))
