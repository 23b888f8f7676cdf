"""The conversations that a drafter learns from."""

from typing import NamedTuple

from torch import Tensor


class Example(NamedTuple):
    tokens: Tensor  # [length]
    prompt: int  # how many of them the target did not write
    states: Tensor  # [length - 1, (taps + 1) * hidden]: the taps, then the last layer's output
