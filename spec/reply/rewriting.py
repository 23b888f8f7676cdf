"""Rewrites a JSON Schema so that llguidance can enforce it with no dead end. The result never allows more."""

import contextlib
import json
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

from spec.reply.lark import goes_on, json_rule
from spec.reply.schema import (
    BY_NAME,
    DATA,
    Branch,
    Schema,
    choices_of,
    kinds_of,
    listed,
    named,
    properties_of,
    property_of,
    required_of,
)
from spec.reply.string_formats import FORMATS
from target.base.errors import UserError

MOST_PROPERTIES = 2000  # of one object
IDLE = {"uniqueItems": False, "unevaluatedProperties": True, "unevaluatedItems": True}  # values that forbid nothing
REMARKS = "deprecated", "contentSchema"  # which llguidance would refuse

Part = dict[str, Any]


def enforceable(root: Any) -> Any:
    """What cannot be rewritten stays, for llguidance to refuse by name."""
    schema = Schema(root := json.loads(json.dumps(root)))
    for part in (parts := list(parts_of(root))):
        if len(properties_of([part])) > MOST_PROPERTIES:
            raise UserError(f"an object has more than {MOST_PROPERTIES:,} properties. Split it.")
        simplify(part)
    pointers = {part["$ref"] for part in parts if isinstance(part.get("$ref"), str)}
    for part in parts:
        with contextlib.suppress(UserError):
            if "propertyNames" in part:
                apply_names(schema, part)
            if "oneOf" in part and "anyOf" not in part and not any("/oneOf/" in pointer for pointer in pointers):
                separate(schema, part)
        part.pop("discriminator", None)  # as llguidance cannot follow a recursive reference beside another keyword
    names = list(dict.fromkeys(name for part in parts for name in properties_of([part])))
    for part in parts:
        list_spent_patterns(part, names)
    endless = endless_among(schema, pointers)
    for part in parts:
        if isinstance(part.get("$ref"), str) and part["$ref"] in endless:
            del part["$ref"]
            part["allOf"] = [False]
    return root


def parts_of(schema: Any) -> Iterator[Part]:
    for part in listed(schema):
        yield from parts_of(part)
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key not in DATA:
                yield from parts_of([*named(value).values()] if key in BY_NAME else value)


def simplify(part: Part) -> None:
    """Drops what forbids nothing, and respells what has a plainer keyword. An unknown format is only a remark."""
    idle = [key for key, value in IDLE.items() if part.get(key) is value]
    for key in (*REMARKS, *idle, *["format"] * (str(part.get("format")) not in FORMATS)):
        part.pop(key, None)
    if part.get("not") in ({}, True):  # Zod's way to write a value that cannot be
        del part["not"]
        part["allOf"] = [False]
    if "unevaluatedProperties" in part and not part.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        part.setdefault("additionalProperties", part.pop("unevaluatedProperties"))


def allows(schema: Any, name: str) -> bool:
    return goes_on(json_rule({"allOf": [schema, {"const": name}]}))


def apply_names(schema: Schema, part: Part) -> None:
    """Turns `propertyNames` into listed properties, or into a pattern for them."""
    branches = [branch for branch in schema.branches(part["propertyNames"]) if "string" in kinds_of(branch)]
    if any(key in one for branch in branches for one in branch for key in ("not", "if")):
        return
    choices, regexes = [choices_of(branch) for branch in branches], [*map(regexes_of, branches)]
    if (None, []) in zip(choices, regexes, strict=True):  # any string will do
        del part["propertyNames"]
        return
    declared, others = named(part.get("properties")), part.get("additionalProperties", True)
    if "patternProperties" in part:
        return
    if None in choices and others is not False:
        if len(branches) > 1 or len(regexes[0]) > 1 or (declared and others not in (True, {})):
            return
        part["patternProperties"] = {regexes[0][0]: others}
    rule = schema.standalone(part["propertyNames"])
    names = [*properties_of([part]), *(name for some in choices for name in some or () if isinstance(name, str))]
    part["properties"] = {name: declared.get(name, others) if allows(rule, name) else False for name in names}
    part["additionalProperties"] = False
    del part["propertyNames"]


