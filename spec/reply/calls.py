"""The forms in which models write a tool call. Each reads what follows its opening tag, through the closing one."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spec.reply.scanner import Incomplete, Malformed, Scanner, no_constant
from spec.reply.schema import KINDS, Branch, choices_of, kind_of, kinds_of

CALL, CALLED = "<tool_call>", "</tool_call>"
NAME = r"[\w.-]"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen3-Coder's template writes these

Types = Callable[[str, str], list[Branch]]  # the alternatives for a tool's argument


class Call(NamedTuple):
    """A tool call that the model wrote."""

    name: str
    arguments: str  # as JSON


@dataclass(frozen=True)
class JsonCalls:
    """Qwen3's and Hermes's form: {"name": NAME, "arguments": {...}}."""

    between, opening, closing = "\n", CALL, CALLED

    def read(self, text: Scanner, types: Types) -> list[Call]:
        text.expect("{")
        members: dict[str, str] = {}
        while not members or text.take(","):
            key = text.json()
            text.expect(":")
            members[key.strip('"')] = text.json()
        text.expect("}")
        text.expect(CALLED)
        name, arguments = members.get("name", ""), members.get("arguments", members.get("parameters", "{}"))
        if arguments.startswith('"'):  # some models quote them, as OpenAI's API does
            arguments = json.loads(arguments)
        if not name.startswith('"') or json_kind(arguments) != "object":
            raise Malformed
        return [Call(json.loads(name), arguments)]


@dataclass(frozen=True)
class TaggedCalls:
    """A name, and then each argument between tags. A string has no quotes, so only the schema tells "12" from 12.

    The fields hold the exact text that the template writes. The reader takes any space between tags.
    """

    name: tuple[str, str]  # what comes before and after it
    key: tuple[str, str]
    value: tuple[str, str]
    after_value: str
    end: str
    between: str  # what separates two calls
    opening: str = CALL
    closing: str = CALLED

    def before_value(self, string: bool) -> str:
        """Returns what the template writes between a key and its value."""
        return self.key[1] + self.value[0]

    def read(self, text: Scanner, types: Types) -> list[Call]:
        text.expect(self.name[0].strip())
        name, arguments = text.word(NAME), {}
        text.expect(self.name[1].strip())
        while text.take(self.key[0]):
            key = text.word("[^<>\n]").strip()
            text.expect(self.key[1].strip())
            arguments[json.dumps(key, ensure_ascii=False)] = self._value(text, types(name, key))
        text.expect(self.end.strip())
        text.expect(CALLED)
        return [call_of(name, arguments)]

    def _value(self, text: Scanner, branches: list[Branch]) -> str:
        """Returns the next value as JSON. A closing tag that no further tag of the call follows is a part of it."""
        opener, closer = self.value
        if opener.strip():
            text.expect(opener)
        kinds, start = frozenset().union(*map(kinds_of, branches)) or KINDS, text.at
        if kinds & {"object", "array"} and kinds != KINDS:  # whose strings may hold any tags
            with contextlib.suppress(Malformed, *[Incomplete] * text.last):
                if (text.take("{") or text.take("[")) and (value := self._whole_json(text, start)):
                    return value
            text.at = start
        raw = text.until(closer.strip(), (self.key[0], self.end.strip() or CALLED))
        raw = raw.removeprefix(opener * opener.isspace()).removesuffix(closer.removesuffix(closer.strip()))
        spelt = PYTHON_WORDS.get(raw.strip(), raw.strip()) if kinds != KINDS else raw.strip()
        kind, literal = json_kind(spelt), any(raw in (choices_of(branch) or ()) for branch in branches)
        if kind and not literal and ("string" not in kinds or (kind in kinds and kind != "string")):
            return spelt
        return json.dumps(raw, ensure_ascii=False)

    def _whole_json(self, text: Scanner, start: int) -> str | None:
        text.at = start
        value = text.json()
        return value if text.take(self.value[1].strip()) else None


@dataclass(frozen=True)
class DsmlCalls(TaggedCalls):
    """DeepSeek V4's form. One pair of tags holds all the calls, and each argument says whether it is a string."""

    def before_value(self, string: bool) -> str:
        return f'" string="{json.dumps(string)}">'

    def read(self, text: Scanner, types: Types) -> list[Call]:
        calls = [self._call(text)]
        while not text.take(self.closing):
            calls.append(self._call(text))
        return calls

    def _call(self, text: Scanner) -> Call:
        text.expect(self.name[0].strip())
        name, arguments = text.word(NAME), {}
        text.expect(self.name[1].strip())
        while text.take(self.key[0]):
            key = text.word('[^"<>\n]')
            if not (string := text.take(self.before_value(True))):
                text.expect(self.before_value(False))
            raw = text.until(self.value[1], (self.key[0], self.end.strip()))
            value = raw.strip() if not string and json_kind(raw) else json.dumps(raw, ensure_ascii=False)
            arguments[json.dumps(key, ensure_ascii=False)] = value
        text.expect(self.end.strip())
        return call_of(name, arguments)


def call_of(name: str, arguments: dict[str, str]) -> Call:
    return Call(name, "{" + ", ".join(f"{key}: {value}" for key, value in arguments.items()) + "}")


def json_kind(text: str) -> str | None:
    try:
        return kind_of(json.loads(text, parse_constant=no_constant))
    except (ValueError, RecursionError):
        return None


def glm_calls(gap: str) -> TaggedCalls:
    return TaggedCalls(("", gap), ("<arg_key>", "</arg_key>" + gap), ("<arg_value>", "</arg_value>"), gap, "", gap)


XML_CALLS = TaggedCalls(
    ("\n<function=", ">\n"), ("<parameter=", ">"), ("\n", "\n</parameter>"), "\n", "</function>\n", "\n"
)
DSML = "\uff5cDSML\uff5c"
DSML_CALLS = DsmlCalls(
    name=(f'\n<{DSML}invoke name="', '">\n'),
    key=(f'<{DSML}parameter name="', ""),
    value=("", f"</{DSML}parameter>"),
    after_value="\n",
    end=f"</{DSML}invoke>",
    between="",
    opening=f"<{DSML}tool_calls>",
    closing=f"</{DSML}tool_calls>",
)
CallForm = JsonCalls | TaggedCalls


def form_of(template: str) -> CallForm | None:
    """Returns the form of call that a chat template writes, or None if it is none of these."""
    template = template.replace("\\n", "\n")
    if DSML_CALLS.opening in template:
        return DSML_CALLS
    if CALL not in template:
        return None
    if "<arg_key>" in template:
        return glm_calls("\n" if "</arg_key>\n<arg_value>" in template else "")
    if "<function=" in template:
        return XML_CALLS
    return JsonCalls() if "arguments" in template or "tool_calls" not in template else None
