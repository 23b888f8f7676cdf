"""Schemas that libraries write, and those with dead ends: a random walk through each must end, with a valid value."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from spec import Sampling
from spec.engine.constraints import Constraints
from spec.engine.request import Request
from spec.prompts.chat import Chat
from spec.reply.guide import Guide, allowed
from target.text.tokenizer import Tokenizer
from tests.spec.reply.templates import TEMPLATES

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Leaf(pydantic.BaseModel, extra="forbid"):
    child: bool
    kind: Literal["leaf"] = "leaf"


class Node(pydantic.BaseModel, extra="forbid"):
    kind: Literal["add", "sub"] = "add"
    child: Annotated["Leaf | Node", pydantic.Field(discriminator="kind")]


def closed(properties, **more):
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


def record(names):
    return closed({"a": {"type": "object", "propertyNames": names, "additionalProperties": INTEGER}}, required=["a"])


NOTHING = {
    "a": STRING | {"pattern": "^a$", "minLength": 3},
    "b": STRING | {"format": "ipv4", "maxLength": 3},
    "c": INTEGER | {"minimum": 2, "maximum": 1},
    "d": {"not": {}},
    "e": {"$ref": "#/$defs/endless"},
}
ENDLESS = {"endless": {"type": "array", "items": {"$ref": "#/$defs/endless"}, "minItems": 1}}
SCHEMAS = {
    "a record of Zod's": {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
    "listed names": record({"enum": ["x", "y"]}),
    "names by a pattern": record(STRING | {"pattern": "^[a-c]+$"}),
    "short names": record({"maxLength": 2}),
    "a recursive union with default tags": closed({"a": {"$ref": "#/$defs/Node"}}, required=["a"])
    | {"$defs": Node.model_json_schema()["$defs"]},
    "unknown formats": closed({"format": STRING | {"format": "unknown"}, "b": INTEGER | {"format": "int32"}}),
    "a spent pattern": closed({"a": INTEGER}, patternProperties={"^a$": {"minimum": 3}}),
    "a pattern that forbids all": closed({"a": {"type": "object", "patternProperties": {".*": False}}}),
    "properties that nothing fits": closed(NOTHING | {"f": INTEGER}) | {"$defs": ENDLESS},
    "many optional properties": closed({f"p{n}": {"type": "null"} for n in range(510)}),
}


@pytest.fixture(scope="module", params=["json", "xml", "v4", "gemma"])
def constraints(request, llama):
    tokenizer = Tokenizer(llama)
    tokenizer.source = TEMPLATES[request.param]
    return Constraints(tokenizer, tokenizer.backend.get_vocab_size())


def walk(constraints, rng, prompt, sampling):
    """Takes allowed tokens at random. It leans to a stop token, and to those that close a value."""
    tokenizer, form = constraints.tokenizer, sampling.reply.form
    guide, request = Guide(constraints.grammar(prompt, sampling)), Request(prompt, sampling, tokenizer, 9999)
    closers = [*sorted(tokenizer.stop_ids), *tokenizer.encode('"}]>/')]
    plain, closer = tokenizer.encode('abcdefghijklmnopqrstuvwxyz0123456789"\n,:{[</ _=.-DSML\uff5c'), []
    while not request.finish_reason:
        rows = guide.rows(request.tokens, len(prompt), [], 0, False)
        assert not rows.problem, request.text
        if not closer and rng.random() < 0.2:  # a value without quotes ends only with its whole tag
            closer = tokenizer.encode(getattr(form, "after_value", getattr(form, "quote", '"')))
        if not (closer and allowed(rows.masks[0], closer[0])):
            choices = (closers * (rng.random() < 0.5), plain, range(260))
            closer = [
                rng.choice(next(some for ids in choices if (some := [t for t in ids if allowed(rows.masks[0], t)])))
            ]
        request.commit([closer.pop(0)])
    assert request.finish_reason == "stop", request.text
    return request.message


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_admitted_schema_can_end_and_is_met(constraints, name):
    rng, tools = random.Random(0), [{"function": {"name": "f", "parameters": SCHEMAS[name], "strict": True}}]
    chat = Chat([{"role": "user", "content": "Hi"}], tools, "required", variables={"enable_thinking": False})
    prompt, format = chat.encode(constraints.tokenizer)
    for _ in range(1 if "many" in name else 4):
        for call in walk(constraints, rng, prompt, Sampling(reply=format, max_new_tokens=5000))["tool_calls"]:
            jsonschema.validate(arguments := json.loads(call["function"]["arguments"]), SCHEMAS[name])
            assert "union" not in name or Node.model_validate(arguments["a"])
