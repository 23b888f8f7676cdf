"""One conversation in three APIs, through the official SDKs, which check each reply against their own types."""

import json
from itertools import pairwise
from typing import NamedTuple

import anthropic
import openai
import pytest
from pydantic import BaseModel

from spec import Engine
from tests.serving import CHAT, MESSAGES, RESPONSES, in_process, showing_all, small_puppet

SYSTEM, QUESTION, LATER = "Be brief.", "Weather?", "Mind the budget."
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "weather", "description": "Tells it."}
ARGUMENTS = [{"days": 2, "zip": 'Zürich "3"\n'}, {}]
CALLS = {
    "json": '<tool_call>\n{"name": "weather", "arguments": {"days": 2, "zip": "Zürich \\"3\\"\\n"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>',
    "glm": "<tool_call>weather<arg_key>days</arg_key><arg_value>2</arg_value><arg_key>zip</arg_key>"
    '<arg_value>Zürich "3"\n</arg_value></tool_call><tool_call>weather</tool_call>',
    "gemma": '<|tool_call>call:weather{days:2,zip:<|"|>Zürich "3"\n<|"|>}<tool_call|>'
    "<|tool_call>call:weather{}<tool_call|>",
}
THOUGHTS = {"json": "<think>\nHm.\n</think>\n\n", "glm": "Hm.</think>", "gemma": "<|channel>thought\nHm.\n<channel|>"}
STRICT = {"_strict_response_validation": True}
HI = [{"role": "user", "content": "Hi"}]


class Heard(NamedTuple):
    """A reply in no API's words."""

    thought: str
    text: str
    calls: list
    prompt_tokens: int
    new_tokens: int
    cached_tokens: int


class ChatAgent:
    def __init__(self, client):
        self.api = client.openai().chat.completions
        self.history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]

    def ask(self, stream, **extra):
        tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}]
        asked = dict(model="a", messages=self.history, tools=tools, reasoning_effort="high", extra_body=extra)
        if stream:
            with self.api.stream(**asked, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = self.api.create(**asked)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.to_dict())
        self.waiting = [call.id for call in message.tool_calls or ()]
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        counts = usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens
        return Heard(getattr(message, "reasoning_content", "").strip(), message.content or "", calls, *counts)

    def results(self):
        return [{"role": "tool", "tool_call_id": id, "content": f"ok {n}"} for n, id in enumerate(self.waiting)]


class ResponsesAgent:
    def __init__(self, client):
        self.api, self.history = client.openai(**STRICT).responses, [{"role": "user", "content": QUESTION}]

    def ask(self, stream, **extra):
        tools = [{"type": "function", **WEATHER, "parameters": SCHEMA, "strict": None}]
        asked = dict(model="b", instructions=SYSTEM, input=self.history, tools=tools, reasoning={"effort": "high"})
        asked |= dict(prompt_cache_key=f"turn {len(self.history)}", metadata={"turn": str(len(self.history))})
        if stream:
            with self.api.stream(**asked, extra_body=extra) as events:
                deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
                reply = events.get_final_response()
            texts = (item.arguments if item.type == "function_call" else item.content[0].text for item in reply.output)
            assert deltas == "".join(texts)
        else:
            reply = self.api.create(**asked, extra_body=extra)
        self.history += reply.output
        calls = [item for item in reply.output if item.type == "function_call"]
        self.waiting, usage = [call.call_id for call in calls], reply.usage
        thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        counts = usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens
        return Heard(thought.strip(), reply.output_text, [(c.name, json.loads(c.arguments)) for c in calls], *counts)

    def results(self):
        return [
            {"type": "function_call_output", "call_id": id, "output": f"ok {n}"} for n, id in enumerate(self.waiting)
        ]


