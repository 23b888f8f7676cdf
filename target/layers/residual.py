"""The residual stream: how the embedding enters it, what a tap sees of it, and what the final norm reads."""

from collections.abc import Callable

from torch import Tensor

from target.checkpoint.hf import Shapes
from target.kernels.loader import Loader
from target.kernels.ops import Kernels


class Residual:
    """One stream. A family with several derives from this."""

    streams = 1  # which lie end to end in a row
    last_taps = 0  # taps past the last layer's: each stream, and then the readout

    def shapes(self) -> Shapes:
        """Returns the shapes of the readout's weights."""
        return {}

    def enter(self, ops: Kernels, embedded: Tensor) -> Tensor:
        return embedded

    def tap(self, ops: Kernels, x: Tensor) -> Tensor:
        return x

    def readout(self, weights: Loader) -> Callable[[Tensor], Tensor]:
        """Loads what turns the last layer's output into the final norm's input."""
        return lambda x: x
