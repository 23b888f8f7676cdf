"""A drafter's parameters in the form that trains well, and how they fold into checkpoint tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drafter.config import TrainedConfig
from drafter.train.examples import Blocks
from drafter.train.loss import Drafts, Loss, losses_of
from drafter.train.vocabulary import Vocabulary
from target.checkpoint.hf import Shapes
from target.kernels.ops import Kernels

OUTPUTS = ("o_proj.weight", "down_proj.weight")  # the matrices that add to the residual stream


class Frozen(NamedTuple):
    """What a drafter does not learn. All of it is on the CPU."""

    vocabulary: Vocabulary
    embedding: Tensor  # [vocab, hidden]
    head: Tensor  # [draft vocabulary, hidden]
    tap_scale: Tensor  # the usual size of each tap channel


class Outputs(NamedTuple):
    """A teacher-forced pass's results, for each of k drafts in each block."""

    logits: Tensor  # [blocks, k, columns]
    confidence: Tensor | None = None  # [blocks, k], before the sigmoid
    losses: Tensor | float = 0.0  # [blocks, k]: the method's own, which add to the run's
    choices: Tensor | None = None  # [blocks, k]: the greedy drafts' columns, if they are not the logits' largest
    shortlist: tuple[Tensor, Tensor] | None = None  # [blocks, k, count] each: some columns, and their second logits


def rms(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).square().mean() / x.shape[-1]) ** 0.5


class Student(ABC):
    """A drafter's trainable parameters. Each has a scale near 1, whatever the target's own scales are."""

    progress = 0.0  # the share of the run that is done, for a method whose loss follows a schedule

    def __init__(self, config: TrainedConfig, frozen: Frozen, kernels: Kernels, seed: int) -> None:
        self.config, self.frozen, self.vocabulary, self.kernels = config, frozen, frozen.vocabulary, kernels
        # A softmax ignores what all rows of the head share, and without it bfloat16 keeps more of the logits.
        self.centred_head = frozen.head.float() - frozen.head.float().mean(0)
        generator = torch.Generator().manual_seed(seed)
        self.parameters = {
            name: kernels.put(self.initial(name, shape, generator)).requires_grad_()
            for name, shape in self.shapes().items()
        }
        self.scales: dict[str, Tensor | float] = {"fc.weight": kernels.put(1 / frozen.tap_scale)}
        self.scales["norm.weight"] = 1.5 / (rms(self.centred_head) * config.hidden**0.5)
        self.head = kernels.put(self.centred_head.to(kernels.dtype))

    def shapes(self) -> Shapes:
        return {name: shape for name, shape in self.config.shapes().items() if name not in ("d2t", "t2d")}

    def initial(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if name == "norm.weight":  # with a tied head, all ones would start every slot certain of its own input
            return torch.randn(shape, generator=generator).sign()
        if name.endswith((*OUTPUTS, "bias")):
            return torch.zeros(shape)
        return torch.ones(shape) if len(shape) == 1 else torch.randn(shape, generator=generator) / shape[1] ** 0.5

    def role(self, name: str) -> str:
        """Returns how a parameter is optimised: as a backbone's `matrix`, a `table` or vector, or `other`."""
        if self.parameters[name].ndim == 1:
            return "table"
        return "matrix" if name.startswith(("fc.", "layers.")) and "_conv." not in name else "other"

    def scaled(self) -> dict[str, Tensor]:
        return self.parameters | {name: self.parameters[name] * scale for name, scale in self.scales.items()}

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns the embeddings of tokens that are on the CPU. The table stays there, as a step reads little of it."""
        distinct, places = tokens.unique(return_inverse=True)
        return self.kernels.put(self.frozen.embedding[distinct]).to(self.kernels.dtype)[self.kernels.put(places)]

    def tensors(self) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors, without the embedding, the head and the vocabulary map."""
        return self.scaled()

    @torch.no_grad()
    def adopt(self, tensors: Mapping[str, Tensor], columns: Tensor) -> None:
        """Sets the parameters from another drafter's checkpoint tensors, as the inverse of `tensors`.

        `columns` places its draft tokens among ours, with -1 for those that we lack.
        """
        for name in self.parameters.keys() & tensors.keys():
            self.parameters[name].copy_(self.kernels.put(tensors[name]).float() / self.scales.get(name, 1))

    @property
    def prefixes(self) -> bool:
        """Whether a block's first drafts can be trained without running the rest."""
        return True

    def losses(self, loss: Loss, drafts: Drafts, outputs: Outputs, supervised: Tensor) -> Tensor:
        """Returns each draft's whole loss, from the run's `loss` and the method's own."""
        return losses_of(loss, drafts) + outputs.losses

    @abstractmethod
    def run(self, batch: Sequence[Blocks], tokens: Tensor, columns: Tensor | slice, labels: Tensor) -> Outputs:
        """Runs all blocks with the true previous tokens, and scores those `columns` of the draft vocabulary.

        `tokens` [blocks, 1 + k], on the CPU, are the anchors and the labels. `labels` are the labels' columns.
        """