class MessagesAgent:
    def __init__(self, client):
        self.api, self.history = client.anthropic(**STRICT).messages, [{"role": "user", "content": QUESTION}]

    def ask(self, stream, **extra):
        texts = f"x-anthropic-billing-header: cc_version=2.1; cch={len(self.history)};", SYSTEM
        system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]
        asked = dict(model="c", system=system, messages=self.history, tools=[WEATHER | {"input_schema": SCHEMA}])
        asked |= dict(thinking={"type": "adaptive"}, output_config={"effort": "high"})
        counted = self.api.count_tokens(**asked).input_tokens
        asked |= dict(max_tokens=9000, metadata={"user_id": str(len(self.history))}, extra_body=extra)
        if stream:
            with self.api.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = self.api.create(**asked)
        self.history.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.waiting, usage = [call.id for call in calls], reply.usage
        assert all(block.signature for block in reply.content if block.type == "thinking")
        assert (reply.stop_reason == "tool_use") == bool(calls)
        assert counted == usage.input_tokens + usage.cache_read_input_tokens
        thought, text = ("".join(getattr(block, name, "") for block in reply.content) for name in ("thinking", "text"))
        counts = counted, usage.output_tokens, usage.cache_read_input_tokens
        return Heard(thought.strip(), text, [(call.name, call.input) for call in calls], *counts)

    def results(self):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": f"ok {n}"} for n, id in enumerate(self.waiting)]
        return [{"role": "user", "content": blocks}]


AGENTS = ChatAgent, ResponsesAgent, MessagesAgent


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with in_process(engine := small_puppet(tmp_path_factory.mktemp("puppet"), 2048), name="m") as client:
        yield engine, client


@pytest.fixture
def engine(served):
    served[0].script, served[0].tokenizer.source = "Hello", showing_all("json")
    return served[0]


@pytest.fixture
def client(served, engine):
    return served[1]


def prompt_for(served, path, body):
    status, reply = served[1](path, body)
    assert status == 200, reply
    return served[0].prompt


@pytest.mark.parametrize("form, stream", [("json", True), ("glm", True), ("gemma", False)])
@pytest.mark.slow
def test_a_conversation_has_the_same_tokens_in_each_api_and_reads_only_what_is_new(engine, client, form, stream):
    engine.tokenizer.source, found = showing_all(form), []
    for kind in AGENTS:
        agent, turns, salt = kind(client), [], f"{kind} {form} {stream}"
        for answer, added in ((CALLS[form], []), (CALLS[form], [{"role": "system", "content": LATER}]), ("Sun.", [])):
            engine.script = THOUGHTS[form] + answer
            turns.append((agent.ask(stream, cache_salt=salt), engine.heard.tokens))
            agent.history += agent.results() + added
        found.append(turns)
    assert found[0] == found[1] == found[2]
    heard, calls = [reply for reply, _ in found[0]], [("weather", arguments) for arguments in ARGUMENTS]
    assert [reply[:3] for reply in heard] == [("Hm.", "", calls)] * 2 + [("Hm.", "Sun.", [])]
    assert heard[0].cached_tokens == 0
    for before, after in pairwise(heard):
        kept = before.prompt_tokens + before.new_tokens * (form != "json")  # whose template pads the thought again
        assert kept - 17 <= after.cached_tokens < after.prompt_tokens
    places = [engine.prompt.rindex(text) for text in (SYSTEM, QUESTION, "ok 0", "ok 1", LATER)]
    assert places == sorted(places) and "Tells it." in engine.prompt and "billing" not in engine.prompt


@pytest.mark.slow
def test_a_model_with_no_script_gives_each_api_the_same_sample(engine):
    plain = Engine(engine.target, engine.tokenizer, context=2048)
    with in_process(plain) as client:
        options = {"temperature": 1, "max_tokens": 30, "ignore_eos": True}
        heard = [kind(client).ask(False, **options, seed=seed)[:5] for seed in (1, 2) for kind in AGENTS]
    assert heard == [heard[0]] * 3 + [heard[3]] * 3 and heard[0] != heard[3]


def test_any_name_gets_the_served_model_and_is_logged(client, caplog):
    for path in (CHAT, MESSAGES, RESPONSES):
        asked = {"model": "theirs", "input" if path == RESPONSES else "messages": HI}
        assert client(path, asked)[1]["model"] == "m"
    assert caplog.text.count("model 'theirs'") == 1 and client("/v1/models/theirs")[0] == 404


