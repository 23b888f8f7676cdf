"""Who owns each page of the KV cache. The target and the drafter index their own pools with the same pages."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from target.batch import PAGE_SIZE


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def pool_size(context: int, scratch: int, requests: int, tokens: int | None) -> int:
    """Returns the pages for that many tokens: at least enough for one whole request, and at most what all can fill."""
    each = pages_for(context + scratch)
    return requests * each if tokens is None else max(each, min(pages_for(tokens), requests * each))


def prefix_keys(tokens: Sequence[int], lookahead: int) -> Iterator[bytes]:
    """Yields a hash for each full page, of its tokens, all before them, and `lookahead` more."""
    digest = hashlib.blake2b(digest_size=16)
    for stop in range(PAGE_SIZE, len(tokens) - lookahead + 1, PAGE_SIZE):
        digest.update(repr(tokens[stop - PAGE_SIZE : stop + lookahead]).encode())
        yield digest.digest()


class Pages:
    """Reference-counted pages. A free page that is published keeps its rows until it is needed for something else."""

    def __init__(self, count: int, lookahead: int = 0) -> None:
        self.lookahead = lookahead  # a page's rows also depend on this many tokens after it
        self.count = count
        self.clear()

    def clear(self) -> None:
        self.owners = [0] * self.count
        self.free = OrderedDict.fromkeys(range(self.count))  # the first is taken next; pages worth keeping go last
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    def grow(self, pages: list[int], slots: int) -> list[int]:
        """Adds pages until there are that many slots, and returns the new ones."""
        before = len(pages)
        while len(pages) * PAGE_SIZE < slots:
            page, _ = self.free.popitem(last=False)
            if page in self.key_of:
                del self.page_of[self.key_of.pop(page)]
            self.owners[page] = 1
            pages.append(page)
        return pages[before:]

    def share(self, tokens: Sequence[int]) -> list[int]:
        """Takes a share in the pages that already hold the start of these tokens, and returns them."""
        pages = []
        for key in prefix_keys(tokens, self.lookahead):
            if (page := self.page_of.get(key)) is None:
                break
            self.free.pop(page, None)
            self.owners[page] += 1
            pages.append(page)
        return pages

    def publish(self, pages: Sequence[int], committed: Sequence[int]) -> None:
        """Offers the pages that these tokens fill for sharing, until they are needed for something else."""
        for page, key in zip(pages, prefix_keys(committed, self.lookahead), strict=False):
            if key not in self.page_of:
                self.page_of[key], self.key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self.owners[page] -= 1
            if not self.owners[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self.key_of)
