"""A model's tokens as bytes, in the form that llguidance masks."""

import functools
from collections.abc import Iterable

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from spec.reply.recognition import form_of
from target.base.errors import UserError
from target.text.control_tokens import MARKUP
from target.text.tokenizer import Tokenizer

SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches


class Vocabulary:
    """The tags of a thought or a call are plain bytes here, so a grammar need not know how tokens spell them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer, self.stops = tokenizer, sorted(id for id in tokenizer.stop_ids if 0 <= id < size)
        if not (tokenizer.backend and self.stops):
            raise UserError("Constrained output needs a tokenizer and a stop token, and this checkpoint lacks one.")
        form = form_of(tokenizer.traits(tools=True))
        pieces = [*MARKUP, *(piece for piece in (vars(form) if form else {}).values() if isinstance(piece, str))]
        controls = (text for text in tokenizer.controls if not any(text in piece for piece in pieces))
        special = {*self.stops, *map(tokenizer.backend.token_to_id, controls)}
        self.spellings = [tokenizer.bytes_of(id) for id in range(size)]
        self.tokens = [
            SPECIAL + b"<%d>" % id if id in special or text[:1] in (b"", SPECIAL) else text
            for id, text in enumerate(self.spellings)
        ]
        self.by_byte = {text: id for id, text in enumerate(self.tokens) if len(text) == 1}
        self.eos_token_id, self.words = self.stops[0], -(-size // 32)
        self.encode = functools.lru_cache(4096)(self._encode)
        self.overrunning = functools.lru_cache(256)(self._overrunning)
        self.guidance = LLTokenizer(TokenizerWrapper(self), eos_token=self.stops)

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)

    def _encode(self, text: bytes) -> list[int]:
        """Tokenizes the middle of a text, where SentencePiece must not add its space."""
        assert self.tokenizer.backend
        for lead in ("", "\n"):
            ids = self.tokenizer.backend.encode(lead + text.decode(errors="replace"), add_special_tokens=False).ids
            spelt = b""
            for count, id in enumerate(reversed(ids), 1):
                spelt = (self.tokens[id] if id < len(self.tokens) else SPECIAL) + spelt
                if spelt == text:
                    return list(ids[-count:])
        return [self.by_byte[byte] for at in range(len(text)) if (byte := text[at : at + 1]) in self.by_byte]

    def _overrunning(self, tag: bytes, written: int) -> dict[int, bytes]:
        """Returns the tokens that finish a tag and go on, after `written` bytes of it, each with what it adds."""
        begun = tag[:written]
        return {id: rest for id, text in enumerate(self.spellings) if (rest := (begun + text).partition(tag)[2])}

    def all_but(self, tokens: Iterable[int]) -> np.ndarray:
        allowed = np.ones(32 * self.words, bool)
        allowed[list(tokens)] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)
