"""EAGLE-3's layers, which drafting and training share."""

from collections.abc import Callable

from torch import Tensor

from drafter.dspark.model import Layer
from drafter.eagle3.config import Eagle3Config
from target.kernels.loader import Loader
from target.layers.common import Norm

# (layer, queries, keys, values) -> attended values, or None if only the keys and values were wanted.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor | None]


class Model:
    """The drafter's layers and norms, without its embedding and head. The first attention also reads the features."""

    def __init__(self, config: Eagle3Config, weights: Loader) -> None:
        self.config, self.kernels, eps = config, weights.kernels, config.eps
        names = [f"fc_norm.{tap}" for tap in range(len(config.taps))] if config.fc_norm else ["input_norm"]
        self.tap_norms = [Norm(weights / name, eps) for name in names if f"{name}.weight" in weights]
        self.fc, self.hidden_norm = weights.matrix("fc"), Norm(weights / "layers.0.hidden_norm", eps)
        self.layers = [Layer(weights / "layers" / layer, config) for layer in range(config.depth)]
        self.norm, rotary = Norm(weights / "norm", eps), config.rotary
        self.frequencies, self.gain = self.kernels.put(rotary.frequencies), rotary.gain

    def features(self, taps: Tensor) -> Tensor:
        if self.tap_norms:
            parts = zip(self.tap_norms, taps.chunk(len(self.tap_norms), 1), strict=True)
            taps = self.kernels.concat([norm(part) for norm, part in parts])
        return self.kernels.linear(taps, self.fc)

    def run(self, embedded: Tensor, features: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Returns the last layer's output. It stops early where `attend` returns None."""
        ops, normed = self.kernels, self.hidden_norm(features)
        angles = ops.angles(positions, self.frequencies, self.gain)
        x = normed if self.config.norm_before_residual else features
        for index, layer in enumerate(self.layers):
            read = layer.input_norm(x) if index else ops.concat([layer.input_norm(embedded), normed])
            if (attended := attend(index, *layer.attention.split(read, angles))) is None:
                break
            x, read = layer.mlp_norm.after(layer.attention.merge(attended, x))
            x = ops.fused.total(layer.mlp(read, x))
        return x

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what the head reads, and the next draft's features."""
        normed = self.norm(x)
        return normed, normed if self.config.norm_output else x
