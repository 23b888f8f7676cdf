"""Writes what a request allows as a grammar, in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from spec.reply.bare_strings import OPENINGS, strings, without
from spec.reply.braces import Braces
from spec.reply.calls import BracedCalls, CallForm, Spelling, TaggedCalls
from spec.reply.format import ReplyFormat, Tool
from spec.reply.lark import Definitions, check, either, goes_on, json_rule, literal, pattern, spelt
from spec.reply.rewriting import enforceable
from spec.reply.schema import (
    KINDS,
    REMARKS,
    Branch,
    Schema,
    choices_of,
    invites_more,
    kinds_of,
    properties_of,
    property_of,
    required_of,
)
from target.base.errors import UserError

# Keywords that cannot apply to tagged arguments as a whole.
UNTAGGED = "patternProperties", "minProperties", "maxProperties", "enum", "const"


class Rules(Definitions):
    """A grammar as it is built. Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, format: ReplyFormat) -> None:
        super().__init__()
        self.format = format

    def json(self, schema: Any, spelling: Spelling) -> str:
        return self.define("json", json_rule(schema, spelling))

    def content(self, schema: str | None, regex: str | None) -> str:
        try:
            if re.search("[\ud800-\udfff]", regex or ""):
                raise UserError("it is not valid Unicode, as it holds half of a surrogate pair. Remove that.")
            body = json_rule(enforceable(json.loads(schema))) if schema else pattern(regex or "")
            check(f"start: {body}")
            if not goes_on(body):
                raise UserError("no text matches it.")
        except (UserError, RecursionError) as error:
            raise UserError(f"{'The JSON Schema' if schema else 'The regex'} cannot be enforced: {error}") from error
        return self.define("content", body)

    def tools(self, form: CallForm) -> str:
        """Matches a call to any of the tools, from its name to the end of its arguments."""
        return self.define("tools", either(self._tool(form, tool) for tool in self.format.tools))

    def enclosed(self, form: CallForm, tools: str) -> str:
        """Matches what follows an opening tag, through the closing one."""
        call = f"{spelt(form.before_name)} {tools}"
        calls = f"{call} ({spelt(form.between)} {call})*" if form.grouped and not self.format.single else call
        return f"{spelt(form.after_opening)} {calls} {spelt(form.before_closing)} {literal(form.closing)}"

    def calls(self, form: CallForm) -> str:
        """Matches an answer that is all calls, from its first tag."""
        call = self.define("call", f"{literal(form.opening)} {self.enclosed(form, self.tools(form))}")
        further = "" if form.grouped or self.format.single else f"({spelt(form.between)} {call})*"
        return f"{call} {further} ({spelt(form.trail)})?"

    def _tool(self, form: CallForm, tool: Tool) -> str:
        """A tool that is not strict may have any arguments if its schema cannot be enforced."""
        alone = Rules(self.format)
        try:
            schema = enforceable(as_object(json.loads(tool.parameters)))
            check(f"start: {json_rule(schema)}")
            check(alone.grammar(alone._named(form, tool.name, schema)))
        except (UserError, RecursionError) as error:
            if tool.strict:
                raise UserError(f"The schema of the strict tool '{tool.name}' cannot be enforced: {error}") from error
            schema = as_object({})
        return self._named(form, tool.name, schema)

    def _named(self, form: CallForm, name: str, schema: dict[str, Any]) -> str:
        if isinstance(form, TaggedCalls):
            whole = Schema(schema)
            objects = [branch for branch in whole.branches(schema) if "object" in kinds_of(branch)]
            arguments = either(self._arguments(form, name, whole, branch) for branch in objects)
        elif isinstance(form, BracedCalls):
            arguments = Braces(self, form.quote, schema).arguments()
        else:
            arguments = self.json(schema, form.spelling)
        return f"{spelt(name + form.after_name)} {arguments} {literal(form.end)}"

    def _arguments(self, form: TaggedCalls, tool: str, schema: Schema, branch: Branch) -> str:
        """Matches the declared arguments in their order, and then others if the schema lists none or invites more."""
        if found := [key for key in UNTAGGED for part in branch if key in part]:
            named = "'patternProperties' or 'propertyNames'" if found[0] == UNTAGGED[0] else repr(found[0])
            raise UserError(f"this model writes each argument apart, so {named} cannot apply to them all.")
        arguments, names, required = [], properties_of(branch), required_of(branch)
        space = either(map(spelt, (form.between_arguments, form.after_arguments)))
        for name in names:
            value = self._value(form, schema, property_of(branch, name), self.format.types(tool, name))
            if value and name == name.strip() and re.fullmatch(f"{form.key_character}+", name):
                argument = f"({literal(form.before_key)} {literal(name)} {value} {space})"
                arguments.append(argument if name in required else f"{argument}?")
            elif name in required:
                raise UserError(f"its required argument {name[:80]!r} cannot be written.")
        more = invites_more(branch) and self._value(form, schema, property_of(branch, ""), self.format.types(tool, ""))
        if more:
            key = rf"/{form.key_character}+/ & ~/\s.*|.*\s/ & ~{either(map(literal, ['', *names]))}"
            arguments.append(f"({literal(form.before_key)} {self.define('KEY', key)} {more} {space})*")
        some = f"{spelt(form.before_arguments)} {' '.join(arguments)}"
        return some if required else either([some] * bool(arguments) + [spelt(form.no_arguments)])

    def _value(self, form: TaggedCalls, schema: Schema, part: Any, read_as: list[Branch]) -> str | None:
        """Matches what follows a key, through the value's closing tag, so that the reader gives back a valid value.

        It is None if there is none. Unless the form marks strings, the reader knows only the types that the argument
        can have, so no string may look like a value of another that would be invalid.
        """
        branches, closer = schema.branches(part), literal(form.after_value)
        kinds = frozenset().union(*map(kinds_of, branches))
        rivals = frozenset() if form.marks_strings else kinds.union(*map(kinds_of, read_as))
        free = without(form.after_value.strip())
        string, other = spelt(form.before_string), spelt(form.before_other)
        if takes_any_text(branches, rivals):
            return f"{either([string, other])} {self.define('TEXT', f'{free} {closer}')}"
        texts = [f"({strings(b, rivals, form.spelling)} & {free})" for b in branches if "string" in kinds_of(b)]
        texts = [text for text in texts if goes_on(f"TEXT\nTEXT: {text}")]
        values = [value for value in (None, True, False) if any(allows(branch, value) for branch in branches)]
        words = [literal(spell(value)) for value in values for spell in (json.dumps, str)[: 1 + form.spelling.python]]
        marked = [(string, texts), (other, words)] if form.marks_strings else [(string, texts + words)]
        found = [f"{mark} {self.define('TEXT', f'{either(some)} {closer}')}" for mark, some in marked if some]
        if others := sorted(kinds & OPENINGS.keys()):
            rule = json_rule(schema.standalone(part) | {"type": others}, form.spelling)
            if goes_on(rule):
                found.append(f"{other} {self.define('json', rule)} {spelt(form.after_value)}")
        return either(found) if found else None


def as_object(schema: dict[str, Any]) -> dict[str, Any]:
    if "object" not in kinds_of([schema]):
        raise UserError("its parameters should have the type 'object'.")
    return schema | {"type": "object"}


def takes_any_text(branches: list[Branch], rivals: frozenset[str]) -> bool:
    """Returns whether the value is valid whichever type the reader takes it for."""
    plain = [branch for branch in branches if all(key in (*REMARKS, "type") for part in branch for key in part)]
    kinds = frozenset().union(*map(kinds_of, plain))
    return kinds == KINDS or ("string" in kinds and bool(rivals) and rivals <= kinds - {"object", "array"})


def allows(branch: Branch, word: bool | None) -> bool:
    choices = choices_of(branch)
    typed = ("null" if word is None else "boolean") in kinds_of(branch)
    return typed and (choices is None or any(choice is word for choice in choices))
