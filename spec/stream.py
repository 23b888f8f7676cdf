"""Turns tokens into text as they arrive, without splitting a character or leaking a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from target.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.decoder = DecodeStream(skip_special_tokens=False)
        self.tokens: list[int] = []
        self.decoded = ""
        self.closed = False

    def push(self, token: int) -> bool:
        """Whether this token completes a stop string. If so, the text ends just before that string."""
        self.tokens.append(token)
        start = max(0, len(self.decoded) - max(map(len, self.stops), default=0))
        self.decoded += (piece := self._piece(token))
        # The decoder holds back a token that ends inside a character, but its start may complete a stop string.
        text = self.decoded if piece or not self.stops else self.tokenizer.decode(self.tokens)
        if found := [at for stop in self.stops if (at := text.find(stop, start)) >= 0]:
            self.decoded, self.closed = text[: min(found)], True
        return self.closed

    def _piece(self, token: int) -> str:
        if not (backend := self.tokenizer.backend):
            return ""
        try:
            return self.decoder.step(backend, token) or ""
        except Exception:  # the library raises no narrower type when a stray byte changes text that it already gave
            self.decoder = DecodeStream(skip_special_tokens=False)
            return self.tokenizer.decode(self.tokens)[len(self.decoded) :]

    def close(self) -> None:
        if not self.closed:
            self.decoded, self.closed = self.tokenizer.decode(self.tokens), True

    @property
    def text(self) -> str:
        """All that is certain to stay."""
        if self.closed:
            return self.decoded
        held = (n for stop in self.stops for n in range(1, len(stop)) if self.decoded.endswith(stop[:n]))
        return self.decoded[: len(self.decoded) - max(held, default=0)]
