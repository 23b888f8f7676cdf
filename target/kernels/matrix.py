"""A weight matrix as kernels take it, and the rules that decide its form. The memory plan follows the same rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor

from target.checkpoint.kinds import FLOATS, block_of, row_bytes
from target.checkpoint.weight import Weight, kind_of

TILE = 32  # the most outputs that a repacked copy keeps together
SMALL_BLOCKS = "q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl mxfp4 nvfp4 q1_0".split()
LARGE_BLOCKS = "q2_k q3_k q4_k q5_k q6_k iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_xs tq1_0 tq2_0".split()
# The types with tuned kernels, and how many inputs share an 8-bit scale on their way through one in place, as in ggml.
ROUNDING = dict.fromkeys(SMALL_BLOCKS, 32) | dict.fromkeys(LARGE_BLOCKS, 256)
NATIVE = {"f32", "f16", "bf16", "fp8", *ROUNDING}
COPY_ROUNDING = 32  # how many inputs share a scale for a repacked copy of any type
TO_BF16 = 1  # stands for inputs that are each rounded to bfloat16
# A copy of a codebook type holds the weights that were looked up. These are its bytes for 256, as cpu/tiles.h has them.
LOOKED_UP = {"iq1_s": 106, "iq2_xxs": 106, "iq1_m": 110, "iq2_xs": 110, "iq2_s": 110, "iq3_xxs": 138, "iq3_s": 138}
WIDENED = LOOKED_UP | dict.fromkeys(["q1_0", "tq1_0", "tq2_0"], 80)  # all the types whose copies outgrow their files
SHORT_SUMS = {"q8_0", "iq4_nl", "iq4_xs", *LOOKED_UP}  # types whose copies need headroom in their inputs

Item = TypeVar("Item")
Repack = bool | Literal["compact"]  # `compact` leaves the types whose copies are larger in their file
Stack = Sequence[Weight | Tensor]  # matrices of one shape, of which each input row picks some


@dataclass(frozen=True)
class Part:
    """A stack of matrices [outputs, inputs] of one type."""

    outputs: int
    inputs: int
    rounding: int  # how many inputs share an 8-bit scale, or TO_BF16, or 0 where inputs stay in floats
    copy: Tensor | None = None  # in the layout of the back end that made it
    weights: Sequence[Weight] = ()  # without a copy, these are read where they lie
    stored: Tensor | None = None  # what else that back end needs: addresses, a codebook or scales
    kind: str = ""
    tile: tuple[int, int] = (0, 0)
    factors: Tensor | None = None  # one for each matrix, which multiplies its products

    @property
    def groups(self) -> int:
        return len(self.weights if self.copy is None else self.copy)


Matrix = tuple[Part, ...]  # the parts' outputs lie end to end


def alike(stacks: Sequence[Item], kinds: Sequence[str | None]) -> Iterator[tuple[str | None, list[Item]]]:
    """Yields the runs of stacks that one part can hold, each with its type. A stack with no type stays alone."""
    for kind, run in groupby(zip(kinds, stacks, strict=True), itemgetter(0)):
        some = [stack for _, stack in run]
        yield from [(kind, some)] if kind else ((kind, [stack]) for stack in some)


def tile_bytes(kind: str, inputs: int) -> int:
    """Returns the bytes of one tile: the repacked copy of TILE rows."""
    run = (WIDENED | {"iq4_xs": 138}).get(kind)
    return TILE * (inputs * run // 256 if run else row_bytes(kind, inputs + inputs % 2 * (kind == "bf16")))


class Packing(NamedTuple):
    """The forms in which weights and the KV cache are held."""

    quant: str
    repack: Repack  # whether matrices may be copied into a faster layout
    exact: bool  # whether inputs stay in floats, which the copies of quantized matrices do not allow
    cache: str = "f32"

    def kind_of_copy(self, kind: str, inputs: int) -> str | None:
        """Returns the type that a matrix is copied into on loading, or None if it stays in its file."""
        if kind in FLOATS and self.quant != "none" and inputs % block_of(self.quant)[0] == 0:
            return self.quant
        copyable = kind in ("f32", "f16", "bf16") or (kind in ROUNDING and not self.exact)
        if copyable and self.repack and not (self.repack == "compact" and kind in WIDENED):
            return kind
        return "f32" if kind == "f64" else None

    def kind_of_stack(self, stack: Stack) -> str | None:
        """Returns the one type that all these matrices are copied into, or None if they stay in their file."""
        found = {self.kind_of_copy(kind, stack[0].shape[1]) for kind in set(map(kind_of, stack))}
        return found.pop() if len(found) == 1 else None
