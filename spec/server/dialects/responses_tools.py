"""The tools of OpenAI's Responses API as the plain functions that a chat template knows, and their calls back again."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from spec.prompts.tools import MOST_TOOLS
from spec.reply.regular import enforceable_pattern, regex_of
from spec.server.body import Ignored
from spec.server.dialects.base import Json
from spec.server.dialects.conversation import Tagged, function
from spec.server.protocol import ApiError, Fields, ToolName

INPUT = "input"  # the one argument of a custom tool


class InputFormat(Fields):
    """What a custom tool's input must be."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Tool(Tagged):
    """A function, a custom tool that takes free text, or a namespace of both. Any other type is OpenAI's to run."""

    NEEDS: ClassVar = {"function": "name", "custom": "name", "namespace": "name tools"}

    name: ToolName = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat = InputFormat()
    tools: list["Tool"] = Field([], fail_fast=True)


class Offered(NamedTuple):
    """A function or a custom tool, with its namespace if it has one."""

    tool: Tool
    namespace: str | None = None
    preface: str | None = None  # the namespace's description, which goes with its first tool

    @property
    def name(self) -> str:
        return flat_name(self.namespace, self.tool.name)

    @property
    def custom(self) -> bool:
        return self.tool.type == "custom"

    @property
    def as_function(self) -> Json:
        tool, format = self.tool, self.tool.format
        texts = [self.preface, tool.description]
        if self.custom:
            texts += [f"Give the whole input as the string `{INPUT}`."]
            texts += [f"It must match this {format.syntax} grammar:\n{format.definition}"] if format.definition else []
        description = "\n\n".join(filter(None, texts)) or tool.description
        return function(self.name, description, input_schema() if self.custom else tool.parameters, tool.strict)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def input_schema(**limits: str) -> Json:
    properties = {INPUT: {"type": "string", **limits}}
    return {"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": False}


def input_of(arguments: str) -> str:
    """Returns the text of a call to a custom tool. A model that no grammar holds may give it another name."""
    given = json.loads(arguments)
    match [given[INPUT]] if INPUT in given else list(given.values()):
        case [str(text)]:
            return text
    return arguments


class Toolbox:
    """The tools of one request. A later list may describe a tool anew."""

    def __init__(self, lists: Iterable[list[Tool]], ignored: Ignored) -> None:
        self.ignored, self.offered = ignored, list[Offered]()
        for tools in lists:
            added = list(self._flattened(tools))
            names = {one.name for one in added}
            self.offered = [one for one in self.offered if one.name not in names] + added
            if len(self.offered) > MOST_TOOLS:
                raise ApiError(400, f"There are more than {MOST_TOOLS:,} tools. Offer fewer.", "tools")

    def _flattened(
        self, tools: list[Tool], namespace: str | None = None, preface: str | None = None
    ) -> Iterator[Offered]:
        for tool in tools:
            if tool.type == "namespace":
                yield from self._flattened(tool.tools, flat_name(namespace, tool.name), tool.description)
            elif tool.type in Tool.NEEDS:
                yield Offered(tool, namespace, preface)
                preface = None
            else:
                self.ignored.note(tool.type, "hosted tool")

    def find(self, name: str) -> Offered:
        """A name without its namespace will do, if only one tool has it. The client judges a call to any other."""
        found = [one for one in self.offered if one.name == name]
        found = found or [one for one in self.offered if one.tool.name == name]
        return found[0] if len(found) == 1 else Offered(Tool.model_construct(type="function", name=name))

    def enforced(self) -> dict[str, Json]:
        """Returns a schema for each custom tool whose grammar can be written as a pattern."""
        schemas = {}
        for one in self.offered:
            if one.custom and (text := (format := one.tool.format).definition):
                if pattern := enforceable_pattern(regex_of(text) if format.syntax == "lark" else text):
                    schemas[one.name] = input_schema(pattern=pattern)
                else:
                    self.ignored.note(one.name, "grammar for the tool")
        return schemas

    def choice(self, choice: Any) -> Any:
        """Returns a `tool_choice` as a chat has it."""
        match choice:
            case "auto" | "none" | "required":
                return choice
            case {"type": "function" | "custom", "name": str(name)}:
                return {"function": {"name": self.find(flat_name(choice.get("namespace"), name)).name}}
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
                own = [self.choice(tool) for tool in tools if not isinstance(tool, dict) or "name" in tool]
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": own}}
        choices = "auto, none, required, allowed_tools, or a function or a custom tool with its name"
        raise ApiError(400, f"`tool_choice` should be {choices}. This server runs no hosted tool.", "tool_choice")
