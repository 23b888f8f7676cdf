"""The manual's commands run, its links lead somewhere, and it names every setting."""

import io
import re
import shlex

import pytest

from spec import Engine
from spec.cli.overrides import known_keys
from spec.server.service import Service
from tests.files import tiny
from tests.serving import in_process
from tests.support import ROOT, llama_cpp_prefix

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Every command runs on a tiny GLM, and briefly. These replace what it says for the same keys.
SMALL = "max_new_tokens=3 ignore_eos=true repeats=1 threads=1 prompts=p.jsonl device=cpu".split()
TRAINING = "conversations=6 answer_tokens=6 steps=1 batch=2 draft_vocab=32 scored=0 layers=1 start=null".split()
BY_TASK = {
    "train": [f"train.{setting}" for setting in TRAINING],
    "ablate": [*(f"train.{setting}" for setting in TRAINING), "ablate.blocks=[]", "max_new_tokens=12"],
    "compare": ["compare.policies=[fixed:2,tree:3]"],
    "doctor": ["max_new_tokens=40"],
    "selftest": ["selftest.only=[add]", "selftest.architectures=[]"],
    "traffic": ["traffic.clients=[2]"],
    "serve": ["server.port=0", "prompts=null"],
    "sweep": ["sweep.speeds=[100]"],
}


def commands(page):
    """Those that are written out in full, and need no more than this machine."""
    text = re.sub(r"\\\n\s*", "", page.read_text())
    lines = [
        shlex.split(line, comments=True) for line in re.findall(r"^ *python -m spec\.run (.*)", text, re.MULTILINE)
    ]
    return [line for line in lines if not any(re.match(r"\[|--config-dir|.*distilgpt2|.*\$\(", word) for word in line)]


def shrunk(line, model, drafter):
    given = dict(word.partition("=")[::2] for word in line)
    task = given.get("task") or {"paper": "ablate", "glm_dspark": "sweep"}.get(given.get("+experiment"))
    if task == "predict":
        return line
    model = tiny() if task == "convert" else model
    small = [*SMALL, f"target.path={model}", *BY_TASK.get(task, ())]
    small += [f"drafter.path={drafter}"] * ("drafter" not in given and "baseline" not in str(line))
    small += [f"drafter.path={model}"] * (given.get("drafter") == "model")
    small += [f"compare.drafters=[{drafter}]"] * ("ROW" in given.get("compare.drafters", ""))
    small += ["train.minutes=null", "train.corpus=null", "train.domains=[]", "target.quant=null"] * (task == "train")
    small += ["drafter=mtp,ngram"] * ("--multirun" in given) + ["prompts=null"] * ("prompt" in given)
    small += ["ignore_eos=false"] * ("regex" in given)
    small += [f"peer.build={llama_cpp_prefix()}", "peer.drafter=null"] if task == "peer" else []
    given |= dict(word.partition("=")[::2] for word in small)
    return [f"{key}={value}" if value else key for key, value in given.items()]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_its_commands_run(cli, monkeypatch, tmp_path, tmp_path_factory, page):
    """The manual's own drafter and its transformers model run in tests/spec/test_extending.py."""
    monkeypatch.setattr(Service, "work", lambda self: None)
    monkeypatch.setattr("spec.tasks.serve.signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    monkeypatch.setattr("experiments.trace.LEAST_ROUNDS", 1)
    (tmp_path / "p.jsonl").write_text('"Hi"\n"Why?"')
    model, trained = (tmp_path_factory.getbasetemp() / name for name in ("manual.gguf", "manual"))
    if not trained.exists():
        assert cli("task=convert", f"target.path={tiny()}", f"out={model}") is None
        assert cli(*shrunk(["task=train", f"out={trained}"], model, "null")) is None
    for number, line in enumerate(commands(page)):
        out = [] if any(word.startswith("out=") for word in line) else [f"out={number}"]
        error = cli(*shrunk([*line, *out], model, trained / "drafter"))
        assert error is None or ("task=doctor" in line and "not sound" in error), line


def example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return code


@pytest.mark.hub
def test_the_python_example_runs(smollm2, capsys):
    exec(example("python.md"), {})
    assert len(capsys.readouterr().out) > 10


def test_the_serving_example_runs(llama, capsys, monkeypatch):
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
    for page in PAGES:
        for file, place in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / file if file else page
            assert linked.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if place else []
            assert not place or place in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], place
