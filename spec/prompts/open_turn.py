"""Keeps the model's turn open after a tool's result, where the result is a part of that turn.

Gemma 4's template takes the text that comes with a call for the final answer. It writes that text after the result and
ends the turn, with no prompt for another. So until the user speaks again, the text goes where the model wrote it.
"""

import re
from typing import Any

from spec.prompts.messages import Message
from spec.reply.recognition import form_of
from target.text.tokenizer import Tokenizer

FROM, TO = "\ufdd1said\ufdd1", "\ufdd1calls\ufdd1"  # around the text, which passes the template in its call's name


def rendered_open(tokenizer: Tokenizer, messages: list[Message], variables: dict[str, Any]) -> str:
    traits = tokenizer.traits(variables.get("tools"))
    answered = bool(messages) and messages[-1]["role"] == "tool"
    if not (answered and traits.defers_content and (form := form_of(traits))):
        return tokenizer.render(messages, variables=variables)
    start = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
    text = tokenizer.render([*messages[:start], *map(with_text_in_name, messages[start:])], variables=variables)
    opening = re.escape(form.opening + form.after_opening + form.before_name)
    # The name is written again with the result, and there the text is dropped.
    return re.sub(f"({opening})?{FROM}([^\ufdd1]*){TO}", lambda found: found[2] + found[1] if found[1] else "", text)


def with_text_in_name(message: Message) -> Message:
    if not ("tool_calls" in message and isinstance(message["content"], str)):
        return message
    (first, *others), text = message["tool_calls"], message["content"].replace("\ufdd1", "")
    function = first["function"] | {"name": FROM + text + TO + first["function"]["name"]}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