class Place(BaseModel):
    name: str
    on_a_river: bool


def test_the_sdks_parse_structured_output(engine, client):
    engine.script, place = '<think>Hm</think>\n\n{"name": "Lima"} or so', Place(name="Lima", on_a_river=True)
    engine.script = engine.script.replace("} or so", ', "on_a_river": true} or so')
    assert client.openai().responses.parse(model="m", input="Hi", text_format=Place).output_parsed == place
    reply = client.anthropic().messages.parse(model="m", messages=HI, max_tokens=99, output_format=Place)
    assert reply.parsed_output == place


def test_a_call_can_be_required_named_or_forbidden(engine, client):
    engine.script = "<think>Hm</think>No."
    closed = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    tools = [{"type": "function", "name": name, "parameters": closed} for name in "fg"]
    named = {"type": "function", "name": "g"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named, {"type": "web_search"}]}):
        asked = {"input": "Hi", "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        (call,) = [item for item in client(RESPONSES, asked)[1]["output"] if item["type"] != "reasoning"]
        assert (call["name"], call["arguments"]) == ("g", '{"a": 1}')
    tools = [{"name": name, "input_schema": closed} for name in "fg"]
    for choice, some in (({"type": "tool", "name": "g"}, tools), ({"type": "any"}, tools[1:])):
        asked = {"messages": HI, "tools": some, "tool_choice": choice | {"disable_parallel_tool_use": True}}
        (call,) = [block for block in client(MESSAGES, asked)[1]["content"] if block["type"] != "thinking"]
        assert (call["name"], call["input"]) == ("g", {"a": 1})
    engine.script = CALLS["json"]
    reply = client(MESSAGES, {"messages": HI, "tools": tools, "tool_choice": {"type": "none"}})[1]
    assert reply["content"] == [{"type": "text", "text": engine.script}]


@pytest.mark.slow
def test_why_a_reply_ended(engine, client):
    engine.script, api = "<think>a b</think>One. Two. " + "z" * 60, client.anthropic().messages
    for asked, ending in [
        ({}, ("end_turn", None)),
        ({"stop_sequences": ["b", "Two", "wo."]}, ("stop_sequence", "Two")),
        ({"max_tokens": 20}, ("max_tokens", None)),
        ({"system": "a" * 2000}, ("model_context_window_exceeded", None)),
    ]:
        with api.stream(**{"model": "m", "messages": HI, "max_tokens": 128_000} | asked) as events:
            assert (events.get_final_message().stop_reason, events.get_final_message().stop_sequence) == ending
    assert events.get_final_message().usage.output_tokens_details.thinking_tokens == len("a b")
    *_, last = client.openai(**STRICT).responses.create(model="m", input="Hi", max_output_tokens=20, stream=True)
    reply = last.response
    assert (last.type, reply.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [item.status for item in reply.output] == ["completed", "incomplete"] and reply.output_text == "On"
    assert (reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (20, len("a b"))


def test_the_assistants_last_words_are_continued(served, engine):
    begun = {"role": "assistant", "content": "It is"}
    expected = prompt_for(served, CHAT, {"messages": [*HI, begun], "continue_final_message": True})
    assert prompt_for(served, MESSAGES, {"messages": [*HI, begun]}) == expected and expected.endswith("It is")
    assert prompt_for(served, RESPONSES, {"input": [*HI, begun | {"status": "incomplete"}]}) == expected
    assert prompt_for(served, RESPONSES, {"input": [*HI, begun]}).endswith("It is<|end|><|bot|>")
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    for path, body in [
        (RESPONSES, {"input": [*HI, thought]}),
        (MESSAGES, {"messages": [*HI, begun | {"content": ""}]}),
    ]:
        assert prompt_for(served, path, body).endswith("Hi<|bot|>")


@pytest.mark.parametrize("on", [False, True])
def test_thought_is_switched_where_it_can_be_and_is_never_refused(served, engine, on):
    thinking = {"type": "enabled", "budget_tokens": 31999} if on else {"type": "disabled"}
    asked = {RESPONSES: {"input": HI, "reasoning": {"effort": "high" if on else "none", "summary": "auto"}}}
    asked[MESSAGES] = {"messages": HI, "thinking": thinking, "output_config": {"effort": "high"}}
    always = "{{ messages[0].content }} {{ reasoning_effort }}<think>"
    for source, ending in [
        (showing_all("glm"), "<think>" if on else "<think></think>"),
        (showing_all("spaced"), "Hi<|bot|>"),
        (always, "Hi high<think>" if on else "Hi low<think>"),
    ]:
        engine.tokenizer.source = source
        assert all(prompt_for(served, path, body).endswith(ending) for path, body in asked.items())


def test_what_the_model_cannot_read_leaves_a_note_unless_it_is_the_question(served, client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    page = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A page."}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [page, image]}
    shown = {"role": "user", "content": [image]}
    prompt = prompt_for(served, MESSAGES, {"messages": [shown, call, {"role": "user", "content": [result, image]}]})
    assert prompt.count("'image' was left out") == 3 and "tool: Error: A page.\n[" in prompt and "AAAA" not in prompt
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [{"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": [picture]}]
    assert "'input_image' was left out" in prompt_for(served, RESPONSES, {"input": [*HI, *items]})
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content.*'image'.*only text"):
        client.anthropic().messages.create(model="m", max_tokens=1, messages=[shown])
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content.*'input_image'.*only text"):
        client.openai().responses.create(model="m", input=[shown | {"content": [picture]}])


def test_labels_hosted_tools_and_new_fields_never_reach_the_prompt(served):
    hello = {"role": "assistant", "content": "Hello"}
    expected, new = prompt_for(served, CHAT, {"messages": [*HI, hello, *HI]}), {"speed": "fast", "next_year": [1]}
    blocks = [{"type": "redacted_thinking", "data": "a"}, {"type": "server_tool_use", "id": "b", "input": {}}]
    blocks += [{"type": "web_search_tool_result", "content": {}}, {"type": "text", "text": "Hello", "citations": None}]
    asked = {"messages": [*HI, hello | {"content": blocks}, *HI], "context_management": {"edits": []}}
    asked |= {
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        "system": "x-anthropic-billing-header: a",
    }
    assert prompt_for(served, f"{MESSAGES}?beta=true", asked | new) == expected
    items = [{"type": "web_search_call", "action": {}}, {"type": "reasoning", "summary": [], "encrypted_content": "a"}]
    asked = {"input": [*HI, *items, hello | {"id": "msg_1", "phase": "final_answer"}, *HI], "store": True}
    asked |= {
        "tools": [{"type": "web_search"}, {"type": "tool_search", "parameters": {}}],
        "text": {"verbosity": "low"},
    }
    asked |= {"include": ["reasoning.encrypted_content"], "client_metadata": {"turn": "1"}, "truncation": "auto"}
    assert prompt_for(served, RESPONSES, asked | new) == expected
    assert served[1](f"{RESPONSES}/input_tokens", asked)[1]["input_tokens"] == len(served[0].heard.prompt_ids)


def test_a_number_that_no_float_holds_stays_text(engine, client):
    engine.script = '<tool_call>{"name": "f", "arguments": {"a": 1e999, "b": 0.5}}</tool_call>'
    reply = client(MESSAGES, {"messages": HI, "tools": [{"name": "f", "input_schema": {}}]})[1]
    assert reply["content"][0]["input"] == {"a": "1e999", "b": 0.5}


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_default_that_the_client_adds_to_a_call_does_not_end_the_cached_text(served, engine, client):
    schema = {"type": "object", "properties": {"old": {"type": "string"}, "all": {"type": "boolean", "default": False}}}
    asked = {"messages": HI, "tools": [{"name": "edit", "input_schema": schema}]}
    for written in ({"old": "a"}, {"all": False, "old": "a"}, {"all": True, "old": "a"}):
        engine.script = json_call("edit", **written)
        (call,) = client(MESSAGES, asked)[1]["content"]
        said = {"role": "assistant", "content": [call | {"input": {"all": False} | call["input"]}]}
        assert engine.script in prompt_for(served, MESSAGES, asked | {"messages": [*HI, said, *HI]})


def test_a_tool_that_a_search_finds_is_described_there_and_can_be_called(served, engine, client):
    engine.tokenizer.source, engine.script = showing_all("glm"), "</think><tool_call>search</tool_call>"
    search, found = {"name": "search", "input_schema": {}}, WEATHER | {"input_schema": SCHEMA, "defer_loading": True}
    (call,), first = client(MESSAGES, {"messages": HI, "tools": [search]})[1]["content"], engine.prompt
    result = {"type": "tool_result", "tool_use_id": call["id"]}
    result["content"] = [{"type": "tool_reference", "tool_name": "weather"}]
    turns = [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    engine.script = "</think><tool_call>weather<arg_key>zip</arg_key><arg_value>8001</arg_value></tool_call>"
    (call,) = client(MESSAGES, {"messages": turns, "tools": [found, search]})[1]["content"]
    assert (
        engine.prompt.startswith(first) and engine.prompt.count("Tells it.") == 1 and call["input"] == {"zip": "8001"}
    )


def test_namespaces_and_custom_tools_go_there_and_back(engine, client):
    tools = [{"type": "function", "name": name, "parameters": {}, "strict": False} for name in ("open", "find")]
    space = {"type": "namespace", "name": "files", "description": "On disk."}
    space["tools"] = [*tools, {"type": "custom", "name": "note"}]
    items = [{"type": "additional_tools", "role": "developer", "tools": [space]}, *HI]
    calls = json_call("files.open"), json_call("open"), json_call("files.note", input='a "b"\n')
    engine.script, api = "\n".join([*calls, json_call("find")]), client.openai(**STRICT).responses
    with api.stream(model="m", input=items, tools=tools[:1]) as events:
        output = events.get_final_response().output
    assert [(call.namespace, call.name) for call in output] == [
        ("files", "open"),
        (None, "open"),
        ("files", "note"),
        ("files", "find"),
    ]
    assert (output[2].type, output[2].input) == ("custom_tool_call", 'a "b"\n') and engine.prompt.count("On disk") == 1
    result = {"type": "custom_tool_call_output", "call_id": output[2].call_id, "output": "noted"}
    api.create(model="m", input=[*items, *output[:3], result], tools=tools[:1])
    assert "\n".join(calls) + "<|end|><|user|>tool: noted" in engine.prompt


LIST = 'start: "LIST" LF item~1..2 "END" LF?\nitem: "- " /[a-z"]{1,5}/ LF -> line\n%import common.LF'
WRITTEN = {
    "json": lambda text: json_call("note", input=text),
    "xml": "</think><tool_call>\n<function=note>\n"
    "<parameter=input>\n{}\n</parameter>\n</function>\n</tool_call>".format,
    "glm": "</think><tool_call>note<arg_key>input</arg_key><arg_value>{}</arg_value></tool_call>".format,
    "gemma": '<|tool_call>call:note{{input:<|"|>{}<|"|>}}<tool_call|>'.format,
}


@pytest.mark.parametrize("form", WRITTEN)
def test_a_custom_tools_grammar_is_shown_and_enforced(engine, client, form):
    def written(text, grammar=LIST):
        engine.script = WRITTEN[form](text)
        tool = {
            "type": "custom",
            "name": "note",
            "format": {"type": "grammar", "syntax": "lark", "definition": grammar},
        }
        return client(RESPONSES, {"input": "Hi", "tools": [tool]})[1]["output"][0]["input"]

    engine.tokenizer.source, right, wrong = showing_all(form), 'LIST\n- a"b\n- c\nEND\n', "LOST\n- a\nEND"
    assert (written(right), written(wrong)) == (right, "LIST\n- a\nEND")
    assert json.dumps(LIST)[1:-1] in engine.prompt and "pattern" not in engine.prompt
    assert written(wrong, 'start: "(" start? ")"') == wrong
