"""A cursor over text that may not all have arrived. Whatever it decides holds however the text goes on."""

import json
import re
from collections.abc import Iterator
from typing import NoReturn

SPACE = re.compile(r"\s*")
JSON_PIECE = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[\w.+-]+|[\s,:]+', re.DOTALL)


class Incomplete(Exception):
    """The text ends before it can be judged."""


class Malformed(Exception):
    """The text breaks the format at the scanner's position."""


def no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


class Scanner:
    """`at` is how far it has read. `last` says that no more text will come, and `exact` that it follows a grammar."""

    def __init__(self, text: str, last: bool, exact: bool) -> None:
        self.text, self.at, self.last, self.exact = text, 0, last, exact

    def skip_space(self) -> None:
        self.at = SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]

    def is_spent(self) -> bool:
        """Returns whether only space is left of the whole reply."""
        self.skip_space()
        return self.last and self.at == len(self.text)

    def is_at(self, *literals: str) -> bool:
        """Returns whether one of the literals comes next, after any space."""
        self.skip_space()
        if self.text.startswith(literals, self.at):
            return True
        if any(literal.startswith(self.text[self.at : self.at + len(literal)]) for literal in literals):
            raise Incomplete
        return False

    def take(self, literal: str) -> bool:
        """Passes the literal if it comes next, after any space."""
        if found := self.is_at(literal):
            self.at += len(literal)
        return found

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise Malformed

    def word(self, pattern: str) -> str:
        """Returns a run of characters of one class, after any space."""
        self.skip_space()
        found = re.compile(f"{pattern}*").match(self.text, self.at)
        if not found or found.end() == len(self.text):
            raise Incomplete
        if not found[0]:
            raise Malformed
        self.at = found.end()
        return found[0]

    def items(self, closer: str) -> Iterator[None]:
        """Yields before each item of a list with commas, for the caller to read, and passes the list's closer."""
        if not self.take(closer):
            yield
            while self.take(","):
                yield
            self.expect(closer)

    def until(self, closer: str, followers: tuple[str, ...] = ("",)) -> str:
        """Returns the text up to the first closer that one of the followers comes after, and passes that closer."""
        pattern = rf"{re.escape(closer)}(?=\s*(?:{'|'.join(map(re.escape, followers))}))"
        if not (found := re.compile(pattern).search(self.text, self.at)):
            raise Incomplete
        value, self.at = self.text[self.at : found.start()], found.end()
        return value

    def json(self) -> str:
        """Returns the text of the JSON value that comes next."""
        self.skip_space()
        start, depth = self.at, 0
        while depth or self.at == start:
            if not (piece := JSON_PIECE.match(self.text, self.at)):
                raise Incomplete if self.text[self.at : self.at + 1] in ("", '"') else Malformed
            self.at, depth = piece.end(), depth + (piece[0] in ("[", "{")) - (piece[0] in ("]", "}"))
            if self.at == len(self.text):
                raise Incomplete
            if depth < 0:
                raise Malformed
        try:
            json.loads(value := self.text[start : self.at], parse_constant=no_constant)
        except (ValueError, RecursionError) as error:
            raise Malformed from error
        return value
