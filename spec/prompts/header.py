"""Finds a table's header, which may lie below a title, and tells it from data that happens to name a column."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spec.prompts.fields import COLUMNS, KEYS, OTHERS, key_of, names_prompts

HEADER_ROWS = 30  # a header must lie within this many rows
HEAD_ROWS = 2 * HEADER_ROWS  # those that are looked at
PROSE = re.compile(r"[:.?!]\s+\S|^(\S+\s+){2}.*[.?!]$|^(\S+\s+){6}")  # a sentence, which no column's name is


class Row(NamedTuple):
    """A table's row, with the number of its first line."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def names(self) -> list[str]:
        return [key_of(cell.strip().strip('"')) for cell in self.cells]

    @property
    def names_prompts(self) -> bool:
        return names_prompts(self.names)


class Header(NamedTuple):
    """A row that names a prompt's column, among a table's first rows as one separator splits them."""

    separator: str
    head: Sequence[Row]
    at: int

    @property
    def row(self) -> Row:
        return self.head[self.at]

    @property
    def line(self) -> int:
        return self.row.line

    @property
    def names(self) -> list[str]:
        return self.row.names

    @property
    def rank(self) -> tuple[bool, int]:
        """Whether it has one of our own names for a prompt, and how many columns it names."""
        own = not {*KEYS}.isdisjoint(self.names)
        return own, len({*self.names} & ({*KEYS, *OTHERS} if own else {*COLUMNS}))

    @property
    def is_first(self) -> bool:
        return not any(row.filled for row in self.head[: self.at])

    @property
    def has_prose(self) -> bool:
        return any(PROSE.search(cell.strip()) for cell in self.row.cells)

    @property
    def widths(self) -> list[int]:
        """The number of cells in each row below it."""
        return [len(row.cells) for row in self.head[self.at + 1 :] if row.filled]

    @property
    def is_plain(self) -> bool:
        """Whether it is a header even in a file that need not have one."""
        even = set(self.widths) == {len(self.names)}
        return self.row.filled > 1 and not self.has_prose and (even or self.rank[1] > 1)

    @property
    def is_padded(self) -> bool:
        """Whether spaces stand around its names, and around cells in at least half of the rows below."""
        own, *below = (any(c != c.strip(" ") for c in row.cells) for row in self.head[self.at :] if row.filled)
        return own and 2 * sum(below) >= len(below)

    @property
    def continues(self) -> bool:
        """Whether the row just above is as full, so that both may be rows of one table."""
        return self.at > 0 and self.head[self.at - 1].filled >= self.row.filled

    @property
    def is_data(self) -> bool:
        """Whether it is the last of several like rows, or has its name as a label, as in a column of types."""
        if self.is_first or not self.widths:
            return not self.is_first and (self.has_prose or self.continues)
        names, below = self.names, [row.names for row in self.head[self.at + 1 :] if row.filled > 1]
        labels = (a for row in below if row[: len(names)] != names for a, b in zip(names, row, strict=False) if a == b)
        labelled = self.rank[1] == 1 and not {*KEYS}.isdisjoint(labels)
        return self.continues and (labelled or not self.rank[0])

    @property
    def is_doubtful(self) -> bool:
        """Whether the rows above it might be more than a title."""
        weak = self.has_prose or (self.continues and self.row.filled > self.rank[1] == 1)
        return not self.is_first and (weak or any(row.names_prompts for row in self.head[: self.at]))

    def overrules(self, above: "Header") -> bool:
        """Returns whether this is the header and `above` a title, rather than this a row of that one's table."""
        if self.at == above.at:
            return True
        if self.has_prose or not self.widths or (self.rank[0] == above.rank[0] and max(self.widths) == 1):
            return False
        if self.row.filled == 1 and (self.continues or any(row.filled for row in self.head[above.at + 1 : self.at])):
            return False  # a prompt that is only a column's name
        apart = self.at == above.at + 1 or not self.head[self.at - 1].filled
        return apart or self.row.filled > above.row.filled or self.rank[0] > above.rank[0]


def candidates(heads: Mapping[str, Sequence[Row]]) -> list[Header]:
    rows = (Header(sep, head, at) for at in range(HEADER_ROWS) for sep, head in heads.items() if at < len(head))
    return [header for header in rows if header.row.names_prompts and not header.is_data]


def find_header(heads: Mapping[str, Sequence[Row]]) -> Header | None:
    """Returns the first row that names a prompt's column, unless a fuller one shows that to be a title."""
    best = None
    for header in candidates(heads):
        if best is None or (header.rank > best.rank and header.overrules(best)):
            best = header
    return best
