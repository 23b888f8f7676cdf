"""Regular expressions for a schema's strings, in the forms of call that write them with no escapes."""

from spec.reply.calls import Spelling
from spec.reply.lark import ANY, either, literal, pattern
from spec.reply.schema import Branch, choices_of
from spec.reply.string_formats import FORMATS

OPENINGS = {"integer": r"[-0-9]", "number": r"[-0-9]", "object": r"\{", "array": r"\["}


def without(text: str) -> str:
    return f"({ANY} & ~({ANY} {literal(text)} {ANY}))"


def strings(branch: Branch, kinds: frozenset[str] = frozenset(), spelling: Spelling = Spelling()) -> str:  # noqa: B008
    """Matches a branch's strings, without quotes, but for those that could be read as one of these other types."""
    if (choices := choices_of(branch)) is not None:
        conditions = [either(literal(choice) for choice in choices if isinstance(choice, str))]
    else:
        words = ["null"] * ("null" in kinds) + ["true|false"] * ("boolean" in kinds)
        words += (["None"] * ("null" in kinds) + ["True|False"] * ("boolean" in kinds)) * spelling.python
        others = [
            *(rf"({word})\s*" for word in words),
            *(f"{OPENINGS[k]}(?s:.*)" for k in sorted(kinds & OPENINGS.keys())),
        ]
        conditions = [ANY, *(f"~/[\\s\\x1c-\\x1f]*{other}/" for other in others)]
    for part in branch:
        if "minLength" in part or "maxLength" in part:
            most = int(part["maxLength"]) if "maxLength" in part else ""
            conditions.append(f"/(?s:.{{{int(part.get('minLength', 0))},{most}}})/")
        if "format" in part:
            conditions.append(pattern(FORMATS[part["format"]]))
        if regex := part.get("pattern"):  # which may match anywhere, unless it is anchored
            before, after = ("" if mark in regex.replace("[^", "") else ANY for mark in "^$")
            conditions.append(f"({before} {pattern(regex)} {after})")
    return " & ".join(conditions)
