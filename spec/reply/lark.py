"""The pieces of llguidance's dialect of Lark, and the questions that are put to llguidance before a reply starts."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from spec.reply.calls import Spelling
from target.base.errors import UserError

# A limit that a step passes ends a reply midway, so these are above what the largest admitted schema needs.
LIMITS = LLParserLimits(max_items_in_row=1 << 18, step_max_items=1 << 22, step_lexer_fuel=1 << 22, verbose_errors=False)
ANY = "/(?s:.*)/"
# llguidance's messages that name its own options or parts, and what they mean to a user.
MEANINGS = {
    r"oneOf constraints are not supported.*": "the branches of a oneOf may overlap. Use anyOf, or give each a tag.",
    r"Unimplemented keys: \[(.*?)\].*": r"it has \1, which cannot be checked token by token. Remove that.",
    r".*NoExtension.*": "no text matches it.",
    r".*(fuel|[Tt]oo many|too (big|large|complex)).*": "it is too complex. Simplify it.",
}


class Definitions:
    """The rules of a grammar."""

    def __init__(self) -> None:
        self.bodies: dict[str, str] = {}  # by name, and empty for a rule that is only declared
        self.names: dict[str, str] = {}  # of each body

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self.bodies.items() if body)])

    def declare(self, prefix: str) -> str:
        """Returns a new name, so that a rule can refer to itself."""
        self.bodies[name := f"{prefix}_{len(self.bodies)}"] = ""
        return name

    def define(self, prefix: str, body: str) -> str:
        """A prefix in capitals makes a terminal, which is matched as one regular expression."""
        if body not in self.names:
            self.names[body] = name = self.declare(prefix)
            self.bodies[name] = body
        return self.names[body]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def spelt(text: str) -> str:
    """Matches a template's text. The lexer never goes back, so each space stands alone, and begins no other literal."""
    pieces = text if text.isspace() else re.split("(\n)", text)
    return " ".join(literal(piece) for piece in pieces if piece) or '""'


def pattern(regex: str) -> str:
    """As in JSON Schema, \\d and \\w are ASCII."""
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def json_rule(schema: Any, spelling: Spelling = Spelling()) -> str:  # noqa: B008
    """Fixed space keeps a model from writing space without end, and lets the grammar force whole runs of tokens."""
    options = {"item_separator": spelling.comma, "key_separator": spelling.colon, "whitespace_flexible": False}
    options |= {"json_allow_general_unicode_escapes": True} if spelling.escapes else {}
    return "%json " + json.dumps(
        (schema if isinstance(schema, dict) else {"allOf": [schema]}) | {"x-guidance": options}
    )


def check(grammar: str) -> None:
    if problem := LLMatcher.validate_grammar(grammar, limits=LIMITS):
        raise UserError(cause_of(problem))


def cause_of(problem: str) -> str:
    """Returns llguidance's message in the user's terms, and without its quotation of the grammar."""
    lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*(\d+ )?\||\s*\^*$|<non-verbose", line)]
    cause = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(lines))[:300]
    return next((found.expand(to) for said, to in MEANINGS.items() if (found := re.match(said, cause))), cause)


@functools.cache
def single_bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def goes_on(start: str, begun: bytes = b"") -> bool:
    """Returns whether a grammar with this start allows these bytes, and then a further byte or the end."""
    matcher = LLMatcher(single_bytes(), f"start: {start}", log_level=0, limits=LIMITS)
    matcher.consume_tokens(list(begun))
    matcher.compute_bitmask()
    return not matcher.is_error() and (matcher.is_accepting() or not matcher.is_stopped())
