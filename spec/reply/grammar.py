"""Writes what a request allows as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from spec.reply.calls import DsmlCalls, JsonCalls, TaggedCalls
from spec.reply.format import ReplyFormat, Tool
from spec.reply.schema import Branch, Schema, choices_of, kinds_of, properties_of, property_of, required_of
from target.errors import UserError

LIMITS = LLParserLimits(verbose_errors=False)
# Fixed space keeps a model from writing space without end, and lets the grammar force whole runs of tokens.
JSON_OPTIONS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
ANY = "/(?s:.*)/"
WORDS = {"null": None, "true": True, "false": False}
OPENINGS = {"integer": r"[-0-9]", "number": r"[-0-9]", "object": r"\{", "array": r"\["}
UNTAGGED = "patternProperties", "minProperties", "maxProperties", "enum", "const"  # not for tagged arguments as a whole

# The string formats that llguidance knows in JSON. These patterns match only valid strings, but not all of them.
MONTH_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = rf"([12]\d{{3}}-({MONTH_DAY})|(19|20)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
HOST, BYTE = r"[a-zA-Z\d]+(-[a-zA-Z\d]+)*(\.[a-zA-Z\d]+(-[a-zA-Z\d]+)*)*", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
HEX, CLOCK = r"[\da-fA-F]", r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
QUAD = f"{HEX}{{1,4}}"
IN_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P(\d+W|{CLOCK}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({CLOCK})?)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{HOST}\.[a-zA-Z]{{2,}}",
    "hostname": HOST,
    "ipv4": rf"{BYTE}(\.{BYTE}){{3}}",
    "ipv6": rf"{QUAD}(:{QUAD}){{7}}|({QUAD}(:{QUAD}){{0,3}})?::({QUAD}(:{QUAD}){{0,2}})?",
    "uuid": rf"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:{IN_URI}(#{IN_URI})?",
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(regex: str) -> str:
    """As in JSON Schema, \\d and \\w are ASCII."""
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def check(grammar: str) -> None:
    if problem := LLMatcher.validate_grammar(grammar, limits=LIMITS):
        raise UserError(cause_of(problem))


def cause_of(problem: str) -> str:
    """Returns llguidance's message without its quotation of the grammar."""
    lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*(\d+ )?\||\s*\^*$|<non-verbose", line)]
    return re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(lines))[:300]


