"""Chat messages in the form that templates read. Prompt files, Python and the server all prepare them here."""

import json
from collections.abc import Mapping
from typing import Any

from target.errors import UserError, shown
from target.tokenizer import Messages

REASONING_NAMES = "reasoning_content", "reasoning", "thinking"  # templates differ in which they read


def prepare_messages(messages: Messages) -> list[dict[str, Any]]:
    return [prepared(message, f"messages[{n}]") for n, message in enumerate(messages)]


def prepared(message: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(role := message.get("role"), str):
        raise UserError(f"{name} has no role. Give each message a 'role' and a 'content'.")
    found = {**message, "role": "system" if role == "developer" else role, "content": joined(message.get("content"))}
    if thoughts := [text for key in REASONING_NAMES if isinstance(text := message.get(key), str)]:
        found |= dict.fromkeys(REASONING_NAMES, max(thoughts, key=len))
    if isinstance(calls := message.get("tool_calls"), list | tuple):
        found["tool_calls"] = [with_object(call, f"{name}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return found


def with_object(call: Any, name: str) -> Any:
    """Templates take a call's arguments as an object, and OpenAI's API has them as JSON text."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = json.loads(text or "{}")
            except (ValueError, RecursionError):
                arguments = None
            if not isinstance(arguments, dict):
                raise UserError(f"{name}.function.arguments should hold a JSON object, and is {shown(text)}.")
            return {**call, "function": {**function, "arguments": arguments}}
    return call


def joined(content: Any) -> Any:
    """Turns a list of text parts, or no content, into one string. The template judges anything else."""
    parts = [] if content is None else content
    if isinstance(parts, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        return "".join(part["text"] for part in parts)
    return content
