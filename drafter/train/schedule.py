"""The learning rate: a short warm-up, a plateau, and a linear fall to zero."""

from collections.abc import Sequence

from torch.optim import Optimizer

WARM_UP, COOL_DOWN = 0.02, 0.6  # shares of the run


class Schedule:
    """Steps the optimizers. The rate depends on the step's number alone, so there is no state to save."""

    def __init__(self, optimizers: Sequence[Optimizer], steps: int) -> None:
        self.optimizers, self.steps = optimizers, steps
        self.peaks = [[group["lr"] for group in optimizer.param_groups] for optimizer in optimizers]

    def step(self, done: int) -> None:
        """Applies the gradients at this step's rate, and clears them."""
        share = min((done + 1) / (WARM_UP * self.steps), 1, (1 - done / self.steps) / COOL_DOWN)
        for optimizer, peaks in zip(self.optimizers, self.peaks, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * share
            optimizer.step()
            optimizer.zero_grad()