class Rules:
    """A grammar as it is built. Each method returns an expression, and adds the rules that it needs."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])

    def define(self, prefix: str, body: str) -> str:
        """A prefix in capitals makes a terminal, which is matched as one regular expression."""
        self.lines.append(f"{prefix}_{len(self.lines)}: {body}")
        return f"{prefix}_{len(self.lines) - 1}"

    def json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.define("json", "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS}))

    def content(self, schema: str | None, regex: str | None) -> str:
        alone = Rules()
        try:
            check(alone.grammar(alone.json(json.loads(schema)) if schema else pattern(regex or "")))
        except UserError as error:
            raise UserError(f"{'The JSON Schema' if schema else 'The regex'} cannot be enforced: {error}") from error
        return self.json(json.loads(schema)) if schema else pattern(regex or "")

    def calls(self, format: ReplyFormat) -> str:
        assert format.form
        call = self.define("call", f"{literal(format.call_tag)} {self.call(format)}")
        if isinstance(format.form, DsmlCalls):  # whose template puts a blank line first
            return f'"\\n\\n" {call}'
        return call if format.single else f"{call} ({literal(format.form.between)} {call})*"

    def call(self, format: ReplyFormat) -> str:
        """Matches what follows the opening tag of a call to any of the tools."""
        assert format.form
        calls = either([self._tool(format, tool) for tool in format.tools])
        if isinstance(format.form, DsmlCalls):
            calls += ("" if format.single else "+") + ' "\\n"'
        return f"{calls} {literal(format.form.closing)}"

    def _tool(self, format: ReplyFormat, tool: Tool) -> str:
        """A tool that is not strict may have any arguments if its schema cannot be enforced."""
        schema, alone = json.loads(tool.parameters), Rules()
        try:
            check(alone.grammar(alone.json(as_object(schema))))
            check(alone.grammar(alone._named(format, tool.name, schema)))
        except (UserError, RecursionError) as error:
            if tool.strict:
                raise UserError(f"The schema of the strict tool '{tool.name}' cannot be enforced: {error}") from error
            schema = {}
        return self._named(format, tool.name, schema)

    def _named(self, format: ReplyFormat, name: str, schema: dict[str, Any]) -> str:
        if isinstance(form := format.form, JsonCalls):
            opening = literal(f'\n{{"name": {literal(name)}, "arguments": ')
            return f'{opening} {self.json(as_object(schema))} "}}\\n"'
        assert form
        whole = Schema(schema)
        objects = [self._arguments(form, whole, b) for b in whole.branches(schema) if "object" in kinds_of(b)]
        return f"{literal(name.join(form.name))} {either(objects)} {literal(form.end)}"

    def _arguments(self, form: TaggedCalls, schema: Schema, branch: Branch) -> str:
        """Matches the declared arguments in their order, or any arguments if the schema does not list them."""
        if found := [key for key in UNTAGGED for part in branch if key in part]:
            raise UserError(f"this model writes each argument apart, so '{found[0]}' cannot apply to them all.")
        if not any("properties" in part or "required" in part for part in branch):
            value = self._value(form, schema, property_of(branch, ""), "")
            key = f"{literal(form.key[0])} /[\\w.-]+/"
            return f"({key} {value})*" if value else '""'
        arguments = ['""']
        for name in properties_of(branch):
            value, required = self._value(form, schema, property_of(branch, name), name), name in required_of(branch)
            if (
                value
                and name == name.strip()
                and re.fullmatch('[^"<>\n]+' if isinstance(form, DsmlCalls) else "[^<>\n]+", name)
            ):
                opening = " ".join(map(literal, (form.key[0], name)))
                arguments.append(f"({opening} {value}){'' if required else '?'}")
            elif required:
                raise UserError(f"its required argument {name[:80]!r} cannot be written.")
        return " ".join(arguments)

    def _value(self, form: TaggedCalls, schema: Schema, part: Any, name: str) -> str | None:
        """Matches what follows a key, through the value's closing tag, so that the reader gives back a valid value.

        It is None if there is none. The reader knows only the types that the argument can have, so no string may look
        like a value of another.
        """
        branches, closer = schema.branches(part), literal(form.value[1])
        kinds = frozenset().union(*map(kinds_of, branches))
        read_as = frozenset().union(*map(kinds_of, schema.argument(name)))
        tag = f"~({ANY} {literal(form.value[1].strip())} {ANY})"
        string, other, after = *(literal(form.before_value(kind)) for kind in (True, False)), literal(form.after_value)
        if any(map(unconstrained, branches)):
            return (
                f"{either(dict.fromkeys([string, other]))} {self.define('TEXT', f'({ANY} & {tag}) {closer}')} {after}"
            )
        texts = [f"({self._string(branch, read_as)} & {tag})" for branch in branches if "string" in kinds_of(branch)]
        words = [literal(word) for word, value in WORDS.items() if any(allows(branch, value) for branch in branches)]
        spelt = [(string, texts + words)] if string == other else [(string, texts), (other, words)]
        found = [f"{mark} {self.define('TEXT', f'{either(some)} {closer}')}" for mark, some in spelt if some]
        if others := sorted(kinds & OPENINGS.keys()):
            found.append(f"{other} {self.json(schema.standalone(part) | {'type': others})} {closer}")
        return f"{either(found)} {after}" if found else None

    def _string(self, branch: Branch, kinds: frozenset[str]) -> str:
        if (choices := choices_of(branch)) is not None:
            conditions = [either(literal(choice) for choice in choices if isinstance(choice, str))]
        else:
            words = ["null|None"] * ("null" in kinds) + ["true|false|True|False"] * ("boolean" in kinds)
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


def as_object(schema: dict[str, Any]) -> dict[str, Any]:
    if "object" not in kinds_of([schema]):
        raise UserError("its parameters should have the type 'object'.")
    return schema | {"type": "object"}


def unconstrained(branch: Branch) -> bool:
    remarks = "allOf anyOf oneOf $ref title description default examples deprecated $comment".split()
    return all(key in remarks for part in branch for key in part)


def allows(branch: Branch, word: bool | None) -> bool:
    choices = choices_of(branch)
    typed = ("null" if word is None else "boolean") in kinds_of(branch)
    return typed and (choices is None or any(choice is word for choice in choices))
