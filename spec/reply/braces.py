"""Writes a JSON Schema as a grammar for Gemma 4's arguments. llguidance knows only JSON, and is left the numbers."""

import functools
import json
import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from spec.reply.bare_strings import strings, without
from spec.reply.calls import BARE_KEY
from spec.reply.lark import Definitions, either, goes_on, json_rule, literal
from spec.reply.rewriting import allows
from spec.reply.schema import (
    REMARKS,
    Branch,
    Schema,
    choices_of,
    invites_more,
    kind_of,
    kinds_of,
    listed,
    named,
    properties_of,
    required_of,
)
from target.base.errors import UserError

MOST_RULES, MOST_PREFIX_ITEMS, MOST_KINDS_OF_KEY = 5000, 100, 64
NUMERIC = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
WORDS = {"boolean": '("true" | "false")', "null": '("null" | "None")'}  # the first templates write Python's None
BARE = rf"""/{BARE_KEY}*/ & ~/["'\s\x1c-\x1f].*|.*[\s\x1c-\x1f]/"""

Member = tuple[str, bool]  # an expression for some of an object's members, and whether it is required


class Braces:
    """Each method returns an expression for a part of one schema, or an empty string if no value can be written."""

    def __init__(self, rules: Definitions, quote: str, root: dict[str, Any]) -> None:
        self.rules, self.quote, self.schema = rules, quote, Schema(root)
        self.names: dict[str, str] = {}  # of each branch's rule
        self.visited: set[str] = set()
        self.goes_on = functools.cache(goes_on)

    def arguments(self) -> str:
        """A rule is used only once it is known to match something, so a recursive schema takes several passes."""
        before = None
        while before != (known := sum(bool(self.rules.bodies[name]) for name in self.names.values())):
            before, self.visited = known, set()
            found = self._value(self.schema.root)
        if not found:
            raise UserError("this model can write no arguments that meet it.")
        return found

    def _value(self, *parts: Any) -> str:
        return any_of([self._rule(branch) for branch in self.schema.branches({"allOf": [*parts]})])

    def _rule(self, whole: Branch) -> str:
        bare = ({key: value for key, value in part.items() if key not in REMARKS} for part in whole)
        parts = {json.dumps(part): part for part in bare if part}
        if (key := "".join(sorted(parts))) not in self.names:
            if len(self.names) == MOST_RULES:
                raise UserError("it is too complex. Simplify it.")
            self.names[key] = self.rules.declare("value")
        if (name := self.names[key]) not in self.visited:
            self.visited.add(name)
            self.rules.bodies[name] = self._body([*parts.values()])
        return self.rules.bodies[name] and name

    def _body(self, branch: Branch) -> str:
        kinds, found = kinds_of(branch), []
        if "string" in kinds:
            quote = literal(self.quote)
            found.append(self._terminal(f"{quote} ({strings(branch)} & {without(self.quote)}) {quote}"))
        if (choices := choices_of(branch)) is not None:
            others = (one for one in choices if kind_of(one) in kinds - {"string"} and self._fits(one, branch))
            return any_of([*found, *map(self._constant, others)])
        found += [word for kind, word in WORDS.items() if kind in kinds]
        if numbers := sorted(kinds & {"integer", "number"}):
            limits = [{key: part[key] for key in NUMERIC if key in part} for part in branch]
            rule = json_rule({"allOf": [{"type": numbers}, *filter(None, limits)]})
            found.append(self.rules.define("json", rule) if self.goes_on(rule) else "")
        found += [write(branch) for kind, write in (("array", self._array), ("object", self._object)) if kind in kinds]
        return any_of(found)

    def _fits(self, choice: Any, branch: Branch) -> bool:
        others = [{key: part[key] for key in part if key not in ("type", "enum", "const")} for part in branch]
        return not any(others) or allows(self.schema.standalone({"allOf": others}), choice)

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._array([{"prefixItems": items, "items": False, "minItems": len(items)}])
        if isinstance(value, dict):
            return self._object([{"properties": {key: {"const": value[key]} for key in value}, "required": [*value]}])
        return WORDS["null"] if value is None else literal(json.dumps(value))

    def _terminal(self, body: str) -> str:
        return self.rules.define("TEXT", body) if self.goes_on(f"TEXT\nTEXT: {body}") else ""

    def _array(self, branch: Branch) -> str:
        layouts = [*map(items_of, branch)]
        count = max([1, *(len(first) for first, _ in layouts)])  # the first item stands apart, as it has no comma
        if count > MOST_PREFIX_ITEMS:
            raise UserError(f"an array lists more than {MOST_PREFIX_ITEMS} items. Give them one schema.")
        *items, later = (
            self._value(*(first[at] if at < len(first) else rest for first, rest in layouts)) for at in range(count + 1)
        )
        least, most = bounds_of(branch, "Items")
        most = min([most, *(at for at, item in enumerate([*items, later]) if not item)])
        if least > most:
            return ""
        times = f"{max(least - count, 0)},{'' if most == math.inf else most - count}"
        rest = f'("," {later}){{{times}}}' if most > count else ""
        for at in reversed(range(int(min(count, most)))):
            rest = self.rules.define("items", '"," ' * (at > 0) + f"{items[at]} {rest}") + "?" * (at >= least)
        return f'"[" {rest} "]"'

    def _object(self, branch: Branch) -> str:
        """The template sorts keys whatever their case, and so undeclared ones may come between the others."""
        names, required = sorted(properties_of(branch), key=str.lower), set(required_of(branch))
        other = any_of([*self._undeclared(branch, names)])
        others = [(self.rules.define("members", f'{other} ("," {other})*'), False)] if other else []
        members = [*others]
        for name in names:
            key, value = self._key(name), self._value(*(one for part in branch for one in schemas_of(part, name)))
            if key and value:
                members += [(f"{key} {value}", name in required), *others]
            elif name in required:
                return ""
        least, most = bounds_of(branch, "Properties")
        if least > max(len(required), 1) or most < (math.inf if other else len(members)):
            raise UserError("'minProperties' and 'maxProperties' cannot apply to this model's calls. Use 'required'.")
        if not members:
            return "" if least else '"{" "}"'
        some, needed = self._joined(members)
        return f'"{{" ({some}){"" if needed or least else "?"} "}}"'

    def _joined(self, members: list[Member]) -> Member:
        """Matches one or more of the members, in order and with commas. Halving them keeps the grammar shallow."""
        if len(members) == 1:
            return members[0]
        half = len(members) // 2
        (left, needs_left), (right, needs_right) = self._joined(members[:half]), self._joined(members[half:])
        ways = [f'{left} ("," {right}){"" if needs_right else "?"}', "" if needs_left else right]
        return self.rules.define("members", any_of(ways)), needs_left or needs_right

    def _key(self, name: str) -> str:
        if name == name.strip().lstrip("\"'") and re.fullmatch(f"{BARE_KEY}*", name):
            return literal(f"{name}:")
        return "" if self.quote in name else literal(f"{self.quote}{name}{self.quote}:")

    def _undeclared(self, branch: Branch, names: list[str]) -> Iterator[str]:
        """Yields a member for each way in which a key can match one pattern, or none, of each part."""
        patterns = [named(part.get("patternProperties")) for part in branch]
        if math.prod(len(some) + 1 for some in patterns) > MOST_KINDS_OF_KEY:
            raise UserError("it has too many 'patternProperties'. Simplify it.")
        for chosen in product(*([*some, None] for some in patterns)):
            if all(regex is None for regex in chosen) and not invites_more(branch):
                continue
            conditions, values = [BARE, *(f"~{either(map(literal, names))}" for _ in names[:1])], []
            for part, some, own in zip(branch, patterns, chosen, strict=True):
                conditions += ["~" * (regex != own) + f"({strings([{'pattern': regex}])})" for regex in some]
                values.append(part.get("additionalProperties", True) if own is None else some[own])
            if (value := self._value(*values)) and (key := self._terminal(f'({" & ".join(conditions)}) ":"')):
                yield f"{key} {value}"


def any_of(alternatives: list[str]) -> str:
    return either(filter(None, alternatives)) if any(alternatives) else ""


def bounds_of(branch: Branch, what: str) -> tuple[int, float]:
    least, most = ([int(part[key]) for part in branch if key in part] for key in (f"min{what}", f"max{what}"))
    return max(least, default=0), min(most, default=math.inf)


def items_of(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """Returns the schemas of an array's first items, and of the rest. Older drafts give the first as `items`."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return listed(part.get("prefixItems")), part.get("items", True)


def schemas_of(part: dict[str, Any], name: str) -> list[Any]:
    """Returns the schemas that a part gives a property."""
    declared, patterns = named(part.get("properties")), named(part.get("patternProperties"))
    found = [value for regex, value in patterns.items() if allows({"pattern": regex}, name)]
    return ([declared[name]] if name in declared else []) + found or [part.get("additionalProperties", True)]
