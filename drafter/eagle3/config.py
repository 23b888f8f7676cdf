"""An EAGLE-3 drafter's shape, whatever format it came in."""

from dataclasses import dataclass

from drafter.config import TrainedConfig
from target.checkpoint.hf import Shapes


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(TrainedConfig):
    """The sizes and switches of an EAGLE-3 or EAGLE-3.1 drafter."""

    windows: tuple[int | None, ...]  # one for each layer
    usual_block: int
    tap_width: int
    norm_before_residual: bool = False  # the first layer's residual starts from the normed features
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # a norm for each tap
    norm_output: bool = False  # the next draft gets the state after the final norm

    chained = True

    @property
    def name(self) -> str:
        return "EAGLE-3.1" if self.fc_norm or self.norm_output else "EAGLE-3"

    @property
    def depth(self) -> int:
        return len(self.windows)

    @property
    def window(self) -> int:
        return max(window or 0 for window in self.windows)

    @property
    def block(self) -> int:
        return self.usual_block

    def shapes(self) -> Shapes:
        hidden, tapped = self.hidden, len(self.taps) * self.tap_width
        shapes: Shapes = {"fc.weight": (hidden, tapped), "norm.weight": (hidden,)}
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (tapped,)
        if self.fc_norm:
            shapes |= {f"fc_norm.{tap}.weight": (self.tap_width,) for tap in range(len(self.taps))}
        for layer in range(self.depth):
            shapes |= self.layer_shapes(layer)
        for part in "qkv":  # these read the token and the features
            name = f"layers.0.self_attn.{part}_proj.weight"
            shapes[name] = shapes[name][0], 2 * hidden
        return shapes | {"layers.0.hidden_norm.weight": (hidden,)} | self.vocabulary_map()
