"""A drafter's parameters in the form that trains well, and how they fold into checkpoint tensors."""

import torch
from torch import Tensor

from drafter.dspark.config import DSparkConfig

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
OUTPUTS = ("o_proj.weight", "down_proj.weight")


def rms(x: Tensor) -> float:
    return float(x.float().square().mean().sqrt())


class Student:
    """Every parameter has a scale near 1, whatever the target's own scales are.

    Each Markov table is a projection of the target's embedding or head plus a free part, so that a token seen
    seldom in training behaves like its neighbours.
    """

    def __init__(self, config: DSparkConfig, embedding: Tensor, head: Tensor, tap_scale: Tensor, seed: int) -> None:
        """`head` holds the draft vocabulary's rows, and `tap_scale` the usual size of each tap channel."""
        self.embedding, self.head, self.tap_scale = embedding, head.float(), tap_scale
        self.embedding_scale = rms(embedding)
        self.centre = embedding.float().mean(0)
        self.spread = rms(embedding - self.centre)
        self.head_features = (self.head - self.head.mean(0)) / self.head.std(0).mean()
        self.logit_scale = 1.5 / (rms(self.head - self.head.mean(0)) * config.hidden**0.5)
        shapes = {name: shape for name, shape in config.shapes().items() if name not in ("d2t", "t2d")}
        if config.markov:
            shapes |= {"w1_basis": (config.rank, config.hidden), "w2_basis": (config.rank, config.hidden)}
        generator = torch.Generator().manual_seed(seed)
        self.parameters = {name: initial(name, shape, generator).requires_grad_() for name, shape in shapes.items()}

    def tensors(self, tokens: Tensor | None = None) -> dict[str, Tensor]:
        """The checkpoint's tensors. Given `tokens`, only those rows of the first Markov table are right."""
        tensors = dict(self.parameters)
        tensors["fc.weight"] = tensors["fc.weight"] / self.tap_scale
        tensors["norm.weight"] = tensors["norm.weight"] * self.logit_scale
        tensors |= {name: tensors[name] * self.embedding_scale for name in tensors if name.endswith(OUTPUTS)}
        if W1 in tensors:
            tokens = torch.arange(len(self.embedding)) if tokens is None else tokens
            features = (self.embedding[tokens] - self.centre) / self.spread
            tensors[W1] = tensors[W1].index_add(0, tokens, features @ tensors.pop("w1_basis").T)
            rank = tensors[W2].shape[1]
            tensors[W2] = (tensors[W2] + self.head_features @ tensors.pop("w2_basis").T) / rank**0.5
        return tensors


def initial(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if name == "norm.weight":  # with a tied head, all ones would start every slot certain of its own input
        return torch.randn(shape, generator=generator).sign()
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    if name.endswith((*OUTPUTS, "bias", W1, W2, "w2_basis", "confidence_head.proj.weight")):
        return torch.zeros(shape)
    return torch.randn(shape, generator=generator) / shape[1] ** 0.5
