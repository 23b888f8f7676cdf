"""Each API's own errors and signs of life, and the limits and checks that hold on every route."""

import json
import random
import threading
import time
from itertools import islice

import anthropic
import openai
import pytest

from spec import Engine
from spec.server.protocol import MOST_BODY_BYTES
from tests.damage import mutated
from tests.serving import CHAT, MESSAGES, RESPONSES, Gated, events, eventually, in_process, small_puppet
from tests.support import Scripted, altered, fixed_engine, slow

HI = [{"role": "user", "content": "Hi"}]
ASKED = {
    RESPONSES: {"input": HI, "max_output_tokens": 30, "ignore_eos": True},
    MESSAGES: {"messages": HI, "max_tokens": 30, "ignore_eos": True},
}
COUNTS = {f"{RESPONSES}/input_tokens": ASKED[RESPONSES], f"{MESSAGES}/count_tokens": ASKED[MESSAGES]}
STREAM = {"stream": True}
ANTHROPICS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
ANTHROPICS |= {429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}


@pytest.fixture(scope="module")
def served(llama, tmp_path_factory):
    folder = altered(llama, tmp_path_factory.mktemp("longer") / "llama", {"max_position_embeddings": 1024})
    with in_process(engine := Engine.load(folder, None, share_prefixes=True), api_key="k,other") as client:
        client.key = "k"
        yield engine, client


@pytest.fixture
def client(served):
    yield served[1]
    eventually(lambda: not any(served[0].store.pages.owners))


def message_of(path, status, reply):
    """Checks that an error has its API's shape."""
    if path.startswith(MESSAGES):
        kind = ANTHROPICS.get(status, "invalid_request_error")
        assert reply == {"type": "error", "error": {"type": kind, "message": reply["error"]["message"]}}
    else:
        assert set(reply) == {"error"} and set(reply["error"]) == {"message", "type", "param", "code"}
    return reply["error"]["message"]


@pytest.mark.parametrize("path", ASKED | COUNTS)
def test_the_checks_hold_on_every_route(client, path):
    asked, keyless = (ASKED | COUNTS)[path], {"Authorization": ""}
    for body, headers, status, words in [
        (asked, keyless, 401, "key"),
        (asked, keyless | {"x-api-key": "wrong"}, 401, "key"),
        (asked, {"Origin": "https://page.example"}, 403, "server.origins"),
        (None, {}, 405, "GET"),
        (b"", {"Content-Length": str(MOST_BODY_BYTES + 1)}, 413, "16 MiB"),
        (asked, {"Content-Type": "text/plain"}, 415, "application/json"),
        (b'{"input": ', {}, 400, "not valid JSON"),
        (b'{"input": ' + b"[" * 99 + b"]" * 99 + b"}", {}, 400, "nested"),
    ]:
        found, reply = client(path, body, headers)
        assert found == status and words in message_of(path, status, reply)
    assert client(path, asked, keyless | {"x-api-key": "other"})[0] == 200
    assert "Not Found" in message_of(path, *client(f"{path}/more", asked))


def test_a_page_that_points_its_name_at_loopback_is_refused(llama):
    with in_process(Engine.load(llama, None)) as client:
        assert {client(path, body, {"Host": "page.example"})[0] for path, body in (ASKED | COUNTS).items()} == {400}


def test_the_sdks_raise_their_own_errors(client):
    with pytest.raises(anthropic.AuthenticationError):
        client.anthropic().with_options(api_key="wrong").messages.create(model="m", max_tokens=1, messages=HI)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.anthropic().models.retrieve("theirs")
    with pytest.raises(openai.AuthenticationError):
        client.openai().with_options(api_key="wrong").responses.create(model="m", input="Hi")
    with pytest.raises(openai.NotFoundError):
        client.openai().responses.retrieve("resp_1")


