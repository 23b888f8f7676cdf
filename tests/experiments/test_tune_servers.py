"""task=tune with tune.command and tune.url: on mocks of three servers, and on a real llama-server."""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from experiments.clients import Client, ServerFailed
from experiments.tune import fleet
from experiments.tune.command import Command
from experiments.tune.samples import Sample
from experiments.tune.server import free_port
from spec import Run
from tests.files import Hole, altered_gguf, as_gguf, write_gguf
from tests.serving import eventually
from tests.support import ROOT, llama_cpp_prefix

LINES = {
    "llama-server": "llama-server -m model.gguf -t 2",
    "vllm": "vllm serve ./model",
    "sglang": "sglang serve --model-path ./model",
}
BRIEF = "task=tune", "prompts=p.jsonl", "max_new_tokens=24", "out=o"
KEY = "hush-0123"


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Puts the mocks on the path, and returns a function that reads their log."""
    (tmp_path / "bin").mkdir()
    for name in LINES:
        (program := tmp_path / "bin" / name).write_text(
            f'#!/bin/sh\nexec {sys.executable} -I -S {ROOT / "tests" / "mock_servers.py"} {name} "$@"\n'
        )
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("MOCK_LOG", str(file := tmp_path / "mock.jsonl"))
    monkeypatch.setattr("experiments.turns.SETTLE_SECONDS", 0)
    monkeypatch.setattr(fleet, "free_host_memory", lambda: 16 << 30)
    file.touch()
    write_gguf(tmp_path / "model.gguf", "llama", {}, {"blk.0.attn_q.weight": Hole("F32", (4,))})
    write_prompts(tmp_path, "chat", "copy")

    def entries(key):
        return [entry for entry in map(json.loads, file.read_text().splitlines()) if key in entry]

    yield entries
    eventually(lambda: not any(alive(entry[who]) for entry in entries("launch") for who in ("pid", "worker")))


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def write_prompts(folder, *kinds, each=6):
    records = ({"prompt": f"{kind} number {n}", "category": kind} for kind in kinds for n in range(each))
    (folder / "p.jsonl").write_text("\n".join(map(json.dumps, records)))


def drafters(engine, *names, config=None):
    for name in names:
        if engine == "llama-server":
            write_gguf(Path(f"{name}.gguf"), "llama", {}, {"blk.0.attn_q.weight": Hole("F32", (4,))})
        else:
            Path(name).mkdir()
            Path(name, "config.json").write_text(json.dumps(config or {}))
    return f"tune.drafters=[{','.join(name + '.gguf' * (engine == 'llama-server') for name in names)}]"


def failures(summary):
    return {row["setting"]: row for row in summary["rows"] if row["stage"] == "failed"}


@contextmanager
def running(line, **variables):
    """Runs a command line as a shell would, and yields its address."""
    address = f"http://127.0.0.1:{(port := free_port())}"
    line = f"exec env {line} --host 127.0.0.1 --port {port}"
    options = dict(
        env=os.environ | variables, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    with subprocess.Popen(line, shell=True, **options) as server:

        def ready():
            assert server.poll() is None
            try:
                return 200 in {Client(address).get(path)[0] for path in ("/health", "/ready")}
            except ServerFailed:
                return False

        try:
            eventually(ready)
            yield address
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("engine", LINES)
def test_it_ends_with_their_command_completed(cli, log, engine, capsys, tmp_path):
    write_prompts(tmp_path, "chat", "math")
    line = f"VISIBLE='a b' {LINES[engine]} --host 0.0.0.0 --port=1 --api-key {KEY}"
    assert cli(*BRIEF, f"tune.command={line}", drafters(engine, "useless", "good", "unloadable")) is None
    summary, printed = Run("o").summary, capsys.readouterr()
    command = printed.out.splitlines()[-1]
    assert command.startswith(line) and "good" in command and summary["command"] == command.replace(KEY, "YOUR_KEY")
    assert summary["pays"] and 1 < summary["speedup_low"] <= summary["speedup"] <= summary["speedup_high"]
    assert summary["identical"] and summary["accepted_length"] == pytest.approx(
        23 / 6
    )  # five of 4 tokens, and one of 3
    assert [*summary["domains"]] == ["chat", "math"]
    (failed,) = failures(summary).values()
    assert "the vocabularies differ" in failed["output"] and "arguments:" in failed["output"]
    assert KEY not in printed.err and not any(KEY.encode() in file.read_bytes() for file in Path("o").iterdir())

    launches = [entry["launch"] for entry in log("launch")]
    assert summary["launches"] == len(launches) <= (9 if engine == "llama-server" else 12)
    given = shlex.split(LINES[engine])[1:]
    for words in launches:
        added = [word for word in words[len(given) :] if word.startswith("--") and not word.startswith("--spec")]
        assert words[: len(given)] == given and added == ["--api-key", "--host", "--port"] and words[-3] == "127.0.0.1"
    (probe,) = (entry["pid"] for entry in log("launch") if "useless" in str(entry))
    asked = [entry for entry in log("post") if "number" in entry["prompt"]]
    assert not {one["prompt"] for one in asked if one["pid"] == probe} & {one["prompt"] for one in asked[-14:]}
    with running(command):
        assert log("launch")[-1]["launch"][:-4] == shlex.split(command)[2:]


@pytest.mark.slow
@pytest.mark.parametrize("engine", LINES)
def test_lookup_is_found_where_text_is_copied_and_no_answer_is_remembered(cli, log, engine):
    assert cli(*BRIEF, f"tune.command={LINES[engine]}") is None
    summary = Run("o").summary
    assert "ngram" in summary["command"].lower() and summary["domains"]["copy"]["speedup"] > 2
    assert summary["domains"]["chat"]["accepted_length"] == 1 and summary["domains"]["chat"]["samples"] >= 5


@pytest.mark.slow
def test_a_useless_drafter_is_left_off(cli, log, tmp_path, capsys):
    write_prompts(tmp_path, "chat")
    drafters("llama-server", "useless")
    line = f"{LINES['llama-server']} -md useless.gguf --spec-type draft-simple"
    assert cli(*BRIEF, f"tune.command={line}") is None
    summary = Run("o").summary
    assert summary["command"] == LINES["llama-server"] and not summary["pays"]
    assert "Leave speculation off" in capsys.readouterr().out
    assert any(
        "useless" in row["setting"] and row["stage"] == "probe" and row["speedup"] < 0.6 for row in summary["rows"]
    )


@pytest.mark.slow
def test_each_fault_costs_one_row(cli, log):
    faults = {
        "never-ready": "was not ready within",
        "dies": "ended its reply",
        "hangs": "did not answer within",
        "garbage": "sent <html>",
        "ignored": "drafted nothing",
        "deep": "the flag that asks for 6 did nothing",
        "cached": "from its cache",
        "miscounts": "counted 124 new tokens",
    }
    line = f"tune.command={LINES['llama-server']}", "tune.timeout=4", "max_new_tokens=48"
    assert cli(*BRIEF, *line, drafters("llama-server", *faults, "differs")) is None
    summary = Run("o").summary
    failed = {name.split("(")[1].split(".")[0]: row for name, row in failures(summary).items()}
    assert failed.keys() == faults.keys() and all(faults[name] in row["error"] for name, row in failed.items())
    assert "out of memory" in failed["dies"]["output"]
    first = summary["differences"][0]
    assert not summary["identical"] and summary["baseline_repeats"] and first["speculative"].startswith("other")
    assert first["before"].endswith("-4 ") and "goes on with" in Path("o/report.html").read_text()


@pytest.mark.slow
def test_a_llama_server_on_a_gpu_runs_alone(cli, log, monkeypatch, capsys):
    monkeypatch.setenv("MOCK_DEVICES", "\n  CUDA0: NVIDIA H100 (81090 MiB, 80563 MiB free)")
    assert cli(*BRIEF, f"tune.command={LINES['llama-server']}") is None
    assert not failures(Run("o").summary) and "one at a time" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine, config, words",
    [
        ("vllm", {"architectures": ["LlamaForCausalLMEagle3"]}, '"method": "eagle3"'),
        (
            "sglang",
            {"architectures": ["Qwen3DSparkModel"], "block_size": 4},
            "DSPARK --speculative-draft-model-path good",
        ),
        ("sglang", None, "--speculative-algorithm NEXTN --speculative-num-steps"),
    ],
)
def test_a_drafters_kind_comes_from_its_config(cli, log, tmp_path, engine, config, words):
    write_prompts(tmp_path, "chat")
    drafters(engine, "model", config={"model_type": "other", "num_nextn_predict_layers": int(not config)})
    named = [drafters(engine, "good", config=config)] if config else []
    assert cli(*BRIEF, f"tune.command={LINES[engine]}", *named) is None
    assert words in Run("o").summary["command"]


@pytest.mark.slow
def test_no_baseline_is_an_error(cli, log, monkeypatch):
    assert "unrecognized arguments: --typo" in cli(*BRIEF, f"tune.command={LINES['vllm']} --typo")
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "ngram-simple")
    assert "speculates even with no flag" in cli(*BRIEF, f"tune.command={LINES['llama-server']}")


@pytest.mark.slow
def test_a_prompt_that_the_server_refuses_is_left_out(cli, log, tmp_path, capsys):
    write_prompts(tmp_path, "copy", "overlong")
    assert cli(*BRIEF, f"tune.command={LINES['llama-server']}") is None and "exceeds the" in capsys.readouterr().out
    summary = Run("o").summary
    assert summary["pays"] and summary["domains"]["overlong"]["speedup"] is None and not failures(summary)
    write_prompts(tmp_path, "overlong")
    assert "exceeds the available" in cli(*BRIEF, f"tune.command={LINES['llama-server']}", "out=none")


@pytest.mark.slow
def test_it_resumes_and_asks_nothing_twice(cli, log, monkeypatch):
    def in_turns(*arguments, real=fleet.in_turns):
        if len(turns) == 6 and not stops:
            stops.append(len(log("post")))
            raise KeyboardInterrupt
        turns.append(real(*arguments))
        return turns[-1]

    turns, stops, line = [], [], (*BRIEF, f"tune.command={LINES['llama-server']} --api-key {KEY}")
    monkeypatch.setattr(fleet, "in_turns", in_turns)
    assert cli(*line) == 130 and not any(alive(entry["pid"]) for entry in log("launch"))
    assert KEY not in Path("o/unfinished.jsonl").read_text()
    assert "tune.minutes" in cli(*line, "tune.minutes=4")
    assert cli(*line) is None
    probe = next(row for row in Run("o").summary["rows"] if row["stage"] == "probe")
    replies = [Sample.restored(turn["off"]["samples"][0]) for turn in turns[:4]]
    assert probe["baseline_tps"] == pytest.approx(4 * 23 / sum(reply.seconds for reply in replies))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_its_servers_end_with_it(log, tmp_path, number):
    line = [sys.executable, "-m", "spec.run", *BRIEF, f"tune.command={LINES['vllm']}"]
    environment = os.environ | {"MOCK_STEP": "0.5", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(line, cwd=tmp_path, env=environment, start_new_session=True) as tuner:
        eventually(lambda: log("post"), 60)
        assert alive(log("launch")[0]["worker"])
        os.killpg(tuner.pid, number)
    eventually(lambda: not alive(log("launch")[0]["worker"]))


@pytest.mark.parametrize(
    "settings, message",
    [
        (["tune.command=python serve.py"], "no server that is known"),
        (["tune.command=/absent/llama-server -m a.gguf"], "is not found"),
        ([f"tune.command=llama-server --api-key {KEY} -m 'a"], "no closing quotation"),
        (["tune.command=llama-server -m a.gguf | tee log"], "no shell"),
        (["tune.command=llama-server -m a.gguf 2>&1"], "no shell"),
        (["tune.command=docker run image vllm serve m"], "cannot reach and stop"),
        (["tune.command=llama-server -m a.gguf", "tune.drafters=[absent]"], "not a .gguf file"),
        (["tune.command=llama-server -m a.gguf", "threads=2"], "settings of its own"),
        (["tune.command=llama-server -m a.gguf", "tune.url=127.0.0.1:1"], "only one"),
        ([f"tune.url=http://me:{KEY}@127.0.0.1:1"], "SPEC_TUNE_KEY"),
        ([f"tune.url=http://127.0.0.1:1/?key={KEY}"], "SPEC_TUNE_KEY"),
        (["tune.url=ftp://127.0.0.1"], "not an address"),
        (["tune.url=127.0.0.1:port"], "not an address"),
    ],
)
def test_mistakes(cli, log, settings, message):
    assert message in (error := cli(*BRIEF, *settings)) and KEY not in error
    assert not Path("o").exists() and not log("launch")


def test_a_command_survives_as_words(log):
    rng, pieces = random.Random(0), ["a", " ", "'", '"', "$HOME", ";rm", "{x}", "=", "\\", "é", "*"]
    for _ in range(200):
        values = ["x" + "".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(3)]
        kept = ["vllm", "serve", values[0], "--chat-template", values[1]]
        given = [*kept[:2], rng.choice(["--speculative_config", "-sc.model"]), values[2], *kept[2:], "--spec-tokens=3"]
        command = Command.parse(shlex.join(given).replace(" --chat", " \\\n --chat"))
        plain = command.without(command.dialect.speculation)
        assert shlex.split(command.line()) == given and shlex.split(plain.line()) == kept and plain.model == values[0]


def test_every_kind_of_key_is_hidden(log):
    line = "HF_TOKEN={} VLLM_API_KEY={} vllm serve m --api-key {} {} --hf-token={} --max-model-len 9"
    assert Command.parse(line.format(*(f"key{n}" for n in range(5)))).line() == line.format(*["YOUR_KEY"] * 5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", LINES)
def test_a_running_server_is_measured_and_only_asked(cli, log, engine, monkeypatch, capsys):
    drafters(engine, "good")
    flags = {
        "llama-server": "-md good.gguf --spec-type draft-simple --spec-draft-n-max 5",
        "vllm": """--speculative-config '{"model": "good", "num_speculative_tokens": 5}'""",
        "sglang": "--speculative-algorithm DFLASH --speculative-draft-model-path good --speculative-num-draft-tokens 6",
    }
    line, h100 = f"{LINES[engine]} {flags[engine]} --api-key {KEY}", "hardware=h100"
    with running(line, MOCK_MODEL="Qwen/Qwen3-8B", MOCK_STEP="0.001") as address:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("SPEC_API_KEY", KEY)  # which is for our own server
        assert "refused the key" in cli(*BRIEF, f"tune.url={address}")
        monkeypatch.setenv("SPEC_TUNE_KEY", KEY)
        assert cli(*BRIEF, f"tune.url={address}/v1/", h100) is None
    summary = Run("o").summary
    assert summary["prompts"] == 12 and summary["accepted_length"] == pytest.approx(23 / 6)
    assert summary["kept_by_position"] == pytest.approx([1, 1, 5 / 6])
    assert summary["decode_tps_low"] < summary["decode_tps"] < summary["decode_tps_high"] and not summary["speedup"]
    forecast = {row["setting"]: row for row in summary["rows"]}
    assert forecast["off"]["speedup"] < forecast["dspark, K=1"]["speedup"] < 1 and "dspark, K=5" not in forecast
    assert {entry["post"] for entry in log("post")} == {"/v1/chat/completions"}
    assert {entry["get"] for entry in log("get")} <= {"/health", "/ready", "/v1/models", "/metrics"}
    assert KEY not in str(capsys.readouterr()) and not any(KEY.encode() in f.read_bytes() for f in Path("o").iterdir())


@pytest.mark.slow
def test_a_running_servers_remembered_answers_do_not_count(cli, log, tmp_path):
    write_prompts(tmp_path, "chat", each=3)
    with running(f"{LINES['llama-server']} --spec-type ngram-mod", MOCK_STEP="0.0003") as address:
        assert cli(*BRIEF, f"tune.url={address}") is None
        assert "has met these prompts" in cli(*BRIEF, f"tune.url={address}", "out=again")
        write_prompts(tmp_path, "chat", each=5)
        assert cli(*BRIEF, f"tune.url={address}", "out=more") is None
    first, more = Run("o").summary, Run("more").summary
    assert (first["prompts"], more["prompts"], more["remembered_prompts"]) == (3, 2, 3)
    assert first["accepted_length"] == more["accepted_length"] == 1


@pytest.fixture(scope="module")
def real(smollm2, tmp_path_factory):
    """SmolLM2-135M as Q8_0, and a drafter of its size whose matrices are shuffled."""
    import transformers

    folder, programs = tmp_path_factory.mktemp("real"), llama_cpp_prefix() / "bin"
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(smollm2),
        json.loads((smollm2 / "tokenizer.json").read_text()),
    )
    tokens = sorted(vocab := tokenizer["model"]["vocab"], key=vocab.get)
    own = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": tokenizer["model"]["merges"]}
    own |= {"token_type": [3 if n < 17 else 1 for n in range(len(tokens))], "bos_token_id": 1, "eos_token_id": 2}
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    keys["tokenizer.chat_template"] = json.loads((smollm2 / "tokenizer_config.json").read_text())["chat_template"]
    for name in ("model", "useless"):
        whole = altered_gguf(as_gguf(model.float(), folder / "bare.gguf"), folder / "whole.gguf", keys)
        subprocess.run(
            [programs / "llama-quantize", whole, folder / f"{name}.gguf", "Q8_0"], check=True, capture_output=True
        )
        model.model.layers = model.model.layers[::-1]
    for name in ("bare", "whole"):
        (folder / f"{name}.gguf").unlink()
    return f"{programs / 'llama-server'} -m {folder / 'model.gguf'} -t 1 -c 1024 -np 1 --offline --no-webui", folder


@pytest.mark.hub
def test_a_real_llama_server_gains_from_lookup_on_a_file_edit(cli, real, tmp_path):
    def record(n):
        file = "".join(f"{name}_{n} = load('{name}.csv', rows={n}0)\n" for name in ("sales", "costs", "taxes"))
        example = "a = 1\nb = 2\nc = a + b"
        turns = [("user", f"Rename b to y in this file.\n\n{example}"), ("assistant", example.replace("b", "y"))]
        turns.append(("user", f"Rename taxes to fees in this file.\n\n{file}"))
        return json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})

    (tmp_path / "p.jsonl").write_text("\n".join(map(record, range(2, 11))))
    assert cli(*BRIEF, f"tune.command={real[0]}", "tune.minutes=0.3") is None
    summary = Run("o").summary
    assert summary["accepted_length"] > 1.5 and not failures(summary)
    assert "lookup" in summary["best"] and ("ngram-simple" in summary["command"]) == summary["pays"]
    (ours,) = (row for row in summary["rows"] if row["stage"] == "beside")
    assert ours["accepted_length"] > 1.5 and ours["baseline_tps"] == summary["baseline_tps"]
    best = next(row for row in summary["rows"] if row["stage"] == "report")
    with running(f"{real[0]} {shlex.join(best['words'])}") as address:
        assert cli(*BRIEF, f"tune.url={address}", "tune.minutes=0.01", "out=url") is None
    assert Run("url").summary["accepted_length"] > 1.5 and Run("url").summary["engine"] == "llama-server"


@pytest.mark.hub
def test_a_real_llama_server_is_left_alone_with_a_useless_drafter(cli, real, tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.tune.theirs.our_server", lambda _: [])
    (tmp_path / "p.jsonl").write_text(
        "\n".join(
            json.dumps({"prompt": f"What is {thing}?"})
            for thing in "rain jazz salt chess a_bee gold tea fog wool".split()
        )
    )
    line = f"tune.command={real[0]}", f"tune.drafters=[{real[1] / 'useless.gguf'}]", "max_new_tokens=10"
    assert cli(*BRIEF, *line, "tune.minutes=0.2") is None
    summary = Run("o").summary
    (useless,) = (row for row in summary["rows"] if "useless" in row["setting"] and row["stage"] == "probe")
    assert useless["acceptance_rate"] < 0.1 and summary["command"] == real[0] and not summary["pays"]
