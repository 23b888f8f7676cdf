"""Follows what one answer copies: from where, across which edits, and how surely it will go on.

Where the answer leaves its source, it looks first for the place just past the change. It then makes the same
replacement wherever it fits, until the answer declines it.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from drafter.base import Text
from drafter.lookup.archive import Archive, Match, keys_of, match_at

COPYING = 16  # the length of match from which nothing else is searched for
# An answer that leaves a match of FOLLOWED tokens has probably made an edit, and will rejoin the source within so many
# tokens of each. A match there counts CREDIT times its length, up to that of the match that was left.
FOLLOWED, GAP, CREDIT = 6, 12, 6
REJOINED = 3  # the tokens that must agree again before the edit is believed
LONGEST_EDIT = 6


class Departure(NamedTuple):
    """Where an answer left its source."""

    match: Match
    at: int  # the answer's position


class Edit(NamedTuple):
    """Tokens of a source that the answer has replaced."""

    old: list[int]
    new: list[int]


class Copier:
    """Its drafts depend only on the text and its sources, and not on when it is asked.

    It prefers the answer itself to the prediction, that to the prompt, and that to the text's archives.
    """

    def __init__(self, text: Text) -> None:
        self.tokens, self.salt, self.done = text.tokens, text.sampling.cache_salt, text.prompt_tokens
        self.stops = dict.fromkeys(keys_of(self.tokens, self.done), self.done)  # of the answer's endings, by key
        self.prompt = archived(text.tokens[: self.done])
        self.archives = [*([archived(text.prediction)] if text.prediction else []), self.prompt, *text.archives]
        self.match, self.owed = Match(0), list[int]()  # the rest of an edit, which comes before the match's stop
        self.left: Departure | None = None
        self.edits: dict[int, Edit] = {}  # by their first old token
        if text.prediction:
            self.match = Match(COPYING, text.prediction)

    def catch_up(self) -> int:
        """Returns the match's length. One that goes on across an edit counts as longer than it is."""
        while self.done < len(self.tokens):
            self._follow(self.done)
            self.done += 1
        return self.match.length

    def ahead(self, count: int) -> list[int]:
        """Returns the tokens that would go on with the match. Past the text's own end they repeat, as a loop would."""
        found = [*islice(self._ahead(), count)] if self.catch_up() else []
        return (found * count)[:count] if self.match.source is self.tokens else found

    def _ahead(self) -> Iterator[int]:
        yield from self.owed
        _, source, at = self.match
        while at < len(source):
            piece, at = self._piece(source, at)
            yield from piece

    def _piece(self, source: Sequence[int], at: int) -> tuple[list[int], int]:
        """Returns what a source's next token or edited passage becomes, and the position after it."""
        if (edit := self.edits.get(source[at])) and [*source[at : at + len(edit.old)]] == edit.old:
            return edit.new, at + len(edit.old)
        return [source[at]], at + 1

    def _follow(self, position: int) -> None:
        length, source, at = before = self.match
        piece, after = self._piece(source, at) if at < len(source) and not self.owed else (self.owed, at)
        if piece[:1] == [self.tokens[position]]:
            self.match, self.owed = Match(length + 1, source, after), piece[1:]
        else:
            if piece and not self.owed and source[at] == self.tokens[position]:  # an edit that was not made again
                del self.edits[source[at]]
            if length >= FOLLOWED and not (self.left and length < self.left.match.length):
                self.left = Departure(before, position)
            self.match, self.owed = Match(0), []
        keys = keys_of(self.tokens, end := position + 1)
        if self.left or self.match.length < COPYING:
            found = max([self._rejoined(end), *self._found(end, keys)], key=lambda match: match.length)
            if found.length >= max(self.match.length, 1):
                self.match, self.owed = found, []
        self.stops.update(dict.fromkeys(keys, end))

    def _found(self, end: int, keys: list[int]) -> Iterator[Match]:
        if stop := next(filter(None, map(self.stops.get, keys)), 0):
            yield match_at(self.tokens, stop, self.tokens, end)
        for archive in self.archives:
            match = archive.find(self.tokens, end, keys, self.salt)
            yield match._replace(source=self.tokens) if archive is self.prompt else match  # which goes on past it

    def _rejoined(self, end: int) -> Match:
        """Returns the best match just past where the answer left its source, and learns the edit between."""
        if not self.left or (gap := end - self.left.at) > GAP + REJOINED:
            self.left = None
            return Match(0)
        (length, source, at), left_at = self.left
        known = end - 1 if source is self.tokens else len(source)
        stops = (
            stop for stop in range(at + 1, min(at + GAP + REJOINED, known)) if source[stop - 1] == self.tokens[end - 1]
        )
        near = (match_at(source, stop, self.tokens, end, min(gap, stop - at)) for stop in stops)
        best = max(near, key=lambda match: (match.length, -abs(match.stop - at - gap)), default=None)
        if not best:
            return Match(int(gap == 1), source, at + 1)  # perhaps one token has replaced another
        if best.length >= REJOINED:
            old, new = [*source[at : best.stop - best.length]], self.tokens[left_at : end - best.length]
            before = [] if old and new else [*source[at - 1 : at]]  # an insertion or a cut is known by what it follows
            if old != new and before + old and before + new and max(len(old), len(new)) <= LONGEST_EDIT:
                self.edits[(before + old)[0]] = Edit(before + old, before + new)
            self.left = None
        return best._replace(length=min(CREDIT * best.length, length + best.length))


def archived(tokens: Sequence[int]) -> Archive:
    (archive := Archive(len(tokens), shared=True)).add(tokens)
    return archive
