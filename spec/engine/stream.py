"""Turns tokens into text as they arrive, without splitting a character or leaking a stop string."""

import codecs
from collections.abc import Sequence

from spec.reply.parser import ReplyParser, unfinished
from target.tokenizer import Tokenizer


class TextStream:
    """The text of one request, as far as it is certain: the UTF-8 of its tokens' bytes, with U+FFFD for stray ones."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.starts: list[int] = []  # where in the text each token begins
        self.decoded = ""
        self.closed = self.stopped = False

    def push(self, token: int) -> bool:
        """Adds a token, and returns whether it completes a stop string. If so, the text ends before that string."""
        spelling, (held, _) = self.tokenizer.bytes_of(token), self.decoder.getstate()
        before = len((held + spelling[:1]).decode(errors="replace")[:-1])  # its first byte may go on with held ones
        self.starts.append(len(self.decoded) + before)
        self._add(self.decoder.decode(spelling))
        return self.closed

    def _add(self, piece: str) -> None:
        known = len(self.decoded)
        self.decoded += piece
        if found := [at for stop in self.stops if (at := self.decoded.find(stop, max(known - len(stop), 0))) >= 0]:
            self.decoded, self.closed, self.stopped = self.decoded[: min(found)], True, True

    def close(self, complete: bool = False) -> None:
        """Ends the text. It is `complete` if the model ended it."""
        if not self.closed:
            self._add(self.decoder.decode(b"", final=True))
            self.closed = True

    @property
    def text(self) -> str:
        """The text so far, without an ending that may yet become a stop string."""
        if self.closed:
            return self.decoded
        return self.decoded[: len(self.decoded) - unfinished(self.decoded, self.stops)]


class ReplyStream(TextStream):
    """The text of a chat's reply, whose parser decides where it stops."""

    def __init__(self, tokenizer: Tokenizer, parser: ReplyParser) -> None:
        super().__init__(tokenizer, ())
        self.parser = parser

    def push(self, token: int) -> bool:
        super().push(token)
        self.parser.feed(self.decoded[self.parser.fed :])
        self.closed = self.stopped = self.parser.stopped
        return self.closed

    def close(self, complete: bool = False) -> None:
        if not self.closed:
            super().close()
            self.parser.feed(self.decoded[self.parser.fed :])
            self.parser.close(complete)
            self.stopped = self.parser.stopped

    @property
    def text(self) -> str:
        return self.decoded[: self.parser.settled]
