"""Fields from other servers' APIs: each is honoured, refused or ignored."""

import pytest

from spec import Engine, Run, Sampling
from tests.serving import CHAT, COMPLETIONS, in_process

HI = {"role": "user", "content": "Hi"}
HELLO = {"messages": [HI], "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def alone(llama):
    return Engine.load(llama, None, context=64)


@pytest.fixture(scope="module")
def client(llama):
    with in_process(Engine.load(llama, None, context=64), Sampling(top_k=1)) as client:
        yield client


def tokens(client, asked, path=CHAT):
    status, reply = client(path, asked)
    assert status == 200, reply
    return reply["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    "labels",
    [
        {"n": 1, "logit_bias": {}, "response_format": {"type": "text"}, "tools": None, "model": ""},
        {"user": "u", "metadata": {"a": "b"}, "prompt_cache_key": "k", "safety_identifier": "s", "store": True},
        {"prompt_cache_options": {"mode": "implicit"}, "verbosity": "low", "service_tier": "flex", "next_year": [1]},
        {"models": ["a"], "session_id": "s", "tool_ids": ["a"], "timings_per_token": True, "priority": 3},
        {"functions": [], "function_call": "none", "stop": "", "grammar": "", "parallel_tool_calls": False},
        {"stop": ["", "never"], "stream_options": {"include_obfuscation": False}, "thinking": {"type": "adaptive"}},
        {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "top_n_sigma": -1, "dry_multiplier": 0, "dry_base": 1.75},
        {"repeat_last_n": 64, "n_probs": 0, "n_predict": -1, "reasoning_budget": -1, "reasoning_format": "auto"},
        {"messages": [HI | {"type": "message", "reasoning_details": [], "annotations": [{}], "refusal": ""}]},
        {"messages": [HI | {"content": [{"type": "input_text", "text": "Hi", "cache_control": {"type": "a"}}]}]},
        *({"reasoning_effort": effort} for effort in ("", "minimal", "medium", "xhigh")),
    ],
    ids=str,
)
def test_what_asks_for_nothing_changes_nothing(client, alone, labels):
    assert tokens(client, HELLO | labels) == alone.generate("Hi", max_new_tokens=8, ignore_eos=True).token_ids


def test_an_ignored_field_is_logged_once_and_without_its_value(client, caplog):
    for count in (1, 3):
        tokens(client, HELLO | {"mood\n": "private", "messages": [HI | {"colour": "private"}] * count})
    assert caplog.text.count(r"'mood\n'") == caplog.text.count("colour") == 1 and "private" not in caplog.text


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repetition_penalty": 9}),
        ({"repeat_penalty": 9, "repeat_last_n": 0}, {}),
        *(({name: 5}, {"max_new_tokens": 5}) for name in ("n_predict", "max_new_tokens", "max_completion_tokens")),
        ({"logit_bias": [[7, 100]]}, {"logit_bias": {7: 100}}),
        ({"logit_bias": [[7, 100], [8, 99], [7, False]]}, {"logit_bias": {8: 99}}),
        ({"temp": 2, "random_seed": 4, "top_k": -1}, {"temperature": 2, "seed": 4}),
        ({"guided_regex": "ab+", "ignore_eos": False}, {"regex": "ab+", "ignore_eos": False}),
    ],
    ids=str,
)
def test_other_servers_names_work(client, alone, theirs, ours):
    expected = alone.generate("Hi", **{"max_new_tokens": 64, "ignore_eos": True} | ours).token_ids
    assert tokens(client, {"messages": [HI], "ignore_eos": True} | theirs) == expected


def test_n_probs_asks_for_logprobs(client):
    ours = client(CHAT, HELLO | {"logprobs": True, "top_logprobs": 2})[1]["choices"]
    assert client(CHAT, HELLO | {"n_probs": 2})[1]["choices"] == ours


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_minus_one_is_no_limit(client, name):
    for path, asked in ((CHAT, {"messages": [HI]}), (COMPLETIONS, {"prompt": "Hi", "logprobs": False})):
        assert client(path, asked | {name: -1, "ignore_eos": True})[1]["usage"]["total_tokens"] == 64


@pytest.mark.parametrize("seed", [-1, 2**32 - 1])
def test_minus_one_is_a_fresh_seed(client, seed):
    asked = HELLO | {"temperature": 2, "top_k": 0}
    replies = [client(CHAT, asked | {"seed": seed})[1] for _ in range(4)]
    assert len({str(reply["choices"]) for reply in replies}) == 4
    assert client(CHAT, asked | {"seed": replies[0]["seed"]})[1]["choices"] == replies[0]["choices"]


def test_python_takes_the_same_words_for_none(alone):
    requests = [alone.generate("Hi", temperature=2, seed=-1, stop="", max_new_tokens=8) for _ in range(4)]
    assert len({request.sampling.seed for request in requests}) == len({(*r.tokens,) for r in requests}) == 4


def test_the_command_line_records_the_fresh_seed_that_it_drew(cli, llama, alone):
    line = f"target.path={llama}", "drafter=none", "prompt=Hi", "max_new_tokens=8", "temperature=2", "seed=-1"
    assert cli(*line, "out=a") is None and cli(*line, "out=b") is None
    first, second = (Run(out).summary["settings"]["seed"] for out in "ab")
    expected = alone.generate("Hi", max_new_tokens=8, temperature=2, seed=first)
    assert first != second and Run("a").generations["token_ids"][0] == expected.token_ids


def test_text_parts_have_a_newline_between(client, alone):
    parts = [{"type": "text", "text": text} for text in "ab"]
    reply = client(CHAT, HELLO | {"messages": [HI | {"content": parts}]})[1]
    expected = alone.generate("a\nb", max_new_tokens=8, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["token_ids"]) == (
        len(expected.tokens),
        expected.token_ids,
    )


@pytest.mark.parametrize(
    "change, param",
    [
        *(({name: 1}, name) for name in "mirostat xtc_probability dry_multiplier min_tokens top_n_sigma".split()),
        ({"typical_p": 0.9}, "typical_p"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 8}, "repeat_last_n"),
        ({"repeat_penalty": "high"}, "repeat_penalty"),
        ({"n_predict": 9}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"thinking": {"type": "disabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "thinking"),
        ({"messages": [HI | {"images": ["a"]}]}, "messages[0].images"),
        ({"messages": [HI, HI | {"prefix": True}]}, "messages[1].prefix"),
    ],
    ids=str,
)
def test_what_would_change_the_answer_and_cannot_is_refused(client, change, param):
    status, reply = client(CHAT, HELLO | change)
    assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    "change, meant",
    [
        *(({name: 1}, "temperature") for name in "temprature temeprature Temperature tempature".split()),
        ({"maxTokens": 1}, "max_tokens"),
        ({"max_token": 1}, "max_tokens"),
        ({"top-p": 1}, "top_p"),
        ({"sed": 1}, "seed"),
        ({"stops": ["a"]}, "stop"),
        ({"cachesalt": "a"}, "cache_salt"),
        ({"tools": [{"type": "function", "function": {"name": "f", "paramters": {}}}]}, "parameters"),
    ],
    ids=str,
)
def test_a_misspelt_option_is_refused(client, change, meant):
    status, reply = client(CHAT, HELLO | change)
    assert status == 400 and f"Write `{meant}`" in reply["error"]["message"]
