"""A small model with the target's vocabulary, which writes its drafts one pass at a time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from drafter.base import Proposal, Text, chosen_block
from drafter.chain import Carried, ChainDrafter
from drafter.spec import DrafterSpec
from target.base.errors import UserError
from target.checkpoint.finite import check_finite
from target.checkpoint.hf import Checkpoint
from target.kernels.loader import Loader
from target.kernels.matrix import Packing
from target.models.architecture import Architecture
from target.models.footprint import Footprint, weigh_target
from target.models.load import read_architecture, read_tokenizer
from target.models.target import Target
from target.state.store import Store
from target.step.batch import Batch, Chunk, lay_out
from target.step.capture import captured
from target.step.padding import pad_rows
from target.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

USUAL_BLOCK = 4
MOST_PADDING = 1024  # ids by which two vocabularies may differ at their ends


class SmallModel(ChainDrafter):
    """A draft model with its own KV cache in the engine's pages. Observing skips the rows that drafting filled."""

    name = "small model"

    def __init__(self, model: Target, block: int, vocab: int) -> None:
        self.model, self.kernels, self.vocab = model, model.kernels, vocab
        self.captures = self.kernels.uses_graphs
        self.block, self.scratch, self.context = block, block, model.architecture.context
        self.common = min(vocab, model.architecture.vocab)
        self.pools = [*map(model.architecture.pools, range(model.architecture.depth))]
        self.drafted: dict[int, Chunk] = {}  # by the id of their request's page list

    def attach(self, store: Store) -> None:
        super().attach(store)
        self.append = captured(self.kernels, self._append)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self.common else 0 for token in tokens]

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:
        drafted, self.drafted, missing = self.drafted, {}, []
        for tokens, start, pages, _ in chunks:
            tokens, held = self._known(tokens)[: max(self.context - start, 0)], drafted.get(id(pages))
            rows = held.tokens if held and held.start == start else []
            same = next((n for n, token in enumerate(tokens) if n >= len(rows) or token != rows[n]), len(tokens))
            if same < len(tokens):
                missing.append(Chunk(tokens[same:], start + same, pages))
        if missing:
            self.append(*(pad_rows(lay_out(missing)) if self.captures else lay_out(missing)))

    def _append(self, *fields: Tensor) -> None:
        self.model.forward(Batch(*fields), self.cache)

    def first_input(self, text: Text) -> int:
        return self._known(text.tokens[-1:])[0]

    def run_pass(self, batch: Batch, carried: Carried) -> tuple[Tensor, Carried]:
        logits, _ = self.model.forward(batch, self.cache)
        assert logits is not None
        return logits[:, : self.common], ()

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        proposals = super().propose(texts, k)
        self.drafted = {
            id(text.pages): Chunk([self.first_input(text), *proposal.tokens[:-1]], len(text.tokens) - 1, text.pages)
            for text, proposal in zip(texts, proposals, strict=True)
        }
        return proposals

    def drafted_tree(self, text: Text, tokens: list[int], parents: list[int]) -> None:
        """Notes the rows that lie where a chain's would. Observing computes the other accepted ones again."""
        straight = next((node for node, parent in enumerate(parents) if parent != node - 1), len(parents))
        self.drafted[id(text.pages)] = Chunk(tokens[: 1 + straight], len(text.tokens) - 1, text.pages)


def check_vocabularies(ours: Tokenizer, theirs: Tokenizer, sizes: tuple[int, int]) -> None:
    """Raises unless the two vocabularies agree. They may differ in padding, and in tokens that only one has."""
    if abs(sizes[0] - sizes[1]) > MOST_PADDING:
        problem = f"it has {sizes[0]:,} tokens, and the target {sizes[1]:,}"
    elif ours.backend and theirs.backend:
        mine, other = ({id: token for token, id in t.backend.get_vocab().items()} for t in (ours, theirs) if t.backend)
        different = (id for id in sorted(mine.keys() & other.keys()) if mine[id] != other[id])
        if (id := next((id for id in different if "[PAD" not in mine[id] + other[id]), None)) is None:
            return
        problem = f"its token {id} is {mine[id]!r}, and the target's is {other[id]!r}"
    else:
        return
    raise UserError(f"{ours.path} has another vocabulary: {problem}. Use a small model of the target's family.")


@dataclass(frozen=True)
class SmallModelSpec(DrafterSpec):
    """The headers of a small model whose vocabulary fits the target's."""

    checkpoint: Checkpoint
    architecture: Architecture
    quant: str

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, target: Architecture, tokenizer: Tokenizer, k: int | None, quant: str
    ) -> "SmallModelSpec":
        architecture = read_architecture(checkpoint)
        if any(pool.window or pool.ratio != 1 for pool in architecture.all_pools):
            kept = "a recurrent state" if architecture.recurrent else "a sliding or compressed cache"
            own = ", or drafter=mtp if the target has that layer"
            raise UserError(f"{checkpoint.path} keeps {kept}, so it cannot be a small model. Use another{own}.")
        check_vocabularies(read_tokenizer(checkpoint), tokenizer, (architecture.vocab, target.vocab))
        return cls(checkpoint, architecture, quant, label=checkpoint.label, block=chosen_block(k, USUAL_BLOCK))

    def footprint(self, target: Packing) -> Footprint:
        packing = target._replace(quant=self.quant)
        pieces = weigh_target(self.architecture, self.checkpoint.weights, packing)
        mapped = tuple(weight for piece in pieces for weight in piece.mapped)
        copied, cache = sum(piece.copied for piece in pieces), sum(piece.cache for piece in pieces)
        return Footprint(mapped, copied, cache, pieces[1].floats)

    def load(self, target: Target) -> SmallModel:
        log.info("Drafter: the small model %s, for %d drafts", self.label, self.block)
        check_finite(self.checkpoint, self.architecture.shapes())
        weights = Loader(self.checkpoint.weights, target.kernels, self.quant, target.weights.repack)
        return SmallModel(Target(self.architecture, self.checkpoint, weights), self.block, target.architecture.vocab)
