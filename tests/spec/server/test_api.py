"""The API's options, refusals and limits, on a server in this process."""

import json
import random
import re
import threading

import pytest
import torch

from spec import Engine, Sampling
from spec.server.protocol import MOST_BODY_BYTES
from tests.damage import mutated
from tests.serving import CHAT, COMPLETIONS, Gated, events, eventually, in_process
from tests.support import Scripted, fixed_engine, slow

HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def alone(llama):
    return Engine.load(llama, None, dtype="float32")


@pytest.fixture(scope="module")
def client(llama, alone):
    drafter = Scripted(alone.generate("Hi", max_new_tokens=99, ignore_eos=True).tokens, 5, right=3)
    with in_process(
        fixed_engine(llama, drafter, dtype="float32", share_prefixes=True), name="m", api_key="sécret"
    ) as client:
        client.key = "sécret".encode().decode("latin-1")
        yield client


def test_usage_counts_drafts(client):
    usage = client(CHAT, HELLO | {"max_tokens": 41})[1]["usage"]
    assert [usage[f"{name}_tokens"] for name in ("prompt", "completion", "drafted", "accepted")] == [4, 41, 50, 30]


def test_logprobs_are_transformers(client, llama, alone):
    from transformers import AutoModelForCausalLM

    asked = HELLO | {"logprobs": True, "top_logprobs": 3, "temperature": 2, "frequency_penalty": 2, "seed": 1}
    (choice,) = client(CHAT, asked)[1]["choices"]
    ids, entries = choice["token_ids"], choice["logprobs"]["content"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(llama)(torch.tensor([alone.tokenizer.chat("Hi") + ids])).logits
    expected = logits[0, 3:-1].log_softmax(-1)
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected[range(30), ids].tolist(), abs=1e-3)
    tops = torch.tensor([[top["logprob"] for top in entry["top_logprobs"]] for entry in entries])
    torch.testing.assert_close(tops, expected.topk(3).values, atol=1e-3, rtol=0)
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == choice["message"]["content"]
    chunks = [chunk["choices"][0]["logprobs"] for chunk in client(CHAT, asked | {"stream": True})[1]]
    assert [entry for chunk in chunks if chunk for entry in chunk["content"]] == entries


def test_pitfall_2_logprobs_end_where_the_text_does(client, alone):
    text = alone.generate("Hi", max_new_tokens=30, ignore_eos=True).text
    at = next(n for n in range(5, 25) if text[n : n + 2].isascii() and text.find(text[n : n + 2]) == n)
    asked = {"prompt": alone.tokenizer.chat("Hi"), "max_tokens": 30, "ignore_eos": True, "logprobs": 1}
    (whole,) = client(COMPLETIONS, asked | {"stop": text[at : at + 2]})[1]["choices"]
    pieces = [c["choices"][0] for c in client(COMPLETIONS, asked | {"stop": [text[at : at + 2]], "stream": True})[1]]
    assert whole["text"] == "".join(piece["text"] for piece in pieces) == text[:at] and whole["finish_reason"] == "stop"
    assert whole["logprobs"]["tokens"] == [token for piece in pieces for token in piece["logprobs"]["tokens"]]
    assert (
        max(whole["logprobs"]["text_offset"]) < at and len(whole["logprobs"]["tokens"]) == len(whole["token_ids"]) - 2
    )


def test_several_prompts_and_choices(client, alone):
    reply = client(COMPLETIONS, {"prompt": ["a", [5, 6]], "n": 2, "temperature": 1, "seed": 3, "ignore_eos": True})[1]
    prompts = [alone.tokenizer.encode("a")] * 2 + [[5, 6]] * 2
    for n, (choice, prompt) in enumerate(zip(reply["choices"], prompts, strict=True)):
        seed = Sampling(seed=3).derived(n).seed
        expected = alone.generate(prompt, max_new_tokens=16, temperature=1, seed=seed, ignore_eos=True)
        assert (choice["index"], choice["text"]) == (n, expected.text)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 64)


def test_a_fresh_seed_is_told(client):
    first, second = (client(CHAT, HELLO | {"temperature": 1})[1] for _ in range(2))
    assert first["choices"] != second["choices"]
    assert client(CHAT, HELLO | {"temperature": 1, "seed": first["seed"]})[1]["choices"] == first["choices"]


def test_a_budget_is_cut_to_the_context(client):
    reply = client(CHAT, HELLO | {"max_tokens": 32000})[1]
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (256, "length")


def test_usage_in_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        c["usage"]["completion_tokens"] for c in client(CHAT, HELLO | {"stream": True, "stream_options": options})[1]
    ]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, 30) and len(set(counts)) > 5


