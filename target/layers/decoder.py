"""A decoder layer, and what the layers of one forward pass share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from torch import Tensor

from target.kernels.fusions import Rows
from target.layers.common import Norm
from target.state.pools import Capacity, View
from target.step.batch import Batch

T = TypeVar("T")


@dataclass
class Step:
    """What the layers of one forward pass share."""

    batch: Batch
    angles: Tensor
    selection: Tensor | None = None  # the positions that the nearest indexer below chose
    indexes: bool = True  # if false, no indexer runs and `selection` is used as given
    view: View = field(default_factory=lambda: View(Capacity(0), {}))
    slots: int = 0  # of a drafter's block, which its rows see beside a whole window
    layer_inputs: Tensor | None = None  # [rows, layers * width], where each layer has an embedding of its own
    found: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, find: Callable[[], T]) -> T:
        """Returns what several layers need alike, which only the first works out."""
        if key not in self.found:
            self.found[key] = find()
        return cast(T, self.found[key])


class Attention(Protocol):
    """A layer's attention, which adds its output to the residual."""

    bf16: bool  # whether it may be given x in bfloat16

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows: ...


class Remembering(Protocol):
    """Attention that can cache rows without attending."""

    def remember(self, x: Tensor, step: Step, pools: list[Tensor]) -> object: ...


class FeedForward(Protocol):
    """A layer's MLP or mixture of experts, which adds its output to the residual."""

    bf16: bool

    def __call__(self, x: Tensor, residual: Tensor) -> Rows: ...


# Adds every rank's part of a sublayer to the residual. A part is called with what it should add itself to.
Joined = Callable[[Callable[[Tensor], Rows], Tensor], Rows]


def whole(part: Callable[[Tensor], Rows], x: Tensor) -> Rows:
    return part(x)


class AnyLayer(Protocol):
    """What a target needs of a layer."""

    @property
    def attention(self) -> Attention: ...

    @property
    def mlp_norm(self) -> Norm: ...

    @property
    def mlp(self) -> FeedForward: ...

    def __call__(self, rows: Rows, step: Step, pools: list[Tensor], joined: Joined = whole) -> tuple[Tensor, Rows]: ...


class Layer(NamedTuple):
    """A pre-norm decoder layer: attention and then an MLP, each added to the residual stream."""

    input_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: FeedForward

    def __call__(self, rows: Rows, step: Step, pools: list[Tensor], joined: Joined = whole) -> tuple[Tensor, Rows]:
        """Returns the layer's input, added up, and its output. So a tap costs no launch, and changes no bit."""
        first, normed = self.input_norm.after(rows, self.attention.bf16)
        rows = joined(lambda residual: self.attention(normed, residual, step, pools), first)
        x, normed = self.mlp_norm.after(rows, self.mlp.bf16)
        return first, joined(lambda residual: self.mlp(normed, residual), x)
