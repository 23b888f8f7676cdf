"""Gemma 4's thoughts and calls. Its arguments are not JSON, so their grammar is held to a validator both ways."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest
from llguidance import LLMatcher

from spec import UserError
from spec.prompts.chat import Chat
from spec.reply.calls import BracedCalls
from spec.reply.format import ReplyFormat, Tool
from spec.reply.grammar import Rules
from spec.reply.lark import LIMITS, single_bytes
from spec.reply.parser import ReplyParser
from target.text import template
from target.text.tokenizer import Tokenizer
from target.text.traits import CHANNEL
from tests.spec.reply.templates import GEMMA
from tests.support import slow

OPEN, CLOSE, Q = "<|channel>thought\n", "<channel|>", '<|"|>'
HELLO, TOOLS = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": {"name": "f"}}]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def call(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>"


def written(arguments):
    """A call as the template writes it."""
    calls = [{"id": "a", "function": {"name": "f", "arguments": arguments}}]
    said = {"role": "assistant", "content": "", "tool_calls": calls}
    return template.compiled(GEMMA).render(messages=[said]).removeprefix("<|turn>model\n")


def parsed(pieces, stops=(), exact=False, **format):
    parser = ReplyParser(ReplyFormat(**{"may_think": True, "form": BracedCalls()} | format, tags=CHANNEL), stops, exact)
    for piece in [pieces] if isinstance(pieces, str) else pieces:
        parser.feed(piece)
    parser.close(complete=True)
    message = parser.message()
    calls = [json.loads(one["function"]["arguments"]) for one in message.get("tool_calls", ())]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize(
    "text, expected",
    [
        (f"{OPEN}Hm.\n{CLOSE}Yes.", ("Hm.", "Yes.", [])),
        (f"{OPEN}{CLOSE}<think>a</think>", (None, "<think>a</think>", [])),
        (f"{OPEN}Hm.{CLOSE}So.{call('{a:1}')}{call('{}')}", ("Hm.", "So.", [{"a": 1}, {}])),
        (f"{OPEN}Hm.{call('{}')}", ("Hm.", None, [{}])),
        (f"One {OPEN}Hm.{CLOSE}two.{CLOSE}", ("Hm.", "One two.", [])),
        (call(f"{{a:{Q}{CLOSE}}}<tool_call|>\\n{Q}}}"), (None, None, [{"a": f"{CLOSE}}}<tool_call|>\\n"}])),
        (call(f"""{{ {Q}a:{Q}: [None, "b\\n"], 'c': -1e3}}"""), (None, None, [{"a:": [None, "b\n"], "c": -1000}])),
    ],
)
def test_a_reply_is_sorted(text, expected):
    assert parsed(text) == parsed([*text]) == expected


@pytest.mark.parametrize("arguments", ["{a:Lima}", "{a:1,a:2}", "{a:1,2,b:3}", "{a:NaN}", "[1]", "{a:" + "[" * 2000])
def test_what_is_no_call_is_content(arguments):
    assert parsed(call(arguments)) == (None, call(arguments), [])


def test_where_the_text_is_cut_makes_no_difference():
    rng, whole = random.Random(0), written({"text": "a<b" * 90, "more": {"a": [CLOSE, 1.5, None]}})
    words = [OPEN, CLOSE, "<|tool_call>", "<tool_call|>", "call:f{", Q, "<", "a", "ab", " ", "\n", "}", whole, whole]
    for _ in range(500):
        text = "".join(rng.choice([word, word, word[: rng.randint(0, len(word))]]) for word in rng.choices(words, k=6))
        options = {name: rng.random() < 0.3 for name in ("thinking", "single", "exact")}
        options |= {"stops": rng.sample(["ab", "a<", "\n", " a b"], rng.choice([0, 2]))}
        options |= rng.choice([{}, {}, {"form": None}])
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 40, 400]))), None]
        assert parsed([text[a:b] for a, b in pairwise(cuts)], **options) == parsed(text, **options), text


KEYS = ["a", "B", "ab", "c d"]
SCALARS = [None, True, False, 0, 3, -12, 0.5, "", "a", "ab", '1 "é"\n']
WISHES = [
    [piece.encode() for piece in some]
    for some in (["}", "]", Q], [f"{key}:" for key in KEYS], "ab ,:{[<|\">0123-.'é\n")
]
LEAVES = [
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null", ["string", "integer"])),
    {"minLength": 2, "maximum": 1},
    {"pattern": "b", "multipleOf": 3},
    {"enum": [3, "a", "ab", None, [0], {"a": ""}], "maxLength": 1},
    INTEGER | {"minimum": 2, "maximum": 1},
    {"$ref": "#"},
    True,
    False,
]


def random_schema(rng, depth, kind=None):
    kind = kind or (rng.choice(["object", "array", "anyOf", "allOf", "leaf"]) if depth else "leaf")
    if kind == "leaf":
        return rng.choice(LEAVES)
    parts = [random_schema(rng, depth - 1) for _ in range(3)]
    if kind == "array":
        limits = {key: rng.randint(0, 3) for key in ("minItems", "maxItems") if rng.random() < 0.3}
        return {"type": kind, "prefixItems": parts[: rng.randint(0, 2)], "items": parts[2], **limits}
    if kind == "object":
        named = {"properties": dict(zip(rng.sample(KEYS, 2), parts, strict=False)), "additionalProperties": parts[2]}
        patterns = {"patternProperties": {"^a": rng.choice(LEAVES)}} if rng.random() < 0.2 else {}
        return {"type": kind, **named, **patterns, "required": rng.sample(KEYS, rng.choice([0, 0, 1]))}
    return {kind: parts[:2]}


def random_value(rng, depth, kind=None):
    if not (kind := kind or rng.choice([dict, list, None, None] if depth else [None])):
        return rng.choice(SCALARS)
    items = [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return items if kind is list else dict(zip(rng.sample(KEYS, 3), items, strict=False))


def matcher_for(schema):
    rules = Rules(ReplyFormat(tools=(Tool("f", json.dumps(schema), True),), single=True))
    return LLMatcher(single_bytes(), rules.grammar(rules.calls(BracedCalls())), log_level=0, limits=LIMITS)


def admits(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens([*text.encode()]) == len(text.encode()) and matcher.is_accepting()


def walk(matcher, rng):
    """Writes a random text of the grammar, which must never be at a dead end. It gives up on one that runs on."""
    matcher, text = matcher.deep_copy(), b""
    while not matcher.is_accepting() and len(text) < 200:
        wishes = [rng.sample(some, len(some)) for some in WISHES if rng.random() < 0.5]
        pieces = (piece for some in (*wishes, [bytes([byte]) for byte in range(256)]) for piece in some)
        piece = next((piece for piece in pieces if matcher.validate_tokens([*piece]) == len(piece)), None)
        assert piece, text
        text += piece
        matcher.consume_tokens([*piece])
    return text.decode() if matcher.is_accepting() else None


def check_both_ways(rng, count):
    verdicts, walks = [], 0
    for _ in range(count):
        validator = jsonschema.Draft202012Validator(schema := random_schema(rng, 3, "object"))
        values = [random_value(rng, 2, dict) for _ in range(40)]
        try:
            matcher = matcher_for(schema)
        except UserError as error:  # llguidance follows no recursion beside another keyword, in any form of call
            assert "circular references" in str(error) or not any(map(validator.is_valid, values)), schema
            continue
        for value in values:
            verdicts.append(validator.is_valid(value))
            assert admits(matcher, written(value)) == verdicts[-1], (schema, value)
            assert json.dumps(parsed(written(value))[2], sort_keys=True) == json.dumps([value], sort_keys=True)
        for text in filter(None, [walk(matcher, rng) for _ in range(4)]):
            (arguments,), walks = parsed(text, required=True)[2], walks + 1
            assert validator.is_valid(arguments), (schema, text)
    assert walks > 2 * count and 0.1 < sum(verdicts) / len(verdicts) < 0.9


@pytest.mark.parametrize("count", [20, slow(150)])
def test_the_grammar_admits_the_valid_arguments_and_no_others(count):
    check_both_ways(random.Random(count), count)


def test_keys_and_strings_that_the_notation_cannot_hold():
    matcher = matcher_for({"properties": {"a:b": {"enum": [Q, "x"]}, Q: True}, "required": ["a:b"]})
    assert walk(matcher, random.Random(0)) == call(f"{{{Q}a:b{Q}:{Q}x{Q}}}")
    with pytest.raises(UserError, match="can write no arguments"):
        matcher_for({"properties": {"a": {"const": Q}}, "required": ["a"]})
    with pytest.raises(UserError, match="maxProperties"):
        matcher_for({"maxProperties": 2})


@pytest.fixture
def tokenizer(llama):
    tokenizer = Tokenizer(llama)
    tokenizer.source = GEMMA
    return tokenizer


@pytest.mark.parametrize("thinking", [True, False])
def test_the_prompt_says_whether_a_thought_may_come(tokenizer, thinking):
    ids, format = Chat(HELLO, variables={"enable_thinking": thinking}).encode(tokenizer)
    assert ("<|think|>" in tokenizer.decode(ids), format.may_think, format.tags) == (thinking, thinking, CHANNEL)
    assert ReplyFormat.after(ids + tokenizer.encode(OPEN), tokenizer).thinking


@pytest.mark.parametrize("content", ["", "One moment."])
def test_a_result_continues_the_turn_as_the_model_wrote_it(tokenizer, content):
    messages, variables = [*HELLO], {"enable_thinking": True}
    ids, format = Chat(messages, TOOLS, variables=variables).encode(tokenizer)
    text = tokenizer.decode(ids)
    for _ in range(2):
        parser = ReplyParser(format)
        parser.feed(said := f"{OPEN}Hm.\n{CLOSE}{content}{written({'a': [1]})}{written({})}")
        parser.close(complete=True)
        messages += [parser.message(), *[{"role": "tool", "content": "ok"}] * 2]
        ids, format = Chat(messages, TOOLS, variables=variables).encode(tokenizer)
        text += said + f"<|tool_response>response:f{{value:{Q}ok{Q}}}<tool_response|>" * 2
        assert tokenizer.decode(ids) == text and format.may_think
