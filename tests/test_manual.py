"""The manual's commands run and give the right results, its links lead somewhere, and it names every setting."""

import functools
import io
import re
import shlex
from pathlib import Path

import pytest
import torch

from spec import Engine, Fixed, Run
from spec.cli.overrides import known_keys
from tests.commands import serve
from tests.deepseek import tiny_v4
from tests.files import tiny
from tests.serving import CHAT, in_process
from tests.support import ROOT, forward, llama_cpp_prefix

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Every command runs on a tiny model, and briefly. These replace what it says for the same keys.
SMALL = "max_new_tokens=3 ignore_eos=true repeats=1 threads=1 prompts=p.jsonl device=cpu".split()
TRAINING = "conversations=6 answer_tokens=6 steps=1 batch=2 draft_vocab=32 scored=0 layers=1 start=null".split()
BY_TASK = {
    "train": [f"train.{setting}" for setting in TRAINING],
    "ablate": [*(f"train.{setting}" for setting in TRAINING), "ablate.blocks=[]", "max_new_tokens=12"],
    "adapt": ["train.conversations=6", "train.answer_tokens=6", "train.steps=1"],
    "compare": ["compare.policies=[fixed:2,tree:3]"],
    "doctor": ["max_new_tokens=40"],
    "selftest": ["selftest.only=[add]", "selftest.architectures=[]"],
    "traffic": ["traffic.clients=[2]"],
    "serve": ["server.port=0", "prompts=null"],
    "chat": ["prompts=null"],
    "tune": ["tune.minutes=0.01", "max_new_tokens=6"],
    "sweep": ["sweep.speeds=[100]"],
    "speeds": ["adapt.minutes=0.01", "policy.k=2"],
}
V4_FILES = {"V4.gguf": "v4-tiny.gguf", "DSPARK.gguf": "v4-tiny-dspark.gguf"}


def commands(page):
    """Those that are written out in full, and need no more than this machine."""
    text = re.sub(r"\\\n\s*", "", page.read_text())
    lines = [
        shlex.split(line, comments=True) for line in re.findall(r"^ *python -m spec\.run (.*)", text, re.MULTILINE)
    ]
    return [line for line in lines if not any(re.match(r"\[|--config-dir|.*distilgpt2|.*\$\(", word) for word in line)]


def task_of(given):
    experiments = {"paper": "ablate", "glm_dspark": "sweep", "speeds": "speeds"}
    return given.get("task") or experiments.get(given.get("+experiment"), "generate")


def models_for(given, model, drafter):
    """V4's command gets the kinds of file that it names. The others get a GLM, with a DSpark trained for it."""
    if given.get("target.path") in V4_FILES:
        return {key: tiny_v4(V4_FILES[given[key]]) for key in ("target.path", "drafter.path")}
    if task_of(given) == "speeds":
        return {"speeds.targets": f"[{model}]"}
    target = {"target.path": tiny() if task_of(given) == "convert" else model}
    if task_of(given) == "adapt":
        return target
    if given.get("drafter") == "model":
        return target | {"drafter.path": model}
    return target if "drafter" in given or "baseline" in str(given) else target | {"drafter.path": drafter}


def llama_server(model):
    return f"{llama_cpp_prefix() / 'bin' / 'llama-server'} -m {model} -t 1 -c 512 --offline"


def shrunk(line, model, drafter):
    """Returns the command's settings. A forecast, and a preset's plan, need no weights and run as they are written."""
    given = dict(word.partition("=")[::2] for word in line)
    if (task := task_of(given)) == "predict" or (task == "plan" and "target.path" not in given):
        return given
    small = [*SMALL, *BY_TASK.get(task, ())]
    small += ["train.minutes=null"] * (task == "train")
    small += ["drafter=mtp,ngram"] * ("--multirun" in given) + ["prompts=null"] * ("prompt" in given)
    small += ["ignore_eos=false"] * ("regex" in given)
    small += [f"peer.build={llama_cpp_prefix()}", "peer.drafter=null"] if task == "peer" else []
    if "traffic.conversations" in given:
        small = [word for word in small if not word.startswith(("prompts", "traffic"))]
        small += ["traffic.conversations=turns.jsonl", 'logit_bias={"70": 100}']
        small += [f"traffic.command={llama_server(model)}"] * ("traffic.command" in given)
    if "tune.command" in given:
        small = [word for word in small if not word.startswith(("threads", "device", "prompts"))]
        own = {"tune.command": llama_server(model), "tune.drafters": f"[{model}]", "prompts": "ids.jsonl"}
        own["logit_bias"] = '{"70": 100}'  # a letter, as llama-server fails on a reply that is not UTF-8
        return given | own | dict(word.partition("=")[::2] for word in small)
    return given | models_for(given, model, drafter) | dict(word.partition("=")[::2] for word in small)


