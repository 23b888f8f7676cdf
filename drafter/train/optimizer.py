"""The optimizers. torch's own Muon always iterates in bfloat16, which most CPUs emulate slowly."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from drafter.train.student import Student

MOMENTUM, WEIGHT_DECAY = 0.9, 0.05
QUINTIC = 3.4445, -4.7750, 2.0315  # Keller Jordan's Newton-Schulz coefficients
ITERATIONS = 4
ADAM_SHARES = {"table": 1 / 2, "other": 1 / 10, "matrix": 1 / 10}  # of `train.lr`, by a parameter's role


def orthogonalise(matrix: Tensor) -> Tensor:
    """Pushes the singular values towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    (a, b, c), x = QUINTIC, matrix / (matrix.norm() + 1e-12)
    for iteration in range(ITERATIONS):
        gram = x @ x.T
        if iteration == 0:  # a tighter bound on the largest singular value, which saves about one iteration
            bound = gram.norm() + 1e-12
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each matrix's update orthogonalised in `dtype`."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if "velocity" not in self.state[matrix]:
                    self.state[matrix]["velocity"] = torch.zeros_like(matrix)
                velocity = self.state[matrix]["velocity"].lerp_(matrix.grad, 1 - MOMENTUM)
                update = orthogonalise(matrix.grad.lerp(velocity, MOMENTUM).to(self.dtype))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5)


def optimizers_for(student: Student, name: str, lr: float, sizes: Mapping[str, float]) -> list[torch.optim.Optimizer]:
    """`sizes` scale the rates of any parameters whose values are not near 1."""
    adam, muon = [], []
    for key, parameter in student.parameters.items():
        role, size = student.role(key), sizes.get(key, 1.0)
        group = {"params": [parameter], "weight_decay": WEIGHT_DECAY / size if role == "matrix" else 0.0}
        if role == "matrix" and name == "muon":
            muon.append(group | {"lr": lr * size})
        else:
            adam.append(group | {"lr": lr * size * ADAM_SHARES[role]})
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(adam, betas=(0.9, 0.98), fused=True)]
    return optimizers + ([Muon(muon, student.kernels.dtype)] if muon else [])
