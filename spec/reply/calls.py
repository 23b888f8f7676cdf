"""The forms in which models write a tool call, and how each is read."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from spec.reply.scanner import Incomplete, Malformed, Scanner, no_constant
from spec.reply.schema import KINDS, Branch, choices_of, kind_of, kinds_of

CALL, CALLED = "<tool_call>", "</tool_call>"
NAME = r"[\w.-]"
BARE_KEY = r"[^:,{}<\n]"  # a character of a key without quotes, between braces
DEEPEST = 200  # objects and arrays within each other


class Signatures(Protocol):
    """What the schemas of the offered tools say."""

    def declared(self, name: str) -> set[str]:
        """Returns the names of a tool's arguments."""

    def types(self, name: str, key: str) -> list[Branch]:
        """Returns the alternatives for one of them."""


class Call(NamedTuple):
    """A tool call that the model wrote."""

    name: str
    arguments: str  # as JSON


class Spelling(NamedTuple):
    """How a template writes values."""

    comma: str = ", "
    colon: str = ": "
    escapes: bool = False  # whether its JSON is ASCII
    python: bool = False  # whether a whole argument is True or None, for true or null


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """The exact text that a template writes around a call's name and arguments. The readers take any space."""

    lead: str = ""  # the space before the first call
    lead_after_thought: str | None = None  # None if the template does not show it
    opening: str = CALL
    after_opening: str = "\n"
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    end: str = "}"  # what ends the arguments, if the closing tag alone does not
    before_closing: str = "\n"
    closing: str = CALLED
    between: str = "\n"  # the space between two calls
    trail: str = ""  # and after the last
    grouped: bool = False  # whether one pair of tags holds all the calls
    spelling: Spelling = Spelling()  # noqa: RUF009

    @property
    def starts(self) -> tuple[str, ...]:
        """The texts with which a call can begin."""
        return (self.opening,)

    def read(self, text: Scanner, tools: Signatures) -> Call:
        """Reads one call. An outer tag may be missing, where the call's own end shows that it is whole."""
        opened = text.take(self.opening)
        call = self._call(text, tools)
        ended, at = bool(self.end) and text.take(self.end), text.at
        if (ended and text.is_spent()) or not text.take(self.closing):
            if not ended or (opened and not text.is_spent() and not text.is_at(*self.starts)):
                raise Malformed
            text.at = at
        return call

    def _call(self, text: Scanner, tools: Signatures) -> Call:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallForm):
    """Qwen3's and Hermes's form: {"name": NAME, "arguments": {...}}."""

    def _call(self, text: Scanner, tools: Signatures) -> Call:
        text.expect("{")
        members: dict[str, str] = {}
        while not members or text.take(","):
            key = text.json()
            text.expect(":")
            put(members, key.strip('"'), text.json())
        name, given = members.get("name", ""), [members[key] for key in ("arguments", "parameters") if key in members]
        if given[1:] or (not given and members.keys() - {"name", "id", "type"}):  # its arguments may be any of these
            raise Malformed
        arguments = given[0] if given and given[0] != "null" else "{}"
        if arguments.startswith('"'):  # some models quote them, as OpenAI's API does
            arguments = json.loads(arguments)
        if not name.startswith('"') or json_kind(arguments) != "object":
            raise Malformed
        return Call(json.loads(name), arguments)


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallForm):
    """A name, and then each argument between tags, as in GLM's, Qwen3-Coder's and DeepSeek V4's forms.

    A string has no quotes. So unless the tags say which values are strings, only the schema tells "12" from 12.
    """

    before_arguments: str  # space, as are the next three
    between_arguments: str
    after_arguments: str
    no_arguments: str
    before_key: str
    before_string: str  # what comes between a key and its value
    before_other: str
    after_value: str

    @property
    def starts(self) -> tuple[str, ...]:
        return (self.opening, self.before_name) if self.before_name else (self.opening,)

    @property
    def marks_strings(self) -> bool:
        return self.before_string != self.before_other

    @property
    def key_character(self) -> str:
        return r'[^"<>\n]' if self.before_string.startswith('"') else r"[^<>\n]"

    def _call(self, text: Scanner, tools: Signatures) -> Call:
        text.expect(self.before_name)
        name, arguments = text.word(NAME), dict[str, str]()
        text.expect(self.after_name)
        while text.take(self.before_key):
            key = text.word(self.key_character).strip()
            put(arguments, key, self._value(text, tools.types(name, key)), text.exact)
        if not text.exact and (missing := tools.declared(name) - arguments.keys()):
            strings = (json.loads(value) for value in arguments.values() if value.startswith('"'))
            if any(self._may_hold(string, missing) for string in strings):
                raise Malformed
        return Call(name, json_object(arguments))

    def _value(self, text: Scanner, branches: list[Branch]) -> str:
        """Returns the value that follows a key, as JSON."""
        if self.marks_strings and text.take(self.before_string.rstrip()):
            return json.dumps(self._raw(text), ensure_ascii=False)
        for tag in tags_in(self.before_other):
            text.expect(tag)
        branches = [] if self.marks_strings else branches
        kinds = KINDS - {"string"} if self.marks_strings else frozenset().union(*map(kinds_of, branches)) or KINDS
        if kinds & {"object", "array"} and kinds != KINDS:  # whose strings may hold any tags
            start = text.at
            with contextlib.suppress(Malformed, *[Incomplete] * text.last):
                if text.is_at("{", "[") and (value := text.json()) and text.take(self.after_value.strip()):
                    return value
            text.at = start
        spelt = (raw := self._raw(text)).strip()
        if not json_kind(spelt) and (self.spelling.python or "string" not in kinds):
            spelt = from_python(spelt, nested="string" not in kinds)
        kind, literal = json_kind(spelt), any(raw in (choices_of(branch) or ()) for branch in branches)
        if kind and not literal and ("string" not in kinds or (kind in kinds and kind != "string")):
            return spelt
        return json.dumps(raw, ensure_ascii=False)

    def _raw(self, text: Scanner) -> str:
        """Returns a value's text, which runs to a closing tag that a further tag of the call follows.

        Arguments that open inside it must close there too, as in a quoted call. If one never does, this value may have
        lost its own closing tag, and so the call cannot be read.
        """
        closer, start = self.after_value.strip(), text.at
        followers = self.before_key, self.closing, self.end or self.closing
        before, after = self.before_string[len(self.before_string.rstrip()) :], self.after_value.removesuffix(closer)
        pieces, depth = list[str](), 1
        while depth > 0:
            try:
                pieces.append(piece := text.until(closer, followers))
            except Incomplete:
                if not (text.last and pieces):
                    raise
                text.at = start
                raise Malformed from None
            opened = 0 if text.exact else len(self._keys_in(piece.removesuffix(after), before))
            depth += opened - piece.count(closer) - 1
        return closer.join(pieces).removeprefix(before).removesuffix(after)

    def _keys_in(self, value: str, space: str = "") -> list[str]:
        """Returns the keys of the arguments that open in a value, with that space after their tags."""
        marks = (r"\s*".join(map(re.escape, tags_in(mark))) for mark in (self.before_string, self.before_other))
        return re.findall(f"{re.escape(self.before_key)}({self.key_character}+)(?:{'|'.join(marks)}){space}", value)

    def _may_hold(self, value: str, missing: set[str]) -> bool:
        """Returns whether a string may have run on through one of the missing arguments, for want of a tag."""
        keys, closed = self._keys_in(value), value.count(self.after_value.strip())
        if len(keys) >= closed:
            return len(keys) > closed and bool(missing.intersection(keys))
        _, found, rest = value.partition(self.after_value + self.between_arguments)
        return bool(found) and (bool(self.between_arguments) or tags_in(self.before_string)[-1] in rest)


