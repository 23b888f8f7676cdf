"""Chat messages in the form that templates read. Prompt files, Python and the server all prepare them here."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from spec.prompts.order import in_order, ordered_arguments
from spec.reply.calls import json_kind
from target.base.errors import UserError, shown
from target.text.tokenizer import Messages
from target.text.traits import REASONING_NAMES

Message = dict[str, Any]


def prepare_messages(messages: Messages, schemas: Mapping[str, Any] | None = None) -> list[Message]:
    """History is taken as it comes, since a client sends it again with every later turn. `schemas` are the tools'."""
    found, waiting = [], list[Message]()  # the calls that have no result yet
    for n, message in enumerate(messages):
        found.append(message := prepared(message, n, schemas or {}))
        if message["role"] == "tool":
            id = message.get("tool_call_id")
            call = next((call for call in waiting if call["id"] == id or not id), None)
            waiting = [other for other in waiting if other is not call]
            message["tool_call_id"] = str(id or (call["id"] if call else f"call_{n}"))
        else:
            waiting = message.get("tool_calls", [])
    return found


def prepared(message: Mapping[str, Any], n: int, schemas: Mapping[str, Any]) -> Message:
    if not isinstance(role := message.get("role"), str):
        raise UserError(f"messages[{n}] has no role. Give each message a 'role' and a 'content'.")
    found = {**message, "role": "system" if role == "developer" else role, "content": joined(message.get("content"))}
    if thoughts := [text for key in REASONING_NAMES if isinstance(text := message.get(key), str)]:
        found |= dict.fromkeys(REASONING_NAMES, max(thoughts, key=len))
    if calls := found.pop("tool_calls", None):  # templates take even an empty list for a call
        listed = enumerate(calls if isinstance(calls, list | tuple) else [calls])
        found["tool_calls"] = [whole_call(call, n, place, schemas) for place, call in listed]
    return found


def whole_call(call: Any, n: int, place: int, schemas: Mapping[str, Any]) -> Message:
    """Returns a call in OpenAI's form, with an id and a name, and with its arguments as an object."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise UserError(f"messages[{n}].tool_calls[{place}] is {shown(call)}. Give a call with a 'function'.")
    name, id = str(function.get("name") or ""), str(call.get("id") or f"call_{n}_{place}")
    arguments = as_object(sent := function.get("arguments"))
    if not isinstance(sent, str) or json_kind(sent):  # no client can have reordered what is cut short
        arguments = ordered_arguments(arguments, id, schemas.get(name))
    function = {"name": name, "arguments": arguments}
    given = {**call, **function} if "name" in call else call  # transformers' templates may read a call of either shape
    usual = {"id": id, "type": "function", "function": function}
    return usual | {key: given[key] for key in in_order(given, function) if key not in usual}


def as_object(arguments: Any) -> Mapping[str, Any]:
    """Templates take arguments as an object, and OpenAI's API has them as JSON text, which may be cut short."""
    value = arguments
    for _ in range(2):  # some clients quote them twice
        if isinstance(value, str) and value.strip():
            with contextlib.suppress(ValueError):
                value = parsed(value)
    if isinstance(value, Mapping):
        return value
    if value is None or not str(value).strip():
        return {}
    return {"arguments": value.encode(errors="replace").decode() if isinstance(value, str) else value}


def parsed(text: str) -> Any:
    """Reads JSON, or an object as far as it goes. A lone surrogate, which no prompt can hold, is replaced."""
    with contextlib.suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(text), ensure_ascii=False)
    partial: Any = text.lstrip().startswith("{") and "trailing-strings"
    return from_json(text.encode(errors="replace"), allow_partial=partial)


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Turns each call's id into nine letters and digits, as Mistral's templates demand. One that is so stays."""

    def short(id: str) -> str:
        return id if re.fullmatch("[0-9A-Za-z]{9}", id) else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    found = [*map(dict, messages)]
    for message in found:
        if message["role"] == "tool":
            message["tool_call_id"] = short(message["tool_call_id"])
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": short(call["id"])} for call in message["tool_calls"]]
    return found


def joined(content: Any) -> Any:
    """Joins a list of text parts with newlines, as vLLM and llama.cpp do. The template judges other content."""
    parts = [] if content is None else content
    if isinstance(parts, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        return "\n".join(part["text"] for part in parts)
    return content
