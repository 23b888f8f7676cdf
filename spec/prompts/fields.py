"""What a prompt file's record means. Its messages and tools are read as the server reads a request's."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from spec.prompts.messages import Message, joined
from spec.prompts.records import Prompt
from target.base.errors import UserError, shown
from target.step.sampling import schema_text

log = logging.getLogger(__name__)

KEYS = "prompt", "turns", "messages", "conversations", "prompt_ids"
QUESTIONS = "question", "instruction", "problem"  # data sets' names for `prompt`, read where none of KEYS is
PASSAGES = "input", "context"  # which follow one of those
OTHERS = "category", "domain", "system"
LISTS = "tools", "tool_choice"
CONSTRAINTS = "json_schema", "regex", "response_format"
COLUMNS = *KEYS, *QUESTIONS, *PASSAGES, *OTHERS, *LISTS, *CONSTRAINTS, "parallel_tool_calls"
# Fields that would change the prompt or its answer elsewhere. Here they get a warning.
RELATED = "system_prompt history choices options functions chat_template_kwargs".split()
RELATED += "grammar guided_json guided_regex guided_choice guided_grammar structured_outputs".split()
RELATED += "max_tokens max_new_tokens max_completion_tokens temperature top_p top_k stop".split()
NAMED = "'prompt', 'question', 'instruction', 'turns', 'messages', 'conversations' or 'prompt_ids'"
ROLES = {"human": "user", "developer": "system"} | dict.fromkeys("gpt chatgpt bot bing bard".split(), "assistant")

Records = Iterator[tuple[str, Any]]  # each with its origin


class Notes:
    """A file's warnings. Each is logged once, with its first record's origin and a count."""

    def __init__(self) -> None:
        self.firsts: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    def add(self, origin: str, note: str) -> None:
        self.firsts.setdefault(note, origin)
        self.counts[note] += 1

    def unread(self, fields: dict[str, Any], names: Iterable[str], origin: str, reason: str) -> None:
        for name in names:
            if is_given(fields.get(name)):
                self.add(origin, f"'{name}' {reason}, so it is not read")

    def log(self) -> None:
        for note, count in self.counts.items():
            log.warning("%s: %s (%d %s).", self.firsts[note], note, count, "records" if count > 1 else "record")


def is_given(value: Any) -> bool:
    return bool(value) and value == value  # pandas writes a missing value as NaN


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lower()


def key_of(name: str) -> str:
    return re.sub(r"[\s-]+", "_", folded(name))


def fields_of(record: Any) -> dict[str, Any]:
    return {key_of(key): value for key, value in record.items()} if isinstance(record, dict) else {"prompt": record}


def names_prompts(names: Iterable[str]) -> bool:
    return not {*KEYS, *QUESTIONS}.isdisjoint(map(key_of, names))


def check_names(names: list[str], origin: str) -> None:
    read = (*KEYS, *OTHERS, *LISTS, *CONSTRAINTS) if {*KEYS} & {*names} else COLUMNS
    if twice := next((name for name in read if names.count(name) > 1), None):
        raise UserError(f"{origin} has two columns named '{twice}'. Rename one.")


def unusable(origin: str) -> UserError:
    return UserError(f"{origin} has no usable prompt, or an empty turn. Give each record {NAMED}.")


def parse(record: Any, origin: str, notes: Notes) -> Prompt | None:
    """Returns a record's prompt, or None for an empty conversation."""
    if isinstance(record, list) and not any(isinstance(cell, dict) for cell in record):
        raise UserError(f"{origin} is a list with no column names. Give each record {NAMED}, as orient='records' does.")
    fields = fields_of(record)
    system = (
        [{"role": "system", "content": text_in(fields, "system", origin)}] if is_given(fields.get("system")) else []
    )
    key, listed = source_of(fields, origin)
    read = {key, *PASSAGES} if key in QUESTIONS else {key}
    others = (name for name in (*KEYS, *PASSAGES, *RELATED) if name not in read)
    notes.unread(fields, others, origin, f"is no part of '{key}'")
    tools, choice = tools_of(fields, origin, notes)
    parallel = folded(str(fields.get("parallel_tool_calls"))) not in ("false", "0", "0.0")  # a table has it as text
    prompt = Prompt(listed, domain_of(fields), origin, (), tools, choice, parallel, *constraint_of(fields, origin))
    if key == "prompt_ids":
        if tools:
            raise UserError(f"{origin} has 'tools', and 'prompt_ids' take no template. Give 'messages', or drop them.")
        notes.unread(fields, ["system"], origin, "is no part of 'prompt_ids'")
        return prompt

    messages = [message_of(entry, origin) for entry in listed]
    roles, own = [message["role"] for message in messages], [m for m in messages if m["role"] == "system"]
    if key == "conversations":
        if "tool" in roles:
            raise UserError(f"{origin} has the speaker 'tool'. Give a conversation with calls as 'messages'.")
        asked = [message for message in messages if message["role"] == "user"]
        messages = [*own, *asked] if asked and all(message["content"].strip() for message in asked) else []
    if not messages:
        notes.add(origin, "skipped, as the conversation or one of its turns is empty")
        return None
    if messages[0]["role"] == "system":
        notes.unread(fields, ["system"], origin, "stands beside a system message")
    else:
        messages = system + messages
    start = next((n for n, message in enumerate(messages) if message["role"] != "system"), 0)
    if any(message["role"] != "user" for message in messages[start:]):
        answered = len(listed) > 1 and messages[-1]["role"] == "assistant"
        return replace(prompt, content=messages[:-1] if answered else messages)
    later = tuple(message["content"] for message in messages[start + 1 :])
    if key in ("messages", "prompt") and isinstance(fields[key], list):
        if later:
            notes.add(origin, "the user's messages have no answers between them, so they run as 'turns'")
        return replace(prompt, content=messages[: start + 1], later=later)
    first = {"role": "user", "content": messages[start]["content"]}
    return replace(prompt, content=[*messages[:start], first] if start else first["content"], later=later)