def words(given):
    return [f"{key}={value}" if value else key for key, value in given.items()]


@functools.cache
def baseline(target):
    return Engine.load(target, None)


def answer(engine, prompt="Hi", tokens=3):
    return engine.generate(prompt, max_new_tokens=tokens, ignore_eos=True)


def check_texts(given, run):
    """Each text is the target's own, and was drafted if a drafter was asked for."""
    records = run.generations.to_dict("records")
    assert len(records) == (1 if "prompt" in given else 2)
    for record in records:
        if "regex" in given:
            assert re.fullmatch(given["regex"], record["text"])
        else:
            assert record["token_ids"] == answer(baseline(given["target.path"]), record["prompt_ids"]).token_ids
    assert (run.summary["drafter"] is None) == (given.get("drafter") == "none" or "baseline" in str(given))


def check_speedup(given, run):
    check_texts(given, run)
    assert rows_agree([run.summary])


def check_drafter(given, drafter):
    request = answer(Engine.load(given["target.path"], drafter, policy=Fixed(2)))
    assert request.token_ids == answer(baseline(given["target.path"])).token_ids and request.rounds[0].draft


def check_conversion(given, out):
    if "convert.drafter" in given:
        return check_drafter(given, out)
    ours, source = (baseline(path) for path in (out.absolute(), tiny()))
    kinds = {weight.kind for name, weight in ours.target.checkpoint.weights.items() if ".experts." in name}
    prompt = answer(source).prompt_ids
    assert given["convert.experts"] in kinds and answer(ours).prompt_ids == prompt
    rounded, exact = (forward(engine.target, prompt)[0].flatten() for engine in (ours, source))
    assert torch.cosine_similarity(rounded, exact, 0) > 0.9


def is_ratio(figures):
    return figures["speedup"] == pytest.approx(figures["spec_tps"] / figures["baseline_tps"])


def rows_agree(rows):
    return rows and all(row["identical"] and is_ratio(row) for row in rows)


# What must hold in the summary of each task that keeps no texts.
HOLDS = {
    "ablate": lambda s: {"DFlash", "vanilla"} <= {v["head"] for v in s["variants"] if 1 <= v["accepted_length"] <= 8},
    "compare": lambda s: rows_agree(s["rows"]) and len({row["policy"] for row in s["rows"]}) == 2,
    "doctor": lambda s: s["tried"] and not s["sound"] and s["accepted_length"] < 1.25,  # after one step of training
    "peer": lambda s: (r := s["ratios"]["decode"])["ratio"] == pytest.approx(r["our_tps"] / r["peer_tps"]),
    "plan": lambda s: s["fits"] and all(0 < sum(d["bytes"].values()) <= s["memory_bytes"] for d in s["devices"]),
    "predict": lambda s: 0 < s["speedup_low"] <= s["speedup"] <= min(s["speedup_high"], s["accepted_length"]),
    "replay": lambda s: s["policies"] and all(p["speedup"] > 0 and p["accepted_length"] >= 1 for p in s["policies"]),
    "selftest": lambda s: s["problems"] == 0 and all(back_end["cases"] for back_end in s["back_ends"]),
    "speeds": lambda s: rows_agree(s["targets"]),
    "tune": lambda s: is_ratio(s) and s["command"] and not any("error" in row for row in s["rows"]),
    "traffic": lambda s: rows_agree(s["loads"]) if "loads" in s else s["identical"] and s["first_token"]["turns"],
}


