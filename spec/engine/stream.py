"""Turns tokens into text as they arrive, without splitting a character or leaking a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from spec.reply.parser import ReplyParser, unfinished
from target.tokenizer import Tokenizer


class TextStream:
    """The text of one request, as far as it is certain."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.decoder = self._new_decoder()
        self.tokens: list[int] = []
        self.starts: list[int] = []  # where in the text each token begins
        self.held = 0  # tokens at the end that have given no text yet
        self.decoded = ""
        self.closed = self.stopped = False

    def _new_decoder(self) -> DecodeStream:
        return DecodeStream(self.tokenizer.lead[0], skip_special_tokens=False)

    def push(self, token: int) -> bool:
        """Adds a token, and returns whether it completes a stop string. If so, the text ends before that string."""
        self.starts.append(len(self.decoded) + self._characters_before(token))
        self.tokens.append(token)
        start = max(0, len(self.decoded) - max(map(len, self.stops), default=0))
        self.decoded += (piece := self._piece(token))
        self.held = 0 if piece else self.held + 1
        # The decoder holds back a token that ends inside a character, but its start may complete a stop string.
        text = self.decoded + (
            self.tokenizer.continuation(self.tokens[-self.held :]) if self.held and self.stops else ""
        )
        if found := [at for stop in self.stops if (at := text.find(stop, start)) >= 0]:
            self.decoded, self.closed, self.stopped = text[: min(found)], True, True
        return self.closed

    def _characters_before(self, token: int) -> int:
        """Counts the held-back characters that come before this token, which may continue the last of them."""
        if not (self.held and self.tokenizer.backend):
            return 0
        held = self.tokens[-self.held :]
        before, after = self.tokenizer.continuation(held), self.tokenizer.continuation([*held, token])
        return max(min(len(before) - (not after.startswith(before)), len(after) - 1), 0)

    def _piece(self, token: int) -> str:
        if not (backend := self.tokenizer.backend):
            return ""
        try:
            return self.decoder.step(backend, token) or ""
        except Exception:  # the library raises no narrower type when a stray byte changes text that it already gave
            self.decoder = self._new_decoder()
            return self.tokenizer.continuation(self.tokens)[len(self.decoded) :]

    def close(self, complete: bool = False) -> None:
        """Ends the text. It is `complete` if the model ended it."""
        if not self.closed:
            self.decoded, self.closed = self.tokenizer.continuation(self.tokens), True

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
