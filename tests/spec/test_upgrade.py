"""An unfinished run outlives new weights for the shipped drafter, and never mixes the two."""

import json
import shutil
from pathlib import Path

import pytest

from spec import Run
from tests.spec.test_inputs import TARGET, begun, files, flip, outcome  # noqa: F401

SHIPPED = "target=smollm2", "target.preset.source=pair/target", "prompts=p.jsonl", "max_new_tokens=8", "policy=fixed"
SHIPPED += "seed=1", "threads=1"
REFIT = *TARGET, "task=train", "train.start=shipped", "train.conversations=6", "train.answer_tokens=6", "train.steps=2"


@pytest.fixture(autouse=True)
def shipped(files, tmp_path, monkeypatch):  # noqa: F811
    for module in ("drafter.dspark.load", "spec.tasks.upgrade"):
        monkeypatch.setattr(f"{module}.SHIPPED", tmp_path / "pair")


def stored(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def as_version_1(folder):
    record = json.loads((path := Path(folder, "settings.json")).read_text())
    path.write_text(json.dumps({key: value for key, value in record.items() if key != "inputs"}))


@pytest.mark.slow
@pytest.mark.parametrize("line", [SHIPPED, REFIT], ids=["generate", "refit"])
def test_it_begins_again_and_keeps_its_work(cli, monkeypatch, caplog, line):
    begun(cli, monkeypatch, *line)
    before = stored("o")
    shutil.copy("pair/model.safetensors", "earlier.safetensors")
    flip("pair/model.safetensors")
    assert "thinking" in cli(*line, "thinking=false", "out=o") and stored("o") == before  # another command

    assert cli(*line, "out=o") is None and "begins again" in caplog.text
    assert cli(*line, "out=new") is None
    assert outcome("o") == outcome("new") and stored("o.earlier-drafter") == before

    shutil.copy("earlier.safetensors", "pair/model.safetensors")
    assert cli(*line, "out=o.earlier-drafter") is None and "Resuming" in caplog.text


@pytest.mark.parametrize(
    "line, noted, again",
    [(SHIPPED, True, False), (SHIPPED, False, True), (REFIT, False, False), ((*TARGET, "drafter=none"), False, False)],
)
def test_only_a_run_of_other_weights_begins_again(cli, monkeypatch, caplog, line, noted, again):
    begun(cli, monkeypatch, *line)
    if not noted:
        as_version_1("o")
    assert cli(*line, "out=o") is None and Run("o").summary
    assert (Path("o.earlier-drafter").exists(), "Resuming" in caplog.text) == (again, not again)


def test_nothing_is_overwritten(cli, monkeypatch):
    begun(cli, monkeypatch, *SHIPPED)
    flip("pair/model.safetensors")
    Path("o.earlier-drafter").mkdir()
    assert "o.earlier-drafter away first" in cli(*SHIPPED, "out=o")
