"""Hands committed rows to the drafter. While the drafter rests it keeps their taps instead, by page.

The drafter catches up on a request only when it is next asked to draft for it. So a request that begins and ends during
a pause costs the drafter nothing, and one that resumes gets exactly the drafts that it would have had.
"""

import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from drafter.base import Drafter
from drafter.draws import plain, rows_of
from spec.engine.logits import Outcome
from spec.engine.step import Entry
from target.kernels.ops import Kernels
from target.models.footprint import FLOAT
from target.state.layer_state import LayerState, Text
from target.state.pages import pages_for
from target.state.pools import Capacity
from target.step.batch import PAGE_SIZE, Chunk

MOST_BYTES = 256 << 20
# A buffer that is smaller than the cache cannot keep the rows of finished requests, so only observed pages can be
# shared. The drafter then stays within this many rows of each request.
MOST_LAG = 64


def buffer_pages(pages: int, width: int) -> int:
    """Returns how many of the cache's pages the buffer can hold, for taps of that many floats a row."""
    return min(pages, MOST_BYTES // (FLOAT * PAGE_SIZE * width)) if width else pages


class Held(NamedTuple):
    """A page of the cache that has rows which the drafter has not observed."""

    place: int  # the buffer's page for them
    start: int  # the position of the first


class TapBuffer(LayerState):
    """The state of the taps that the drafter has yet to observe. It catches up on a chunk of them at a time."""

    def __init__(self, drafter: Drafter, ops: Kernels, hidden: int, capacity: Capacity) -> None:
        self.drafter, self.piece, width = drafter, capacity.chunk, len(drafter.taps) * hidden
        self.count = count = buffer_pages(capacity.pages, width)
        self.covers_cache = count == capacity.pages
        self.most_lag = MOST_LAG if capacity.checkpoints and not self.covers_cache else sys.maxsize
        self.pool = ops.empty(count * PAGE_SIZE, width) if width else None
        self.clear()

    def clear(self) -> None:
        self.free = list(reversed(range(self.count)))
        self.held: dict[int, Held] = {}
        self.behind: dict[Text, int] = {}  # the position up to which the drafter is sure to have a request's rows

    def take(self, entries: Sequence[Entry], outcomes: Sequence[Outcome], taps: Tensor | None, paused: bool) -> None:
        """Receives the rows that a step is about to commit."""
        if paused and self._has_room(entries):
            return self._hold(entries, outcomes, taps)
        self.catch_up([entry.request for entry in entries])
        rows: list[int] = []
        chunks, following = [], []
        for entry, outcome in zip(entries, outcomes, strict=True):
            request, (tokens, start, pages, _) = entry.request, entry.chunk
            kept = kept_rows(entry, outcome)
            # Every row that a drafter observes has a token after it, even the last of a request that fails.
            added = [0] * (entry.logit_rows.stop > entry.logit_rows.start) if outcome.error else outcome.tokens
            chunks.append(Chunk([tokens[row] for row in kept], start, pages))
            following += request.tokens[start + 1 : start + 1 + len(kept)] + added
            rows += [entry.row + row for row in kept]
        self._observe(chunks, taps, rows, following)

    def _has_room(self, entries: Sequence[Entry]) -> bool:
        if self.covers_cache:
            return True
        wanted = 0
        for entry in entries:
            start, stop = entry.chunk.start, entry.chunk.start + len(entry.chunk.tokens)
            if stop - self.observed(entry.request) > self.most_lag:
                return False
            wanted += sum(page not in self.held for page in entry.chunk.pages[start // PAGE_SIZE : pages_for(stop)])
        return wanted <= len(self.free)

    def _hold(self, entries: Sequence[Entry], outcomes: Sequence[Outcome], taps: Tensor | None) -> None:
        held, slots, rows = self.held, [], []
        for entry, outcome in zip(entries, outcomes, strict=True):
            _, start, pages, _ = entry.chunk
            self.behind.setdefault(entry.request, start)
            for position, row in enumerate(kept_rows(entry, outcome), start):
                rows.append(entry.row + row)
                if (page := pages[position // PAGE_SIZE]) not in held:
                    held[page] = Held(self.free.pop(), position)
                slots.append(held[page].place * PAGE_SIZE + position % PAGE_SIZE)
        if taps is not None and self.pool is not None:
            plain(self.pool)[slots] = plain(taps)[rows] if len(rows) < len(taps) else plain(taps)

    def catch_up(self, requests: Sequence[Text]) -> None:
        """Gives the drafter every row of these requests that it lacks, in order."""
        if not self.behind:
            return
        rows: list[tuple[Text, int, int]] = []  # each with its position, and its slot in the buffer
        done: set[int] = set()
        for request in filter(self.behind.__contains__, requests):
            for number in range(self.behind[request] // PAGE_SIZE, pages_for(request.consumed)):
                if (page := request.pages[number]) in self.held and page not in done:
                    done.add(page)
                    place, start = self.held[page]
                    positions = range(start, min((number + 1) * PAGE_SIZE, request.consumed))
                    rows += [(request, at, place * PAGE_SIZE + at % PAGE_SIZE) for at in positions]
        for first in range(0, len(rows), self.piece):
            piece = rows[first : first + self.piece]
            following = [request.tokens[position + 1] for request, position, _ in piece]
            self._observe(chunks_of(piece), self.pool, [slot for _, _, slot in piece], following)
        self.recycle(done)
        for request in requests:
            self.behind.pop(request, None)

    def _observe(self, chunks: list[Chunk], source: Tensor | None, rows: list[int], following: list[int]) -> None:
        taps = source
        if source is not None:
            taps = source[: len(rows)] if rows == [*range(len(rows))] else rows_of(source, rows)
        self.drafter.observe(chunks, taps if taps is None or self.drafter.on_device else taps.cpu(), following)

    def observed(self, text: Text) -> int:
        return self.behind.get(text, text.consumed)

    def settled(self, text: Text) -> int:
        return text.consumed if self.covers_cache else self.observed(text)

    def settle(self, text: Text) -> None:
        self.catch_up([text])

    def copy(self, source: int, target: int, rows: int) -> None:
        if (held := self.held.get(source)) and held.start % PAGE_SIZE < rows:
            self.held[target] = own = held._replace(place=self.free.pop())
            if self.pool is not None:
                pages = plain(self.pool).reshape(self.count, PAGE_SIZE, -1)
                pages[own.place] = pages[held.place]

    def resume(self, text: Text) -> None:
        """Notes the unobserved rows in the pages that it shares."""
        if first := next((self.held[page] for page in text.pages if page in self.held), None):
            self.behind[text] = first.start

    def release(self, text: Text, lost: Sequence[int]) -> None:
        self.behind.pop(text, None)
        self.recycle(lost)

    def recycle(self, pages: Iterable[int]) -> None:
        self.free += [self.held.pop(page).place for page in pages if page in self.held]


def kept_rows(entry: Entry, outcome: Outcome) -> Sequence[int]:
    return (outcome.path or [0]) if entry.request.decoding else range(len(entry.chunk.tokens))


def chunks_of(rows: Sequence[tuple[Text, int, int]]) -> list[Chunk]:
    """Joins the consecutive positions of each request."""
    chunks = []
    for (request, _), run in groupby(enumerate(rows), lambda item: (item[1][0], item[1][1] - item[0])):
        positions = [position for _, (_, position, _) in run]
        chunks.append(Chunk(request.tokens[positions[0] : positions[-1] + 1], positions[0], request.pages))
    return chunks