def run_and_check(cli, capsys, given):
    task, out = task_of(given), Path(given["out"])
    if task == "serve":
        body = {"messages": [{"role": "user", "content": "Hi"}]}
        status, reply = serve(cli, words(given), lambda client: client(CHAT, body))
        message = reply["choices"][0]["message"]
        said = (message.get("reasoning_content") or "") + (message["content"] or "")
        assert status == 200 and said == answer(baseline(given["target.path"])).text
        return
    capsys.readouterr()
    error = cli(*words(given))
    assert "not sound" in error if task == "doctor" else error is None, given
    if task == "chat":
        assert answer(baseline(given["target.path"])).text in capsys.readouterr().out
    elif task == "convert":
        check_conversion(given, out)
    elif task in ("train", "adapt"):
        check_drafter(given, out / "drafter")
    elif task == "generate":
        check_texts(given, Run(out))
    elif task in ("bench", "sweep"):
        for folder in [out / str(job) for job in range(4)] if "--multirun" in given else [out]:
            check_speedup(given, Run(folder))
    else:
        assert HOLDS[task](Run(out).summary), given


def marked(page):
    """Adapting starts from the shipped drafter, whose own target is downloaded."""
    adapts = any({"task=adapt", "+experiment=speeds"} & {*line} for line in commands(page))
    return pytest.param(page, marks=[pytest.mark.hub] * adapts)


@pytest.mark.slow
@pytest.mark.parametrize("page", [marked(page) for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_its_commands_give_the_right_results(cli, capsys, monkeypatch, tmp_path, tmp_path_factory, page):
    """The manual's own drafter and its transformers model run in tests/spec/test_extending.py."""
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    monkeypatch.setattr("experiments.trace.LEAST_ROUNDS", 1)
    (tmp_path / "p.jsonl").write_text('"Hi"\n"Why?"')
    (tmp_path / "turns.jsonl").write_text('{"turns": ["Hi", "Why?"]}')
    (tmp_path / "ids.jsonl").write_text("".join(f'{{"prompt_ids": [{n}]}}\n' for n in range(1, 5)))
    model, trained = (tmp_path_factory.getbasetemp() / name for name in ("manual.gguf", "manual"))
    if not trained.exists():
        assert cli("task=convert", f"target.path={tiny()}", f"out={model}") is None
        assert cli(*words(shrunk(["task=train", f"out={trained}"], model, "null"))) is None
    for number, line in enumerate(commands(page)):
        out = [] if any(word.startswith("out=") for word in line) else [f"out={number}"]
        run_and_check(cli, capsys, shrunk([*line, *out], model, trained / "drafter"))


def example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return code


@pytest.mark.slow
@pytest.mark.hub
def test_the_python_example_prints_the_targets_text_and_a_speedup(smollm2, capsys):
    exec(example("python.md"), names := {})
    engine, printed = names["engine"], capsys.readouterr().out
    plain = Engine(engine.target, engine.tokenizer)
    text = plain.generate("Tell me a joke.", max_new_tokens=24, temperature=0.8, seed=1).text
    assert text and printed.startswith(text) and float(printed.removeprefix(text)) > 0


def test_the_serving_example_prints_the_targets_text(llama, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with in_process(Engine.load(llama, None)) as client:
        exec(example("serving.md").replace("8000", str(client.port)), {})
    assert capsys.readouterr().out == Engine.load(llama, None).generate("Name three rivers.", max_new_tokens=24).text


def test_it_names_every_setting():
    manual = "".join(page.read_text() for page in PAGES)
    internal = ("target.name", "target.preset", "drafter.name", "policy.name", "hardware.name")
    groups = {key.partition(".")[0] for key in known_keys() if "." in key} - {"target", "drafter", "policy", "hardware"}
    keys = [key for key in known_keys() if not key.startswith(internal) and key not in groups]
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_its_links_lead_somewhere():
    sources = [
        file for package in ("target", "drafter", "spec", "experiments") for file in (ROOT / package).rglob("*.py")
    ]
    in_code = re.findall(r"(docs/\w[\w-]*\.md)#?([\w-]*)", "".join(file.read_text() for file in sources))
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
        for file, place in links + in_code * (page.name == "README.md"):
            linked = page.parent / file if file else page
            assert linked.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if place else []
            assert not place or place in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], place
