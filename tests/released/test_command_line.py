"""Every released setting, preset, task and route is still there."""

import json
import signal

import pytest

from spec import Run, Runs
from tests.released.cases import COMMON, STORED
from tests.serving import CHAT, COMPLETIONS, started

SETTINGS = json.loads((STORED / "finished" / "generate" / "settings.json").read_text())["settings"]
LATER = {"cache.dtype": "auto", "sweep.most_k": None}  # released after those files were written
LATER |= {"server.cache_tokens": None}  # it follows the context
HARDWARE = "b200 h200 h100 a100 l40s mi300x rtx_pro_6000 rtx_5090 rtx_4090 rtx_3090 rtx_4060_ti m2_ultra m3_max"
HARDWARE += " m3_ultra m4 m4_pro m4_max m5 m5_max dgx_spark strix_halo cpu_desktop cpu_server local"
CHOICES = {
    "task": "generate serve traffic bench sweep replay predict doctor ablate peer train plan convert selftest",
    "+experiment": "glm_dspark glm_baseline smol_dspark paper qwen3_dspark",
    "target": "glm_standin smollm2 smollm2_1_7b granite_moe glm_5_2 qwen3_8b",
    "drafter": "dspark mtp ngram mix model none",
    "policy": "auto fixed threshold",
    "hardware": HARDWARE,
    "verify.rule": "match ratio",
}


def flat(settings):
    groups = {group: values for group, values in settings.items() if isinstance(values, dict)}
    nested = {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}
    return {key: value for key, value in (settings | nested).items() if not isinstance(value, dict)}


def test_every_setting_is_taken_and_keeps_its_default(cli, stored):
    released = flat(SETTINGS) | LATER
    del released["out"]
    spelt = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in released.items())
    assert cli(*spelt, "out=spelt") is None and cli(*COMMON, "policy.k=3", "out=short") is None
    for out in ("spelt", "short"):
        assert released.items() <= flat(Run(out).summary["settings"]).items()


@pytest.mark.parametrize("key", CHOICES)
def test_every_choice_is_offered(cli, key):
    offered = cli(f"{key}=absent").partition("Choose from: ")[2].rstrip(".").split(", ")
    assert set(CHOICES[key].split()) <= set(offered)


def test_a_multirun_and_the_modelled_tasks(cli, stored):
    line = "--multirun", *COMMON, "task=plan,predict", "hardware=h200", "hardware.count=2"
    assert cli(*line, "out=o") is None and (stored / "o" / "runs.csv").exists()
    plan, forecast = (run.summary for run in Runs("o").runs.values())
    assert {*"fits shortfall_bytes remedies context memory_bytes reserve_bytes devices".split()} < set(plan)
    parts = {"target weights", "target cache", "drafter weights", "drafter cache", "taps", "workspace"}
    assert parts <= set(plan["devices"][0]["bytes"]) and "layers" in plan["devices"][0]
    names = "speedup speedup_low speedup_high k accepted_length best_k best_speedup break_even_tps baseline_tps"
    assert {*names.split(), "step_bytes", "by_k", "assumptions", "warnings"} < set(forecast)


def test_the_keys_of_the_doctor_and_of_traffic(cli, stored):
    assert cli(*COMMON, "task=doctor", "max_new_tokens=20", "temperature=0", "out=doctor") is None
    assert {"sound", "accepted_length", "corrected_length", "faults", "tried"} < set(Run("doctor").summary)
    assert cli(*COMMON, "task=traffic", "traffic.clients=[1]", "out=traffic") is None
    (load,) = Run("traffic").summary["loads"]
    assert {*"clients heats baseline_tps spec_tps speedup speedup_low speedup_high identical".split()} < set(load)
    assert load["library"]["share"] > 0


def test_every_route(llama, tmp_path):
    shared = dict(model="m", max_tokens=6, temperature=1, top_p=0.9, top_k=9, seed=1, n=2, user="u", ignore_eos=True)
    shared |= dict(
        frequency_penalty=0.1, presence_penalty=0.1, repetition_penalty=1.1, stop="never", stop_token_ids=[0]
    )
    chat = shared | dict(messages=[{"role": "user", "content": "Hi"}], logprobs=True, top_logprobs=1, thinking=False)
    chat |= dict(max_completion_tokens=6, tool_choice="none", tools=[], chat_template_kwargs={})
    line = f"target.path={llama}", "drafter=ngram", "policy=fixed", "server.name=m"
    with started(*line, cwd=tmp_path, key="key") as (process, client):
        assert client("/health") == (200, {"status": "ready"})
        assert client("/v1/models")[1]["data"] == [client("/v1/models/m")[1]]
        assert client("/v1/models", headers={"Authorization": "Bearer other"})[0] == 401
        for route, body, field in (
            (CHAT, chat, "message"),
            (COMPLETIONS, shared | dict(prompt="Hi", logprobs=1), "text"),
        ):
            status, reply = client(route, body)
            assert (status, reply["seed"], len(reply["choices"])) == (200, 1, 2)
            assert {field, "index", "logprobs", "finish_reason", "token_ids"} <= set(reply["choices"][0])
            usage = reply["usage"]
            assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == usage["accepted_tokens"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 0
            events = client(route, body | dict(stream=True, stream_options={"include_usage": True}))[1]
            assert events[-1]["usage"]["completion_tokens"] == usage["completion_tokens"]
        # The text is one token over and over, so lookup drafts it rightly wherever it drafts.
        usage = client(COMPLETIONS, dict(model="m", prompt=[7] * 9, max_tokens=40, logit_bias={"7": 100}))[1]["usage"]
        assert usage["drafted_tokens"] == usage["accepted_tokens"] > 0
        with client.sending("/metrics") as connection:
            page = connection.getresponse().read().decode()
        counters = "prompt_tokens cached_tokens completion_tokens rounds drafted_tokens accepted_tokens finished errors"
        others = "ready running waiting pages pages_used first_token_seconds last_token_seconds"
        for name in (*(f"{counter}_total" for counter in counters.split()), *others.split()):
            assert f"# TYPE spec_{name} " in page
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
