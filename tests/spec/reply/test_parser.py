"""Replies in each form of tool call, whole and in pieces."""

import functools
import json
import random
import re
from itertools import pairwise

import pytest

from spec.reply.format import ReplyFormat, Tool
from spec.reply.parser import ReplyParser
from spec.reply.recognition import form_of
from target.text.traits import Traits
from tests.spec.reply.templates import NO_TOOLS, TEMPLATES, template
from tests.support import shared

FORMS = "glm", "spaced", "xml", "json", "v4"
D = "\uff5cDSML\uff5c"
PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "more": {"type": "object"}}


def written(form, name, arguments):
    """A call as that form's template writes it."""
    if form == "json":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    pairs = [(key, value if isinstance(value, str) else json.dumps(value)) for key, value in arguments.items()]
    if form == "xml":
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    if form == "v4":
        marks = {key: f'name="{key}" string="{json.dumps(type(value) is str)}"' for key, value in arguments.items()}
        body = "".join(f"<{D}parameter {marks[key]}>{value}</{D}parameter>\n" for key, value in pairs)
        return f'<{D}tool_calls>\n<{D}invoke name="{name}">\n{body}</{D}invoke>\n</{D}tool_calls>'
    gap = "" if form == "glm" else "\n"
    body = "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in pairs)
    return f"<tool_call>{name}{gap}{body}</tool_call>"


@functools.cache
def form_named(name):
    return form_of(Traits(TEMPLATES[name]))


def parsed(pieces, form="glm", schema=None, stops=(), exact=False, complete=True, **format):
    tools = (Tool("f", json.dumps(schema or {"properties": PROPERTIES}), False),)
    parser = ReplyParser(ReplyFormat(**{"may_think": True} | format, form=form_named(form), tools=tools), stops, exact)
    for piece in [pieces] if isinstance(pieces, str) else pieces:
        parser.feed(piece)
    parser.close(complete)
    message = parser.message()
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", ())]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize("form", FORMS)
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


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "text",
    [
        "</tool_call>",
        "<tool_call>g</tool_call>",
        "</think><think>",
        "a</arg_value>b</parameter>c",
        "<arg_key>",
        "<parameter=x>",
        " 1\n\n",
    ],
)
def test_tags_in_an_argument_are_text(form, text):
    inner = "</arg_value></tool_call></parameter></function>"
    arguments = {"text": text, "more": {"a": [inner]}, "count": 2}
    assert parsed(written(form, "f", arguments), form) == (None, None, [("f", arguments)])


def test_stops_apply_to_the_content():
    call = written("glm", "f", {"text": "Task: a"})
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
        assert parsed(written("glm", "f", {"x": text}), schema=known | root)[2] == [("f", {"x": value})]


@pytest.mark.parametrize("form", FORMS)
def test_where_the_text_is_cut_makes_no_difference(form):
    rng, call = random.Random(0), written(form, "f", {"text": "a<b" * 90, "more": {"a": "</think>"}, "count": 1})
    words = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "</function>",
        call.partition("\n")[2],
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
    for _ in range(500):
        text = "".join(rng.choice([word, word, word[: rng.randint(0, len(word))]]) for word in rng.choices(words, k=6))
        options = {name: rng.random() < 0.3 for name in ("thinking", "single", "exact", "complete")}
        options |= {"stops": rng.sample(["ab", "a<", "\n", " a b", "</t"], rng.choice([0, 2])), "gap": "\n\n"}
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 40, 400]))), None]
        assert parsed([text[a:b] for a, b in pairwise(cuts)], form, **options) == parsed(text, form, **options), text


@pytest.mark.parametrize("form", ["xml", "v4", "json"])
def test_a_whole_call_that_lacks_an_outer_tag_is_a_call(form):
    opening, *lines, closing = written(form, "f", arguments := {"text": "a", "count": 1}).split("\n")
    inner, found = "\n".join(lines), ("f", arguments)
    assert parsed(f"{opening}\n{inner}", form) == (None, None, [found])
    assert parsed(f"{opening}\n{inner}\n{opening}\n{inner}\n{closing}", form) == (None, None, [found] * 2)
    if form != "json":
        for text in (f"{inner}\n{closing}", inner):
            assert parsed(text, form) == parsed([*text], form) == (None, None, [found])
            assert parsed(f"<think>a</think>So.\n{text}\n{text}", form) == ("a", "So.", [found] * 2)
        unknown = inner.replace("=f>", "=g>").replace('"f"', '"g"')
        assert parsed(unknown, form) == (None, unknown, [])


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_call_never_has_wrong_arguments(form):
    calls = [("f", {"text": "a b", "count": 1, "more": {"c": 3}}), ("f", {"count": 2, "text": "d"})]
    text = "\n".join(written(form, *call) for call in calls)
    damaged = [text[: tag.start()] + text[tag.end() :] for tag in re.finditer("<[^<>]*>", text)]
    for given in (*damaged, *(text[:stop] for stop in range(len(text)))):
        assert all(call in calls for call in parsed(given, form)[2]), given


@pytest.mark.parametrize("form", FORMS)
def test_an_argument_may_quote_a_whole_call(form):
    arguments = {"text": f"Like so:\n{written(form, 'g', {'x': 1, 'y': 'z'})}\nand no more.", "count": 1}
    assert parsed(written(form, "f", arguments), form) == (None, None, [("f", arguments)])


@pytest.mark.parametrize(
    "form, text",
    [
        ("json", '<tool_call>{"name": "f", "count": 1}</tool_call>'),
        ("json", '<tool_call>{"name": "f", "arguments": {"count": 1}, "arguments": {}}</tool_call>'),
        ("glm", written("glm", "f", {"count": 1, "other": 2}).replace("other", "count")),
    ],
)
def test_a_call_that_can_be_read_in_two_ways_is_content(form, text):
    assert parsed(text, form) == (None, text, [])


def test_a_dict_in_pythons_spelling():
    call = written("xml", "f", {"more": "{'a': [True, None]}", "text": "['a']"})
    assert parsed(call, "xml")[2] == [("f", {"more": {"a": [True, None]}, "text": "['a']"})]


@pytest.mark.slow
def test_the_form_is_what_the_template_renders():
    assert form_of(Traits(shared("golden/glm-5.2/chat_template.jinja").read_text())) == form_named("glm")
    assert form_named("dsml").opening == f"<{D}function_calls>"
    assert form_of(Traits(NO_TOOLS + "{# <tool_call><arg_key> tools #}")) is None
    assert form_of(Traits(template("[TOOL_CALLS]{{ f | tojson }}"))) is None
