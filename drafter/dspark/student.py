"""A drafter's parameters in the form that trains well, and how they fold into checkpoint tensors."""

import torch
from torch import Tensor

from drafter.dspark.config import DSparkConfig

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
OUTPUTS = ("o_proj.weight", "down_proj.weight")
ALL = slice(None)
RIDGE = 1e-3


def rms(x: Tensor) -> float:
    return float(x.float().square().mean().sqrt())


class Student:
    """A drafter's trainable parameters. Each has a scale near 1, whatever the target's own scales are.

    Each Markov table is a projection of the target's embedding or head plus a free part, so that a token seen
    seldom in training behaves like its neighbours.
    """

    def __init__(self, config: DSparkConfig, embedding: Tensor, head: Tensor, tap_scale: Tensor, seed: int) -> None:
        """`head` holds the draft vocabulary's rows, and `tap_scale` the usual size of each tap channel."""
        self.embedding, self.head = embedding, head.float()
        self.centre = embedding.float().mean(0)
        self.spread = rms(embedding - self.centre)
        self.head_features = (self.head - self.head.mean(0)) / self.head.std(0).mean()
        logit_scale = 1.5 / (rms(self.head - self.head.mean(0)) * config.hidden**0.5)
        shapes = {name: shape for name, shape in config.shapes().items() if name not in ("d2t", "t2d")}
        if config.markov:
            shapes |= {"w1_basis": (config.rank, config.hidden), "w2_basis": (config.rank, config.hidden)}
        generator = torch.Generator().manual_seed(seed)
        self.parameters = {name: initial(name, shape, generator).requires_grad_() for name, shape in shapes.items()}
        self.scales: dict[str, Tensor | float] = {"fc.weight": 1 / tap_scale, "norm.weight": logit_scale}
        self.scales |= {name: rms(embedding) for name in shapes if name.endswith(OUTPUTS)}

    def _features(self, tokens: Tensor | slice) -> Tensor:
        return (self.embedding[tokens] - self.centre) / self.spread

    def tensors(self, tokens: Tensor | None = None, columns: Tensor | slice = ALL) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors. Given `tokens`, only those rows of the first Markov table are right.

        `columns` picks from the draft vocabulary.
        """
        tensors = self.parameters | {name: self.parameters[name] * scale for name, scale in self.scales.items()}
        if W1 in tensors:
            tokens = torch.arange(len(self.embedding)) if tokens is None else tokens
            tensors[W1] = tensors[W1].index_add(0, tokens, self._features(tokens) @ tensors.pop("w1_basis").T)
            projected = self.head_features[columns] @ tensors.pop("w2_basis").T
            tensors[W2] = (tensors[W2][columns] + projected) / projected.shape[1] ** 0.5
        return tensors

    @torch.no_grad()
    def adopt(self, tensors: dict[str, Tensor], columns: Tensor) -> None:
        """Sets the parameters from another drafter's checkpoint tensors, as the inverse of `tensors`.

        `columns` places its draft tokens among ours, with -1 for those that we lack. A draft token that it lacks starts
        from the projection that fits the rest.
        """
        values = {name: tensor.float() / self.scales.get(name, 1) for name, tensor in tensors.items()}
        if W1 in values:
            values["w1_basis"], values[W1] = factor(self._features(ALL), values[W1])
            known, w2 = columns[columns >= 0], values[W2][columns >= 0] * values[W2].shape[1] ** 0.5
            values["w2_basis"], free = factor(self.head_features[known], w2)
            values[W2] = torch.zeros_like(self.parameters[W2]).index_copy(0, known, free)
        for name, parameter in self.parameters.items():
            parameter.copy_(values[name])


def factor(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the basis that best maps the features to the table, by ridge regression, and the residual."""
    gram = features.T @ features
    basis = torch.linalg.solve(gram + RIDGE * gram.diagonal().mean() * torch.eye(len(gram)), features.T @ table)
    return basis.T, table - features @ basis


def initial(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if name == "norm.weight":  # with a tied head, all ones would start every slot certain of its own input
        return torch.randn(shape, generator=generator).sign()
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    if name.endswith((*OUTPUTS, "bias", W1, W2, "w2_basis", "confidence_head.proj.weight")):
        return torch.zeros(shape)
    return torch.randn(shape, generator=generator) / shape[1] ** 0.5