REFUSALS = [
    *((RESPONSES, {name: "a"}, f"`{name}` is not supported") for name in ("previous_response_id", "conversation")),
    (RESPONSES, {"background": True}, "`background` is not supported"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "`store` false"),
    (RESPONSES, {"input": None}, "`input` holds no message"),
    (RESPONSES, {"input": [{"role": "user"}]}, "`input[0]`: the type 'message' needs `content`"),
    (RESPONSES, {"input": [{"role": "king", "content": ""}]}, "input[0].role"),
    (RESPONSES, {"input": HI * 10_001}, "10000"),
    (RESPONSES, {"input": "\ud800"}, "Unicode"),
    (RESPONSES, {"max_output_tokens": "9"}, "`max_output_tokens`"),
    (RESPONSES, {"messages": HI}, "`messages` is not supported"),
    (RESPONSES, {"n": 2}, "`n`"),
    (RESPONSES, {"top_logprobs": 2}, "chat completion"),
    (RESPONSES, {"reasoning": {"effort": "zealous"}}, "Choose from"),
    (RESPONSES, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs `name`"),
    (RESPONSES, {"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
    (RESPONSES, {"tools": [{"type": "custom", "name": "f"}] * 2}, "Two tools"),
    (RESPONSES, {"tools": [{"type": "custom", "name": "f"}] * 1025}, "more than 1,024 tools"),
    (RESPONSES, {"tool_choice": {"type": "web_search"}}, "no hosted tool"),
    (RESPONSES, {"tool_choice": {"type": "function", "name": "f"}}, "not among the tools"),
    (MESSAGES, {"messages": []}, "`messages` holds no message"),
    (MESSAGES, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "needs `text`"),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"text": "a"}]}]}, "messages[0].content[0].type"),
    (MESSAGES, {"stop_sequences": ["a"] * 17}, "`stop_sequences`"),
    (MESSAGES, {"tools": [{"name": "f"}]}, "needs `input_schema`"),
    (MESSAGES, {"tool_choice": {"type": "any"}}, "needs a tool"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
    (MESSAGES, {"mirostat": 1}, "`mirostat` is not supported"),
    (MESSAGES, {"cache_salt": ""}, "cache_salt"),
]


@pytest.mark.parametrize("path, change, words", REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(client, path, change, words):
    status, reply = client(path, ASKED[path] | STREAM | change)
    assert status == 400 and words in message_of(path, status, reply)


@pytest.mark.parametrize("length, sizes", [(1100, ": 1102 tokens > 1023 maximum"), (100_000, "")])
def test_an_overflow_is_told_as_each_client_knows_it(client, length, sizes):
    long, api = [{"role": "user", "content": "a" * length}], client.anthropic().messages
    with pytest.raises(anthropic.BadRequestError) as raised:
        api.create(model="m", max_tokens=9, messages=long, stream=True)
    assert raised.value.body["error"]["message"].startswith(f"prompt is too long{sizes}. ")
    if sizes:
        assert api.count_tokens(model="m", messages=long).input_tokens == 1102
    for stream in (False, True):
        with pytest.raises(openai.APIError) as raised:
            list(client.openai().responses.create(model="m", input=long, stream=stream))
        assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    status, (first, *_, last) = client(RESPONSES, {"input": long} | STREAM)
    assert (status, first["type"], last["type"]) == (200, "response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_pages_are_shared_only_with_the_same_key_and_salt_in_whichever_api(client):
    def cached(path, key, salt):
        question, headers = [{"role": "user", "content": "s" * 40}], {"Authorization": "", "x-api-key": key}
        body = {"input" if path == RESPONSES else "messages": question, "max_tokens": 1, "cache_salt": salt}
        usage = client(path, body, {"Authorization": f"Bearer {key}"} if path == RESPONSES else headers)[1]["usage"]
        return usage["cache_read_input_tokens"] if path == MESSAGES else usage["input_tokens_details"]["cached_tokens"]

    clients = [(key, salt) for key in ("k", "other") for salt in (None, "a", "b", "k")]
    for turn, expected in enumerate((0, 2, 2)):
        for n, (key, salt) in enumerate(clients):
            assert cached((MESSAGES, RESPONSES)[(n // 2 + turn) % 2], key, salt) // 16 == expected


@pytest.mark.parametrize("requests", [40, slow(300)])
def test_damaged_requests(client, requests):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}}
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"+'}
    tools = [
        {"type": "function", "name": "f", "parameters": schema},
        {"type": "custom", "name": "g", "format": grammar},
    ]
    items = [
        {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": tools}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "a"},
    ]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "g", "namespace": "n"}]}
    said = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]
    page = {"type": "document", "source": {"type": "text", "data": "a"}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [page]}
    format = {"type": "json_schema", "schema": schema}
    forms = {
        RESPONSES: {"input": items, "tool_choice": choice, "text": {"format": format}, "reasoning": {"effort": "low"}},
        MESSAGES: {
            "system": [{"type": "text", "text": "a"}],
            "messages": [*HI, {"role": "assistant", "content": said}, {"role": "user", "content": [result]}],
            "tools": [{"name": "f", "input_schema": schema, "strict": True}],
            "tool_choice": {"type": "tool", "name": "f"},
            "thinking": {"type": "enabled"},
            "output_config": {"effort": "low", "format": format},
        },
    }
    rng, statuses = random.Random(requests), set()
    for _ in range(requests):
        path = rng.choice([*forms])
        body = mutated(forms[path], rng)
        status, reply = client(
            path, body := json.dumps(body | {"max_tokens": 2} if isinstance(body, dict) else 0).encode()
        )
        assert status == 200 or (status == 400 and message_of(path, status, reply)), body
        statuses.add((path, status))
    assert len(statuses) == 4


