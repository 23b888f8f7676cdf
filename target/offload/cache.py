"""Decides which experts are in memory, and reads the missing ones in parallel.

The cache keeps the experts with the most uses, where a use fades by half in 32 rows.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np

from target.base.errors import UserError
from target.checkpoint.direct import aligned
from target.machine.placement import GIB

READERS = 16  # reads in flight
# An expert's worth is its count of uses, each of which halves over this many rows. Evicting the least recently used
# would not do: a step goes through the layers in a cycle, so it would evict each expert just before its next use.
HALF_LIFE = 32
EMPTY = 0  # the number of no expert
UNUSED = -1e9  # the worth of an expert that no row has chosen, which is more than an empty slot's

Load = Callable[[int, np.ndarray], None]  # reads one matrix of the expert of that number, given the expert's slot


@dataclass
class Counts:
    """What a cache has done. An expert counts once for each pass that needs it, however many rows do."""

    used: int = 0
    missed: int = 0  # those that had to be read
    foreseen: int = 0  # the misses whose reads began a layer early
    reads: int = 0  # the misses, and the reads of experts that were prefetched in vain
    waited: float = 0  # seconds in which no expert could be computed


class Contents(NamedTuple):
    """What a cache holds and has learnt."""

    experts: frozenset[int]
    worth: np.ndarray
    rows: int


class Pool:
    """The slots of one size."""

    def __init__(self, slots: int, size: int) -> None:
        self.memory = aligned(slots * size).reshape(slots, size)
        self.owners = np.full(slots, EMPTY)


class ExpertCache:
    """At most `size` bytes of experts, which are numbered across all layers. One thread uses it."""

    def __init__(self, size: int) -> None:
        self.size, self.counts = size, Counts()
        self.loads: list[Sequence[Load]] = [()]  # this and the next are by expert number
        self.sizes = [0]
        self.pools: dict[int, Pool] = {}  # by the size of their slots
        self.slots: dict[int, int] = {}  # of the experts that are in memory, or on their way
        self.reading: dict[int, list[Future[None]]] = {}
        self.early: set[int] = set()  # the experts that were read for the coming layer
        self.readers = ThreadPoolExecutor(READERS, "experts")
        self.rows, self.busy = 0, False
        self.begin(0)

    def add(self, count: int, size: int, loads: Sequence[Load]) -> int:
        """Adds a layer's experts, each of `size` bytes. Returns the number of the first."""
        self.loads += [loads] * count
        self.sizes += [size] * count
        return len(self.sizes) - count

    def allocate(self) -> None:
        """Gives each size of expert one slot, and an equal share of its other experts a slot too."""
        counts = Counter(self.sizes[1:])
        if (least := sum(counts)) > self.size:
            raise UserError(
                f"offload.cache_gib={self.size / GIB:.3g} cannot hold an expert. Use {1.01 * least / GIB:.3g} or more."
            )
        spare, rest = self.size - least, max(sum(self.sizes) - least, 1)
        self.pools = {size: Pool(1 + (n - 1) * min(spare, rest) // rest, size) for size, n in counts.items()}
        self.restore(None)

    def contents(self) -> Contents:
        self._finish_reads()
        return Contents(frozenset(self.slots), self.worth.copy(), self.rows)

    def restore(self, contents: Contents | None) -> None:
        """Goes back to earlier contents, or to none, so that a benchmark's trial does not gain from another's reads."""
        self._finish_reads()
        unused = np.full(len(self.sizes), UNUSED)
        unused[EMPTY] = -math.inf
        experts, worth, self.rows = contents or Contents(frozenset(), unused, 0)
        self.worth: np.ndarray = worth.copy()  # as a logarithm, so that nothing need decay
        self.busy, self.early, reads = True, set(), self.counts.reads
        for number in self.slots.keys() - experts:
            self.pools[self.sizes[number]].owners[self.slots.pop(number)] = EMPTY
        for number in sorted(experts):  # each takes an empty slot, as those have the least worth
            self._start([number], ())
        self.busy, self.counts.reads = False, reads
        self._finish_reads()

    def _finish_reads(self) -> None:
        if self.busy:
            self._clear()
        wait([read for reads in self.reading.values() for read in reads])
        self._settle(())
        self.busy = False

    def begin(self, rows: int) -> None:
        """Starts a pass of the target."""
        self.rows += rows
        self.misses, self.waited_before = np.zeros(rows), self.counts.waited

    def waits(self) -> list[float]:
        """Divides the last pass's wait for the disk among its rows. A miss counts for the first row that needed it."""
        each = (self.counts.waited - self.waited_before) / max(float(self.misses.sum()), 1)
        return [each * misses for misses in self.misses.tolist()]

    def waves(self, chosen: np.ndarray, prefetch: Sequence[int]) -> Iterator[list[int]]:
        """Yields each expert in `chosen` [rows, top_k] once, when it is in memory, where it stays until the next wave.

        The experts to `prefetch`, likeliest first, are read behind them.
        """
        if self.busy:  # the last call was interrupted, so its books may be wrong
            self._clear()
        self.busy = True
        wanted = self._note(chosen)
        while wanted:
            self._start(wanted, ())
            if prefetch and all(number in self.slots for number in wanted):
                self.early, prefetch = set(self._start(prefetch, wanted)), ()
            if ready := [n for n in wanted if n in self.slots and n not in self.reading]:
                yield ready
                wanted = [n for n in wanted if n not in ready]
            else:
                began = perf_counter()
                wait(self.reading[next((n for n in wanted if n in self.reading), next(iter(self.reading)))])
                self.counts.waited += perf_counter() - began
            self._settle(wanted)
        self.busy = False

    def _note(self, chosen: np.ndarray) -> list[int]:
        """Counts a layer's uses and misses, and returns its experts."""
        numbers, firsts, uses = np.unique(chosen, return_index=True, return_counts=True)
        gained = np.log2(uses * min(1, HALF_LIFE / len(chosen))) + self.rows / HALF_LIFE
        self.worth[numbers] = np.logaddexp2(self.worth[numbers], gained)
        wanted: list[int] = numbers.tolist()
        early, self.early = self.early, set()
        for number in early.difference(wanted):
            cancelled = [read.cancel() for read in self.reading.get(number, ())]
            self.counts.reads -= bool(cancelled) and all(cancelled)
        self._settle(())
        missed = [number in early or number not in self.slots for number in wanted]
        np.add.at(self.misses, firsts[missed] // chosen.shape[1], 1)
        self.counts.used += len(wanted)
        self.counts.missed += sum(missed)
        self.counts.foreseen += len(early.intersection(wanted))
        return wanted

    def _start(self, numbers: Sequence[int], kept: Sequence[int]) -> list[int]:
        """Reads a layer's missing experts into the slots of least worth, and returns those that got one."""
        if not (missing := [number for number in numbers if number not in self.slots]):
            return []
        size, loads = self.sizes[missing[0]], self.loads[missing[0]]
        pool = self.pools[size]
        worth = self.worth[pool.owners]
        held = [n for n in (*numbers, *kept, *self.reading) if n in self.slots and self.sizes[n] == size]
        worth[[self.slots[number] for number in held]] = math.inf
        count = min(len(missing), len(worth))
        slots = [slot for slot in worth.argpartition(count - 1)[:count].tolist() if worth[slot] < math.inf]
        for number, slot in zip(missing, slots, strict=False):
            self.slots.pop(int(pool.owners[slot]), None)
            pool.owners[slot], self.slots[number] = number, slot
            self.reading[number] = [self.readers.submit(load, number, pool.memory[slot]) for load in loads]
        self.counts.reads += len(slots)
        return missing[: len(slots)]

    def _settle(self, wanted: Collection[int]) -> None:
        """Ends the reads that are done. One that failed frees its slot, and raises only if its expert is wanted."""
        for number in [number for number, reads in self.reading.items() if all(read.done() for read in reads)]:
            for failed in [read for read in self.reading.pop(number) if read.cancelled() or read.exception()][:1]:
                self.pools[self.sizes[number]].owners[self.slots.pop(number)] = EMPTY
                if number in wanted and not failed.cancelled():  # a wrong guess that is now wanted is read again
                    self.busy = False
                    failed.result()

    def _clear(self) -> None:
        self.readers.shutdown(cancel_futures=True)
        self.readers = ThreadPoolExecutor(READERS, "experts")
        self.slots, self.reading, self.early = {}, {}, set()
        for pool in self.pools.values():
            pool.owners[:] = EMPTY
