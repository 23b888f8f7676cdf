"""How the tokens of a drafter's own target answer to those of another, by their bytes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from target.text.tokenizer import Tokenizer

MARK = "\ue000"  # stands for the user's words while a template is rendered
MOST_STRANGERS = 0.02  # the share of its ids that may differ, in a tokenizer that reads the other's tokens as they are


class Paired(NamedTuple):
    """A conversation in the old target's tokens, and the positions at which both targets have read the same text."""

    tokens: list[int]
    positions: list[tuple[int, int]]  # the old, and the new


def bare_ids(tokenizer: Tokenizer, texts: Sequence[bytes]) -> list[list[int]]:
    assert tokenizer.backend
    decoded = [text.decode(errors="replace") for text in texts]
    return [found.ids for found in tokenizer.backend.encode_batch_fast(decoded, add_special_tokens=False)]


def frame_of(tokenizer: Tokenizer, thinking: bool | None = None) -> tuple[bytes, bytes]:
    """Returns what a prompt has before and after the user's words."""
    before, _, after = b"".join(map(tokenizer.bytes_of, tokenizer.chat(MARK, thinking))).partition(MARK.encode())
    return before, after


def shared_start(a: bytes, b: bytes) -> int:
    return next(
        (at for at, (ours, theirs) in enumerate(zip(a, b, strict=False)) if ours != theirs), min(len(a), len(b))
    )


def same_ends(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """Returns the pairs of tokens that end at the same byte of a text."""
    (theirs, old_ends), (ours, new_ends) = ends_of(old), ends_of(new)
    alike = shared_start(ours, theirs)
    return [(old_ends[end], at) for end, at in new_ends.items() if 0 < end <= alike and end in old_ends]


def ends_of(pieces: Sequence[bytes]) -> tuple[bytes, dict[int, int]]:
    """Returns the tokens' text without any space that a tokenizer put first, and which token ends at each byte."""
    text = (whole := b"".join(pieces)).lstrip(b" ")
    return text, {end - len(whole) + len(text): at for at, end in enumerate(accumulate(map(len, pieces)))}


class Translation:
    """From a new target's tokens to an old one's. Without the old tokenizer, the ids are taken to be the same."""

    def __init__(self, old: Tokenizer | None, old_vocab: int, new: Tokenizer, vocab: int) -> None:
        self.old, self.new, self.ids = old, new, torch.arange(vocab)  # each token's old id, or -1
        if old:
            olds, news = [*map(old.bytes_of, range(old_vocab))], [*map(new.bytes_of, range(vocab))]
            by_bytes = {piece: token for token, piece in enumerate(olds) if piece}
            found = [n if olds[n : n + 1] == [piece] else by_bytes.get(piece, -1) for n, piece in enumerate(news)]
            self.ids = torch.tensor(found)
        self.ids[self.ids >= old_vocab] = -1
        self.same = (self.ids != torch.arange(vocab)).float().mean() <= MOST_STRANGERS
        if old and not self.same:
            stops = [token for token in old.stop_ids if old.ends_turns_with(old.decode([token]))] or [*old.stop_ids]
            self.ids[[token for token in new.stop_ids if token < vocab]] = min(stops, default=-1)

    def spare(self, old: int) -> int:
        """Returns an id for a token that no text should hold: its old one, or the last that a chat does not need."""
        if self.ids[old : old + 1].tolist() == [old]:
            return old
        needed = {*self.new.chat(MARK), *self.new.stop_ids}
        return next(token for token in reversed(range(len(self.ids))) if token not in needed)

    def paired(self, tokens: list[int], prompt: int, thinking: bool | None) -> Paired:
        """Position 0 is left out, as it is an attention sink. With another tokenizer, the old template is used too."""
        if self.same:
            known = [(at, at) for at, token in enumerate(tokens) if at and self.ids[token] >= 0]
            return Paired(self.ids[tokens].clamp(min=0).tolist(), known)
        assert self.old
        pieces = [*map(self.new.bytes_of, tokens)]
        text, (before, after) = b"".join(pieces[:prompt]), frame_of(self.new, thinking)
        start, stop = shared_start(text, before), len(text) - shared_start(text[::-1], after[::-1])
        ends = [*accumulate(map(len, pieces[:prompt]))]
        words = slice(sum(end <= start for end in ends), sum(end <= stop for end in ends))
        old_tokens, pairs = list[int](), list[tuple[int, int]]()
        for frame, part in zip(frame_of(self.old), (words, slice(prompt, None)), strict=True):
            opening, spelt = bare_ids(self.old, [frame, b"".join(pieces[part])])
            old_tokens += opening
            own = [(-1, -1), *same_ends([*map(self.old.bytes_of, spelt)], pieces[part])]  # from the frames' last tokens
            pairs += [(len(old_tokens) + old, part.start + new) for old, new in own]
            old_tokens += spelt
        return Paired(old_tokens, [pair for pair in pairs if min(pair) > 0])
