"""The command line."""

import json
import os
import random
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from spec import Run, UserError
from target.text.tokenizer import Tokenizer
from tests.support import PAIR, ROOT, command

PAIRED = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"


@pytest.mark.slow
def test_generate_writes_its_files_and_nothing_else(tmp_path):
    result = command(*PAIRED, "prompt_ids=[1,2,3]", "max_new_tokens=9", "policy.k=2", "out=a run, é", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a run, é"]
    run = Run(tmp_path / "a run, é")
    [generation] = run.generations.to_dict("records")
    assert result.stdout == f"{generation['token_ids']}\n" and len(generation["token_ids"]) == 9
    assert (generation["prompt_ids"], generation["finish_reason"]) == ([1, 2, 3], "length")
    assert set(run.rounds["drafted"]) == {2}
    assert generation["seed"] == run.summary["settings"]["seed"] and {"versions", "hardware"} <= set(run.summary)


@pytest.mark.parametrize(
    "prompt",
    [
        "a, b",
        'she said "hi", it\'s',
        "ça coûte 5€ (ou=plus)!",
        "${oc.env:HOME}",
        "???",
        "1e3",
        "true",
        "a\nb\\",
        "[1]",
        "~x",
    ],
)
def test_any_prompt_just_works(cli, llama, prompt):
    assert (
        cli(f"target.path={llama}", "+experiment=glm_baseline", f"prompt={prompt}", "max_new_tokens=2", "out=o") is None
    )
    assert Run("o").generations["prompt_ids"][0] == Tokenizer(llama).encode(f"<|user|>{prompt}<|bot|>")
    assert Run("o").summary["settings"]["prompt"] == prompt


@pytest.mark.slow
def test_any_text_passes_through_hydra_and_its_sweeper(cli, monkeypatch):
    rng, seen = random.Random(0), []
    monkeypatch.setattr("spec.run.run_task", lambda settings, _: seen.append(settings))
    pieces = [*"\\\\'\"${},=? \né[", "${", "${task}", "\\${", "???"]
    texts = ["\\???", "???", *("x" + "".join(rng.choices(pieces, k=6)) for _ in range(10))]
    for number, (prompt, stop, path) in enumerate(zip(texts[::3], texts[1::3], texts[2::3], strict=True)):
        line = f"prompt={prompt}", f"stop={stop}", f"target.path={path}"
        assert cli(*line) is None and (seen[-1].prompt, seen[-1].stop, seen[-1].target.path) == (prompt, [stop], path)
        assert cli("-m", *line, f"out={number}") is None
        assert [(job.prompt, job.target.path) for job in seen[-1 - path.count(",") :]] == [
            (prompt, part) for part in path.split(",")
        ]
    assert "not valid UTF-8" in cli("prompt=\udcff")


@pytest.mark.parametrize(
    "key, text",
    [
        ("command", """vllm serve m --speculative-config '{"method": "ngram", "k": [1,2]}' --a=b ${HOME} \\"""),
        ("command", '"/my programs/llama-server"'),
        ("command", "'llama-server' -m 'a, b.gguf'"),
        ("url", "http://[::1]:1/v1?a=b,c"),
    ],
)
def test_a_servers_command_and_address_arrive_as_typed_and_never_in_a_multirun(cli, monkeypatch, tmp_path, key, text):
    seen = []
    monkeypatch.setattr("spec.run.run_task", lambda settings, _: seen.append(settings))
    assert cli("task=tune", f"tune.{key}={text}") is None and getattr(seen.pop().tune, key) == text
    error = cli("-m", f"tune.{key}={text}")
    assert f"takes no tune.{key}" in error and text not in error and not seen and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_values_are_shown_as_typed(cli, tmp_path, capsys):
    assert cli("--cfg", "job", "prompt=Why, é?") in (None, 0) and "prompt: Why, é?" in capsys.readouterr().out
    assert "not a b" in cli("prompt=c", "~prompt=a b")
    error = cli("-m", *PAIRED[:1], "prompt_ids=[1]", "drafter=ngram,model", "drafter.path=my model", "out=o")
    note = (tmp_path / "o" / "1.failed.txt").read_text()
    assert "drafter.path=my model out=o" in note and "drafter.path" in error
    assert OmegaConf.load(next(tmp_path.rglob("multirun.yaml"))).drafter.path == "my model"


@pytest.mark.slow
def test_files_named_as_our_packages(tmp_path):
    for name in ("target.py", "conf.py", "drafter/__init__.py", "experiments/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("MINE = True")
    result = command("task=predict", "hardware=h200", PAIRED[0], cwd=tmp_path)
    assert result.returncode == 0 and "target.py has the name of spec's own package" in result.stderr, result.stderr

    def python(code):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert (
        python("import spec, experiments, conf, target.base.errors; print(experiments.MINE, conf.MINE)").stdout
        == "True True\n"
    )
    assert (
        "target.py has the name of spec's own package `target`, and is already" in python("import target, spec").stderr
    )


def test_hydras_own_quotes_stops_and_thinking(cli, llama):
    assert cli(f"target.path={llama}", "drafter=none", 'prompt="a, b"', "stop=x, y", "thinking=false", "out=o") is None
    assert Run("o").generations["prompt_ids"][0] == Tokenizer(llama).encode("<|user|>a, b<|bot|>!")
    assert Run("o").summary["settings"]["stop"] == ["x, y"]


@pytest.mark.parametrize(
    "argument, message",
    [
        ("max_new_token=3", "Did you mean 'max_new_tokens'"),
        ("+temprature=1", "Did you mean 'temperature'"),
        ("++policy.kk=1", "no setting 'policy.kk'"),
        ("max_new_tokens=-1", "max_new_tokens=-1"),
        ("max_new_tokens=many", "max_new_tokens"),
        ("temperature=nan", "temperature"),
        ("top_p=0", "top_p"),
        ("threads=0", "threads"),
        ("task=gnerate", "Choose from: generate"),
        ("policy=best", "Choose from: auto, fixed, threshold"),
        ("+experiment=glm", "glm_dspark"),
        ("verify.rule=loose", "verify.rule"),
        ("policy.k=8", "trained block"),
        ("policy.k=-1", "policy.k"),
        ("policy.k=1,2", "--multirun"),
        ("policy.threshold=0.5", "policy=threshold"),
        ("prompt_ids=[1,", "Cannot parse"),
        ("prompt_ids=[48]", "prompt_ids holds 48"),
        (f"prompt_ids={[1] * 512}", "context of 512"),
        ("prompt=hello", "only one of"),
        ("target.path=/no/such/model", "target.path=/no/such/model does not exist"),
        ("target.quant=q3", "target.quant"),
        ("device=cuda", "device=cuda"),
        ("train.steps=0", "train.steps"),
        ("hello", "not key=value"),
    ],
)
def test_mistakes_are_named_in_a_few_lines(cli, tmp_path, argument, message):
    error = cli(*PAIRED, "prompt_ids=[1]", argument)
    assert message in error and len(error.splitlines()) <= 5
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_mistake_has_no_traceback(tmp_path):
    result = command("max_new_tokens=many", cwd=tmp_path)
    assert result.returncode == 1 and "max_new_tokens" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_an_ascii_terminal(tmp_path, llama):
    arguments = f"target.path={llama}", "drafter=none", "ignore_eos=true", "prompt=é", "out=o"
    result = command(*arguments, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    text = Run(tmp_path / "o").generations["text"][0]
    assert (
        result.returncode == 0
        and not text.isascii()
        and result.stdout.count("?") == text.encode("ascii", "replace").count(b"?")
    )


def test_a_users_experiment_file(cli, tmp_path):
    (folder := tmp_path / "my conf" / "experiment").mkdir(parents=True)
    (folder / "mine.yaml").write_text("# @package _global_\nmax_new_tokens: 3\nprompt_ids: [1]\n")
    (folder / "typo.yaml").write_text("# @package _global_\nmax_tokens: 3\n")
    assert cli(*PAIRED, "--config-dir", folder.parent, "+experiment=mine", "out=o") is None
    assert len(Run("o").generations["token_ids"][0]) == 3
    assert "no setting 'max_tokens'" in cli(*PAIRED, "--config-dir", folder.parent, "+experiment=typo")


@pytest.mark.slow
def test_a_used_folder_is_never_overwritten(cli, tmp_path):
    assert cli(*PAIRED, "prompt_ids=[1]", "out=o") is None
    before = {file: file.read_bytes() for file in (tmp_path / "o").iterdir()}
    for task in ("generate", "bench", "sweep", "train"):
        assert "already in use" in cli(*PAIRED, "prompt_ids=[2]", f"task={task}", "out=o")
    assert before == {file: file.read_bytes() for file in (tmp_path / "o").iterdir()}


@pytest.mark.slow
def test_multirun_gives_each_job_a_folder(cli):
    assert cli("-m", *PAIRED, "prompt_ids=[1]", "policy.k=1,3", "out=o") is None
    assert [Run(f"o/{job}").summary["k"] for job in (0, 1)] == [1, 3]


def test_bench_by_domain_with_a_seed_for_each_prompt(cli, tmp_path, capsys):
    lines = [json.dumps({"prompt_ids": [1, 2], "category": domain}) for domain in ("a", "b", "b")]
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    assert (
        cli(
            *PAIRED,
            "task=bench",
            "policy=fixed",
            "prompts=p.jsonl",
            "temperature=2",
            "seed=7",
            "max_new_tokens=30",
            "out=o",
        )
        is None
    )
    summary, generations = Run("o").summary, Run("o").generations
    assert summary["identical"] and set(summary["domains"]) == {"a", "b"} and summary["prefill_tps"] > 0
    assert summary["speedup"] == pytest.approx(summary["spec_tps"] / summary["baseline_tps"])
    assert summary["accepted_length"] == pytest.approx(Run("o").rounds["length"].mean())
    assert len(set(map(tuple, generations["token_ids"]))) == 3
    assert "the target's own included" in capsys.readouterr().out


def test_a_released_run_still_opens():
    """Never regenerate this folder: it stands for the runs that users have kept."""
    run = Run(ROOT / "tests" / "golden" / "run-v1")
    assert run.summary["accepted_length"] == pytest.approx(run.rounds["length"].mean())
    assert run.generations["prompt_ids"].tolist() == [[1, 2, 3]]
    assert run.sweep.query("kind == 'measured'")["speedup"].item() == pytest.approx(run.summary["speedup"])


def test_a_run_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        Run(tmp_path)
