"""Writes a Lark grammar as one regular expression, where no rule refers to itself.

A tool's input passes through the model's form of call, which may quote and escape it. A schema's pattern is enforced
in every form, and a grammar could be only in some.
"""

import functools
import json
import re

from spec.reply.bare_strings import strings
from spec.reply.lark import goes_on, json_rule

LONGEST = 20_000  # characters of a grammar, and of its expression
STRING = r'"(?:[^"\\\n]|\\.)*"'
TOKEN = re.compile(
    rf"""(?P<blank>\s+|//.*|\#.*|->\s*\w+)
    |(?P<head>(?<![^\n])[ \t]*[?!]?(?P<defined>\w+)(?:\.-?\d+)?\s*:)
    |%import\s+common\b(?P<imported>.*)
    |(?P<low>{STRING})\s*\.\.\s*(?P<high>{STRING})
    |(?P<string>{STRING})(?P<any_case>i\b)?
    |/(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[is]*)
    |~\s*(?P<least>\d+)(?:\s*\.\.\s*(?P<most>\d+))?
    |(?P<sign>[()\[\]|?*+]|\{{\d+(?:,\d*)?\}})
    |(?P<name>\w+)
    |(?P<other>.)""",
    re.VERBOSE,
)
SIGNS = {"(": "(?:", "[": "(?:", "]": ")?"}
COMMON = {"LF": r"\n", "CR": r"\r", "NEWLINE": r"(?:\r?\n)+", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+"}
COMMON |= {"DIGIT": "[0-9]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+", "HEXDIGIT": "[0-9a-fA-F]"}
COMMON |= {"LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+", "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*"}


def regex_of(grammar: str) -> str | None:
    """Returns None for a grammar that is recursive, too long or broken, or that has a directive such as %ignore."""
    if len(grammar) > LONGEST:
        return None
    rules: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] = []
    for token in TOKEN.finditer(re.sub(r"(?m)^[ \t]+", "", grammar)):
        if token["other"] or "->" in (token["imported"] or ""):
            return None
        if token["head"]:
            body = rules[token["defined"]] = []
        elif token["blank"] is None and token["imported"] is None:
            body.append(token)

    @functools.cache
    def expanded(name: str) -> str:
        if name not in rules:
            return COMMON[name]
        text = ""
        for token in rules.pop(name):  # so a rule that is met inside itself is unknown
            text += f"(?:{expanded(token['name'])})" if token["name"] else translated(token)
            if len(text) > LONGEST:
                raise ValueError(name)
        return text

    try:
        return expanded("start")
    except (KeyError, ValueError, RecursionError):
        return None


def translated(token: re.Match[str]) -> str:
    if token["low"]:
        return f"[{escaped(token['low'])}-{escaped(token['high'])}]"
    if token["string"]:
        return f"(?{token['any_case'] or ''}:{escaped(token['string'])})"
    if token["regex"]:
        return f"(?{token['flags']}:{token['regex']})"
    if token["least"]:
        return f"{{{token['least']},{token['most'] or token['least']}}}"
    return SIGNS.get(token["sign"], token["sign"])


def escaped(literal: str) -> str:
    return re.sub(r"[\x00-\x1f\\.+*?()|\[\]{}^$&~-]", lambda sign: f"\\x{ord(sign[0]):02x}", json.loads(literal))


def enforceable_pattern(regex: str | None) -> str | None:
    """Returns a JSON Schema's pattern for a whole string, or None if llguidance cannot follow it."""
    if not regex or len(regex) > LONGEST or re.search("[\ud800-\udfff]", regex):
        return None
    schema = {"type": "string", "pattern": f"^(?:{regex})$"}
    return schema["pattern"] if goes_on(json_rule(schema)) and goes_on(f"TEXT\nTEXT: {strings([schema])}") else None