def regexes_of(branch: Branch) -> list[str]:
    """Returns patterns that together say which strings a branch allows. A pattern beside a format spells that out."""
    found = []
    for part in branch:
        if "pattern" in part or "format" in part:
            found.append(part["pattern"] if "pattern" in part else f"^({FORMATS[part['format']]})$")
        if part.get("minLength") or "maxLength" in part:
            found.append(rf"^[\s\S]{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
    return found


def separate(schema: Schema, part: Part) -> None:
    """Turns a `oneOf` into an `anyOf` if no value can meet two options, and requires the tags that part them."""
    common: Part = {key: part[key] for key in ("type", "required") if key in part}
    options = [[[common, *branch] for branch in schema.branches(option)] for option in listed(part["oneOf"])]
    preferred, tags = named(part.get("discriminator")).get("propertyName"), list[tuple[str, Branch]]()
    for pair in (pair for both in combinations(options, 2) for pair in product(*both)):
        if not are_apart(*pair):
            if (tag := tag_of(schema, *pair, str(preferred))) is None:
                return
            tags += [(tag, branch) for branch in pair if schema.branches(property_of(branch, tag))]
    for tag, branch in tags:
        if tag not in required_of(branch):
            declaring = next((one for one in branch if tag in named(one.get("properties"))), branch[-1])
            declaring["required"] = [*listed(declaring.get("required")), tag]
    entries = [*part.items()]  # whose order is that of the properties
    part.clear()
    part.update(("anyOf" if key == "oneOf" else key, value) for key, value in entries)


def are_apart(one: Branch, other: Branch) -> bool:
    choices = choices_of(one), choices_of(other)
    if choices[0] is not None and choices[1] is not None:
        return not any(choice in choices[1] for choice in choices[0])
    return not kinds_of(one) & kinds_of(other)


def tag_of(schema: Schema, one: Branch, other: Branch, preferred: str) -> str | None:
    """Returns a property of two objects that no value fits in both."""
    if kinds_of(one) & kinds_of(other) != {"object"} or any("patternProperties" in part for part in one + other):
        return None
    for name in dict.fromkeys([preferred, *required_of(one), *required_of(other), *properties_of(one)]):
        ours, theirs = (schema.branches(property_of(branch, name)) for branch in (one, other))
        needed = (ours and theirs) or name in required_of(one if ours else other)
        if needed and all(are_apart(*pair) for pair in product(ours, theirs)):
            return name
    return None


def list_spent_patterns(part: Part, names: list[str]) -> None:
    """Lists the properties of a pattern that matches only declared names, as llguidance would wait for another."""
    for regex, value in [*named(part.get("patternProperties")).items()]:
        alone = {"type": "object", "patternProperties": {regex: True}, "additionalProperties": False}
        if not goes_on(json_rule(alone)):  # a pattern that llguidance will refuse
            continue
        if allows({"pattern": regex}, "") and allows({"pattern": regex}, "\xe9 -0"):
            part["additionalProperties"] = False  # as it takes every name, and llguidance would look for another
        if goes_on(json_rule(alone | {"properties": dict.fromkeys(names, False), "minProperties": 1}), b'{"'):
            continue
        del part["patternProperties"][regex]
        declared = part["properties"] = named(part.get("properties"))
        for name in names:
            if allows({"pattern": regex}, name):
                declared[name] = {"allOf": [declared.get(name, True), value]}
        if not part["patternProperties"]:
            del part["patternProperties"]


def endless_among(schema: Schema, pointers: set[str]) -> set[str]:
    """Returns the references whose every value would have to hold another without end."""
    targets = {}
    for pointer in pointers:
        with contextlib.suppress(UserError):
            targets[pointer] = schema.look_up(pointer)
    endless = set(targets)
    while ending := {pointer for pointer in endless if not needs(targets[pointer], endless)}:
        endless -= ending
    return endless


def needs(part: Any, pointers: set[str]) -> bool:
    """Returns whether a value cannot be written but through one of these references."""
    if not isinstance(part, dict):
        return part is False
    parts, kinds = listed(part.get("allOf")), kinds_of([part])
    if kinds == {"object"}:
        parts = [
            *parts,
            *(property_of([part], name) for name in required_of([part]) if "patternProperties" not in part),
        ]
    elif kinds == {"array"} and isinstance(least := part.get("minItems"), int):
        first = listed(part.get("prefixItems"))
        parts = [*parts, *[*first, part.get("items")][:least]]
    choices = (listed(part[key]) for key in ("anyOf", "oneOf") if key in part)
    return (
        str(part.get("$ref")) in pointers
        or any(needs(one, pointers) for one in parts)
        or any(all(needs(one, pointers) for one in some) for some in choices)
    )
