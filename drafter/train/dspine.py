"""The student for DSpine, with the three losses and the curriculum of its paper.

The losses are `train.loss` on each slot's logits, the same on its shortlist given the true token before, and one minus
the cosine of each layer's guess and the true token's code. Tencent has not published its trainer, so they and their
schedule follow the one in speculators. No DSpine has been trained here for long enough to compare it with the other
methods.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from drafter.dspark.model import Backbone
from drafter.dspine.config import CODEBOOK, DSpineConfig
from drafter.dspine.model import Injection, Spine
from drafter.train.dspark import BlockStudent, run_blocks
from drafter.train.examples import Blocks
from drafter.train.loss import Drafts, Loss, label_loss, losses_of, weighted_mean
from drafter.train.student import Frozen, Outputs
from target.checkpoint.hf import Shapes
from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.kernels.ops import Kernels

PIECE = 4096  # rows of the head that are in float32 at a time
LEAST_VARIANCE = 1e-6
LEAST_MASS = 1e-4  # of the target's distribution on a slot's candidates, for their scores to have a loss
GUESS_WEIGHT, GUESS_WARM_UP = 0.5, 0.04  # the guesses' loss, and the share of the run over which it rises
TOLD, TOLD_UNTIL = 0.5, 1 / 3  # the most blocks that are told the true tokens, and the share of the run that tells any


def token_codes(head: Tensor, size: int, ops: Kernels) -> tuple[Tensor, Tensor]:
    """Returns each token's code, and the axes [size, hidden] that it is on.

    The axes are the principal ones of the head's unit rows. A code is such a row, whitened, at unit length.
    """

    def unit(rows: Tensor) -> Tensor:
        return F.normalize(ops.put(rows).float(), dim=1)

    pieces = head.split(PIECE)
    mean = torch.stack([unit(rows).sum(0) for rows in pieces]).sum(0) / len(head)
    gram = mean.new_zeros(len(mean), len(mean))
    for rows in pieces:
        centred = unit(rows) - mean
        gram.addmm_(centred.T, centred)
    variances, axes = (part[..., -size:] for part in torch.linalg.eigh(gram))
    whiten = axes * variances.clamp(min=LEAST_VARIANCE).rsqrt()
    return torch.cat([F.normalize((unit(rows) - mean) @ whiten, dim=1).bfloat16() for rows in pieces]), axes.T


class TaughtSpine(Spine):
    """A pass that knows the true tokens. It scores each layer's guesses, and tells some blocks the truth."""

    def __init__(self, injection: Injection, tokens: Tensor, told: Tensor | None) -> None:
        """`tokens` [blocks, slots] are the anchors and labels. The first half of the layers tell the `told` blocks."""
        super().__init__(injection, tokens[:, 0])
        self.truth, self.told, self.errors = injection.codes_of(tokens), told, list[Tensor]()

    def sent(self, layer: int, guesses: Tensor) -> Tensor:
        if self.told is not None and layer < math.ceil(self.injection.config.depth / 2):
            guesses = torch.where(self.told[:, None, None], self.truth, guesses.view_as(self.truth)).flatten(0, 1)
        return super().sent(layer, guesses)

    def __call__(self, layer: int, rows: Rows) -> Tensor:
        x = super().__call__(layer, rows)
        guesses = self.injection.read(layer, x).view_as(self.truth)
        self.errors.append(1 - F.cosine_similarity(guesses[:, 1:].float(), self.truth[:, 1:].float(), 2))
        return x


class DSpineStudent(BlockStudent):
    """A DSpine in training. The codebook is fixed, and each injection starts as the identity."""

    config: DSpineConfig

    def __init__(
        self, config: DSpineConfig, frozen: Frozen, kernels: Kernels, seed: int, codebook: Tensor | None
    ) -> None:
        """`codebook` is that of the drafter that the run starts from."""
        super().__init__(config, frozen, kernels, seed, None)
        if codebook is None:
            codebook, axes = token_codes(frozen.head, config.code, kernels)
            for layer in range(config.depth):  # the head reads the stream through the final norm's signs
                self.parameters[f"injection.readouts.{layer}.weight"].data.copy_(
                    axes * self.parameters["norm.weight"].data
                )
        self.codebook = kernels.put(codebook)

    def shapes(self) -> Shapes:
        return {name: shape for name, shape in super().shapes().items() if name != CODEBOOK}

    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        silent = name.startswith(("injection.writes.", "injection.predecessor_gate."))
        return torch.zeros(shape) if silent else super().initial(name, shape, generator)

    def tensors(self) -> dict[str, Tensor]:
        return self.scaled() | {CODEBOOK: self.codebook}

    def _told(self, batch: Sequence[Blocks]) -> Tensor | None:
        """Returns which blocks get the true tokens' codes. An example's anchors come in a random order."""
        share = TOLD * min(1, 2 - 2 * self.progress / TOLD_UNTIL)
        if share <= 0 or not torch.is_grad_enabled():
            return None
        places = [(torch.arange(len(blocks.anchors)) + 0.5) / len(blocks.anchors) for blocks in batch]
        return self.kernels.put(torch.cat(places) < share)

    def run(self, batch: Sequence[Blocks], tokens: Tensor, columns: Tensor | slice, labels: Tensor) -> Outputs:
        ops, config, slots, head = self.kernels, self.config, tokens.shape[1], self.head[columns]
        distinct, places = tokens.unique(return_inverse=True)
        weights = Loader(self.scaled() | {f"{CODEBOOK}.weight": self.codebook[ops.put(distinct)]}, ops)
        backbone, injection = Backbone(config, weights), Injection(config, weights)
        spine = TaughtSpine(injection, ops.put(places), self._told(batch))
        hidden = run_blocks(backbone, batch, self.inputs(tokens, slots), slots, spine)
        hidden, x, gate = (
            part.view(len(tokens), slots, -1)[:, 1:].flatten(0, 1) for part in (hidden, *spine.receivers)
        )
        logits = F.linear(hidden, head).view(*labels.shape, -1)

        redone = backbone.norm(injection.write(config.depth - 1, x, gate, spine.truth[:, :-1].flatten(0, 1)))
        candidates = logits.topk(min(config.candidates, len(head))).indices
        scores = (ops.take(head, candidates) * redone.view(*labels.shape, 1, -1)).sum(3)
        choices = candidates.gather(2, scores.argmax(2, keepdim=True))[..., 0]
        return Outputs(logits, None, torch.stack(spine.errors).sum(0), choices, (candidates, scores))

    def losses(self, loss: Loss, drafts: Drafts, outputs: Outputs, supervised: Tensor) -> Tensor:
        """The run's loss is on the logits, and again on the candidates. The cross-entropy weighs the guesses' loss."""
        assert outputs.shortlist
        candidates, scores = outputs.shortlist
        offsets = (drafts.logits.gather(2, candidates) - outputs.logits.gather(2, candidates)).detach()
        p, matches = drafts.p.gather(2, candidates), candidates == drafts.labels[..., None]
        mass, labels = p.sum(2), torch.where(matches.any(2), matches.int().argmax(2), -1)
        shortlisted = Drafts(scores.float() + offsets, p / mass.clamp(min=LEAST_MASS)[..., None], labels, None)
        entropy = weighted_mean(label_loss(drafts.logits.detach().log_softmax(2), drafts.labels), supervised)
        guessing = GUESS_WEIGHT * min(self.progress / GUESS_WARM_UP, 1) * entropy * outputs.losses
        return losses_of(loss, drafts) + losses_of(loss, shortlisted) * (mass > LEAST_MASS) + guessing