@dataclass(frozen=True, kw_only=True)
class BracedCalls(CallForm):
    """Gemma 4's form: call:NAME{key:VALUE}. It is JSON with bare keys, and with no escapes in its strings."""

    opening: str = "<|tool_call>"
    after_opening: str = ""
    before_name: str = "call:"
    after_name: str = ""
    end: str = ""
    before_closing: str = ""
    closing: str = "<tool_call|>"
    between: str = ""
    quote: str = '<|"|>'

    def _call(self, text: Scanner, tools: Signatures) -> Call:
        text.expect(self.before_name)
        name = text.word(NAME)
        if not text.is_at("{"):
            raise Malformed
        return Call(name, self._value(text, 0))

    def _value(self, text: Scanner, depth: int) -> str:
        """Returns the value that comes next, as JSON."""
        if depth > DEEPEST:
            raise Malformed
        if text.take("{"):
            members: dict[str, str] = {}
            for _ in text.items("}"):
                put(members, self._key(text), self._value(text, depth + 1), text.exact)
            return json_object(members)
        if text.take("["):
            return "[" + ", ".join([self._value(text, depth + 1) for _ in text.items("]")]) + "]"
        if text.take(self.quote):
            return json.dumps(text.until(self.quote), ensure_ascii=False)
        if text.is_at('"'):  # as the model sometimes falls into JSON
            return text.json()
        if not json_kind(word := from_python(text.word(r"[\w.+-]"), nested=False)):
            raise Malformed
        return word

    def _key(self, text: Scanner) -> str:
        """The model quotes some keys that are no identifiers, in any of three ways."""
        if quote := next(filter(text.take, (self.quote, '"', "'")), None):
            key = text.until(quote)
        else:
            key = "" if text.is_at(":") else text.word(BARE_KEY).strip()
        text.expect(":")
        return key


def json_object(members: dict[str, str]) -> str:
    """Joins values that are already JSON."""
    return "{" + ", ".join(f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in members.items()) + "}"


def tags_in(mark: str) -> list[str]:
    return re.split(r"(?<=>)\s*(?=<)", mark.strip())


def put(members: dict[str, str], key: str, value: str, replacing: bool = False) -> None:
    """A key with two values can be read in two ways."""
    if members.get(key, value) != value and not replacing:
        raise Malformed
    members[key] = value


def json_kind(text: str) -> str | None:
    try:
        return kind_of(json.loads(text, parse_constant=no_constant))
    except (ValueError, RecursionError):
        return None


def from_python(text: str, nested: bool) -> str:
    """Turns True, False, None and, if `nested`, a list or dict in Python's spelling into JSON. Other text stays."""
    if text in ("True", "False", "None") or (nested and text.startswith(("[", "{"))):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    return text
