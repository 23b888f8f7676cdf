"""The conversations that a drafter learns from, and the blocks that a step takes from them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from target.models.target import Target


class Example(NamedTuple):
    """One conversation, with the hidden states that the target had on it."""

    tokens: Tensor  # [length]
    prompt: int  # the prompt's length; the target wrote the rest
    states: Tensor  # [length - 1, (taps + 1) * hidden]: the taps, then the final norm's input. It may have no columns.
    domain: str = ""

    @property
    def anchors(self) -> range:
        """The positions of the tokens that a round could start from."""
        return range(self.prompt, len(self.tokens) - 1)


class Blocks(NamedTuple):
    """The blocks sampled from one conversation. Only the taps are on the training device."""

    taps: Tensor  # [context, taps * hidden], up to the last anchor
    anchors: Tensor  # [blocks], positions
    tokens: Tensor  # [length]


def labels_of(tokens: Tensor, mask: Tensor, anchors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each draft's position [blocks, k], and whether it carries loss: no label up to it is masked or absent."""
    positions = anchors[:, None] + torch.arange(1, k + 1)
    inside = positions.clamp(max=len(tokens) - 1)
    return inside, ((positions < len(tokens)) & mask[inside]).cumprod(1).bool()


class HiddenStates:
    """Gives an example's hidden states: those on disk if they have the wanted taps, and else the target's, afresh."""

    def __init__(self, target: Target, taps: Sequence[int], stored: Sequence[int], chunk: int) -> None:
        """`stored` are the taps that the examples hold, and `chunk` the tokens in one of the target's passes."""
        self.target, self.chunk, last = target, chunk, target.architecture.last_tap
        self.wanted, self.stored = [*taps, last], [*stored, last] if stored else []
        self.computed = not set(self.wanted) <= set(self.stored)

    def __call__(self, example: Example) -> tuple[Tensor, Tensor]:
        """Returns the taps, and the final norm's input, on the CPU."""
        hidden = self.target.architecture.hidden
        if self.computed:
            with torch.no_grad():
                states = self.target.hidden_states(example.tokens[:-1].tolist(), self.wanted, self.chunk).bfloat16()
        else:
            states = example.states.unflatten(1, (-1, hidden))
            if self.wanted != self.stored:
                states = states[:, [self.stored.index(tap) for tap in self.wanted]]
        return states[:, :-1].flatten(1), states[:, -1]
