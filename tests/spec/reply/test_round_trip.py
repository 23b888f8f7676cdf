"""What a template writes for a call passes the grammar token for token, can end, and parses back."""

import functools
import json
import random
from itertools import pairwise

import pytest
import tokenizers
from tokenizers import Regex, pre_tokenizers

from spec import Sampling
from spec.engine.constraints import Constraints
from spec.engine.request import Request
from spec.prompts.chat import Chat
from spec.reply.calls import BracedCalls
from spec.reply.guide import Guide, allowed
from spec.reply.parser import ReplyParser
from target.checkpoint.vocabulary import ONE_DIGIT
from target.text.tokenizer import Tokenizer
from tests.spec.reply.templates import TEMPLATES

DSML = "\uff5cDSML\uff5c"
ENDS = ["<|end|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<turn|>", "<|tool_response>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
TAGS += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
TEXTS = ["", "Lima", "12", "true", "None", " a\n\nb ", '"q"\\', "é日🙂", "<b>1</b>", "<tool_call>", "</think>", "[1"]
VALUES = [
    ({"type": "string"}, TEXTS),
    ({"type": "string", "format": "unknown", "maxLength": 20}, TEXTS),
    ({"type": "string", "format": "date"}, ["2024-02-29"]),
    ({"type": "integer"}, [0, -12, 10**12]),
    ({"type": "number"}, [1, -0.5, 1e-07]),
    ({"type": "boolean"}, [True, False]),
    ({"type": ["boolean", "null"]}, [True, None]),
    ({"type": ["string", "null"]}, ["nullable", "12", None]),
    ({"type": ["string", "integer"]}, ["12 Main St", "-", 12]),
    ({"enum": ["a", "ab", 1, 12, False]}, ["a", "ab", 1, 12, False]),
    ({"type": "array", "items": {"type": ["string", "null"]}}, [[], [None, "é", "</arg_value>\n</parameter>"]]),
    ({"type": "object"}, [{}, {"a": {"b": [True, 1.5]}, "": "</tool_call>"}]),
    ({"type": "array", "prefixItems": [{"const": [1, {"a": "b"}]}, {"type": "object"}]}, [[[1, {"a": "b"}], {}, 2]]),
    ({}, ["Lima", 3, True, None, {"a": [1]}]),
]
KEYS = ["n", "name", "na me", "größe"]
QUESTION = [{"role": "user", "content": "Hi"}]


def random_calls(rng, keys=KEYS):
    """Returns tools, and calls to them whose arguments are valid and in the schemas' order."""
    tools, calls = [], []
    for name in ("f", "f.g", "get_weather"):
        parts = {key: rng.choice(VALUES) for key in rng.sample(keys, rng.randint(0, 3))}
        required, more = [key for key in parts if rng.random() < 0.4], rng.random() < 0.2
        schema = {"type": "object", "properties": {key: part for key, (part, _) in parts.items()}, "required": required}
        schema["additionalProperties"] = {"type": "integer"} if more else False
        tools.append({"type": "function", "function": {"name": name, "parameters": schema, "strict": True}})
        given = {key: rng.choice(some) for key, (_, some) in parts.items() if key in required or rng.random() < 0.6}
        calls.append((name, given | ({"na": 1} if more else {})))
    return tools, rng.choices(calls, k=rng.randint(1, 3))


def written(tokenizer, tools, calls, thinking, content=""):
    """Returns the text that the template adds to the prompt for these calls."""
    if content and tokenizer.traits().defers_content:  # though the model writes it first
        return written(tokenizer, tools, calls, thinking).replace("<|tool_call>", f"{content}<|tool_call>", 1)
    variables = {"tools": tools, "enable_thinking": thinking}
    said = {"role": "assistant", "content": content, **({"reasoning_content": "Hm."} if thinking else {})}
    said["tool_calls"] = [{"id": "a", "function": {"name": name, "arguments": given}} for name, given in calls]
    tokenizer.parse_special = True
    prompt = tokenizer.render(QUESTION, variables=variables)
    whole = tokenizer.render([*QUESTION, said], variables=variables | {"add_generation_prompt": False})
    prompt = prompt.removesuffix("<|channel>thought\n<channel|>")  # Gemma's earlier turns have no empty thought
    assert whole.startswith(prompt)
    return whole[len(prompt) :]


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def vocabulary(request, tmp_path_factory):
    """It is trained on calls, so its tokens straddle the tags as real ones do."""
    folder, rng = tmp_path_factory.mktemp("vocabulary"), random.Random(0)
    writer, texts = Tokenizer(folder), []
    for writer.source in TEMPLATES.values():
        texts += [written(writer, *random_calls(rng), n % 2 == 0) for n in range(6)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(ONE_DIGIT), "isolated"), to_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    options = {"vocab_size": 500, "initial_alphabet": to_bytes.alphabet(), "show_progress": False}
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**options))
    backend.add_special_tokens([*ENDS, "<|user|>", "<|bot|>", DSML, *TAGS * ("tokens" in request.param)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": [*map(backend.token_to_id, ENDS)]}))
    return folder


def check_round_trip(tokenizer, constraints, rng, keys):
    tools, calls = random_calls(rng, keys)
    thinking, choice = rng.random() < 0.5, rng.choice(["required", "auto"])
    parallel, content = len(calls) > 1 or rng.random() < 0.5, "One moment." * (choice == "auto" and rng.random() < 0.5)
    text = written(tokenizer, tools, calls, thinking, content)
    variables = {"enable_thinking": thinking} if "enable_thinking" in tokenizer.source else {}
    prompt, format = Chat(QUESTION, tools, choice, parallel, variables=variables).encode(tokenizer)
    sampling = Sampling(reply=format, max_new_tokens=9999)
    guide, request = Guide(constraints.grammar(prompt, sampling)), Request(prompt, sampling, tokenizer, 99999)
    for token in tokenizer.encode(text + ENDS[0]):  # GLM's turns have no end of their own
        (mask,) = guide.rows(request.tokens, len(prompt), [], 0, False).masks
        assert allowed(mask, token), f"{tokenizer.decode([token])!r} after {tokenizer.decode(request.token_ids)!r}"
        request.commit([token])
        if request.finish_reason:
            break
    assert request.finish_reason == "stop" and (request.message["content"] or "") == content, text
    found = [call["function"] for call in request.message["tool_calls"]]
    dumps = functools.partial(json.dumps, sort_keys=isinstance(format.form, BracedCalls))
    assert dumps([(call["name"], json.loads(call["arguments"])) for call in found]) == dumps(calls), text
    assert request.message.get("reasoning_content", "").strip() == "Hm." * ("Hm." in text)
    cuts, parser = [0, *sorted(rng.choices(range(len(request.text)), k=9)), None], ReplyParser(format)
    for start, stop in pairwise(cuts):
        parser.feed(request.text[start:stop])
    parser.close(complete=True)
    assert parser.message() == request.message


def test_a_strict_call_without_its_opening_tag_is_constrained_too(vocabulary):
    tokenizer = Tokenizer(vocabulary)
    tokenizer.source = TEMPLATES["trailing"]
    tools = [{"function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}, "strict": True}}]
    prompt, format = Chat(QUESTION, tools).encode(tokenizer)
    grammar = Constraints(tokenizer, tokenizer.backend.get_vocab_size()).grammar(prompt, Sampling(reply=format))
    (mask,) = Guide(grammar).rows(tokenizer.encode("So.\n<function=f>\n<parameter=n>\n"), 0, [], 0, False).masks
    assert [allowed(mask, *tokenizer.encode(text)) for text in "1a"] == [True, False]


@pytest.mark.parametrize("template", TEMPLATES)
def test_what_a_template_writes_passes_the_grammar_and_parses_back(vocabulary, template):
    tokenizer, rng = Tokenizer(vocabulary), random.Random(template)
    tokenizer.source = TEMPLATES[template]
    constraints = Constraints(tokenizer, tokenizer.backend.get_vocab_size())
    for _ in range(12):  # llguidance never escapes a property's name
        check_round_trip(tokenizer, constraints, rng, KEYS[:-1] if template == "ascii" else KEYS)
