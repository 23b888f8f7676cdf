"""A row for every token, in its slot."""

from collections.abc import Sequence

from target.state.layer_state import Move, RowState


class Paged(RowState):
    """The usual KV cache, which the store's page table indexes directly."""

    def moved(self, moves: Sequence[Move]) -> list[tuple[int, int]]:
        return [(move.source, move.target) for move in moves]
