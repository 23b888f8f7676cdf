"""The one owner of all that the target and the drafter keep of their texts."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from target.kernels.ops import Kernels
from target.state.disk import SavedPrefixes
from target.state.junctions import Arrival, Junctions
from target.state.layer_state import LayerState, Mirror, Move, RowState, Text
from target.state.log import Log
from target.state.page_files import PageFiles
from target.state.paged import Paged
from target.state.pages import Pages, pages_for
from target.state.pooled import Pooled
from target.state.pools import Capacity, Pool, View
from target.state.recurrent import Recurrent
from target.state.window import Window
from target.step.batch import PAGE_SIZE

ALONE = Mirror()


class Store:
    """One page table for every layer, and a `LayerState` for each group of like layers.

    A row depends on `lookahead` tokens after its own. `pools` may name kinds of state that only other ranks hold.
    """

    def __init__(
        self, capacity: Capacity, pools: Iterable[Pool] = (), lookahead: int = 0, mirror: Mirror = ALONE
    ) -> None:
        self.capacity, self.mirror, self.pages = capacity, mirror, Pages(capacity.pages, lookahead, capacity.span)
        self.paged, self.junctions = Paged(), Junctions(capacity.span)
        self.windows: dict[int, Window] = {}  # by size
        self.pooled: dict[int, Pooled] = {}  # by ratio
        self.whole: dict[Kernels, Tensor] = {}  # the map of a window of size 0, which keeps every page
        self.recurrent: Recurrent | None = None
        self.states: list[LayerState] = [self.paged, self.junctions]
        self.complete = True  # whether every row that a text needs is in a known pool, and so can be saved
        self.saved: SavedPrefixes | None = None
        for pool in pools:
            self._parts(pool)

    def _parts(self, pool: Pool) -> list[tuple[RowState, slice]]:
        """Returns the states that a pool belongs to, each with its rows of it."""
        if pool.recurrent:
            if not self.recurrent:
                self.recurrent = Recurrent(self.capacity, Log(self.capacity, self.mirror))
                self.states += self.recurrent, self.recurrent.log
            return [(self.recurrent if pool.recurrent == "state" else self.recurrent.log, slice(None))]
        if pool.window and pool.window not in self.windows:
            self.states.append(self.windows.setdefault(pool.window, Window(pool.window, self.capacity, self.mirror)))
        if pool.ratio > 1 and pool.ratio not in self.pooled:
            self.states.append(self.pooled.setdefault(pool.ratio, Pooled(pool.ratio, self.capacity.scratch_rows)))
        cut, lasting = self.capacity.pooling(pool).scratch, {1: self.paged, **self.pooled}.get(pool.ratio)
        parts = (self.windows.get(pool.window), slice(cut)), (lasting, slice(cut, None))
        return [(state, rows) for state, rows in parts if state]

    def allocate(self, pools: Iterable[Pool], ops: Kernels, verifies: bool = False) -> list[Tensor]:
        """Returns one layer's pools. Those of the model that `verifies` follow each commit."""
        made = []
        for pool in pools:
            made.append(ops.pool(self.capacity.rows(pool), pool.heads, pool.dim, torch.float32 if pool.exact else None))
            if pool.ratio > 1 and ops not in self.whole:
                self.whole[ops] = ops.put(torch.arange(self.capacity.pages))
            for state, rows in self._parts(pool):
                state.add(made[-1][rows], ops, verifies and pool.recurrent != "state")
        return made

    def adopt(self, pools: Iterable[Tensor] | None) -> None:
        """Notes the tensors, by slot, of a model that allocates its own. None says that it does not show them."""
        self.paged.pools += pools or ()
        self.complete &= pools is not None

    def view(self, ops: Kernels) -> View:
        maps = {size: window.maps[ops] for size, window in self.windows.items() if ops in window.maps}
        maps |= {0: self.whole[ops]} if ops in self.whole else {}
        return View(self.capacity, maps, self.recurrent.log.tables.get(ops) if self.recurrent else None)

    @property
    def revision(self) -> int:
        """Changes when a pool moves, which outdates the passes that were recorded."""
        return self.recurrent.log.revision if self.recurrent else 0

    @property
    def _checkpointed(self) -> list[RowState]:
        return [*self.windows.values(), *([self.recurrent] if self.recurrent else [])]

    @property
    def _copies(self) -> bool:
        """Whether a text can go on from the middle of a page, by copying its first rows."""
        return bool(self.capacity.checkpoints) and self.complete and not (self._checkpointed or self.pooled)

    def save_in(self, files: PageFiles, identity: Callable[[], str]) -> SavedPrefixes:
        """From now on, long texts also go to these files. `identity` gives all that their rows depend on."""
        lasting = self.paged, *self.pooled.values()
        self.saved = SavedPrefixes(files, self.pages, lasting, self._checkpointed, identity)
        return self.saved

    def match_prefix(self, text: Text, most: int, opens_turn: bool = False) -> None:
        """Gives a text the pages of its longest start in memory, of `most` tokens, that every state can resume."""
        if self.capacity.checkpoints:
            pages = self.pages.holding(text, most)
            stops = range(len(pages), -1, -self.capacity.span)
            text.pages = self.pages.share(next(pages[:stop] for stop in stops if self._resumes(pages[:stop])))
            self.junctions.arrivals[text] = Arrival(len(pages), len(text.pages), opens_turn)

    def _resumes(self, pages: Sequence[int]) -> bool:
        return all(state.resumes(pages) for state in self.states)

    def fits(self, wanted: Iterable[tuple[Text, int]]) -> bool:
        """Returns whether all these texts could have that many slots."""
        lacking = (max(pages_for(slots, self.capacity.span) - len(text.pages), 0) for text, slots in wanted)
        return sum(lacking) <= self.pages.room

    def resume(self, text: Text, most: int) -> None:
        """Takes in a text that fits. It goes on after its matched prefix, or after a longer one from the disk."""
        if self.saved:
            tokens = text.tokens[: most + self.pages.lookahead]
            known = self.saved.restore(tokens, text.salt, text.pages, partial(self._grow, text))
            fork, _, opens_turn = self.junctions.arrivals.get(text, Arrival())
            self.junctions.arrivals[text] = Arrival(max(fork, known), len(text.pages), opens_turn)
        text.consumed = len(text.pages) * PAGE_SIZE
        if text.pages and self._checkpointed:
            for state in self.states:
                state.supersede(text.pages)
            self._checkpoint(text, self.junctions.lasting(text.pages))
        if self._copies and text.consumed + PAGE_SIZE <= most:  # the last page of a prompt is one small step anyway
            self._copy_start(text)
        for state in self.states:
            state.resume(text)

    def _copy_start(self, text: Text) -> None:
        """Begins the text's next page with the rows that it has in common with another's."""
        source, rows = self.pages.partly_holding(text)
        if not rows or self.pages.room < 2:
            return
        self.pages.share([source])  # so that it is not the page that the text takes
        self._grow(text, text.consumed + rows)
        self.mirror.tell("copy", source=source, target=text.pages[-1], rows=rows)
        for state in self.states:
            state.copy(source, text.pages[-1], rows)
        self.pages.release([source])
        text.consumed += rows

    def _grow(self, text: Text, slots: int) -> None:
        if new := self.pages.grow(text.pages, slots):
            for state in self.states:
                state.recycle(new)

    def reserve(self, text: Text, slots: int) -> None:
        """Makes room for a pass to write the text's rows, up to that many."""
        self._grow(text, slots)
        for state in self.states:
            state.reserve(text, slots)

    def chunk_end(self, text: Text, stop: int) -> int:
        """Returns where a chunk of a prompt ends, at `stop` or before. A recurrent state is known only at such ends."""
        if not (self.recurrent and self.capacity.checkpoints):
            return stop
        if stop < len(text.prompt_ids) and (edge := stop - stop % self.recurrent.edge) > text.consumed:
            stop = edge
        return min([stop, *(at for pages in self.junctions.of(text) if (at := pages * PAGE_SIZE) > text.consumed)])

    def commit(self, moves: Sequence[Move], room: int) -> None:
        """Puts trees' accepted paths in place, as a chain's rows are. Rows last once `consumed` counts them."""
        self.mirror.tell("commit", moves=moves, room=room)
        for state in self.states:
            state.commit(moves, room)

    def publish(self, text: Text, leaving: bool = False) -> None:
        """Offers the text's full pages to later texts, and saves a long one's."""
        shares, ahead = self.capacity.checkpoints, self.pages.lookahead
        stops = self._checkpoint(text, self.junctions.of(text, leaving)) if shares else []
        if self.saved and self.saved.takes(text.consumed):
            for state in self.states:
                state.settle(text)
            self.saved.save(text.tokens[: text.consumed + ahead], text.salt, text.pages, stops)
        if shares:
            for state in self.states:
                if leaving and state.settled(text) < text.consumed:  # or its next turn would read those rows again
                    state.settle(text)
            rows = min(state.settled(text) for state in self.states)
            length = max([self.capacity.span, *(state.length for state in self._checkpointed)])
            preferred = {page for stop in stops for page in text.pages[:stop][-length:]}
            self.pages.publish(text, rows, preferred)
            if leaving and self._copies:
                self.pages.publish_starts(text, rows)

    def _checkpoint(self, text: Text, junctions: Iterable[int]) -> list[int]:
        """Makes or renews checkpoints at those of these junctions that the text has reached, and returns them."""
        stops = (stop for stop in junctions if stop * PAGE_SIZE <= text.consumed)
        starts = [text.pages[:stop] for stop in stops if self._resumes(text.pages[:stop])]
        made = [len(pages) for pages in starts if any([state.checkpoint(pages) for state in self.states])]
        for stop in made:
            self.junctions.note(text, stop)
        return made

    def release(self, text: Text) -> None:
        self.pages.release(text.pages)
        lost = [page for page in text.pages if not self.pages.is_published(page)]
        for state in self.states:
            state.release(text, lost)

    def clear(self) -> None:
        """Forgets every text and prefix in memory, whatever state they were left in."""
        self.pages.clear()
        for state in self.states:
            state.clear()


class Cache(NamedTuple):
    """One model's part of a store."""

    store: Store
    layers: list[list[Tensor]]  # the pools of each layer that this process holds