@pytest.mark.parametrize("new", [0, 1])
def test_a_prompts_logprobs_are_transformers(client, llama, new):
    from transformers import AutoModelForCausalLM

    rng, model = random.Random(0), AutoModelForCausalLM.from_pretrained(llama)
    prompts = [rng.choices(range(33, 90), k=length) for length in (150, 1, 70, 255)]
    asked = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": new, "logit_bias": {"256": 100}}
    for _ in range(2):  # the second time, the prompts are in the cache
        for ids, choice in zip(prompts, client(COMPLETIONS, asked)[1]["choices"], strict=True):
            with torch.no_grad():
                expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            following, found = ids[1:] + [256] * new, choice["logprobs"]
            assert found["token_logprobs"][0] is None and found["text_offset"] == list(range(len(ids) + new))
            values = expected[range(len(following)), following].tolist()
            assert found["token_logprobs"][1:] == pytest.approx(values, abs=1e-3)
            tops = [max(top.values()) for top in found["top_logprobs"][1:]]
            assert tops == pytest.approx(expected.amax(-1)[: len(tops)].tolist(), abs=1e-3)
            assert choice["text"] == "".join(found["tokens"][: len(ids)])


def test_a_line_is_logged_with_no_text(client, caplog):
    caplog.set_level("INFO", "spec.server")
    client(CHAT, HELLO | {"messages": [{"role": "user", "content": "private"}]})
    client(CHAT, HELLO | {"tool_choice": "private"})
    eventually(lambda: " 400 " in caplog.text)
    assert re.search(rf"POST {CHAT} 200 .* prompt=9 new=30 accepted=\d+/\d+ length", caplog.text)
    assert "private" not in caplog.text


def nested(depth):
    return b'{"messages": ' + b"[" * depth + b"]" * depth + b"}"


REFUSALS = [
    (b"", 400, "not valid JSON"),
    (b"\xff{}", 400, "not valid JSON"),
    (b'{"temperature": NaN}', 400, "NaN"),
    (b"[]", 400, "JSON object"),
    (nested(70), 400, "nested more than 64"),
    (nested(1_000_000), 400, "nested more than 64"),
    ({"prediction": "a"}, 400, "`prediction`"),
    ({"prediction": {"type": "content"}}, 400, "prediction.content"),
    ({"prediction": {"type": "content", "content": [{"type": "image_url"}]}}, 400, "prediction.content[0].type"),
    ({"prediction": {"type": "content", "content": "a" * 1_000_001}}, 400, "1,000,000 characters"),
    ({"prediction": {"type": "content", "content": "\ud800"}}, 400, "Unicode"),
    ({"messages": []}, 400, "`messages`"),
    ({"messages": [{"role": "king", "content": ""}]}, 400, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages[0].content[0].type"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
    ({"messages": [{"role": "user", "content": "a" * 300}]}, 400, "context of 256"),
    ({"messages": [{"role": "user", "content": "a" * 3_000_000}]}, 400, "3,000,015 characters"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"max_completion_tokens": 5}, 400, "differ"),
    ({"temperature": "1"}, 400, "temperature"),
    ({"top_p": 0}, 400, "top_p"),
    ({"stop": ["a"] * 17}, 400, "stop"),
    ({"stop_token_ids": [264]}, 400, "264"),
    ({"top_logprobs": 2}, 400, "needs `logprobs`"),
    ({"logit_bias": {"264": 5}}, 400, "logit_bias holds 264"),
    ({"logit_bias": {"a": 5}}, 400, "logit_bias='a'"),
    ({"response_format": {"type": "json_schema"}}, 400, "takes a `json_schema`"),
    ({"response_format": {"type": "json_object"}}, 400, "ignore_eos"),
    ({"json_schema": {"type": "array", "uniqueItems": True}, "ignore_eos": False}, 400, "uniqueItems"),
    ({"json_schema": {}, "regex": "a"}, 400, "only one"),
    ({"continue_final_message": True}, 400, "the assistant's text"),
    ({"mirostat": 1}, 400, "`mirostat` is not supported"),
    ({"chat_template_kwargs": {"messages": []}}, 400, "chat_template_kwargs.messages"),
    ({"chat_template_kwargs": {"mood": 1}}, 400, "mood"),
    ({"cache_salt": ""}, 400, "cache_salt"),
    ({"tool_choice": "required"}, 400, "needs tools"),
]


