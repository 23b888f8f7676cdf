"""What a reply may hold, as its prompt and its request decide."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spec.reply.calls import CALL, CallForm
from spec.reply.schema import Branch, Schema
from target.errors import UserError
from target.tokenizer import Tokenizer

THINK, THOUGHT = "<think>", "</think>"
TAIL = 16  # tokens at the end of a prompt, which are enough to hold a tag and some space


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
    form: CallForm | None = None  # None if no call is read
    tools: tuple[Tool, ...] = ()
    required: bool = False  # whether the answer must be calls
    single: bool = False  # whether it ends with its first call

    @classmethod
    def after(cls, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> "ReplyFormat":
        """Returns the format of a reply with no tools."""
        if THINK not in tokenizer.source and THOUGHT not in tokenizer.source:
            return cls()
        tail = tokenizer.decode(prompt_ids[-TAIL:]).rstrip()
        gap = "\n\n" if f"{THOUGHT}\n\n" in tokenizer.source.replace("\\n", "\n") else ""
        return cls(not tail.endswith((THINK, THOUGHT)), tail.endswith(THINK), gap)

    @property
    def call_tag(self) -> str:
        return self.form.opening if self.form else CALL

    @property
    def constrains_calls(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools)

    def types(self, name: str, key: str) -> list[Branch]:
        return next((argument_of(tool.parameters, key) for tool in self.tools if tool.name == name), [])


@functools.lru_cache(1024)
def argument_of(parameters: str, key: str) -> list[Branch]:
    """A schema that cannot be followed says nothing of the type. A strict tool's was refused before this."""
    try:
        return Schema(json.loads(parameters)).argument(key)
    except (UserError, RecursionError):
        return []
