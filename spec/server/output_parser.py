"""Sorts a chat's text, as it arrives, into reasoning, content and tool calls, however the text is chunked."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from spec.engine.stream import unfinished

THINK, THOUGHT, CALL, CALLED = "<think>", "</think>", "<tool_call>", "</tool_call>"
REASONING, CONTENT, CALLS = "reasoning_content", "content", "tool_calls"


class Call(NamedTuple):
    """A tool call that the model wrote."""

    name: str
    arguments: str  # as JSON


CallReader = Callable[[str], Call]  # reads the text between the tags, and raises ValueError if it is no call


def reader_for(template: str, tools: list[dict[str, Any]]) -> CallReader | None:
    """Returns the reader for the form of tool call that a chat template shows, or None if there is none for it."""
    if "<arg_key>" in template:
        return partial(read_tagged, {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools})
    return read_json if CALL in template and "<function=" not in template else None


def read_json(text: str) -> Call:
    """Reads a tool call in JSON, as Qwen3 writes it."""
    match json.loads(text):
        case {"name": str(name), "arguments": dict(arguments)}:
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    raise ValueError


def read_tagged(schemas: dict[str, Any], text: str) -> Call:
    """Reads a tool call in GLM's tags. A string has no quotes there, so only the tool's schema tells "12" from 12."""
    name, *pairs = (part.strip() for part in text.split("<arg_key>"))
    found = [re.fullmatch(r"([^<]*)</arg_key>\s*<arg_value>(.*)</arg_value>", pair, re.DOTALL) for pair in pairs]
    if not re.fullmatch(r"[\w.-]+", name) or not all(found):
        raise ValueError
    described = (schemas.get(name) or {}).get("properties")
    described = described if isinstance(described, dict) else {}
    arguments = {pair[1].strip(): value_of(pair[2], kinds_of(described.get(pair[1].strip()))) for pair in found if pair}
    return Call(name, json.dumps(arguments, ensure_ascii=False))


def kinds_of(schema: Any) -> set[str]:
    """Returns the JSON types that a schema names."""
    if not isinstance(schema, dict):
        return set()
    listed = {key: value if isinstance(value, list) else [value] for key, value in schema.items()}
    kinds = {kind for kind in listed.get("type", ()) if isinstance(kind, str)}
    kinds |= {"string" for choice in listed.get("enum", ()) if isinstance(choice, str)}
    return kinds.union(*map(kinds_of, [*listed.get("anyOf", ()), *listed.get("oneOf", ())]))


def value_of(text: str, kinds: set[str]) -> Any:
    if "string" in kinds and kinds <= {"string", "null"}:
        return None if text == "null" and "null" in kinds else text
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


class OutputParser:
    """The incremental parser of one choice's text, which tracks the tag that it is in."""

    def __init__(self, thinks: bool, thinking: bool, read_call: CallReader | None) -> None:
        self.field, self.read_call = REASONING if thinking else CONTENT, read_call
        self.opening = thinks and not thinking  # until the text shows whether it starts with a thought
        self.held = ""

    def feed(self, text: str, last: bool) -> Iterator[tuple[str, str | Call]]:
        """Yields the (field, value) pairs that new text settles.

        Text that may be the start of a tag waits. A call that is cut short or malformed is content.
        """
        self.held += text
        if self.opening:
            if self.held.startswith(THINK):
                self.field, self.held = REASONING, self.held.removeprefix(THINK)
            elif THINK.startswith(self.held) and not last:
                return
            self.opening = False
        while (tag := self._awaited()) and tag in self.held:
            before, _, self.held = self.held.partition(tag)
            if self.field == CALLS:
                yield self._call(before)
            elif before:
                yield self.field, before
            self.field = CALLS if tag == CALL else CONTENT
        if self.field == CALLS:
            if last:
                yield CONTENT, CALL + self.held
        elif sure := len(self.held) - (0 if last else unfinished(self.held, [tag])):
            yield self.field, self.held[:sure]
            self.held = self.held[sure:]

    def _awaited(self) -> str:
        return {REASONING: THOUGHT, CONTENT: CALL if self.read_call else "", CALLS: CALLED}[self.field]

    def _call(self, text: str) -> tuple[str, str | Call]:
        assert self.read_call
        try:
            return CALLS, self.read_call(text)
        except (ValueError, RecursionError):
            return CONTENT, CALL + text + CALLED
