"""Reads a request to Anthropic's /v1/messages as a chat."""

import json
import re
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from spec.reply.schema import named
from spec.server.body import Ignored
from spec.server.dialects.base import Json, keys_written
from spec.server.dialects.conversation import AgentOptions, Content, Conversation, Tagged, function, text_of
from spec.server.protocol import MOST_MESSAGES, ApiError, Chat, Fields, ResponseFormat, ToolName, as_parts

# Claude Code opens its system prompt with a line that differs by conversation, and would keep any prefix from matching.
BILLING = re.compile(r"\Ax-anthropic-billing-header.*\n*")
FAILED = "Error: "  # goes before a result that is marked as one, since no template has such a mark


class Block(Content):
    """A piece of a message."""

    NEEDS: ClassVar = {"text": "text", "thinking": "thinking", "tool_use": "id name input"}
    NEEDS |= {
        "tool_result": "tool_use_id",
        "document": "source",
        "search_result": "content",
        "tool_reference": "tool_name",
    }

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "Blocks" = Field([])
    is_error: bool = False
    source: Any = None
    tool_name: str | None = None

    @property
    def as_text(self) -> str | None:
        match self.type, self.source:
            case "document", {"type": "text", "data": str(text)}:
                return text
            case "search_result", _:
                return text_of(self.content)
        return self.tool_name if self.text is None else self.text


Blocks = Annotated[list[Block], Field(fail_fast=True), BeforeValidator(as_parts)]


class Turn(Fields):
    """One message."""

    role: Literal["user", "assistant", "system"]
    content: Blocks


class Tool(Tagged):
    """A tool of the client's own. One of any other type is Anthropic's to run or to describe."""

    NEEDS: ClassVar = {"custom": "name input_schema"}

    type: str = "custom"
    name: ToolName = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False

    @property
    def as_function(self) -> Json:
        return function(self.name, self.description, self.input_schema, self.strict)


class ToolChoice(Fields):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    """The switch for thought. Any type but `enabled` and `disabled` leaves it to the model."""

    type: str = "adaptive"


class Format(Fields):
    """A JSON Schema for the answer."""

    type: Literal["json_schema"]
    body: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    """How hard the model should think, and what its answer must be."""

    effort: str | None = None
    format: Format | None = None


class MessagesRequest(AgentOptions):
    """The body of a request to /v1/messages, or to its count_tokens."""

    messages: list[Turn] = Field(max_length=MOST_MESSAGES, fail_fast=True)
    system: Blocks = Field([])
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # where the format was while it was in beta


def as_chat(asked: MessagesRequest, ignored: Ignored) -> Chat:
    tools, choice = [], asked.tool_choice
    for tool in asked.tools:
        if tool.type in Tool.NEEDS:
            tools.append(tool)
        else:
            ignored.note(tool.type, "hosted tool")
    if choice.type == "any" and not tools:
        raise ApiError(400, "A `tool_choice` of any needs a tool that the client runs. Give one.", "tool_choice")
    format = asked.output_config.format or asked.output_format
    by_name = {tool.name: tool for tool in tools}
    late = shown_in_place(asked, by_name)
    late = late if choice.type == "auto" and late < by_name.keys() else set()
    chat = conversation_of(asked, by_name).chat(
        asked,
        "messages",
        continues=True,
        tools=[tool.as_function for tool in tools if tool.name not in late],
        tool_choice={"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        enable_thinking={"enabled": True, "disabled": False}.get(asked.thinking.type),
        reasoning_effort=asked.output_config.effort,
        response_format=format and ResponseFormat(type=format.type, schema=format.body),
    )
    chat._unlisted = [tool.as_function for tool in tools if tool.name in late]
    return chat


def shown_in_place(asked: MessagesRequest, tools: dict[str, Tool]) -> set[str]:
    """Describes each deferred tool in the result of the first search that found it, and returns their names.

    Among the other tools, one that is added in mid-conversation would make the whole prompt new.
    """
    found = set()
    for block in (inner for turn in asked.messages for outer in turn.content for inner in outer.content):
        if (tool := tools.get(block.tool_name or "")) and tool.defer_loading and tool.name not in found:
            block.text = json.dumps(tool.as_function, ensure_ascii=False)
            found.add(tool.name)
    return found


def conversation_of(asked: MessagesRequest, tools: dict[str, Tool]) -> Conversation:
    conversation = Conversation()
    system = [Content(type="text", text=BILLING.sub("", text_of([block]))) for block in asked.system]
    if system := [block for block in system if block.text]:
        conversation.say("system", system, "system")
    for n, turn in enumerate(asked.messages):
        if turn.role == "assistant":
            add_answer(conversation, turn.content, tools)
            continue
        for are_results, blocks in groupby(turn.content, lambda block: block.type == "tool_result"):
            if not are_results:
                conversation.say(turn.role, list(blocks), f"messages[{n}].content")
                continue
            for block in blocks:
                conversation.result(block.tool_use_id, FAILED * block.is_error + text_of(block.content))
    return conversation


def add_answer(conversation: Conversation, blocks: list[Block], tools: dict[str, Tool]) -> None:
    """Redacted thoughts, and the calls and results of hosted tools, are left out."""
    for block in blocks:
        if block.type == "thinking":
            conversation.think(block.thinking)
        elif block.type == "tool_use":
            conversation.call(block.id, block.name, as_written(block, tools.get(block.name)))
        elif block.type == "text":
            conversation.say("assistant", [block], "messages")


def as_written(call: Block, tool: Tool | None) -> Any:
    """Takes out the defaults that Claude Code adds to a call, so that it matches what the cache holds."""
    if not (tool and tool.input_schema and isinstance(call.input, dict)):
        return call.input
    properties = named(tool.input_schema.get("properties"))
    own = {key: value for key, value in call.input.items() if named(properties.get(key)).get("default", ...) != value}
    return own if len(own) == keys_written(call.id) else call.input
