"""Reads recorded conversations, and makes of each the script that a client follows."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.prompts.fields import Notes, fields_of, message_of, parse, source_of
from spec.prompts.files import records_of
from spec.prompts.messages import Message, prepare_messages
from spec.prompts.records import Job, Prompt, job_for
from spec.prompts.tools import as_plain_turns, chosen, described, read_tools
from target.base.errors import TooLong, UserError

log = logging.getLogger(__name__)

AGENTS, SHIPPED = "agents", Path(__file__).with_name("agents.yaml")
NO_REPLY = {"role": "assistant", "content": ""}


class Recording(NamedTuple):
    """A conversation in plain turns, whose text holds its tools, calls and results."""

    name: str
    origin: str
    turns: list[tuple[list[Message], str]]  # what the client adds, and the recorded reply, which may be empty


class Script(NamedTuple):
    """What a client sends."""

    name: str
    turns: list[tuple[list[Message], int]]  # what it adds to its history, and the most tokens that it asks for
    first: Job


def read_recordings(source: str) -> list[Recording]:
    notes, found = Notes(), list[Recording]()
    try:
        for origin, record in shipped() if source == AGENTS else records_of(Path(source).expanduser(), notes):
            if prompt := parse(record, origin, notes):
                name = f"{len(found) + 1}. {'conversation' if prompt.domain == Prompt.domain else prompt.domain}"
                found.append(Recording(name, origin, turns_of(in_plain_turns(record, prompt))))
    except UserError as error:  # the readers name the setting that they usually serve
        raise UserError(re.sub("^prompts=", "traffic.conversations=", str(error))) from error
    notes.log()
    if not found:
        raise UserError(f"traffic.conversations={source} holds no conversation. Give records with 'messages'.")
    return found


def shipped() -> Iterator[tuple[str, Any]]:
    for number, record in enumerate(yaml.safe_load(SHIPPED.read_bytes())["conversations"], 1):
        yield f"traffic.conversations={AGENTS}, conversation {number}", record


def in_plain_turns(record: Any, prompt: Prompt) -> list[Message]:
    """Servers differ in how they hand tools to a template, and some drop them. As text, all get the same."""
    key, listed = source_of(fields_of(record), prompt.origin)
    try:
        tools, required, _ = chosen(read_tools(prompt.tools), prompt.tool_choice)
    except UserError as error:
        raise UserError(f"{prompt.origin}: {error}") from error
    if key == "prompt_ids" or required or prompt.json_schema or prompt.regex:
        raise UserError(
            f"{prompt.origin} has token ids, a constraint or a required call, which a replay cannot send. "
            "Give 'messages' and 'tools' alone."
        )
    messages = [message_of(entry, prompt.origin) for entry in listed]
    if all(message["role"] == "system" for message in messages[:-1]) and messages[-1]["role"] in (
        "system",
        "assistant",
    ):
        raise UserError(f"{prompt.origin} has nothing to answer. Give it a message of the user's.")
    if all(message["role"] in ("system", "user") for message in messages):
        messages = [one for said in messages for one in ([said, NO_REPLY] if said["role"] == "user" else [said])]
    opening: Any = prompt.content[0]
    if isinstance(opening, dict) and opening["role"] == "system" != messages[0]["role"]:  # the record's own `system`
        messages.insert(0, opening)
    plain = as_plain_turns(prepare_messages(messages))
    return described(plain, [*map(dict, prompt.tools)]) if tools else plain


def turns_of(messages: Sequence[Message]) -> list[tuple[list[Message], str]]:
    """Cuts a conversation at the assistant's replies. A greeting before the user has spoken is no reply."""
    turns, added = list[tuple[list[Message], str]](), list[Message]()
    for message in messages:
        if message["role"] != "assistant" or not (turns or any(one["role"] == "user" for one in added)):
            added.append({"role": message["role"], "content": message["content"]})
            continue
        said, earlier = (added, "") if added else turns.pop()
        turns.append((said, earlier + message.get("reasoning_content", "") + message["content"]))
        added = []
    return [*turns, (added, "")] if added else turns


def script_of(recording: Recording, loop: Loop, settings: Settings) -> Script:
    """Keeps the turns that fit the context even if every reply runs to its limit."""
    turns: list[tuple[list[Message], int]] = []
    history, jobs, written = list[Message](), [], 0
    for added, reply in recording.turns:
        recorded = len(loop.tokenizer.encode(reply)) if reply else settings.max_new_tokens or settings.kind.tokens or 1
        most = min(recorded, settings.max_new_tokens or recorded)
        history, written = [*history, *added], written + most
        prompt = Prompt(history, origin=recording.origin)
        try:
            jobs.append(job_for(prompt, loop, settings.sampling(), settings.thinking, room=written))
        except TooLong:
            if not turns:
                raise
            log.warning("%s: turn %d does not fit the context, so the conversation ends.", prompt.origin, len(jobs) + 1)
            break
        turns.append((added, most))
        history = [*history, NO_REPLY]
    return Script(recording.name, turns, jobs[0])


def scripts_of(recordings: Sequence[Recording], loop: Loop, settings: Settings) -> list[Script]:
    scripts, skipped = [], []
    for recording in recordings:
        try:
            scripts.append(script_of(recording, loop, settings))
        except TooLong as error:
            skipped.append(error)
    if not scripts:
        raise TooLong(f"No conversation fits. {skipped[0]}")
    if skipped:
        log.warning(
            "Skipped %d of %d conversations as too long. The first: %s", len(skipped), len(recordings), skipped[0]
        )
    return scripts
