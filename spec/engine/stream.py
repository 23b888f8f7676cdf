"""Turns tokens into text as they arrive, without splitting a character or leaking a stop string."""

import codecs
from collections.abc import Sequence

from spec.reply.parser import ReplyParser, unfinished
from target.text.tokenizer import Tokenizer


class TextStream:
    """The text of one request, as far as it is certain: the UTF-8 of its tokens' bytes, with U+FFFD for stray ones."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.starts: list[int] = []  # where in the text each token begins
        self.pieces: list[str] = []  # of the text, which are joined only when it is read
        self.length, self.tail = 0, ""  # the tail is the longest ending that begins a stop string
        self.closed = self.stopped = False

    def push(self, token: int) -> bool:
        """Adds a token, and returns whether it completes a stop string. If so, the text ends before that string."""
        spelling, (held, _) = self.tokenizer.bytes_of(token), self.decoder.getstate()
        before = len((held + spelling[:1]).decode(errors="replace")[:-1])  # its first byte may go on with held ones
        self.starts.append(self.length + before)
        self._add(self.decoder.decode(spelling))
        return self.closed

    def _add(self, piece: str) -> None:
        self.pieces.append(piece)
        self.length, window = self.length + len(piece), self.tail + piece
        self.tail = window[len(window) - unfinished(window, self.stops) :]
        if found := [at for stop in self.stops if (at := window.find(stop)) >= 0]:
            self.length, self.closed, self.stopped = self.length - len(window) + min(found), True, True

    def close(self, complete: bool = False) -> None:
        """Ends the text. It is `complete` if the model ended it."""
        if not self.closed:
            self._add(self.decoder.decode(b"", final=True))
            self.closed = True

    @property
    def certain(self) -> int:
        """How many characters come before an ending that may yet become a stop string."""
        return self.length if self.closed else self.length - len(self.tail)

    @property
    def text(self) -> str:
        self.pieces = ["".join(self.pieces)]
        return self.pieces[0][: self.certain]


class ReplyStream(TextStream):
    """The text of a chat's reply, whose parser decides where it stops."""

    def __init__(self, tokenizer: Tokenizer, parser: ReplyParser) -> None:
        super().__init__(tokenizer, ())
        self.parser = parser

    def _add(self, piece: str) -> None:
        super()._add(piece)
        self.parser.feed(piece)
        self.closed = self.stopped = self.parser.stopped

    def close(self, complete: bool = False) -> None:
        if not self.closed:
            super().close()
            self.parser.close(complete)
            self.stopped = self.parser.stopped

    @property
    def certain(self) -> int:
        return self.parser.settled
