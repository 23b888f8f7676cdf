"""Gives the keys of tools and of earlier calls one order, so that a client that reorders them sends the same prompt."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

# The keys of a tool and of a schema, as OpenAI's examples and transformers write them. Others follow alphabetically.
USUAL = "type function name items prefixItems nullable enum description parameters properties required".split()
BY_NAME = "properties", "patternProperties", "dependentSchemas", "$defs", "definitions"  # whose keys are no keywords
MOST_DIGITS = 24  # of a mark, so that an id stays within the 64 characters that clients take
MARK = re.compile(rf"-o([0-9a-f]{{1,{MOST_DIGITS}}})\Z")


def in_order(keys: Mapping[Any, Any], first: Iterable[Any] = ()) -> list[Any]:
    return [*dict.fromkeys([*(key for key in first if isinstance(key, str) and key in keys), *sorted(keys, key=str)])]


def ordered_schema(schema: Any) -> Any:
    """Orders a schema, a tool or a list of either. Required properties come first, in the order of `required`."""
    if isinstance(schema, list | tuple):
        return [*map(ordered_schema, schema)]
    if not isinstance(schema, Mapping):
        return schema
    found, required = {}, schema.get("required")
    for key in in_order(schema, USUAL):
        if key in BY_NAME and isinstance(named := schema[key], Mapping):
            names = in_order(named, required if key == "properties" and isinstance(required, list | tuple) else ())
            found[key] = {name: ordered_schema(named[name]) for name in names}
        else:
            found[key] = ordered_schema(schema[key])
    return found


def ordered_arguments(arguments: Mapping[str, Any], id: str, schema: Any) -> Any:
    """Orders a call's arguments as its id says that the model wrote them, or else as the prompt shows their schema."""
    if not (mark := MARK.search(id)):
        return like_schema(arguments, schema)
    number = int(mark[1], 16)

    def choose(left: list[Any], _: Mapping[Any, Any]) -> Any:
        nonlocal number
        number, place = divmod(number, len(left))
        return left[place]

    return rearranged(arguments, choose)


def order_mark(arguments: str) -> str:
    """Returns the ending for a new call's id that records the order of its keys, at every depth.

    A client sends the id back unchanged, whatever it does to the arguments. So the server need remember nothing.
    """
    number, scale = 0, 1

    def choose(left: list[Any], written: Mapping[Any, Any]) -> Any:
        nonlocal number, scale
        key = [*written][-len(left)]
        number, scale = number + scale * left.index(key), scale * len(left)
        if number >= 16**MOST_DIGITS:
            raise OverflowError
        return key

    with contextlib.suppress(ValueError, RecursionError, OverflowError):
        rearranged(json.loads(arguments), choose)
        return f"-o{number:x}" if scale > 1 else ""
    return ""


def rearranged(value: Any, choose: Callable[[list[Any], Mapping[Any, Any]], Any]) -> Any:
    """Orders every object's keys. `choose` takes the next from those that are left, which it gets sorted."""
    if isinstance(value, list | tuple):
        return [rearranged(item, choose) for item in value]
    if not isinstance(value, Mapping):
        return value
    left, keys = in_order(value), []
    while left:
        keys.append(choose(left, value))
        left.remove(keys[-1])
    return {key: rearranged(value[key], choose) for key in keys}


def like_schema(value: Any, schema: Any) -> Any:
    if isinstance(value, list | tuple):
        return [like_schema(item, part_of(schema, "items")) for item in value]
    if not isinstance(value, Mapping):
        return value
    properties = part_of(schema, "properties")
    return {key: like_schema(value[key], properties.get(key)) for key in in_order(value, properties)}


def part_of(schema: Any, key: str) -> Mapping[str, Any]:
    return part if isinstance(schema, Mapping) and isinstance(part := schema.get(key), Mapping) else {}


def schemas_of(tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
