"""A row for every token, in its slot."""

from collections.abc import Sequence

from target.state.layer_state import Move, RowState
from target.step.batch import PAGE_SIZE


class Paged(RowState):
    """The usual KV cache, which the store's page table indexes directly."""

    def moved(self, moves: Sequence[Move]) -> list[tuple[int, int]]:
        return [(move.source, move.target) for move in moves]

    def copy(self, source: int, target: int, rows: int) -> None:
        for pool in self.pools:
            pool.narrow(0, target * PAGE_SIZE, rows).copy_(pool.narrow(0, source * PAGE_SIZE, rows))
