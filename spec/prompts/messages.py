"""Chat messages in the form that templates read. Prompt files, Python and the server all prepare them here."""

from collections.abc import Mapping
from typing import Any

from target.tokenizer import Messages


def prepare_messages(messages: Messages) -> list[dict[str, Any]]:
    return [dict(message) | {"content": joined(message.get("content"))} for message in messages]


def joined(content: Any) -> Any:
    """Turns a list of text parts, or no content, into one string. The template judges anything else."""
    parts = [] if content is None else content
    if isinstance(parts, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        return "".join(part["text"] for part in parts)
    return content
