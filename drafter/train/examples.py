"""The conversations that a drafter learns from."""

from typing import NamedTuple

from torch import Tensor


class Example(NamedTuple):
    """One conversation, with the hidden states that the target had on it."""

    tokens: Tensor  # [length]
    prompt: int  # the prompt's length; the target wrote the rest
    states: Tensor  # [length - 1, (taps + 1) * hidden]: the taps, then the last layer's output
