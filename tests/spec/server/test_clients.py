"""The requests that real clients sent, as tests/clients.py recorded them."""

import json

import jsonschema
import pytest

from tests.serving import in_process
from tests.support import ROOT, fixed_engine

REQUESTS = json.loads((ROOT / "tests" / "golden" / "clients.json").read_text())


@pytest.fixture(scope="module")
def client(smollm2):
    with in_process(fixed_engine("smollm2"), name=REQUESTS[0][2]["model"]) as client:
        yield client


def check_message(body, content, calls):
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in body.get("tools", ())}
    for call in calls:
        jsonschema.validate(json.loads(call["function"]["arguments"]), tools[call["function"]["name"]])
    if body.get("tool_choice", "auto") != "auto":
        assert len(calls) == 1 and not content
    elif format := body.get("response_format"):
        jsonschema.validate(json.loads(content), format.get("json_schema", {}).get("schema", {"type": "object"}))
    else:
        assert content


@pytest.mark.hub
@pytest.mark.parametrize("path, body", [request[1:] for request in REQUESTS], ids=[name for name, *_ in REQUESTS])
def test_a_clients_default_request_is_answered(client, path, body):
    status, reply = client(path, body)
    assert status == 200, reply
    choices = [choice for chunk in (reply if body.get("stream") else [reply]) for choice in chunk["choices"]]
    if body.get("echo"):
        (prompt,), scores = body["prompt"], choices[0]["logprobs"]["token_logprobs"]
        assert len(scores) == len(prompt) + body["max_tokens"] and scores[0] is None and max(scores[1:]) < 0
    elif "prompt" in body:
        assert "Paris" in choices[0]["text"]
    else:
        parts = [choice.get("message") or choice["delta"] for choice in choices]
        content = "".join(part.get("content") or "" for part in parts)
        check_message(body, content, [call for part in parts for call in part.get("tool_calls") or ()])
