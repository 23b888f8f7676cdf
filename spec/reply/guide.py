"""Follows one constrained reply through its grammar, and says which tokens may come next.

A thought, and the text around optional calls, are free. So they are followed here by their tags, and only the
constrained parts go to a matcher.
"""

import functools
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from spec.reply.format import ReplyFormat
from spec.reply.grammar import Rules
from spec.reply.lark import LIMITS, cause_of, literal, spelt
from spec.reply.vocabulary import Vocabulary
from target.base.errors import UserError

TAIL = 64  # bytes, which is more than any tag has
OVERRUN = r"/\s+<?|<\|?/?"  # what a token may hold after the tag that it ends


class Grammar:
    """A request's compiled constraint. Its matchers stay at their start, and each reply copies them."""

    def __init__(self, vocabulary: Vocabulary, format: ReplyFormat, schema: str | None, regex: str | None) -> None:
        self.vocabulary, self.format, self.rules = vocabulary, format, Rules(format)
        self.opening, self.closing = format.tags.opening.encode(), format.tags.closing.encode()
        self.first = self.after_thought = None
        self.calls: dict[bytes, LLMatcher | None] = {}  # for what follows each text that starts a call
        self.free_mask = functools.cache(self._free_mask)
        form, rules = format.form, self.rules
        content = [] if schema is None and regex is None else [rules.content(schema, regex)]
        if form and not (content or format.required):
            tools = rules.tools(form)
            for start, rest in zip(form.starts, (rules.enclosed(form, tools), tools), strict=False):
                self.calls[start.encode()] = self._compile(f"{rest} {OVERRUN}")
            return
        first = [] if format.required else content
        later = [f"{spelt(format.gap)} {answer}" for answer in first]
        if form:
            calls, lead = rules.calls(form), form.lead_after_thought
            first.append(f"({spelt(form.lead)}){'?' * format.may_think} {calls}")
            later.append(f"{spelt(format.gap if lead is None else lead)} {calls}")
        if not format.thinking:
            thought = [f'"\\n"? {literal(format.tags.opening)} /\\n+/?'] * format.may_think
            self.first = self._compile(" | ".join(first + thought))
        if format.thinking or format.may_think:
            self.after_thought = self._compile(" | ".join(later))

    def tags(self, thinking: bool) -> dict[bytes, LLMatcher | None]:
        """Returns the tags that end a thought or free text, each with the matcher of what follows it, if any."""
        return {self.closing: self.after_thought} if thinking else self.calls

    def after(self, matcher: LLMatcher, rest: bytes) -> LLMatcher | None:
        """Returns a copy of a matcher that has read these bytes, or None if it forbids them."""
        matcher, tokens = matcher.deep_copy(), [self.vocabulary.by_byte.get(bytes([byte]), -1) for byte in rest]
        return matcher if -1 not in tokens and matcher.try_consume_tokens(tokens) == len(tokens) else None

    def _free_mask(self, thinking: bool, written: tuple[int, ...]) -> np.ndarray | None:
        """Returns the mask for free text that ends with so many bytes of each tag, or None if it forbids nothing.

        A token that finishes a tag and goes on must go on as the grammar does.
        """
        banned = [*self.vocabulary.stops] if self.after_thought else []
        for (tag, matcher), count in zip(self.tags(thinking).items(), written, strict=True):
            for token, rest in self.vocabulary.overrunning(tag, count).items():
                if not self.after(matcher, rest) if matcher else any(start in rest for start in self.calls):
                    banned.append(token)
        return self.vocabulary.all_but(banned) if banned else None

    def _compile(self, start: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary.guidance, self.rules.grammar(start), log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise UserError(f"The constraint cannot be enforced: {cause_of(matcher.get_error())}")
        return matcher


@functools.lru_cache(64)
def compiled(
    vocabulary: Vocabulary, format: ReplyFormat, schema: str | None, regex: str | None, salt: str | None
) -> Grammar:
    """The salt only keeps clients' grammars apart, as the time that a known one saves would show."""
    return Grammar(vocabulary, format, schema, regex)


class Stage(Enum):
    """The part of a reply that the next token falls in."""

    OPENING = auto()  # it may yet open a thought
    THOUGHT = auto()
    TEXT = auto()  # free, until a call opens
    CALL = auto()
    ANSWER = auto()  # constrained to its end


class Place(NamedTuple):
    """A position in a reply. Its matcher is shared with the positions beside it, and is moved to and fro."""

    stage: Stage
    matcher: LLMatcher | None = None
    tail: bytes = b""  # the last bytes, which may hold the start of a tag


class Rows(NamedTuple):
    """The drafts of one round, and a mask for the row before each and for the one after the last."""

    draft: list[int]
    masks: list[np.ndarray | None]  # None allows every token
    problem: str | None  # why the last row has no token that it could allow
    parents: list[int] | None = None  # for a tree, whose masks are the anchor's and then each draft's
    forced: Sequence[int] = ()  # which of a chain's drafts are there whatever was proposed


def allowed(mask: np.ndarray | None, token: int) -> bool:
    return mask is None or bool(mask[token >> 5] >> (token & 31) & 1)


def copied(matcher: LLMatcher | None) -> LLMatcher | None:
    return matcher and matcher.deep_copy()


class Guide:
    """The place that a reply's committed tokens have reached."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar, self.vocabulary = grammar, grammar.vocabulary
        self._restart()

    def _restart(self) -> None:
        format, first = self.grammar.format, copied(self.grammar.first)
        stage = Stage.OPENING if format.may_think else Stage.ANSWER if first else Stage.TEXT
        self.place, self.count = Place(Stage.THOUGHT if format.thinking else stage, first), 0

    def rows(self, tokens: Sequence[int], start: int, proposed: Sequence[int], most: int, forcing: bool) -> Rows:
        """Walks the drafts that follow tokens[start:], and rolls back.

        The drafts end with the first one that the grammar forbids. If `forcing`, a token that it forces takes the
        place of a wrong or missing draft, up to `most` in all.
        """
        self._catch_up(tokens, start)
        place, draft, masks, consumed = self.place, list[int](), [], 0
        certain = []
        while True:
            mask, problem = self._mask(place)
            masks.append(mask)
            if problem or len(draft) >= most:
                break
            token = proposed[len(draft)] if len(draft) < len(proposed) else None
            if forcing and (forced := self._forced(place, mask)) is not None:
                certain.append(len(draft))
                token, proposed = forced, proposed if forced == token else ()
            if token is None:
                break
            draft.append(token)
            if token in self.vocabulary.stops or not allowed(mask, token):
                masks.append(None)
                break
            consumed += place.matcher is self.place.matcher
            place = self._advance(place, token)
        if (matcher := self.place.matcher) and (matcher.is_error() or not matcher.rollback(consumed)):
            self._restart()  # a draft has led past the matcher's limits, which breaks it for good
        return Rows(draft, masks, problem, forced=certain)

    def tree(
        self, tokens: Sequence[int], start: int, proposed: Sequence[tuple[int, int]], k: int, most: int, forcing: bool
    ) -> Rows:
        """Walks a tree, given as each draft's token and parent, and keeps at most `most` nodes that the grammar allows.

        If `forcing`, a forced token takes the place of a node's children, down to depth k.
        """
        self._catch_up(tokens, start)
        mask, problem = self._mask(self.place)
        rows = Rows([], [mask], problem, parents := list[int]())

        def visit(place: Place, row: int, node: int | None, depth: int) -> None:
            children: dict[int, int | None] = {token: n for n, (token, parent) in enumerate(proposed) if parent == node}
            if forcing and depth < k and (forced := self._forced(place, rows.masks[row])) is not None:
                children = {forced: children.get(forced)}
            for token, child in children.items():
                if len(parents) >= most or not allowed(rows.masks[row], token):
                    continue
                after = None if token in self.vocabulary.stops else self._advance(place, token)
                mask, stuck = self._mask(after) if after else (None, None)
                if not stuck:
                    rows.draft.append(token)
                    rows.masks.append(mask)
                    parents.append(row - 1)
                    if after:
                        visit(after, len(parents), child, depth + 1)
                if after and place.matcher and (place.matcher.is_error() or not place.matcher.rollback(1)):
                    return

        if not problem:
            visit(self.place, 0, -1, 0)
        if self.place.matcher and self.place.matcher.is_error():
            self._restart()
        return rows

    def _catch_up(self, tokens: Sequence[int], start: int) -> None:
        for committed in tokens[start + self.count :]:
            self.place, self.count = self._advance(self.place, committed), self.count + 1

    def _forced(self, place: Place, mask: np.ndarray | None) -> int | None:
        """Returns the one token that a mask allows. A stop token needs no draft, as the last row samples it."""
        if mask is None or not place.matcher or np.count_nonzero(mask) != 1:
            return None
        word = int(mask.nonzero()[0][0])
        bits = int(mask[word]) & 0xFFFFFFFF
        token = 32 * word + bits.bit_length() - 1
        return token if bits.bit_count() == 1 and token not in self.vocabulary.stops else None

    def _mask(self, place: Place) -> tuple[np.ndarray | None, str | None]:
        if matcher := place.matcher:
            mask = np.frombuffer(matcher.compute_bitmask(), np.int32, self.vocabulary.words)
            if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
                return None, cause_of(matcher.get_error()) or "this model has no token that continues it"
            return mask, None
        thinking = place.stage == Stage.THOUGHT
        tags = self.grammar.tags(thinking)
        written = (next(n for n in reversed(range(len(tag))) if place.tail.endswith(tag[:n])) for tag in tags)
        return self.grammar.free_mask(thinking, tuple(written)), None

    def _advance(self, place: Place, token: int) -> Place:
        stage, matcher, tail = place
        if matcher:
            matcher.consume_token(token)
        if stage == Stage.ANSWER:
            return place
        tail += self.vocabulary.spellings[token]
        if stage == Stage.CALL:
            return Place(Stage.TEXT, None, tail[-2:]) if matcher and matcher.is_accepting() else place
        if stage == Stage.OPENING:
            begun, opening = tail.removeprefix(b"\n"), self.grammar.opening
            if begun.startswith(opening):
                return Place(Stage.THOUGHT, None, begun.removeprefix(opening))
            if opening.startswith(begun):
                return Place(stage, matcher, tail)
            stage = Stage.ANSWER if matcher else Stage.TEXT
        for tag, following in self.grammar.tags(stage == Stage.THOUGHT).items():
            _, found, rest = tail.partition(tag)
            if found and following:
                return Place(Stage.CALL if stage == Stage.TEXT else Stage.ANSWER, self.grammar.after(following, rest))
            if found:
                return Place(Stage.TEXT, None, rest)
        return Place(stage, matcher, tail[-TAIL:])
