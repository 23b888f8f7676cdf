"""Copies long prompts' rows between a store and a folder, so that they outlive eviction and restarts."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice, takewhile

import numpy as np
import torch
from torch import Tensor

from target.state.layer_state import RowState
from target.state.page_files import HEADER, PageFiles
from target.state.pages import Keys, Pages
from target.step.batch import PAGE_SIZE

LEAST_TOKENS = 256  # a shorter text is quick to compute again
BATCH_BYTES = 32 << 20  # copied at a time
CHECKPOINT = "-window"  # ends the name of the file that has the windows and recurrent states at a span's end


class Layout:
    """The bytes of a file: the rows that some states have for a `span` of pages, pool after pool."""

    def __init__(self, states: Sequence[RowState], span: int) -> None:
        self.states, self.span = states, span
        self.shapes = [(pool.dtype, rows.shape[1], *pool.shape[1:]) for pool, rows in self._rows([0] * span)]
        self.starts = [0, *accumulate(pool[0].nbytes * rows.shape[1] for pool, rows in self._rows([0] * span))]
        self.size = self.starts[-1]

    def _rows(self, pages: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        slots = (torch.tensor(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).view(-1, self.span * PAGE_SIZE)
        return [(pool, rows) for state in self.states for rows in [state.rows(slots)] for pool in state.pools]

    def _parts(self, data: np.ndarray, pages: Sequence[int]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each pool, with these pages' rows in it, and its part of their bytes as [files, rows, ...]."""
        for (pool, rows), start, stop in zip(
            self._rows(pages) if pages else (), self.starts, self.starts[1:], strict=False
        ):
            stored = torch.from_numpy(data)[:, start:stop].view(pool.dtype)
            yield pool, rows.flatten().to(pool.device), stored.unflatten(1, (-1, *pool.shape[1:]))

    def last_of(self, pages: Sequence[int]) -> list[int]:
        """Returns the pages of a checkpoint at the end of these. A short text's first stands for any that it lacks."""
        return ([pages[0]] * self.span + [*pages])[-self.span :]

    def gather(self, pages: Sequence[int]) -> np.ndarray:
        data = np.empty((len(pages) // self.span, self.size), np.uint8)
        for pool, rows, stored in self._parts(data, pages):
            stored.copy_(pool.index_select(0, rows).view(stored.shape))
        return data

    def scatter(self, data: np.ndarray, pages: Sequence[int]) -> None:
        for state in self.states:
            state.restoring(pages)
        for pool, rows, stored in self._parts(data, pages):
            pool.index_copy_(0, rows, stored.flatten(0, 1).to(pool.device))


class SavedPrefixes:
    """Saves a file for each span of pages, and one more for each checkpoint if any state needs those."""

    def __init__(
        self,
        files: PageFiles,
        pages: Pages,
        lasting: Sequence[RowState],
        checkpointed: Sequence[RowState],
        identity: Callable[[], str],
    ) -> None:
        self.files, self.pages, self.span = files, pages, pages.span
        self.lasting = Layout(lasting, self.span)
        self.ends = Layout(checkpointed, max([self.span, *(state.length for state in checkpointed)]))
        shapes = f"{self.lasting.shapes} {self.ends.shapes}"
        self.identity = lambda: f"{identity()} {shapes}"
        room = max(files.limit - (HEADER + self.ends.size if checkpointed else 0), 0)
        self.most_spans = room // (HEADER + self.lasting.size)  # so that a text never evicts its own start
        self.batch = max(1, BATCH_BYTES // (HEADER + self.lasting.size))

    @property
    def most_tokens(self) -> int:
        return self.most_spans * self.span * PAGE_SIZE

    def _names(self, tokens: Sequence[int], salt: str | None) -> Iterator[str]:
        identity, keys = self.identity().encode(), Keys(salt, self.pages.lookahead, self.span)
        return (hashlib.sha256(identity + key).hexdigest()[:32] for key in keys.of(tokens, len(tokens))[1:])

    def takes(self, rows: int) -> bool:
        return rows >= LEAST_TOKENS and not self.files.paused

    def save(self, tokens: Sequence[int], salt: str | None, pages: Sequence[int], checkpoints: Sequence[int]) -> None:
        """Saves what the folder lacks of these tokens' full spans. `checkpoints` count the pages before each."""
        names, span = [*islice(self._names(tokens, salt), self.most_spans)], self.span
        prefix = [name + ending for name in names for ending in ("", CHECKPOINT)]
        new = [number for number, name in enumerate(names) if name not in self.files]
        for first in range(0, len(new) or 1, self.batch):
            some = new[first : first + self.batch]
            data = self.lasting.gather([page for number in some for page in pages[number * span :][:span]])
            self.files.write(prefix, {names[number]: rows for number, rows in zip(some, data, strict=True)})
        for stop in checkpoints:
            if stop <= len(names) * span and (name := names[stop // span - 1] + CHECKPOINT) not in self.files:
                self.files.write(prefix, {name: self.ends.gather(self.ends.last_of(pages[:stop]))[0]})

    def restore(self, tokens: Sequence[int], salt: str | None, pages: list[int], grow: Callable[[int], None]) -> int:
        """Extends `pages`, which hold a start of these tokens, as far as the folder lets a text go on from.

        `grow` takes a count of slots. Returns how many pages of these tokens are known, with a checkpoint or not.
        """
        held, span = len(pages), self.span
        names = [*takewhile(self.files.__contains__, islice(self._names(tokens, salt), held // span, None))]
        known = held + len(names) * span
        while names and self.ends.states and names[-1] + CHECKPOINT not in self.files:
            names.pop()
        self._read_spans(names, pages, grow)
        while len(pages) > held and not self._read_checkpoint(names[(len(pages) - held) // span - 1], pages):
            self.pages.release(pages[-span:])
            del pages[-span:]
        return known

    def _read_spans(self, names: Sequence[str], pages: list[int], grow: Callable[[int], None]) -> None:
        for first in range(0, len(names), self.batch):
            some, held = names[first : first + self.batch], len(pages)
            data = np.empty((len(some), self.lasting.size), np.uint8)
            whole = [*map(self.files.read, some, data), False].index(False)
            grow((held + whole * self.span) * PAGE_SIZE)
            self.lasting.scatter(data[:whole], pages[held:])
            if whole < len(some):
                return

    def _read_checkpoint(self, name: str, pages: Sequence[int]) -> bool:
        if not self.ends.states:
            return True
        if whole := self.files.read(name + CHECKPOINT, (data := np.empty((1, self.ends.size), np.uint8))[0]):
            self.ends.scatter(data, self.ends.last_of(pages))
        return whole
