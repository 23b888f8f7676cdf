"""Real server processes, with the official client."""

import json
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from tokenizers import Tokenizer, decoders, models

from drafter.settings import DrafterSettings
from spec import Auto, Engine, Run
from spec.cli.settings import Settings
from spec.loading.options import TargetSettings
from spec.tasks.serve import load_for_serving
from tests.ranks import finish, start
from tests.serving import CHAT, COMPLETIONS, await_ready, events, eventually, started, taken_port
from tests.support import PAIR, ROOT, altered, slow

pytestmark = pytest.mark.slow

QUESTION = "Name three rivers in Europe, with a flag for each."


@pytest.mark.hub
def test_the_official_client_gets_the_command_lines_text(cli, smollm2, tmp_path):
    samplings = [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5}]
    with started(
        "target=smollm2", "server.cache_tokens=1024", "policy=fixed", "context=512", "out=s", cwd=tmp_path, key="k3y"
    ) as (
        process,
        client,
    ):
        api = client.openai()
        (model,) = api.models.list()
        assert api.models.retrieve(model.id).id == "SmolLM2-135M"
        for n, sampling in enumerate(samplings):
            options = (f"{key}={value}" for key, value in sampling.items())
            assert (
                cli("target=smollm2", "drafter=none", f"prompt={QUESTION}", "max_new_tokens=20", *options, f"out={n}")
                is None
            )
            expected = Run(str(n)).generations.iloc[0]
            asked = dict(model=model.id, max_tokens=20, **sampling)
            messages = [{"role": "user", "content": QUESTION}]
            whole = api.chat.completions.create(messages=messages, **asked)
            *chunks, last = api.chat.completions.create(
                messages=messages, stream=True, stream_options={"include_usage": True}, **asked
            )
            assert whole.choices[0].message.content == expected["text"]
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected["text"]
            assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == expected["finish_reason"]
            for usage in (whole.usage, last.usage):
                counts = len(expected["prompt_ids"]), len(expected["token_ids"])
                assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))
            assert last.usage.prompt_tokens_details.cached_tokens == 32
            assert api.completions.create(prompt=expected["prompt_ids"], **asked).choices[0].text == expected["text"]
            pieces = api.completions.create(prompt=expected["prompt_ids"], stream=True, **asked)
            assert "".join(piece.choices[0].text for piece in pieces) == expected["text"]
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="key").models.list()
        with pytest.raises(openai.BadRequestError, match="context of 512"):
            api.chat.completions.create(model=model.id, messages=[{"role": "user", "content": "a b " * 600}])
        metrics = client.metrics()
        assert metrics["spec_drafted_tokens_total"] >= metrics["spec_accepted_tokens_total"] > 0

        with client.sending(
            COMPLETIONS, {"prompt": "A", "max_tokens": 100, "ignore_eos": True, "stream": True}
        ) as call:
            stream = events(call.getresponse())
            next(stream)
            process.send_signal(signal.SIGTERM)
            eventually(lambda: client("/health") == (503, {"status": "draining"}))
            assert client(COMPLETIONS, {"prompt": "A"})[0] == 503
            assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert process.wait(10) == 0 and "Traceback" not in process.stderr.read()
    assert not any("k3y" in file.read_text() for file in (tmp_path / "s").iterdir())


