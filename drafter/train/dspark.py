"""The student for DSpark, DFlash and DFlash2, which share a backbone that drafts a block in one pass."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from drafter.config import HEAD
from drafter.dspark.config import OWN, DSparkConfig
from drafter.dspark.heads import Chain, Selector
from drafter.dspark.model import After, Backbone
from drafter.dspark.user_head import Head, checked_logits
from drafter.train.attention import BlockAttention
from drafter.train.examples import Blocks
from drafter.train.student import OUTPUTS, Frozen, Outputs, Student, rms
from target.checkpoint.hf import Shapes
from target.kernels.loader import Loader
from target.kernels.ops import Kernels

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
PREDECESSORS, SUCCESSORS = (f"candidate_selector.{name}_codebook" for name in ("predecessor", "successor"))
GATE = "candidate_selector.hidden_projection.weight"
BASES = "w1_basis", "w2_basis"
ZEROS = W1, W2, PREDECESSORS, SUCCESSORS, "w2_basis", "confidence_head.proj.weight", "kernel_projection.weight"
ALL = slice(None)
RIDGE = 1e-3


def factor(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the basis that best maps the features to the table, by ridge regression, and the residual."""
    gram = features.T @ features
    basis = torch.linalg.solve(gram + RIDGE * gram.diagonal().mean() * torch.eye(len(gram)), features.T @ table)
    return basis.T, table - features @ basis


def run_blocks(
    backbone: Backbone, batch: Sequence[Blocks], x: Tensor, slots: int, after: After | None = None
) -> Tensor:
    """Returns the hidden states [blocks, slots, hidden]."""
    ops, masks = backbone.kernels, backbone.config.masks
    anchors, rows = [blocks.anchors for blocks in batch], [len(blocks.taps) for blocks in batch]
    taps = torch.cat([blocks.taps for blocks in batch])
    contexts = backbone.context(taps, ops.put(torch.cat([torch.arange(length) for length in rows])))
    attentions = {mask: BlockAttention(mask, anchors, rows, slots, x) for mask in set(masks)}

    def attend(layer: int, *qkv: Tensor) -> Tensor:
        q, *block = (part.unflatten(0, (-1, slots)) for part in qkv)
        return attentions[masks[layer]](q, block, contexts[layer])

    positions = ops.put(torch.cat(anchors)[:, None] + torch.arange(slots))
    return backbone.block(x, positions.flatten(), attend, slots, after).unflatten(0, (-1, slots))


