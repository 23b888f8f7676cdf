"""Brings each way to ask for thought, or for an effort, to the variables that a chat template reads."""

from collections.abc import Mapping
from typing import Any

from target.base.errors import UserError, shown, suggestion
from target.text.traits import EFFORTS, NONSENSE, POSITIONS, SWITCHES, Traits, Variables

RESERVED = "messages", "tools", "add_generation_prompt"
NO_EFFORT = "none", "no_think"
# Templates' names for whether earlier turns lose their thoughts, each with the value that says so.
CLEARS = {"clear_thinking": True, "drop_thinking": True, "preserve_thinking": False}


class RefusedOption(UserError):
    """A chat asks for what its template cannot do. `param` names the field of the request."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


def template_variables(
    traits: Traits,
    kwargs: Mapping[str, Any],
    *,
    thinking: bool | None = None,
    effort: str | None = None,
    clear_thinking: bool | None = None,
    earlier_thoughts: bool = False,
    default: bool | None = None,
) -> Variables:
    """Returns a request's variables. An effort asks for thought too, unless the request switches that off."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    efforts = [effort, *(given.pop(name, None) for name in {"reasoning_effort", traits.effort_name or ""})]
    effort = agreed("reasoning_effort", [value.lower() if isinstance(value, str) else value for value in efforts])
    positions = take_positions(traits, given)
    if thinking is False and traits.switch and traits.switch[0] in given:  # such as a budget
        positions.append(True)
    thinking = agreed("thinking", [thinking, *positions, False if effort in NO_EFFORT else None])
    clears = [given.pop(name) == means for name, means in CLEARS.items() if type(given.get(name)) is bool]
    variables = clearing(traits, agreed("clear_thinking", [clear_thinking, *clears]), earlier_thoughts)
    for name in given:
        if name not in traits.variables or name in RESERVED:
            param, hint = f"chat_template_kwargs.{name[:80]}", suggestion(name[:80], traits.variables - {*RESERVED})
            raise RefusedOption(param, f"`{param}` is not supported by this model's chat template. Leave it out.{hint}")
    if thinking is not None:
        variables |= switched(traits, thinking)
    elif traits.switch and traits.switch[0] not in given and (effort or default is not None):
        variables |= traits.switched(bool(effort or default))
    if effort and thinking is not False:
        variables |= nearest_effort(traits, effort)
    return variables | given


def agreed(param: str, values: list[Any]) -> Any:
    """Returns the value of an option that may be given in several places, or None."""
    first, *others = [value for value in values if value not in (None, "")] or [None]
    if any(other != first for other in others):
        raise RefusedOption(param, f"`{param}` is asked for in two ways that differ. Give one of them.")
    return first


def take_positions(traits: Traits, given: Variables) -> list[bool]:
    """Takes the switches out of the variables. A further position of the template's own switch stays there."""
    positions, own = [], traits.switch or ("", None, None)
    for name in [name for name in given if name in (*SWITCHES, own[0])]:
        value = given[name]
        value = value["type"] if isinstance(value, dict) and value.keys() == {"type"} else value
        pairs = [own[1:]] * (name == own[0]) + [*POSITIONS] * (name in SWITCHES)
        if found := [on for pair in pairs for on, at in enumerate(pair) if at == value and type(at) is type(value)]:
            positions.append(bool(found[0]))
            del given[name]
        elif name != own[0] or type(own[1]) is bool:
            raise RefusedOption("thinking", f"`{name}` is {shown(value)}. Switch thinking with true or false.")
    return positions


def switched(traits: Traits, thinking: bool) -> Variables:
    if not traits.switch and thinking != traits.thinks:
        message = f"`thinking` cannot be turned {'on' if thinking else 'off'}, as {no_switch(traits)}. Leave it out."
        if traits.efforts and not thinking:
            message += f" For the shortest thought, give a request the `reasoning_effort` {traits.efforts[0]}."
        raise RefusedOption("thinking", message)
    return traits.switched(thinking)


def no_switch(traits: Traits) -> str:
    whose = "this model always thinks, and its" if traits.thinks else "this model's"
    return f"{whose} chat template has no switch for it"


def clearing(traits: Traits, clears: bool | None, earlier_thoughts: bool) -> Variables:
    """A template that has no such variable can ignore it only while no earlier turn has a thought to keep."""
    read = {name: clears == means for name, means in CLEARS.items() if clears is not None and name in traits.variables}
    if clears is False and earlier_thoughts and not read:
        param = "chat_template_kwargs.clear_thinking"
        raise RefusedOption(param, "`clear_thinking` is not supported by this model's chat template. Leave it out.")
    return read


def nearest_effort(traits: Traits, effort: Any) -> Variables:
    """Of two efforts that are as near, the greater is taken."""
    if effort not in EFFORTS:
        text = traits.at_effort(effort) if isinstance(effort, str | int | float) else ""
        if not text or text.lower() == traits.at_effort(NONSENSE).lower().replace(NONSENSE.lower(), str(effort)):
            choices = ", ".join(("none", *EFFORTS))
            raise RefusedOption("reasoning_effort", f"`reasoning_effort` is {shown(effort)}. Choose from: {choices}.")
    elif traits.efforts:
        effort = min(reversed(traits.efforts), key=lambda own: abs(EFFORTS.index(own) - EFFORTS.index(effort)))
    return {traits.effort_name: effort} if traits.effort_name else {}
