"""The learning rate: a short warm-up, a plateau, and a linear fall to zero."""

from collections.abc import Sequence

from torch.optim import Optimizer

WARM_UP, COOL_DOWN = 0.02, 0.6  # shares of the run


class Schedule:
    """Steps the optimizers. The rate depends only on how far the run has come, so there is no state to save."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        self.peaks = [[group["lr"] for group in optimizer.param_groups] for optimizer in optimizers]

    def step(self, begins: float, ends: float) -> None:
        """Applies the gradients and clears them. The step begins and ends at these shares of the run."""
        share = min(ends / WARM_UP, 1, (1 - begins) / COOL_DOWN)
        for optimizer, peaks in zip(self.optimizers, self.peaks, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * share
            optimizer.step()
            optimizer.zero_grad()
