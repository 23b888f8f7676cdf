"""What the Responses and Messages APIs share in a request: its items, or its blocks, are gathered into a `Chat`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from spec.server.body import validated
from spec.server.dialects.base import Json
from spec.server.protocol import ApiError, Chat, Fields, Options, as_parts, unsupported

LEFT_OUT = "[Content of the type '{}' was left out here, as this model reads only text.]"


class AgentOptions(Options):
    """The server's own options, which these APIs take beside theirs. A reply has one choice, and no logprobs."""

    n: Literal[1] = 1
    n_probs: Literal[0] = 0
    chat_template_kwargs: dict[str, Any] = Field({})


class Tagged(Fields):
    """An object whose `type` says which fields it needs. Of a type that is not known here, nothing else is read."""

    NEEDS: ClassVar[Mapping[str, str]]  # for each known type, names with spaces between them

    type: str

    @model_validator(mode="before")
    @classmethod
    def fits_its_type(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not isinstance(kind := value.get("type") or cls._usual(), str):
            return value
        if missing := [name for name in cls.NEEDS.get(kind, "").split() if value.get(name) is None]:
            raise ValueError(f"the type '{kind}' needs `{missing[0]}`")
        return (value if kind in cls.NEEDS else {}) | {"type": kind}

    @classmethod
    def _usual(cls) -> Any:
        return cls.model_fields["type"].default


class Content(Tagged):
    """A piece of a message or of a tool's result."""

    NEEDS = dict.fromkeys("text input_text output_text reasoning_text summary_text".split(), "text")
    NEEDS |= {"refusal": "refusal"}

    text: str | None = None
    refusal: str | None = None

    @property
    def as_text(self) -> str | None:
        """It is None for an image, a file or the like."""
        return self.refusal if self.text is None else self.text


Contents = Annotated[list[Content], Field(fail_fast=True), BeforeValidator(as_parts)]


def text_of(parts: Sequence[Content]) -> str:
    """Joins parts as a chat's are joined. A note takes the place of one that is not text."""
    return "\n".join(LEFT_OUT.format(part.type[:40]) if part.as_text is None else part.as_text for part in parts)


def function(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


class Conversation:
    """Builds a chat's messages. The thoughts, texts and calls of the assistant that follow each other are one turn."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.spoke = False  # whether the assistant's text came last
        self.unreadable: ApiError | None = None  # if the user's question is not all text

    def say(self, role: str, parts: Sequence[Content], param: str) -> None:
        """A client sends its history again with every turn, so only an image in the newest question is refused."""
        if role == "assistant":
            self._write("content", "\n" * self.spoke + text_of(parts))
            self.spoke = True
            return
        if role == "user":
            others = [] if self._last_role == "tool" else [part.type for part in parts if part.as_text is None]
            reason = " with content of the type '{:.40}', as this server reads only text. Remove that content"
            self.unreadable = unsupported(param, reason.format(others[0])) if others else None
        self._add(role, text_of(parts))

    def think(self, thought: str) -> None:
        if thought:
            self._write("reasoning_content", thought)

    def call(self, id: str, name: str, arguments: Any) -> None:
        self._turn().setdefault("tool_calls", []).append({"id": id, "function": {"name": name, "arguments": arguments}})

    def result(self, id: str, text: str) -> None:
        self._add("tool", text, tool_call_id=id)

    def chat(self, options: AgentOptions, param: str, continues: bool, **fields: Any) -> Chat:
        """If it `continues`, the assistant's last text is the start of the answer. `param` holds the messages."""
        if self.unreadable:
            raise self.unreadable
        begun = self._last_role == "assistant" and "tool_calls" not in self.messages[-1]
        if begun and not self.messages[-1]["content"]:  # all that is left of a reply that broke off
            begun, self.messages = False, self.messages[:-1]
        if not self.messages:
            raise ApiError(400, f"`{param}` holds no message. Give at least one.", param)
        own = {name: getattr(options, name) for name in AgentOptions.model_fields}
        own |= {"messages": self.messages, "continue_final_message": begun and continues}
        chat = validated(Chat, own | {name: value for name, value in fields.items() if value is not None})
        chat._thinking_is_a_wish = True
        return chat

    @property
    def _last_role(self) -> str | None:
        return self.messages[-1]["role"] if self.messages else None

    def _add(self, role: str, content: str, **more: str) -> None:
        self.messages.append({"role": role, "content": content, **more})
        self.spoke = False

    def _write(self, field: str, text: str) -> None:
        written = (turn := self._turn()).pop(field, "")  # with no other reference, a string grows without a copy
        written += text
        turn[field] = written

    def _turn(self) -> Json:
        if self._last_role != "assistant":
            self._add("assistant", "")
        self.spoke, self.unreadable = False, None
        return self.messages[-1]
