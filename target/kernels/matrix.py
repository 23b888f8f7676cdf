"""A weight matrix as kernels take it, and the rules that decide its form. The memory plan follows the same rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from target.checkpoint.kinds import FLOATS, block_of
from target.checkpoint.weight import Weight

TILE = 16  # outputs that a repacked copy keeps together
QUANTS = ["q8_0", "q4_0"]  # what floats can be packed to on loading
SMALL_BLOCKS = "q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl".split()
LARGE_BLOCKS = "q2_k q3_k q4_k q5_k q6_k iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_xs".split()
# The types with tuned kernels, and how many inputs share an 8-bit scale on their way through one, as in ggml.
ROUNDING = dict.fromkeys(SMALL_BLOCKS, 32) | dict.fromkeys(LARGE_BLOCKS, 256)
NATIVE = {"f32", "f16", "bf16", "fp8", *ROUNDING}

Stack = Sequence[Weight | Tensor]  # matrices of one shape, of which each input row picks some


@dataclass(frozen=True)
class Part:
    """A stack of matrices [outputs, inputs] of one type."""

    outputs: int
    inputs: int
    rounding: int  # 0 where inputs stay in floats
    copy: Tensor | None = None  # in the layout of the back end that made it
    weights: Sequence[Weight] = ()  # without a copy, these are read where they lie
    stored: Tensor | None = None  # what else that back end needs: addresses, a codebook or scales
    kind: str = ""
    tile: tuple[int, int] = (0, 0)

    @property
    def groups(self) -> int:
        return len(self.weights if self.copy is None else self.copy)


Matrix = tuple[Part, ...]  # their outputs end to end


class Packing(NamedTuple):
    quant: str
    repack: bool  # whether matrices may be copied into a faster layout
    exact: bool  # whether inputs stay in floats, which the copies of quantized matrices do not allow

    def kind_of_copy(self, kind: str, inputs: int) -> str | None:
        """The type that a matrix is copied into on loading, or None if it stays in its file."""
        if kind in FLOATS and self.quant != "none" and inputs % block_of(self.quant)[0] == 0:
            return self.quant
        if self.repack and (kind in ("f32", "f16", "bf16") or (kind in QUANTS and not self.exact)):
            return kind
        return "f32" if kind == "f64" else None
