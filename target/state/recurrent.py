"""One state for each text, which holds all of its tokens and cannot be cut back.

A round reads the state and logs its rows, and the commit folds in the accepted ones. A chunk of a prompt writes its
result to a spare slot, which the commit makes the text's, and so does a plain step if a slot is free. So a pass changes
nothing that lasts.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from target.state.layer_state import RowState, Text
from target.state.log import LAST_ROW, NOWHERE, Log, Run
from target.state.pools import Capacity
from target.step.batch import PAGE_SIZE

REPLY_STRIDE = 256  # tokens between a reply's minor checkpoints, for a client that sends its end back changed


class Part(NamedTuple):
    """A text's rows in a step."""

    text: Text
    rows: int
    drafts: bool  # whether they are a round, or else of its prompt


class Recurrent(RowState):
    """Gives out slots. A state at the end of a span is a checkpoint, known by the last page, and is only read."""

    def __init__(self, capacity: Capacity, log: Log) -> None:
        super().__init__()
        self.capacity, self.log, self.edge = capacity, log, capacity.span * PAGE_SIZE
        self.clear()

    def clear(self) -> None:
        self.slots: dict[Text, int] = {}
        self.held: dict[int, int] = {}  # the slot of each checkpoint. The first is given up first.
        self.passing: dict[Text, int] = {}  # each text's latest checkpoint, which its next replaces unless it is kept
        self.minor: set[int] = set()  # those that are superseded, or on the way through a prompt or a long reply
        self.step: list[tuple[Text, int, Run]] = []  # each with the position of its first row

    @property
    def spares(self) -> int:
        """How many chunks of prompts a step can have."""
        return self.capacity.states - len({*self.slots.values()})

    def _free(self, taken: Iterable[int]) -> int:
        """Returns a slot that holds nothing, or NOWHERE."""
        busy = {*self.slots.values(), *self.held.values(), *taken}
        return next((slot for slot in range(self.capacity.states) if slot not in busy), NOWHERE)

    def _spare(self, taken: Sequence[int] = ()) -> int:
        """Returns a free slot, or else a checkpoint's. Minor ones go first, then those of texts that have left."""
        if (free := self._free(taken)) != NOWHERE:
            return free
        busy = {*self.slots.values(), *taken}
        running, passing = {*chain.from_iterable(text.pages for text in self.slots)}, {*self.passing.values()}
        idle = (page for page, slot in self.held.items() if slot not in busy)
        return self.held.pop(min(idle, key=lambda page: (page not in self.minor, page in running, page not in passing)))

    def begin(self, parts: Sequence[Part]) -> None:
        """Plans a step, whose rounds come first."""
        targets: list[int] = []
        for _, rows, drafts in reversed(parts):
            targets.append(self._spare(targets) if not drafts else self._free(targets) if rows == 1 else NOWHERE)
        runs: list[Run] = []
        for text, rows, _ in parts:
            first = runs[-1].stop if runs else 0
            runs.append(Run(first, first + rows, self.slots.get(text, 0), targets.pop()))
        self.step = [(part.text, part.text.consumed, run) for part, run in zip(parts, runs, strict=True)]
        if (logged := sum(part.rows for part in parts if part.drafts)) > self.log.size:
            self.log.widen(max(logged, self.log.size * 3 // 2))
        self.log.plan([*runs[:-1], runs[-1]._replace(stop=LAST_ROW)])

    def advance(self) -> None:
        """Brings the step's texts up to their `consumed`. A round that crosses the end of a span stops there first."""
        step, self.step = [(text, start, run) for text, start, run in self.step if text.consumed > start], []
        first_legs, second_legs = [], []
        for text, start, run in step:
            if run.target != NOWHERE:
                doubled = start.bit_length() < text.consumed.bit_length()
                self._arrive(text, run.target, text.consumed, minor=doubled and text.consumed < len(text.prompt_ids))
                continue
            edge = text.consumed // self.edge * self.edge
            halt = edge if self.capacity.checkpoints and edge > start else text.consumed
            first_legs.append((text, range(start, halt), run.first))
            second_legs.append((text, range(halt, text.consumed), run.first + halt - start))
        for legs in (first_legs, second_legs):
            self._fold([leg for leg in legs if leg[1]])

    def _fold(self, legs: Sequence[tuple[Text, range, int]]) -> None:
        """Each leg is a text, some of its positions, and the row of the log that they begin at."""
        runs: list[Run] = []
        for text, positions, row in legs:
            slot = self.slots[text]
            shared = [*self.held.values(), *self.slots.values()].count(slot) > 1
            target = self._spare([run.target for run in runs]) if shared else slot
            runs.append(Run(row, row + len(positions), slot, target))
        if runs:
            self.log.fold(runs)
        for (text, positions, _), run in zip(legs, runs, strict=True):
            self._arrive(text, run.target, positions.stop)

    def _arrive(self, text: Text, slot: int, position: int, minor: bool = False) -> None:
        self.slots[text] = slot
        if self.capacity.checkpoints and position % self.edge == 0:
            last, on_stride = self.passing.pop(text, -1), (position - self.edge) % REPLY_STRIDE == 0
            if on_stride and position > len(text.prompt_ids):
                self.minor.add(last)
            else:
                self.held.pop(last, None)
            self.held[page := text.pages[position // PAGE_SIZE - 1]] = slot
            self.minor = (self.minor & self.held.keys()) - {page}
            if minor:
                self.minor.add(page)
            else:
                self.passing[text] = page

    def recycle(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.held.pop(page, None)

    def resumes(self, pages: Sequence[int]) -> bool:
        return not pages or pages[-1] in self.held

    def checkpoint(self, pages: Sequence[int]) -> bool:
        self.held[pages[-1]] = self.held.pop(pages[-1])
        self.minor.discard(pages[-1])
        self.passing = {text: page for text, page in self.passing.items() if page != pages[-1]}
        return True

    def supersede(self, pages: Sequence[int]) -> None:
        self.minor |= self.held.keys() & pages

    def resume(self, text: Text) -> None:
        if text.pages:
            self.slots[text] = self.held[text.pages[-1]]

    def release(self, text: Text, lost: Sequence[int]) -> None:
        self.slots.pop(text, None)
        self.passing.pop(text, None)
        self.recycle(lost)

    def rows(self, slots: Tensor) -> Tensor:
        return torch.tensor([[self.held.get(slot // PAGE_SIZE, 0)] for slot in slots[:, -1].tolist()])

    def restoring(self, pages: Sequence[int]) -> None:
        self.held[pages[-1]] = self._spare()
