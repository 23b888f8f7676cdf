"""Keeps each system message where the client put it. A template that moved one would rewrite the prompt each turn."""

from spec.prompts.messages import Message
from target.text.traits import Traits


def in_place(messages: list[Message], traits: Traits, unmoved: bool = False) -> list[Message]:
    """Joins to its neighbour each system message that the template would refuse, drop or hoist.

    Some templates move even the first one, to the user's last turn. That is left to them, unless `unmoved`.
    """
    if not traits.plain:
        return messages
    found: list[Message] = []
    after, waits = "", False  # what a system message would follow, and whether the last one waits for the next message
    for message in messages:
        if (role := message["role"]) != "system":
            after = "call" if "tool_calls" in message else role
            if waits and role in ("user", "tool") and is_text(found[-1], message):
                message = message | {"content": together(found.pop(), message)}
            found.append(message)
            waits = False
        elif not waits and (traits.keeps_system(after or "system") if found else traits.opens_with_system(unmoved)):
            found.append(message)
        elif found and found[-1]["role"] != "assistant" and is_text(found[-1], message):
            found[-1] = found[-1] | {"content": together(found[-1], message)}  # so it begins no turn of the user's
        else:
            found.append(message | {"role": "user"})
            waits = True
    return found


def is_text(*messages: Message) -> bool:
    return all(isinstance(message["content"], str) for message in messages)


def together(*messages: Message) -> str:
    return "\n\n".join(filter(None, (message["content"] for message in messages)))