@pytest.mark.parametrize("requests", [300, slow(2000)])
def test_a_soak(tmp_path, requests):
    """32 clients send them. The cache is small, so requests also wait for pages and give them up."""
    letters = Tokenizer(models.WordLevel({chr(0x4E00 + n): n for n in range(48)}, chr(0x4E00)))
    letters.decoder = decoders.Fuse()
    letters.save(str((target := altered(PAIR / "target", tmp_path / "target")) / "tokenizer.json"))
    alone, rng, plans = Engine.load(target, None), random.Random(0), []
    openings = [rng.choices(range(48), k=40) for _ in range(3)]
    for _ in range(requests):
        body = {"prompt": rng.choice(openings)[: rng.randint(0, 40)] + rng.choices(range(48), k=rng.randint(1, 60))}
        body |= {"max_tokens": rng.choice([1, 9, 30, 120]), "temperature": rng.choice([0, 1]), "seed": rng.randrange(9)}
        body |= {"presence_penalty": rng.choice([0, 0, 0, 1]), "logprobs": rng.choice([None, 0])}
        plans.append((rng.choice(["whole"] * 4 + ["streamed"] * 3 + ["dropped", "malformed"]), body))
    paths = f"target.path={target}", f"drafter.path={PAIR}"
    with started(*paths, "server.cache_tokens=2048", cwd=tmp_path) as (process, client):

        def send(plan):
            kind, body = plan
            if kind == "malformed":
                return client(COMPLETIONS, json.dumps(body).encode()[: -1 - body["seed"]])[0]
            if kind == "dropped":
                with client.sending(COMPLETIONS, body | {"stream": True, "max_tokens": 400}) as call:
                    return "choices" in next(events(call.getresponse()))
            if kind == "whole":
                return client(COMPLETIONS, body)[1]["choices"][0]["text"]
            return "".join(chunk["choices"][0]["text"] for chunk in client(COMPLETIONS, body | {"stream": True})[1])

        logged = []  # it is read as it comes, as a full pipe would stop the server
        (reader := threading.Thread(target=logged.extend, args=[process.stderr])).start()
        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(send, plans[: len(plans) // 2]))
            halfway = client.metrics()
            answers += pool.map(send, plans[len(plans) // 2 :])
        eventually(lambda: client.metrics()["spec_running"] == 0)
        metrics = client.metrics()
        process.terminate()
        assert process.wait(10) == 0
        reader.join()
    assert [line.split()[:2] for line in logged] == [["POST", COMPLETIONS]] * requests
    for (kind, body), answer in zip(plans, answers, strict=True):
        if kind in ("whole", "streamed"):
            sampling = {key: body[key] for key in ("temperature", "seed", "presence_penalty")}
            assert answer == alone.generate(body["prompt"], max_new_tokens=body["max_tokens"], **sampling).text
        else:
            assert answer == (400 if kind == "malformed" else True)
    assert metrics["spec_pages_used"] == metrics["spec_waiting"] == 0
    assert metrics["spec_finished_total abort"] > 10 and metrics["spec_cached_tokens_total"] > 1000
    assert metrics.get("process_resident_memory_bytes", 0) < halfway.get("process_resident_memory_bytes", 0) + 30e6


@pytest.mark.parametrize("ending", ["killed", "drained"])
def test_two_ranks(llama, tmp_path, ending):
    model = altered(llama, tmp_path / "model", {"max_position_embeddings": 8192})
    processes = start(2, "task=serve", "server.port=0", f"target.path={model}", "drafter=ngram", cwd=tmp_path)
    body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    try:
        client = await_ready(processes[0])
        assert client("/health")[0] == 200
        body |= {"max_tokens": 8000 if ending == "killed" else 300}
        with client.sending(CHAT, body) as whole, client.sending(CHAT, body | {"stream": True}) as streamed:
            stream = events(streamed.getresponse())
            eventually(lambda: client.metrics()["spec_running"] == 2)
            began = time.monotonic()
            for process in processes[1:] if ending == "killed" else processes:  # torchrun signals every rank
                process.send_signal(signal.SIGKILL if ending == "killed" else signal.SIGTERM)
            last, status = list(stream)[-1], whole.getresponse().status
        if ending == "killed":
            assert "A rank has died" in last["error"]["message"] and status == 503
            assert client("/health") == (503, {"status": "failed"}) and client(CHAT, body)[0] == 503
        else:
            assert last["choices"][0]["finish_reason"] == "length" and status == 200
    finally:
        outcomes = finish(processes, seconds=30)
    assert [code for _, code in outcomes] == ([1, -signal.SIGKILL] if ending == "killed" else [0, 0])
    assert "Traceback" not in outcomes[0][0] and time.monotonic() - began < 30


def test_a_broken_gpu_fails_the_health_check_and_ends_the_server(llama, tmp_path):
    code = """
from spec import run
from spec.engine.loop import Loop
from spec.tasks import serve
from target.base.errors import DeviceLost
from target.kernels.ops import Kernels
def step(self, *arguments, own=Loop.step, **options):
    if any(request.prompt_ids == [7] for request in self.waiting):
        Kernels.check_device = check_device
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return own(self, *arguments, **options)
def check_device(self):
    raise DeviceLost.of(RuntimeError("an illegal memory access"))
Loop.step, serve.LINGER_SECONDS = step, 2
run.main()
"""
    line = [sys.executable, "-c", code, "task=serve", "server.port=0", f"target.path={llama}", "drafter=none"]
    with subprocess.Popen(line, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = await_ready(process)
            assert client(COMPLETIONS, {"prompt": [1], "max_tokens": 2})[0] == 200
            status, reply = client(COMPLETIONS, {"prompt": [7], "max_tokens": 9})
            assert status == 503 and "The GPU has failed" in reply["error"]["message"]
            assert client("/health") == (503, {"status": "failed"})
            said = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and "Error: The GPU has failed (an illegal" in said and "Traceback" not in said


def test_mistakes_come_before_loading(cli, caplog):
    with taken_port() as port:
        assert f"Cannot listen on 127.0.0.1:{port}" in cli("task=serve", f"server.port={port}")
    for mistake in ("server.port=70000", "server.requests=0", "server.api_key=", "prompt=Hi"):
        assert mistake.partition("=")[0] in cli("task=serve", mistake)
    assert "Target" not in caplog.text


def test_the_warm_up_teaches_auto_nothing():
    """Its text is nonsense, on which drafting would pause."""
    settings = Settings("serve", TargetSettings(path=str(PAIR / "target")), DrafterSettings(path=str(PAIR)))
    engine = load_for_serving(settings)
    assert engine.policy == Auto() and engine.verifier.forward.recordings and not engine.applied.planner.by_load


def test_the_traffic_benchmark(cli, llama):
    options = "drafter=ngram", "prompt=Hi", "max_new_tokens=8", "traffic.clients=[1,3]", "repeats=2", "ignore_eos=true"
    assert cli("task=traffic", f"target.path={llama}", *options, "out=o") is None
    one, three = Run("o").summary["loads"]
    assert (one["clients"], three["clients"], three["heats"]) == (1, 3, 2) and one["identical"] and three["identical"]
    assert one["library"]["share"] == pytest.approx(one["spec_tps"] / one["library"]["library_tps"])
