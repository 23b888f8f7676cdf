"""Who owns each page of a store, and which pages hold the start of a text."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Container, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from target.step.batch import PAGE_SIZE

if TYPE_CHECKING:
    from target.state.layer_state import Text


def pages_for(slots: int, span: int = 1) -> int:
    """Pages are taken `span` at a time."""
    return -(-slots // (PAGE_SIZE * span)) * span


class Keys:
    """A hash for each full span of a text's pages, of the salt, its tokens, all before them, and `lookahead` more.

    Pages are found only by these, in memory and on disk, so texts of different salts never share any.
    """

    def __init__(self, salt: str | None, lookahead: int, span: int) -> None:
        key = hashlib.sha256(ascii(salt).encode()).digest() if salt else b""
        self.digest, self.lookahead, self.size = hashlib.blake2b(digest_size=16, key=key), lookahead, PAGE_SIZE * span
        self.found = [self.digest.digest()]

    def of(self, tokens: Sequence[int], rows: int) -> list[bytes]:
        """Returns the key of no tokens, and that of each span that so many rows fill. No span is hashed twice."""
        for stop in range(len(self.found) * self.size, min(rows, len(tokens) - self.lookahead) + 1, self.size):
            self.digest.update(repr(tokens[stop - self.size : stop + self.lookahead]).encode())
            self.found.append(self.digest.digest())
        return self.found[: 1 + rows // self.size]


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
        self.page_after: dict[bytes, int] = {}  # the latest that followed each key, whose first rows can be copied
        self.contents: dict[int, tuple[bytes, list[int]]] = {}  # that key, and the tokens of each such page
        self.hashed: WeakKeyDictionary[Text, Keys] = WeakKeyDictionary()

    @property
    def room(self) -> int:
        return len(self.free) * self.span

    def is_published(self, page: int) -> bool:
        return page - page % self.span in self.key_of or page in self.contents

    def grow(self, pages: list[int], slots: int) -> list[int]:
        """Adds pages until there are that many slots, and returns the new ones."""
        before = len(pages)
        while len(pages) * PAGE_SIZE < slots:
            page, _ = self.free.popitem(last=False)
            if page in self.key_of:
                del self.page_of[self.key_of.pop(page)]
            if page in self.contents and self.page_after.get(key := self.contents.pop(page)[0]) == page:
                del self.page_after[key]
            self.owners[page] = 1
            pages += range(page, page + self.span)
        return pages[before:]

    def _keys(self, text: Text, rows: int) -> list[bytes]:
        if text not in self.hashed:
            self.hashed[text] = Keys(text.salt, self.lookahead, self.span)
        return self.hashed[text].of(text.tokens, rows)

    def holding(self, text: Text, rows: int) -> list[int]:
        """Returns the pages that already hold a start of so many of the text's rows."""
        keys = takewhile(self.page_of.__contains__, self._keys(text, rows)[1:])
        return [self.page_of[key] + n for key in keys for n in range(self.span)]

    def partly_holding(self, text: Text) -> tuple[int, int]:
        """Returns a page that begins as the text's next one would, and how many rows are alike, which may be 0."""
        start = len(text.pages) * PAGE_SIZE
        if (page := self.page_after.get(self._keys(text, start)[-1])) is None:
            return 0, 0
        pairs = zip(self.contents[page][1], text.tokens[start : start + PAGE_SIZE + self.lookahead], strict=False)
        return page, max(len([*takewhile(lambda pair: pair[0] == pair[1], pairs)]) - self.lookahead, 0)

    def share(self, pages: list[int]) -> list[int]:
        for page in pages[:: self.span]:
            self.free.pop(page, None)
            self.owners[page] += 1
        return pages

    def publish(self, text: Text, rows: int, preferred: Container[int] = ()) -> None:
        """Offers the pages that so many of the text's rows fill for sharing. A `preferred` span replaces its like."""
        for page, key in zip(text.pages[:: self.span], self._keys(text, rows)[1:], strict=False):
            if key not in self.page_of or page in preferred:
                self.key_of.pop(self.page_of.get(key, -1), None)
                self.page_of[key], self.key_of[page] = page, key

    def publish_starts(self, text: Text, rows: int) -> None:
        """Offers these rows for copying too, by a text that parts from this one in the middle of a page."""
        keys, stop = self._keys(text, rows), rows + self.lookahead
        for start, page, key in zip(range(0, rows, PAGE_SIZE), text.pages, keys, strict=False):
            if page not in self.contents:
                self.contents[page] = key, text.tokens[start : min(start + PAGE_SIZE + self.lookahead, stop)]
            self.page_after[key] = page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages[:: self.span]):
            self.owners[page] -= 1
            if not self.owners[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=self.is_published(page))
