"""Who owns each page of a store, and which pages hold the start of a text."""

import hashlib
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from itertools import takewhile

from target.step.batch import PAGE_SIZE


def pages_for(slots: int, span: int = 1) -> int:
    """Pages are taken `span` at a time."""
    return -(-slots // (PAGE_SIZE * span)) * span


def prefix_keys(tokens: Sequence[int], salt: str | None, lookahead: int, span: int = 1) -> Iterator[bytes]:
    """Yields a hash for each full span of pages, of the salt, its tokens, all before them, and `lookahead` more.

    Pages are found only by these, in memory and on disk, so texts of different salts never share any.
    """
    key = hashlib.sha256(ascii(salt).encode()).digest() if salt else b""
    digest, size = hashlib.blake2b(digest_size=16, key=key), PAGE_SIZE * span
    for stop in range(size, len(tokens) - lookahead + 1, size):
        digest.update(repr(tokens[stop - size : stop + lookahead]).encode())
        yield digest.digest()


class Pages:
    """Reference-counted pages. A free page that is published keeps its rows until it is needed for something else.

    They are taken and shared in spans that lie together, and each span is known by its first page.
    """

    def __init__(self, count: int, lookahead: int = 0, span: int = 1) -> None:
        self.lookahead = lookahead  # a page's rows also depend on this many tokens after it
        self.count, self.span = count, span
        self.clear()

    def clear(self) -> None:
        self.owners = [0] * self.count
        # The first is taken next, and those worth keeping go last.
        self.free = OrderedDict.fromkeys(range(0, self.count, self.span))
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def room(self) -> int:
        return len(self.free) * self.span

    def is_published(self, page: int) -> bool:
        return page - page % self.span in self.key_of

    def grow(self, pages: list[int], slots: int) -> list[int]:
        """Adds pages until there are that many slots, and returns the new ones."""
        before = len(pages)
        while len(pages) * PAGE_SIZE < slots:
            page, _ = self.free.popitem(last=False)
            if page in self.key_of:
                del self.page_of[self.key_of.pop(page)]
            self.owners[page] = 1
            pages += range(page, page + self.span)
        return pages[before:]

    def holding(self, tokens: Sequence[int], salt: str | None) -> list[int]:
        """Returns the pages that already hold the start of these tokens."""
        keys = takewhile(self.page_of.__contains__, prefix_keys(tokens, salt, self.lookahead, self.span))
        return [self.page_of[key] + n for key in keys for n in range(self.span)]

    def share(self, pages: list[int]) -> list[int]:
        for page in pages[:: self.span]:
            self.free.pop(page, None)
            self.owners[page] += 1
        return pages

    def publish(
        self, pages: Sequence[int], committed: Sequence[int], salt: str | None, preferred: Container[int] = ()
    ) -> None:
        """Offers the pages that these tokens fill for sharing. A `preferred` span replaces its like."""
        keys = prefix_keys(committed, salt, self.lookahead, self.span)
        for page, key in zip(pages[:: self.span], keys, strict=False):
            if key not in self.page_of or page in preferred:
                self.key_of.pop(self.page_of.get(key, -1), None)
                self.page_of[key], self.key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages[:: self.span]):
            self.owners[page] -= 1
            if not self.owners[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self.key_of)
