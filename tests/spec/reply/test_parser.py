"""Replies in each form of tool call, whole and in pieces."""

import json
import random
from itertools import pairwise

import pytest

from spec.reply.calls import XML_CALLS, JsonCalls, form_of, glm_calls
from spec.reply.format import ReplyFormat, Tool
from spec.reply.parser import ReplyParser
from tests.support import shared

GLM, JSON = glm_calls(""), JsonCalls()
FORMS = {"glm": GLM, "spaced": glm_calls("\n"), "xml": XML_CALLS, "json": JSON}
PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "more": {"type": "object"}}


def written(form, name, arguments):
    """A call as that form's template writes it."""
    if form == JSON:
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    pairs = [(key, value if isinstance(value, str) else json.dumps(value)) for key, value in arguments.items()]
    if form == XML_CALLS:
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    gap = "" if form == GLM else "\n"
    body = "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in pairs)
    return f"<tool_call>{name}{gap}{body}</tool_call>"


def parsed(pieces, form=GLM, schema=None, stops=(), exact=False, complete=True, **format):
    tools = (Tool("f", json.dumps(schema or {"properties": PROPERTIES}), False),)
    parser = ReplyParser(ReplyFormat(**{"may_think": True} | format, form=form, tools=tools), stops, exact)
    for piece in [pieces] if isinstance(pieces, str) else pieces:
        parser.feed(piece)
    parser.close(complete)
    message = parser.message()
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", ())]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_call_is_found_where_its_format_puts_it(form):
    call, found = written(form, "f", {"count": 1}), ("f", {"count": 1})
    assert parsed(f"<think>a</think>\n\n{call}\n{call}\n", form) == ("a", None, [found] * 2)
    assert parsed(f"One moment.\n{call}\nDone.", form) == (None, "One moment.\nDone.", [found])
    assert parsed(f"Use <tool_call> like so: {call}", form) == (None, "Use <tool_call> like so:", [found])
    assert parsed(f"<think>Or {call}?</think>No.", form) == (f"Or {call}?", "No.", [])
    assert parsed(f"<think>{call}</think>No.", form) == (call, "No.", [])
    assert parsed(f"<think>So.{call}", form) == ("So.", None, [found])
    assert parsed(f"<think>So.{call}", form, complete=False) == (f"So.{call}", "", [])
    assert parsed(call[:-1], form) == (None, call[:-1], [])
    assert parsed(f"{call}\n{call}", form, single=True) == (None, None, [found])
    assert parsed(f'"{call}"', form, exact=True) == (None, f'"{call}"', [])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    "text",
    [
        "</tool_call>",
        "<tool_call>g</tool_call>",
        "</think><think>",
        "a</arg_value>b</parameter>c",
        "<arg_key>",
        " 1\n\n",
    ],
)
def test_tags_in_an_argument_are_text(form, text):
    inner = "</arg_value></tool_call></parameter></function>"
    arguments = {"text": text, "more": {"a": [inner]}, "count": 2}
    assert parsed(written(form, "f", arguments), form) == (None, None, [("f", arguments)])


def test_stops_apply_to_the_content():
    call = written(GLM, "f", {"text": "Task: a"})
    assert parsed("<think>Task: a</think>\n\nb Task: c", stops=["Task:", "\n"]) == ("Task: a", "b ", [])
    assert parsed(f"{call}b Task: {call}", stops=["Task:"]) == (None, "b ", [("f", {"text": "Task: a"})])


STRING = {"type": "string"}


@pytest.mark.parametrize(
    "schema, text, value",
    [
        ({"$ref": "#/$defs/a~1b"}, "1.10", "1.10"),
        ({"const": "1.10"}, "1.10", "1.10"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, {"minLength": 1}]}, "true", "true"),
        ({"allOf": [{"type": ["string", "number"]}, STRING]}, "1", "1"),
        ({"oneOf": [{"$ref": "#/$defs/loop"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", None),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        (STRING, '"a"', '"a"'),
        ({}, '{"a": 1}', {"a": 1}),
        ({"$ref": "#/nowhere"}, "NaN", "NaN"),
    ],
)
def test_the_schema_types_an_argument(schema, text, value):
    known = {"$defs": {"a/b": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]}}}
    for root in (
        {"properties": {"x": schema}},
        {"allOf": [{"properties": {"x": schema}}]},
        {"additionalProperties": schema},
    ):
        assert parsed(written(GLM, "f", {"x": text}), schema=known | root)[2] == [("f", {"x": value})]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_where_the_text_is_cut_makes_no_difference(form):
    rng, call = random.Random(0), written(form, "f", {"text": "a<b" * 90, "more": {"a": "</think>"}, "count": 1})
    words = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<",
        "</t",
        "a",
        "ab",
        " ",
        "\n",
        '"',
        "{",
        call,
        call,
    ]
    for _ in range(1500):
        text = "".join(rng.choice([word, word, word[: rng.randint(0, len(word))]]) for word in rng.choices(words, k=6))
        options = {name: rng.random() < 0.3 for name in ("thinking", "single", "exact", "complete")}
        options |= {"stops": rng.sample(["ab", "a<", "\n", " a b", "</t"], rng.choice([0, 2])), "gap": "\n\n"}
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 40, 400]))), None]
        assert parsed([text[a:b] for a, b in pairwise(cuts)], form, **options) == parsed(text, form, **options), text


def test_the_template_names_the_form():
    assert form_of(shared("golden/glm-5.2/chat_template.jinja").read_text()) == GLM
    assert form_of("<tool_call><arg_key>{{ k }}</arg_key>\n<arg_value>") == FORMS["spaced"]
    assert form_of("{{ '<tool_call>\\n<function=' + call.name }}") == XML_CALLS
    assert form_of("{{ '<tool_call>' + call.arguments }}") == JSON and form_of("[TOOL_CALLS]") is None