@pytest.mark.parametrize("change, status, message", REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(client, change, status, message):
    found, reply = client(CHAT, change if isinstance(change, bytes) else HELLO | {"stream": True} | change)
    assert found == status and message in reply["error"]["message"]
    assert set(reply["error"]) == {"message", "type", "param", "code"}


def test_refusals_before_the_body(client):
    for path, body, headers, status in [
        ("/v1/embeddings", {}, {}, 404),
        (CHAT, None, {}, 405),
        (CHAT, HELLO, {"Authorization": "Bearer secret"}, 401),
        ("/metrics", None, {"Authorization": ""}, 401),
        (CHAT, b"", {"Content-Length": str(MOST_BODY_BYTES + 1)}, 413),
        (CHAT, b"%x\r\n%s\r\n" % (1 << 20, b" " * (1 << 20)) * 17, {"Transfer-Encoding": "chunked"}, 413),
    ]:
        found, reply = client(path, body, headers)
        assert found == status and reply["error"]["message"]
    assert client("/health", None, {"Authorization": ""}) == (200, {"status": "ready"})


@pytest.mark.parametrize("requests", [250, slow(5000)])
def test_damaged_requests(client, requests):
    rng, statuses, expected = random.Random(0), set(), client(CHAT, HELLO)[1]["choices"]
    options = {"max_tokens": 3, "temperature": 1, "top_p": 0.5, "top_k": 3, "seed": 1, "stop": ["a"], "n": 1}
    options |= {"stop_token_ids": [1], "repetition_penalty": 1.1, "stream_options": {"include_usage": True}}
    schema = {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/a"}},
        "required": ["a"],
        "$defs": {"a": {"enum": [1]}},
    }
    function = {"name": "f", "parameters": schema, "strict": True}
    bound = {"messages": HELLO["messages"], "max_tokens": 3, "logit_bias": {"1": 2}, "min_p": 0.1}
    forms = [
        (CHAT, bound | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}),
        (
            CHAT,
            bound | {"tools": [{"type": "function", "function": function}], "tool_choice": {"function": {"name": "f"}}},
        ),
        (
            CHAT,
            HELLO | options | {"logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"enable_thinking": False}},
        ),
        (COMPLETIONS, options | {"prompt": ["a", [1, 2]], "logprobs": 1, "echo": True}),
    ]
    for _ in range(requests):
        path, body = rng.choice(forms)
        status, reply = client(path, body := json.dumps(mutated(body, rng)).encode())
        assert status in (200, 400) and ("choices" if status == 200 else "error") in reply, body
        statuses.add(status)
    assert statuses == {200, 400} and client(CHAT, HELLO)[1]["choices"] == expected


def test_a_prediction_reaches_the_drafter(llama):
    class Listening(Scripted):
        def propose(self, texts, k):
            heard.update(text.sampling.prediction for text in texts)
            return super().propose(texts, k)

    heard, parts = set(), [{"type": "text", "text": text} for text in ("a\n", "b")]
    with in_process(fixed_engine(llama, Listening([0] * 99, 2))) as client:
        for prediction in (None, *({"type": "content", "content": content} for content in ("é", parts))):
            assert client(CHAT, HELLO | {"prediction": prediction})[0] == 200
    assert heard == {None, "é", "a\nb"}


def test_a_full_queue_and_dropped_connections(llama):
    engine = Gated.load(llama, None, batch_size=1)
    engine.gate = threading.Semaphore(0)
    with in_process(engine, queue=1) as client:
        with client.sending(CHAT, HELLO), client.sending(CHAT, HELLO | {"stream": True}):
            eventually(lambda: len(engine.waiting) == 2)
            engine.gate.release()
            eventually(lambda: client.metrics()["spec_pages_used"] == 1)
            status, reply = client(CHAT, HELLO)
            assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
        eventually(
            lambda: not (engine.running or engine.waiting or any(engine.store.pages.owners))
        )  # with no further step
        engine.gate.release(1000)
        assert client(CHAT, HELLO)[0] == 200


def test_a_failed_step_ends_only_its_requests(llama):
    engine = fixed_engine(llama, drafter := Scripted([0] * 99, 2))
    with in_process(engine) as client:
        drafter.propose = lambda *_: 1 / 0
        assert client(CHAT, HELLO)[0] == 500 and "error" in client(CHAT, HELLO | {"stream": True})[1][-1]
        drafter.propose = lambda *_: {}["another client's text"]
        assert "another client" not in client(CHAT, HELLO)[1]["error"]["message"]
        del drafter.propose
        assert client(CHAT, HELLO)[0] == 200 and not any(engine.store.pages.owners)


def test_a_drain_that_runs_out_of_time_says_so(llama):
    engine = Gated.load(llama, None)
    engine.gate = threading.Semaphore(0)
    with (server := in_process(engine)) as client, client.sending(CHAT, HELLO | {"stream": True}) as call:
        response = call.getresponse()
        server.__exit__(None, None, None)
        assert "stopped before" in list(events(response))[-1]["error"]["message"]


def test_comments_until_the_first_token(llama, monkeypatch):
    monkeypatch.setattr("spec.server.answer.QUIET_SECONDS", 0.02)
    engine = Gated.load(llama, None)
    engine.gate = threading.Semaphore(0)
    with in_process(engine) as client, client.sending(CHAT, HELLO | {"stream": True}) as call:
        response = call.getresponse()
        assert [response.readline() for _ in range(6)] == [b": waiting\n", b"\n"] * 3
        engine.gate.release()
        assert next(events(response))["choices"][0]["delta"]["role"] == "assistant"


def test_choices_run_their_prompt_once(llama):
    class Counting(Engine):
        rows = 0

        def _verify(self, plan):
            self.rows += len(plan.batch[0])
            return super()._verify(plan)

    asked = {"prompt": [5] * 193, "n": 8, "max_tokens": 1, "temperature": 1, "seed": 0}
    with in_process(engine := Counting.load(llama, None, share_prefixes=True, prefill_chunk=500)) as client:
        choices = client(COMPLETIONS, asked)[1]["choices"]
    with in_process(Engine.load(llama, None)) as client:
        assert engine.rows == 193 + 7 and client(COMPLETIONS, asked)[1]["choices"] == choices
