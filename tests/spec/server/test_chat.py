"""Thinking and tool calls, from a target that says what the test tells it to, behind GLM-5.2's own template."""

import json
import shutil

import pytest

from spec.reply.parser import REASONING
from tests.files import tiny
from tests.serving import CHAT, Puppet, in_process
from tests.spec.reply.templates import TEMPLATES
from tests.support import altered, shared

pytestmark = pytest.mark.slow

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": ["string", "null"]}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
FIRST = (
    "<tool_call>weather<arg_key>city</arg_key><arg_value>Zürich <3</arg_value><arg_key>zip</arg_key>"
    "<arg_value>8001</arg_value><arg_key>days</arg_key><arg_value>2</arg_value><arg_key>more</arg_key>"
    '<arg_value>{"a": [true]}</arg_value></tool_call>'
)
ARGUMENTS = {"city": "Zürich <3", "zip": "8001", "days": 2, "more": {"a": [True]}}
HELLO = [{"role": "user", "content": "Hi"}]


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


def test_pitfall_14_constraints_hold_after_the_thought(glm):
    engine, client = glm
    engine.script, schema = "Hm.</think>No.", {"properties": {"zip": {"const": "1.10"}}, "required": ["zip"]}
    schema |= {"type": "object", "additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert both_ways(client, messages=HELLO, response_format=format)[0] == ("Hm.", '{"zip": "1.10"}', [], "stop")
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    called = "Hm.", None, [("f", {"zip": "1.10"})], "tool_calls"
    for choice in ("required", {"type": "function", "function": {"name": "f"}}):
        assert both_ways(client, messages=HELLO, tools=tools, tool_choice=choice)[0] == called
    engine.script, tools[0]["function"]["strict"] = "Hm.</think><tool_call>no", True
    assert both_ways(client, messages=HELLO, tools=tools)[0] == called


SAID = {
    "gemma": (
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>Zürich <3<|"|>,days:2,more:{a:[true]},zip:<|"|>8001<|"|>}<tool_call|>',
    ),
    "xml": (
        "Hm.</think>\n\n",
        "<tool_call>\n<function=weather>\n<parameter=city>\nZürich <3\n</parameter>\n"
        "<parameter=zip>\n8001\n</parameter>\n"
        '<parameter=days>\n2\n</parameter>\n<parameter=more>\n{"a": [true]}\n</parameter>\n</function>\n</tool_call>',
    ),
}


@pytest.mark.parametrize("form", SAID)
def test_gemmas_and_qwens_thoughts_and_calls(glm, form, monkeypatch):
    (engine, client), (thought, call) = glm, SAID[form]
    monkeypatch.setattr(engine.tokenizer, "source", TEMPLATES[form])
    engine.script, asked = f"{thought}So.{call}", {"messages": HELLO, "reasoning_effort": "high"}
    found, message = both_ways(client, **asked, tools=TOOLS)
    assert found == ("Hm.", "So.", [("weather", ARGUMENTS)], "tool_calls")
    first, engine.script = engine.prompt, f"{thought}Sunny."
    turns = [*HELLO, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}]
    assert both_ways(client, **asked | {"messages": turns}, tools=TOOLS)[0] == ("Hm.", "Sunny.", [], "stop")
    assert engine.prompt.startswith(first) and f"So.{call}" in engine.prompt

    schema = {"type": "object", "properties": {"zip": {"const": "1.10"}}, "required": ["zip"]}
    schema |= {"additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert both_ways(client, **asked, response_format=format)[0] == ("Hm.", '{"zip": "1.10"}', [], "stop")
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    found, _ = both_ways(client, **asked, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert found == ("Hm.", None, [("f", {"zip": "1.10"})], "tool_calls")


def prompt_for(glm, **asked):
    engine, client = glm
    engine.script = "</think>a"
    status, reply = client(CHAT, {"messages": HELLO} | asked)
    assert status == 200, reply
    return engine.prompt


@pytest.mark.parametrize("effort, nearest", [("minimal", "High"), ("medium", "High"), ("xhigh", "Max")])
def test_an_effort_goes_to_the_templates_nearest(glm, effort, nearest):
    named = {"reasoning_effort": effort}
    for asked in (named, {"chat_template_kwargs": named}, {"reasoning": {"effort": effort}}, {"think": effort}):
        assert f"Reasoning Effort: {nearest}<" in prompt_for(glm, **asked)


@pytest.mark.parametrize("on", [False, True])
def test_every_apis_switch_for_thinking_reaches_the_template(glm, on):
    ways = [{name: on} for name in ("thinking", "enable_thinking", "think")]
    ways += [{"chat_template_kwargs": way} for way in ways[:2]]
    ways += [{"reasoning": {"enabled": on}}, {"reasoning": {"effort": "high" if on else "none"}}]
    for asked in ways:
        assert prompt_for(glm, **asked).endswith("<think>" if on else "<think></think>"), asked
    assert glm[1](CHAT, {"messages": HELLO, "think": on, "enable_thinking": not on})[1]["error"]["param"] == "thinking"


@pytest.mark.parametrize("arguments", ['{"city": "Li', "null", "[1]", "", None, {"city": "Lima"}, 7, "[" * 999])
def test_an_earlier_call_is_taken_as_it_comes(glm, arguments):
    call = {"id": None, "index": 0, "type": None, "function": {"name": "weather", "arguments": arguments}}
    turns = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": None}]
    prompt = prompt_for(glm, messages=turns, tools=TOOLS, max_tokens=1)
    assert "<tool_call>weather" in prompt and ("Lima" in prompt) == isinstance(arguments, dict)


def test_labels_on_tools_and_messages_never_reach_the_prompt(glm):
    tools = [TOOLS[0] | {"cache_control": {}, "function": TOOLS[0]["function"] | {"type": "function", "owner": "me"}}]
    turns = [HELLO[0] | {"type": "message", "context": "a"}]
    assert prompt_for(glm, messages=turns, tools=tools) == prompt_for(glm, tools=TOOLS)


def test_stops_apply_to_the_answer(glm):
    engine, client = glm
    engine.script = "Task: a</think>\n\nb Task: c"
    assert both_ways(client, messages=HELLO, stop=["Task:"])[0] == ("Task: a", "b ", [], "stop")


def test_one_call_if_not_parallel(glm):
    engine, client = glm
    engine.script = f"</think>{FIRST}{FIRST}"
    found, _ = both_ways(client, messages=HELLO, tools=TOOLS, parallel_tool_calls=False)
    assert found == (None, None, [("weather", ARGUMENTS)], "tool_calls")


def test_earlier_thoughts_are_kept_if_asked(glm):
    engine, client = glm
    engine.script, turns = "</think>a", [*HELLO, {"role": "assistant", "content": "b", "reasoning": "Hm"}, *HELLO]
    for clears in (True, False):
        assert client(CHAT, {"messages": turns, "thinking": {"type": "enabled", "clear_thinking": clears}})[0] == 200
        assert ("<think>Hm</think>b" in engine.prompt) != clears


@pytest.mark.parametrize(
    "begun, written, found",
    [
        ("It is ", "<think></think>It is ", (None, "Hm</think>Lima", [], "stop")),
        ("<think>So", "<think></think><think>So", ("Hm", "Lima", [], "stop")),
    ],
)
def test_a_message_is_continued(glm, begun, written, found):
    engine, client = glm
    engine.script, turns = "Hm</think>Lima", [*HELLO, {"role": "assistant", "content": begun}]
    assert both_ways(client, messages=turns, extra_body={"continue_final_message": True})[0] == found
    assert engine.prompt.endswith(f"<|user|>Hi<|assistant|>{written}")
