"""Every format opens as commit 44950bc wrote it, and unfinished work resumes to the result that it would have had."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

from spec import Engine, Fixed, Run, Runs
from tests.released.cases import COMMON, CONVERT, PROMPTS, RUNS, STORED, TRAIN, seeded_rounds, undated

EXPECTED = json.loads((STORED / "expected.json").read_text())


def keys_of(value, prefix=""):
    """Every path of keys. Lists count by their first item."""
    if isinstance(value, list) and value:
        return keys_of(value[0], prefix)
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in (prefix + name, *keys_of(item, f"{prefix}{name}."))}


def texts(run):
    rounds = run.rounds[["prompt", "drafted", "accepted", "length"]]
    return run.generations.drop(columns="rounds").to_dict("list"), rounds.to_dict("list")


def test_seeded_runs_give_the_same_tokens_and_rounds():
    """That release's drafters ignored the last request's penalty, so its rejected drafts may differ."""
    found, expected = seeded_rounds(), copy.deepcopy(EXPECTED["rounds"])
    for requests in (*found.values(), *expected.values()):
        for round in requests[-1][1]:
            round[0] = len(round[0]), round[0][: round[1]]
    assert found == expected


def test_run_folders_open():
    runs = Runs(STORED / "finished")
    assert list(runs.runs) == ["bench", "sweep", "replay", "generate"] and runs.table["error"].isna().all()
    assert runs.generations["prompt_ids"].tolist() == PROMPTS * 3
    assert set(runs.sweep["kind"]) == {"measured", "paced", "modelled"}
    assert {"draft_seconds", "target_seconds", "observe_seconds", "host_seconds"} < set(runs.rounds)
    assert runs.runs["bench"].summary["identical"] is True


@pytest.mark.parametrize("task", RUNS)
def test_an_unfinished_run_resumes_with_every_key(cli, stored, caplog, task):
    journal = stored / "unfinished" / task / "unfinished.jsonl"
    first, *entries = journal.read_text().splitlines(keepends=True)
    (head := json.loads(first))["facts"].pop("the machine has", None)  # a timed run is otherwise tied to its CPU
    journal.write_text("".join([json.dumps(head), "\n", *entries]))
    lines = journal.with_name("generations.jsonl")
    begun = lines.read_bytes() if lines.exists() else None
    assert cli(*RUNS[task], f"out=unfinished/{task}") is None and "Resuming" in caplog.text

    ours, theirs = Run(f"unfinished/{task}"), Run(f"finished/{task}")
    assert keys_of(theirs.summary) <= keys_of(ours.summary) and not journal.exists()
    if begun:
        (columns, rounds), (their_columns, their_rounds) = texts(ours), texts(theirs)
        assert their_columns.items() <= columns.items() and rounds == their_rounds
        assert lines.read_bytes().startswith(begun)
    if task in ("sweep", "replay"):
        assert list(ours.sweep) == list(theirs.sweep)
        assert (ours.folder / "speedup.png").exists() and (ours.folder / "report.html").exists()


def test_a_trace_replays(cli, stored):
    assert cli(*RUNS["replay"], "replay.trace=finished/replay", "out=o") is None
    ours, theirs = ({row["policy"]: row for row in Run(run).summary["policies"]} for run in ("o", "finished/replay"))
    assert list(ours) == list(theirs)
    for policy in ours.keys() - {"auto"}:
        assert ours[policy] == pytest.approx(theirs[policy])


def test_a_cost_profile_is_read(cli, stored, monkeypatch, caplog):
    """Its name and identity follow the machine, so those are taken from a new one."""
    monkeypatch.setenv("SPEC_CACHE", str(stored / "cache"))
    line = *COMMON, "policy=auto", "kernels=torch"
    assert cli(*line, "out=first") is None
    (file,) = Path("cache/costs-v1").iterdir()
    old = json.loads(Path("profile.json").read_text()) | {"identity": json.loads(file.read_text())["identity"]}
    old["curves"][0]["load"] = [9, 9]  # which no step here has, so it must come back unchanged
    file.write_text(json.dumps(old))
    assert cli(*line, "out=second") is None and "damaged" not in caplog.text
    curves = json.loads(file.read_text())["curves"]
    assert old["curves"][0] in curves and len(curves) > 1


@pytest.mark.parametrize("name", ["drafter", "drafter.gguf"])
def test_a_trained_drafter_drafts_as_it_did(stored, name):
    request = Engine.load("pair/target", name, policy=Fixed(), dtype="float32").generate(PROMPTS[0], max_new_tokens=24)
    assert [round.draft for round in request.rounds] == EXPECTED["trained_drafts"]


def test_training_resumes_from_its_corpus_and_state(cli, stored):
    corpus = Path("training/corpus/00000.safetensors").read_bytes()
    first = Path("training/log.jsonl").read_text()
    assert cli(*TRAIN, "out=training") is None
    assert Path("training/corpus/00000.safetensors").read_bytes() == corpus
    assert Path("training/log.jsonl").read_text().startswith(first)
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("training/drafter", "drafter"))
    torch.testing.assert_close(ours, theirs, atol=0.003, rtol=0.02)


def test_a_cached_standin_runs(stored, monkeypatch):
    """This one was built from a tiny Llama, and transformers gave that model's tokens."""
    monkeypatch.setenv("SPEC_CACHE", str(stored))
    request = Engine.load("glm_standin", None, dtype="float32", kernels="torch").generate(PROMPTS[0], max_new_tokens=8)
    assert request.tokens == EXPECTED["standin_tokens"]


def test_a_conversion_resumes_from_its_journal(cli, stored):
    undated(stored / "glm")
    assert json.loads(Path("conversion/glm.gguf.partial.json").read_text())["tensors"] > 5
    assert cli(*CONVERT, "out=conversion/glm.gguf") is None and cli(*CONVERT, "out=whole.gguf") is None
    assert [file.name for file in Path("conversion").iterdir()] == ["glm.gguf"]
    for ours, whole in zip(*(GGUFReader(file).tensors for file in ("conversion/glm.gguf", "whole.gguf")), strict=True):
        assert np.array_equal(ours.data, whole.data)
