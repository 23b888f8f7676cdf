"""Thinking and tool calls, from a target that says what the test tells it to, behind GLM-5.2's own template."""

import json
import random
import shutil
from itertools import pairwise

import pytest
import torch

from spec import Engine
from spec.server.output_parser import CALLS, CONTENT, REASONING, Call, OutputParser, read_json, reader_for
from tests.files import tiny
from tests.serving import CHAT, in_process
from tests.support import altered, shared

PROPERTIES = {"city": {"type": "string"}, "zip": {"type": ["string", "null"]}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
FIRST = (
    "<tool_call>weather<arg_key>city</arg_key><arg_value>Zürich <3</arg_value><arg_key>zip</arg_key>"
    "<arg_value>8001</arg_value><arg_key>days</arg_key><arg_value>2</arg_value><arg_key>more</arg_key>"
    '<arg_value>{"a": [true]}</arg_value></tool_call>'
)
ARGUMENTS = {"city": "Zürich <3", "zip": "8001", "days": 2, "more": {"a": [True]}}
HELLO = [{"role": "user", "content": "Hi"}]


class Puppet(Engine):
    """Its target writes `script` after any prompt."""

    def _verify(self, plan):
        ((request, chunk),) = ((entry.request, entry.chunk) for entry in plan.entries)
        self.prompt = self.tokenizer.decode(request.prompt_ids)
        script, stop = self.tokenizer.encode(self.script) + [307] * 9, chunk.start + len(chunk.tokens) + 1
        positions = range(stop - chunk.logits - len(request.prompt_ids), stop - len(request.prompt_ids))
        return *super()._verify(plan)[:2], torch.tensor([script[at] for at in positions])


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet") / "glm"
    shutil.copytree(tiny(), source := folder.with_name("source"), copy_function=shutil.copyfile)
    source.chmod(0o755)
    altered(source, folder, {"max_position_embeddings": 2048})
    shutil.copy(shared("golden/glm-5.2/chat_template.jinja"), folder)
    with in_process(engine := Puppet.load(folder, "ngram")) as client:
        yield engine, client


def both_ways(client, **asked):
    """The message, as the official client gives it whole and as it joins it from a stream."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    api, state = client.openai(), ChatCompletionStreamState()
    whole = api.chat.completions.create(model="glm", **asked).choices[0]
    for chunk in api.chat.completions.create(model="glm", stream=True, **asked):
        state.handle_chunk(chunk)
    found = [
        (
            getattr(choice.message, REASONING, None),
            choice.message.content or None,
            [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for choice in (whole, state.current_completion_snapshot.choices[0])
    ]
    assert found[0] == found[1]
    return found[0], whole.message


def test_thinking_has_its_own_field(glm):
    engine, client = glm
    engine.script = "Hm, é < 日.</think>Hello <think>!"
    assert both_ways(client, messages=HELLO)[0] == ("Hm, é < 日.", "Hello <think>!", [], "stop")
    assert engine.prompt == "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>Hi<|assistant|><think>"
    assert both_ways(client, messages=HELLO, max_tokens=2, reasoning_effort="high")[0][1:] == (None, [], "length")
    assert "Effort: High" in engine.prompt
    engine.script = "Hello"
    for off in ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert both_ways(client, messages=HELLO, extra_body=off)[0] == (None, "Hello", [], "stop")
        assert engine.prompt.endswith("<|user|>Hi<|assistant|><think></think>")


def test_tool_calls_go_there_and_back(glm):
    engine, client = glm
    engine.script = said = f"Ask.</think>One moment.{FIRST}<tool_call>time</tool_call>"
    engine.script += "<|observation|>"
    found, message = both_ways(client, messages=HELLO, tools=TOOLS)
    assert found == ("Ask.", "One moment.", [("weather", ARGUMENTS), ("time", {})], "tool_calls")
    assert f"<tools>\n{json.dumps(TOOLS[0]['function'])}\n</tools>" in engine.prompt
    first, engine.script = engine.prompt, "</think>Sunny."
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
    assert len({result["tool_call_id"] for result in results}) == 2
    assert both_ways(client, messages=[*HELLO, message, *results], tools=TOOLS)[0][1] == "Sunny."
    answers = "<tool_response>ok</tool_response>" * 2
    assert engine.prompt == f"{first}{said}<|observation|>{answers}<|assistant|><think>"


def test_what_is_no_call_stays_text(glm):
    engine, client = glm
    for text, asked in ((FIRST[:50], {}), ("<tool_call>a b</tool_call>", {}), (FIRST, {"tool_choice": "none"})):
        engine.script = f"</think>{text}"
        assert both_ways(client, messages=HELLO, tools=TOOLS, **asked)[0] == (None, text, [], "stop")
    assert "<tools>" not in engine.prompt


@pytest.mark.parametrize(
    "asked, param",
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "parallel_tool_calls": False}, "parallel_tool_calls"),
        ({"tools": [{"type": "function", "function": {"name": "a", "strict": True}}]}, "tools.function.strict"),
    ],
)
def test_pitfall_14_constraints_are_refused_by_name(glm, asked, param):
    status, reply = glm[1](CHAT, {"messages": HELLO} | asked)
    assert (status, reply["error"]["param"]) == (400, param) and "never constrained" in reply["error"]["message"]


def test_an_effort_that_the_template_would_ignore(glm):
    assert glm[1](CHAT, {"messages": HELLO, "reasoning_effort": "low"})[1]["error"]["param"] == "reasoning_effort"


def test_where_the_text_is_cut_makes_no_difference():
    rng, reader = random.Random(0), reader_for("<arg_key>", TOOLS)
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", FIRST, "<", "</t", "a", " "]

    def fields(pieces, thinking):
        parser, found = OutputParser(True, thinking, reader), {REASONING: [], CONTENT: [], CALLS: []}
        for n, piece in enumerate(pieces, 1):
            for field, value in parser.feed(piece, n == len(pieces)):
                found[field] += [value] if field == CALLS else value
        return found

    for _ in range(500):
        text, thinking = "".join(rng.choices(words, k=6)), rng.random() < 0.5
        cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.choice([2, 40]))), None]
        assert fields([text[a:b] for a, b in pairwise(cuts)], thinking) == fields([text], thinking)


def test_qwen3s_form():
    text = '<think>a</think><tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    assert reader_for("<tool_call>", TOOLS) is read_json
    assert list(OutputParser(True, False, read_json).feed(text, True)) == [
        (REASONING, "a"),
        (CALLS, Call("f", '{"x": 1}')),
    ]