@pytest.fixture
def gated(llama):
    engine = Gated.load(llama, None, batch_size=1)
    engine.gate = threading.Semaphore(0)
    return engine


@pytest.mark.parametrize("path", ASKED)
def test_a_full_queue_and_abandoned_requests(gated, path):
    with in_process(gated, queue=1) as client:
        with client.sending(path, ASKED[path]), client.sending(path, ASKED[path] | STREAM):
            eventually(lambda: len(gated.waiting) == 2)
            gated.gate.release()
            eventually(lambda: any(gated.store.pages.owners))
            for full in (route for route in ASKED | COUNTS if route.startswith(path)):
                status, reply = client(full, ASKED[path])
                assert status == 429 and "queue" in message_of(path, status, reply)
        eventually(lambda: not (gated.running or gated.waiting or any(gated.store.pages.owners)))


@pytest.mark.parametrize("path", ASKED)
def test_a_server_that_stops_says_so(gated, path):
    with (server := in_process(gated)) as client, client.sending(path, ASKED[path]) as whole:
        with client.sending(path, ASKED[path] | STREAM) as call:
            eventually(lambda: len(gated.waiting) == 2)
            server.__exit__(None, None, None)
            (error,) = [event["error"] for event in events(call.getresponse()) if event["type"] == "error"]
        assert (response := whole.getresponse()).status == 503
        assert "stopped before" in message_of(path, 503, json.load(response)) and "stopped before" in error["message"]


def test_a_step_that_fails_in_mid_stream_raises_in_the_sdks(llama):
    engine = fixed_engine(llama, drafter := Scripted([0] * 99, 2))
    drafter.propose, endless = lambda *_: 1 / 0, {"model": "m", "extra_body": {"ignore_eos": True}}
    with in_process(engine) as client:
        with (
            client.openai().responses.stream(input="Hi", **endless) as stream,
            pytest.raises(openai.APIError, match="step"),
        ):
            stream.get_final_response()
        stream = client.anthropic().messages.create(messages=HI, max_tokens=9, stream=True, **endless)
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(stream)
        assert client(RESPONSES, ASKED[RESPONSES] | STREAM)[1][-1]["response"]["error"]["code"] == "server_error"
        assert not any(engine.store.pages.owners)


SIGNS = {RESPONSES: ("response.created", "response.in_progress"), MESSAGES: ("message_start", "ping")}


@pytest.mark.parametrize("path", SIGNS)
def test_a_stream_opens_and_stays_alive_before_any_prefill(gated, path, monkeypatch):
    monkeypatch.setattr("spec.server.answer.QUIET_SECONDS", 0.02)
    with in_process(gated) as client, client.sending(path, ASKED[path] | STREAM) as call:
        opening, sign = SIGNS[path]
        assert [event["type"] for event in islice(events(call.getresponse()), 4)] == [opening, *[sign] * 3]


@pytest.mark.slow
def test_a_stream_stays_alive_while_a_long_call_is_written(tmp_path, monkeypatch):
    def step(only=None):
        time.sleep(0.002)
        return type(engine).step(engine, only)

    monkeypatch.setattr("spec.server.answer.QUIET_SECONDS", 0.03)
    engine, function = small_puppet(tmp_path, 512), {"name": "f", "input_schema": {}}
    engine.step, engine.script = step, 'So.<tool_call>{"name": "f", "arguments": {"a": "%s"}}</tool_call>' % ("a" * 20)
    with in_process(engine) as client:
        for path, asked, sign in [
            (RESPONSES, {"input": HI, "tools": [{"type": "function", **function}]}, "event: response.in_progress"),
            (MESSAGES, {"messages": HI, "tools": [function]}, "event: ping"),
            (CHAT, {"messages": HI, "tools": [{"type": "function", "function": {"name": "f"}}]}, ": waiting"),
        ]:
            with client.sending(path, asked | STREAM) as call:
                stream = call.getresponse().read().decode()
            assert stream[stream.index('"."') : stream.index("aaaa")].count(sign) >= 2
