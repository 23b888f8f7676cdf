"""Checks the tools that a chat offers, and writes them into the messages where the template cannot."""

import json
import re
from collections.abc import Sequence
from typing import Any

from spec.reply.calls import CALL, CALLED, NAME
from spec.reply.format import Tool
from target.base.errors import UserError, shown
from target.step.sampling import schema_text

MOST_TOOLS = 1024
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
DESCRIPTION = (
    "You can call these functions:\n{tools}\n\nTo call one, write:\n"
    f'{CALL}\n{{{{"name": FUNCTION_NAME, "arguments": JSON_OBJECT}}}}\n{CALLED}'
)

Json = dict[str, Any]


def read_tools(tools: object) -> list[Tool]:
    if not isinstance(tools, list | tuple) or len(tools) > MOST_TOOLS:
        raise UserError(f"tools should be a list of at most {MOST_TOOLS:,} tools, and is {shown(tools)}.")
    found: dict[str, Tool] = {}
    for n, tool in enumerate(tools):
        match tool:
            case {"function": {"name": str(name)} as function} if re.fullmatch(f"{NAME}+", name):
                parameters = NO_PARAMETERS if function.get("parameters") is None else function["parameters"]
                text = schema_text(f"tools[{n}].function.parameters", parameters)
            case _:
                raise UserError(
                    f"""tools[{n}] should be {{"type": "function", "function": {{"name": ...}}}}, with a name of """
                    "letters, digits, '_', '.' and '-'."
                )
        if name in found:
            raise UserError(f"Two tools are named '{name}'. Rename one.")
        found[name] = Tool(name, text if text.startswith("{") else "{}", bool(function.get("strict")))
    return list(found.values())


def chosen(tools: list[Tool], choice: object) -> tuple[list[Tool], bool, bool]:
    """Returns the tools that may be called, whether a call is required, and whether the choice names the one call."""
    match choice:
        case "auto":
            return tools, False, False
        case "none":
            return [], False, False
        case "required" if tools:
            return tools, True, False
        case "required":
            raise UserError("tool_choice=required needs tools. Give some.")
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]}}:
            return chosen([tool for one in some for tool in chosen(tools, one)[0]], mode)
        case str(name) | {"function": {"name": str(name)}}:
            if named := [tool for tool in tools if tool.name == name]:
                return named, True, True
            raise UserError(f"tool_choice names {shown(name)}, which is not among the tools. Name one of them.")
    raise UserError(f"tool_choice={shown(choice)} should be auto, none, required, or a function with its name.")


def described(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    """Puts the tools into the first message. No system message is added, as some templates take none."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False, default=dict) for tool in tools)
    first, text = messages[0], DESCRIPTION.format(tools=listed)
    pair = (first["content"], text) if first["role"] == "system" else (text, first["content"])
    return [first | {"content": "{}\n\n{}".format(*pair)}, *messages[1:]]


def as_plain_turns(messages: list[Json]) -> list[Json]:
    """Writes earlier calls as the assistant's text, and their results as the user's. The two still take turns."""
    turns: list[Json] = []
    joins = False  # whether the last turn holds a call or a result
    for message in messages:
        turn = message
        if message["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls := message.get("tool_calls"):
            text = "\n".join([str(message["content"]), *map(as_text, calls)]).lstrip("\n")
            turn = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
        changed = turn is not message
        if turns and turns[-1]["role"] == turn["role"] and (joins or changed):
            turns[-1], joins = turns[-1] | {"content": f"{turns[-1]['content']}\n{turn['content']}"}, True
        else:
            turns.append(turn)
            joins = changed
    return turns


def as_text(call: Json) -> str:
    written = json.dumps({key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False)
    return f"{CALL}\n{written}\n{CALLED}"
