"""Which of the KV cache's pages have recent rows, for a target that keeps a token's full rows only for a while.

A text can go on only from where it has them. So a prefix is shared up to a block whose last rows were kept.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from spec.engine.options import EngineOptions
from spec.engine.pages import pages_for
from spec.engine.request import Request
from target.batch import PAGE_SIZE
from target.cache import Change

LEAST_KEPT = 8  # ends of prefixes, of which there is otherwise room for one for each request


def recent_pages(reach: int, pages: int, options: EngineOptions, chunk: int, ahead: int) -> int:
    """Returns how many pages the rows of one reach need. A round writes to `ahead` slots."""
    requests = options.batch_size
    kept = (requests + max(requests, LEAST_KEPT)) * pages_for(reach) if options.share_prefixes else 0
    return min(requests * (pages_for(reach + ahead) + 1) + pages_for(chunk) + kept, pages)


def before(pages: Sequence[int], stop: int, reach: int) -> Sequence[int]:
    return pages[max(stop - reach, 0) // PAGE_SIZE : pages_for(stop)]


class RecentPages:
    """`counts` has the recent pages by reach, and `apply` tells the devices of changes. `block` counts slots."""

    def __init__(
        self, counts: Mapping[int, int], block: int, shares: bool, apply: Callable[[list[Change]], None]
    ) -> None:
        self.counts, self.block, self.shares, self.apply = counts, block, shares, apply
        self.clear()

    def clear(self) -> None:
        self.free = {reach: [*range(count)] for reach, count in self.counts.items()}
        self.places: dict[int, dict[int, int]] = {reach: {} for reach in self.counts}  # by the cache's page
        self.kept: dict[int, dict[int, None]] = {reach: {} for reach in self.counts}  # the first is given up first

    def provide(self, request: Request, stop: int, new: Sequence[int], running: Sequence[Request]) -> None:
        """Makes room for the request's rows up to `stop`. What its `new` pages held was another text's."""
        changes: list[Change] = []
        for reach, places in self.places.items():
            changes += self._take_back(reach, [page for page in new if page in places])
            written = request.pages[request.consumed // PAGE_SIZE : pages_for(stop)]
            missing, free = [page for page in written if page not in places], self.free[reach]
            if len(missing) > len(free):
                needed, kept = {page for one in running for page in self._needed(one, reach)}, self.kept[reach]
                spare = [
                    page for page in chain((page for page in places if page not in kept), kept) if page not in needed
                ]
                changes += self._take_back(reach, spare[: len(missing) - len(free)])
            for page in missing:
                places[page] = free.pop()
                changes.append((reach, page, places[page]))
        if changes:
            self.apply(changes)

    def _needed(self, request: Request, reach: int) -> Iterable[int]:
        """It also holds on to its last block's end, where it may turn out to have ended."""
        last = before(request.pages, request.consumed // self.block * self.block, reach) if self.shares else ()
        return chain(last, request.pages[max(request.consumed - reach, 0) // PAGE_SIZE :])

    def _take_back(self, reach: int, pages: Sequence[int]) -> list[Change]:
        """A drafter that catches up still writes to such pages, so they lead to the spare one."""
        for page in pages:
            self.free[reach].append(self.places[reach].pop(page))
            self.kept[reach].pop(page, None)
        return [(reach, page, self.counts[reach]) for page in pages]

    def has(self, pages: Sequence[int], stop: int) -> bool:
        return all(page in places for reach, places in self.places.items() for page in before(pages, stop, reach))

    def resumable(self, pages: Sequence[int]) -> int:
        """Returns the most slots of these whole blocks that a text can go on from."""
        return next(stop for stop in range(len(pages) * PAGE_SIZE, -1, -self.block) if self.has(pages, stop))

    def keep(self, pages: Sequence[int], stop: int) -> bool:
        """Keeps the recent rows at a block's end for as long as there is room. Returns whether they were there."""
        if not (stop and self.has(pages, stop)):
            return False
        for reach, kept in self.kept.items():
            for page in before(pages, stop, reach):
                kept.pop(page, None)
                kept[page] = None
        return True
