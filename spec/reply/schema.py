"""Reads JSON Schema as far as tool calls without quotes need: which types and strings a value can have.

JSON has fixed space, which keeps a model from writing space without end, and lets the grammar force more. A schema that
is admitted can always be finished.
"""

import functools
import json
from collections.abc import Iterator
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

from target.base.errors import UserError

KINDS = frozenset("string integer number boolean null object array".split())
MOST_BRANCHES, MOST_STEPS = 256, 10_000
DATA = "const", "enum", "default", "examples"  # keywords whose values are no schemas
REMARKS = frozenset("allOf anyOf oneOf $ref title description default examples $comment".split())  # in a branch
BY_NAME = "properties", "patternProperties", "$defs", "definitions"

Branch = list[dict[str, Any]]  # schemas that must all hold, with their references and combinators already followed


def kind_of(value: Any) -> str:
    """Returns a value's JSON type. Here "number" is a number that is no integer."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {str: "string", bool: "boolean", int: "integer", dict: "object", list: "array"}.get(type(value), "null")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def named(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


class Schema:
    """A whole schema, in which its parts' references are looked up."""

    def __init__(self, root: Any) -> None:
        self.root = root

    def branches(self, schema: Any) -> list[Branch]:
        """Returns the alternatives of which a valid value meets one."""
        return self._branches(schema, (), iter(range(MOST_STEPS)))

    def _branches(self, schema: Any, followed: tuple[str, ...], steps: Iterator[int]) -> list[Branch]:
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        factors = [[[schema]], *(self._branches(part, followed, steps) for part in listed(schema.get("allOf")))]
        for key in ("anyOf", "oneOf"):
            if key in schema:
                factors.append([b for part in listed(schema[key]) for b in self._branches(part, followed, steps)])
        if isinstance(pointer := schema.get("$ref"), str):
            target = False if pointer in followed else self.look_up(pointer)
            factors.append(self._branches(target, (*followed, pointer), steps))
        found = [[part for branch in each for part in branch] for each in islice(product(*factors), MOST_BRANCHES + 1)]
        if len(found) > MOST_BRANCHES or next(steps, None) is None:
            raise UserError(f"A value has more than {MOST_BRANCHES} alternatives. Simplify its anyOf and oneOf.")
        return found

    def look_up(self, pointer: str) -> Any:
        found, (start, *path) = self.root, unquote(pointer).split("/")
        try:
            for part in path:
                found = found[int(part) if isinstance(found, list) else part.replace("~1", "/").replace("~0", "~")]
            return {"#": found}[start]
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"$ref {pointer[:80]!r} points nowhere. Use a path such as #/$defs/name.") from error

    @functools.cached_property
    def objects(self) -> list[tuple[Branch, set[str]]]:
        """The root's alternatives, each with the names that it declares."""
        return [(branch, set(properties_of(branch))) for branch in self.branches(self.root)]

    def argument(self, name: str) -> list[Branch]:
        """Returns the alternatives for one property of the root."""
        declaring = [branch for branch, names in self.objects if name in names] or [one for one, _ in self.objects]
        return [found for branch in declaring for found in self.branches(property_of(branch, name))]

    def standalone(self, part: Any) -> dict[str, Any]:
        """Returns a part as a schema of its own, whose references still hold."""
        if '"$ref"' not in json.dumps(part):
            return {"allOf": [part]}
        root = {key: value for key, value in named(self.root).items() if key not in ("$id", "$schema")}
        return {"allOf": [moved(part)], "$defs": {"root": moved(root)}}


def moved(schema: Any) -> Any:
    """Points the references at a root that has moved to $defs/root."""
    if not isinstance(schema, dict):
        return [*map(moved, schema)] if isinstance(schema, list) else schema
    found = {key: value if key in DATA or key in BY_NAME else moved(value) for key, value in schema.items()}
    found |= {key: {name: moved(part) for name, part in named(schema[key]).items()} for key in BY_NAME if key in schema}
    return found | ({"$ref": "#/$defs/root" + ref[1:]} if isinstance(ref := schema.get("$ref"), str) else {})


def properties_of(branch: Branch) -> list[str]:
    """Returns the names that an object's branch declares or requires, in order."""
    declared = [name for part in branch for name in named(part.get("properties"))]
    return list(dict.fromkeys([*declared, *required_of(branch)]))


def required_of(branch: Branch) -> list[str]:
    return [name for part in branch for name in listed(part.get("required")) if isinstance(name, str)]


def property_of(branch: Branch, name: str) -> dict[str, Any]:
    return {
        "allOf": [named(part.get("properties")).get(name, part.get("additionalProperties", True)) for part in branch]
    }


def invites_more(branch: Branch) -> bool:
    """Returns whether an object is meant to have undeclared properties: it lists none, or says that it takes more."""
    listing = any("properties" in part or "required" in part for part in branch)
    return not listing or any(part.get("additionalProperties", False) is not False for part in branch)


def choices_of(branch: Branch) -> list[Any] | None:
    """Returns the values that `enum` and `const` leave, or None if the branch has neither."""
    lists = [listed(part["enum"]) for part in branch if "enum" in part]
    lists += [[part["const"]] for part in branch if "const" in part]
    return [value for value in lists[0] if all(value in other for other in lists[1:])] if lists else None


def kinds_of(branch: Branch) -> frozenset[str]:
    choices = choices_of(branch)
    kinds = KINDS if choices is None else frozenset(map(kind_of, choices))
    for part in branch:
        if given := [kind for kind in KINDS if kind in (listed(part.get("type")) or [part.get("type")])]:
            kinds &= {*given, *(["integer"] if "number" in given else [])}
    return kinds
