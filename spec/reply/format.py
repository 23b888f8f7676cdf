"""What a reply may hold, as its prompt and its request decide."""

import contextlib
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spec.reply.calls import CallForm
from spec.reply.schema import Branch, Schema
from target.base.errors import UserError
from target.text.tokenizer import Tokenizer
from target.text.traits import THINK, ThoughtTags

TAIL = 32  # tokens at the end of a prompt, which are enough to hold a tag and some space


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: str  # its JSON Schema, as text
    strict: bool


@dataclass(frozen=True)
class ReplyFormat:
    """An optional thought, and then an answer: content, tool calls, or both."""

    may_think: bool = False  # whether the model may open a thought
    thinking: bool = False  # whether the prompt has opened one
    gap: str = ""  # what the template puts between a thought and the answer
    tags: ThoughtTags = THINK
    form: CallForm | None = None  # None if no call is read
    tools: tuple[Tool, ...] = ()
    required: bool = False  # whether the answer must be calls
    single: bool = False  # whether it ends with its first call

    @classmethod
    def after(cls, prompt_ids: Sequence[int], tokenizer: Tokenizer, tools: object = None) -> "ReplyFormat":
        """Returns the format of a reply in which no call is read. The tools choose among a model's templates."""
        if not (tags := (traits := tokenizer.traits(tools)).tags):
            return cls()
        tail = tail_of(prompt_ids, tokenizer).rstrip()
        return cls(not tail.endswith((tags.opening, tags.closing)), tail.endswith(tags.opening), traits.gap, tags)

    @property
    def constrains_calls(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools)

    def declared(self, name: str) -> set[str]:
        return {key for _, keys in self._schema(name).objects for key in keys}

    def types(self, name: str, key: str) -> list[Branch]:
        try:
            return self._schema(name).argument(key)
        except (UserError, RecursionError):
            return []

    def _schema(self, name: str) -> Schema:
        return schema_of(next((tool.parameters for tool in self.tools if tool.name == name), "{}"))


def tail_of(prompt_ids: Sequence[int], tokenizer: Tokenizer) -> str:
    return b"".join(map(tokenizer.bytes_of, prompt_ids[-TAIL:])).decode(errors="replace")


@functools.lru_cache(64)
def schema_of(parameters: str) -> Schema:
    """A schema that cannot be followed says nothing of the types. A strict tool's is refused before any token."""
    with contextlib.suppress(UserError, RecursionError):
        if (schema := Schema(json.loads(parameters))).objects:
            return schema
    return Schema({})
