"""One row for every few tokens, which the last of them writes."""

from collections.abc import Sequence

from torch import Tensor

from target.state.layer_state import Move, RowState
from target.step.batch import scratch_row


class Pooled(RowState):
    """Several branches of a tree may finish the same row, so each writes a scratch row. A commit keeps the path's.

    Its pools begin with the scratch rows, and `first` is the row after those.
    """

    def __init__(self, ratio: int, first: int) -> None:
        super().__init__()
        self.ratio, self.first = ratio, first

    def moved(self, moves: Sequence[Move]) -> list[tuple[int, int]]:
        finishing = (move for move in moves if (move.position + 1) % self.ratio == 0)
        return [(scratch_row(move.line, move.place), self.first + move.target // self.ratio) for move in finishing]

    def rows(self, slots: Tensor) -> Tensor:
        return self.first + slots[:, :: self.ratio] // self.ratio