def domain_of(fields: dict[str, Any]) -> str:
    values = (value for value in map(fields.get, ("category", "domain")) if is_given(value) or value == 0)
    return next(filter(None, (folded(str(value)) for value in values)), "all")


def constraint_of(fields: dict[str, Any], origin: str) -> tuple[str | None, str | None]:
    """Returns a record's JSON Schema, as text, and its pattern. `response_format` is OpenAI's name for the first."""
    given = {name: fields[name] for name in CONSTRAINTS if is_given(fields.get(name)) or fields.get(name) == {}}
    format = given.pop("response_format", {})
    match json_in(format, "response_format", origin) if isinstance(format, str) else format:
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"schema": schema}:
            given["response_format"] = schema
        case {"type": "json_object"}:
            given["response_format"] = {"type": "object"}
        case other if other not in ({}, {"type": "text"}):
            form = '{"type": "json_schema", "json_schema": {"schema": ...}}'
            raise UserError(f"{origin}: 'response_format' is {shown(format)}. Give it in OpenAI's form, {form}.")
    if len(given) > 1:
        raise UserError(f"{origin} has {' and '.join(map(repr, given))}. Give only one.")
    regex = given.pop("regex", None)
    return next((schema_text(f"{origin}: '{name}'", schema) for name, schema in given.items()), None), regex


def source_of(fields: dict[str, Any], origin: str) -> tuple[str, list[Any]]:
    """Returns the field that holds the prompt, and its messages or token ids."""
    match fields:
        case {"prompt": str(first)}:
            return "prompt", said([first], origin)
        case {"turns": str(first)}:
            return "turns", said([first], origin)
        case {"turns": [_, *_] as turns} if all(isinstance(turn, str) for turn in turns):
            return "turns", said(turns, origin)
        case {"messages": [_, *_] as listed}:
            return "messages", listed
        case {"prompt": [dict(), *_] as listed}:
            return "prompt", listed
        case {"conversations": [_, *_] as listed}:
            return "conversations", listed
        case {"prompt_ids": [*ids]} if all(type(token) is int for token in ids):
            return "prompt_ids", ids
        case {"prompt": [str(), *_]}:
            raise UserError(f"{origin} has a list as its 'prompt'. Name it 'turns' for one conversation, or 'prompts'.")
    if not any(is_given(fields.get(name)) for name in KEYS):
        if asked := [name for name in QUESTIONS if is_given(fields.get(name))]:
            names = [*sorted(asked), *(name for name in PASSAGES if is_given(fields.get(name)))]
            parts = (text_in(fields, name, origin) for name in names)
            return asked[0], said(["\n\n".join(part for part in parts if part.strip())], origin)
        if empty := [name for name in ("turns", "messages", "conversations") if fields.get(name, 0) in ([], None)]:
            return empty[0], []
    raise unusable(origin)


def said(turns: list[str], origin: str) -> list[Message]:
    if not all(turn.strip() for turn in turns):
        raise unusable(origin)
    return [{"role": "user", "content": turn} for turn in turns]


def text_in(fields: dict[str, Any], name: str, origin: str) -> str:
    """Returns a field's text, which may be given as a list of text parts."""
    value = fields[name]
    if isinstance(value, list):
        value = [fields_of(part) if isinstance(part, dict) else part for part in value]
    if not isinstance(text := joined(value), str):
        raise UserError(f"{origin}: '{name}' is {shown(fields[name])}. Give text, or a list of parts with 'text'.")
    return text


def message_of(entry: Any, origin: str) -> Message:
    match fields_of(entry):
        case {"role": str(role), "content": content, **rest} | {"from": str(role), "value": content, **rest}:
            pass
        case {"role": str(role), **rest} if rest.get("tool_calls"):
            content = None
        case _:
            raise UserError(
                f"{origin} has no usable prompt. Give each message 'role' and 'content', or 'from' and 'value'."
            )
    if (role := ROLES.get(key_of(role), key_of(role))) not in ("system", "user", "assistant", "tool"):
        raise UserError(
            f"{origin} has the speaker {role!r:.40}. Use the roles 'system', 'user', 'assistant' and 'tool'."
        )
    return {**rest, "role": role, "content": text_in({"content": content}, "content", origin)}


def json_in(text: str, name: str, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: '{name}' is not valid JSON ({error}). Correct it.") from error


def tools_of(fields: dict[str, Any], origin: str, notes: Notes) -> tuple[Any, Any]:
    """Returns a record's tools and its choice among them. A table holds both as JSON text."""
    tools, choice = (
        json_in(value, name, origin) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
        for name, value in zip(LISTS, map(fields.get, LISTS), strict=True)
    )
    if isinstance(tools, str):
        notes.unread(fields, ["tools"], origin, "is not a JSON list")
    if isinstance(tools, str) or not is_given(tools):
        tools = ()
    elif not isinstance(tools, list) or not all(map(is_tool, tools)):
        form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
        raise UserError(f"{origin}: 'tools' is {shown(tools)}. Give a list in OpenAI's form, each {form}.")
    return tools, choice if is_given(choice) else "auto"


def is_tool(tool: Any) -> bool:
    match tool:
        case {"type": "function", "function": {"name": str()}}:
            return True
    return False