class BlockStudent(Student):
    """A block drafter in training.

    The two tables of a Markov head or a selector are each a projection of the embedding or the head, plus a free part,
    so that a token seen seldom in training behaves like its neighbours.
    """

    config: DSparkConfig

    def __init__(self, config: DSparkConfig, frozen: Frozen, kernels: Kernels, seed: int, head: Head | None) -> None:
        """`head` is a user's."""
        self.tables = (W1, W2) if config.markov else (PREDECESSORS, SUCCESSORS) if config.shortlist else ()
        self.rank = config.rank or config.selector_rank
        super().__init__(config, frozen, kernels, seed)
        self.centre = frozen.embedding.mean(0, dtype=torch.float32)
        self.spread = (rms(frozen.embedding) ** 2 - rms(self.centre) ** 2) ** 0.5
        self.head_spread = float(self.centred_head.std(0).mean())
        residual = rms(frozen.embedding) * config.embedding_scale
        self.scales |= {name: residual for name in self.parameters if name.endswith(OUTPUTS)}
        if config.shortlist:
            self.scales[GATE] = 1 / self.scales["norm.weight"]
        self.own_head = head and head.to(kernels.device)
        self.parameters |= {OWN + name: value for name, value in (head.named_parameters() if head else ())}

    def shapes(self) -> Shapes:
        bases: Shapes = dict.fromkeys(BASES if self.tables else (), (self.rank, self.config.hidden))
        return super().shapes() | bases

    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if name.endswith("base_kernel"):  # a convolution starts as the identity
            return F.pad(torch.ones(shape[0], 1, shape[2]), (0, 0, 0, shape[1] - 1))
        return torch.zeros(shape) if name.endswith(ZEROS) else super().initial(name, shape, generator)

    def role(self, name: str) -> str:
        return "table" if name in self.tables or name.endswith("base_kernel") else super().role(name)

    @property
    def prefixes(self) -> bool:
        return self.config.causal

    def _features(self, tokens: Tensor | slice) -> Tensor:
        return (self.frozen.embedding[tokens] - self.centre) / self.spread

    def _tensors(self, tokens: Tensor | slice, columns: Tensor | slice, head: Tensor) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors, but only those rows of the tables. `head` has the rows of `columns`."""
        ops, tensors = self.kernels, self.scaled()
        if self.tables:
            (first, second), (first_basis, second_basis) = self.tables, map(tensors.pop, BASES)
            features = ops.put(self._features(tokens)).to(head.dtype)
            tensors[first] = tensors[first][tokens] + features @ first_basis.to(head.dtype).T
            projected = head @ (second_basis / self.head_spread).to(head.dtype).T
            tensors[second] = (tensors[second][columns] + projected) / self.rank**0.5
        return tensors

    def tensors(self) -> dict[str, Tensor]:
        buffers = {OWN + name: value for name, value in (self.own_head.state_dict() if self.own_head else {}).items()}
        return buffers | self._tensors(ALL, ALL, self.kernels.put(self.centred_head))

    def adopt(self, tensors: Mapping[str, Tensor], columns: Tensor) -> None:
        """A draft token that the other drafter lacks starts from the projection that fits the rest."""
        values = dict(tensors)
        if self.tables:
            first, second = self.tables
            values[BASES[0]], values[first] = factor(self._features(ALL), values[first].float())
            known, rows = columns[columns >= 0], values[second][columns >= 0].float() * self.rank**0.5
            values[BASES[1]], free = factor(self.centred_head[known] / self.head_spread, rows)
            values[second] = torch.zeros(len(self.head), self.rank).index_copy(0, known, free)
        super().adopt(values, columns)

    def inputs(self, tokens: Tensor, slots: int) -> Tensor:
        """Returns the embeddings of each block's anchor and mask tokens."""
        masked = F.pad(tokens[:, :1], (0, slots - 1), value=self.config.mask_token)
        return self.embed(masked.flatten()) * self.config.embedding_scale

    def run(self, batch: Sequence[Blocks], tokens: Tensor, columns: Tensor | slice, labels: Tensor) -> Outputs:
        ops, config, k = self.kernels, self.config, tokens.shape[1] - 1
        distinct, places = tokens[:, :-1].unique(return_inverse=True)
        previous, head = ops.put(places), self.head[columns]
        tensors = self._tensors(distinct, columns, head)
        tensors |= {f"{name}.weight": tensors[name] for name in (PREDECESSORS, SUCCESSORS) if name in tensors}
        if config.logit_cap:  # which is not the same for a centred head
            head = ops.put(self.frozen.head[columns])
        weights, slots = Loader(tensors | {HEAD: head}, ops), config.slots_for(k)

        hidden = run_blocks(Backbone(config, weights), batch, self.inputs(tokens, slots), slots)
        chain, drafting = Chain(config, weights), slice(config.first_slot, config.first_slot + k)
        logits, confidence = chain.forced(hidden, previous)
        if self.own_head:
            inputs = (
                hidden[:, drafting].flatten(0, 1).float(),
                ops.put(tokens[:, :-1].flatten()),
                logits.flatten(0, 1).float(),
            )
            logits = checked_logits(self.own_head, *inputs, ops.put(self.vocabulary.ids[columns])).view(logits.shape)
        if chain.selector:
            return select(chain, hidden[:, drafting], logits, previous, labels)
        return Outputs(logits, confidence)


def select(chain: Chain, hidden: Tensor, logits: Tensor, previous: Tensor, labels: Tensor) -> Outputs:
    """Runs DFlash2's selector. For its loss, a label that is not on the shortlist replaces the weakest token there."""
    ops, selector = chain.kernels, chain.selector
    assert isinstance(selector, Selector)
    gates = ops.linear(hidden, selector.gate) * ops.take(selector.predecessors, previous)
    shortlist = logits.topk(min(selector.count, logits.shape[-1])).indices
    candidates = torch.cat([shortlist, labels.clamp(min=0)[..., None]], -1)
    scores = (
        logits.gather(-1, candidates) + (ops.take(selector.successors, candidates) * gates[:, :, None]).sum(-1)
    ).float()
    choices = shortlist.gather(-1, scores[..., :-1].argmax(-1, keepdim=True))[..., 0]
    listed = (shortlist == labels[..., None]).any(-1)
    rivals = torch.cat([scores[..., :-2], torch.where(listed, scores[..., -2], scores[..., -1])[..., None]], -1)
    return Outputs(logits, None, (rivals.logsumexp(-1) - scores[..., -1]) * (labels >= 0), choices)
