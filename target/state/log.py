"""The inputs of a step's rounds to the recurrent layers, from which a commit folds in the accepted rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from target.kernels.ops import Kernels
from target.state.layer_state import Mirror, Move, RowState
from target.state.pools import Capacity
from target.step.batch import Runs
from target.step.capture import captured

NOWHERE, LAST_ROW = -1, 1 << 30  # the target of a run that keeps no state; the stop of one that takes any padding too


class Run(NamedTuple):
    """A line of `Runs.table`."""

    first: int = 0
    stop: int = 0
    source: int = 0
    target: int = NOWHERE


Fold = Callable[[Runs, list[Tensor]], object]  # runs a layer's log, which is the last of its pools, through its states


class Log(RowState):
    """Holds a step's first rows, in the batch's order, so the rounds must come first. Every rank has one."""

    def __init__(self, capacity: Capacity, mirror: Mirror) -> None:
        """Until a step is planned, its one text is taken in at once. That serves a text that reserves nothing."""
        super().__init__()
        self.lines, self.size, self.mirror = capacity.lines, capacity.logged, mirror
        self.revision = 0  # rises when the pools move
        self.runs = [Run(0, LAST_ROW, 0, 0)]
        self.tables: dict[Kernels, Tensor] = {}  # the runs, on each device
        self.layers: dict[Kernels, list[tuple[Fold, list[Tensor]]]] = {}
        self.folds: dict[Kernels, Callable[[np.ndarray], None]] = {}

    def attach(self, ops: Kernels, fold: Fold, pools: list[Tensor]) -> None:
        if ops not in self.layers:
            self.tables[ops], self.layers[ops] = ops.put(torch.from_numpy(self._table(self.runs))), []
            self._record_anew(ops, self.size)
        self.layers[ops].append((fold, pools))

    def _record_anew(self, ops: Kernels, rows: int) -> None:
        """The accepted rows are a chain, and never a text's first."""
        chain = torch.arange(2, rows + 2)[:, None] * torch.tensor([0, 0, 1, 1, 0])
        self.folds[ops] = captured(ops, partial(fold_all, self.layers[ops], ops.put(chain)))

    def _table(self, runs: Sequence[Run]) -> np.ndarray:
        return np.array([*runs, *[Run()] * (self.lines - len(runs))], np.int64)

    def widen(self, rows: int) -> None:
        """Makes room for that many rows. If it is interrupted it has room for none, and so is called again."""
        if rows <= self.size:
            return
        self.mirror.tell("widen", rows=rows)
        self.size, self.revision, self.pools, self.movers = 0, self.revision + 1, [], {}
        for ops, layers in self.layers.items():
            for _, pools in layers:
                pools[-1] = ops.pool(rows, 1, pools[-1].shape[2], torch.float32)
                self.add(pools[-1], ops, verifies=True)
            self._record_anew(ops, rows)
        self.size = rows

    def plan(self, runs: list[Run]) -> None:
        """Tells the layers which states the next step's texts have."""
        if runs != self.runs:
            self.mirror.tell("plan", runs=runs)
            self.runs, table = [], torch.from_numpy(self._table(runs))
            for there in self.tables.values():
                there.copy_(table)
            self.runs = runs

    def moved(self, moves: Sequence[Move]) -> list[tuple[int, int]]:
        return [(move.row, move.row - move.place + move.position) for move in moves]

    def fold(self, runs: list[Run]) -> None:
        self.mirror.tell("fold", runs=runs)
        for fold in self.folds.values():
            fold(self._table(runs))


def fold_all(layers: Sequence[tuple[Fold, list[Tensor]]], chain: Tensor, table: Tensor) -> None:
    for fold, pools in layers:
        fold(Runs(table, chain), pools)
