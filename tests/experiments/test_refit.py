"""Going on from another drafter, and the files that a run leaves for other programs."""

import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drafter.train.loss import Distill
from experiments.training.corpus import read_corpus
from spec import Engine, Fixed, Run
from tests.files import tiny
from tests.support import GOLDEN, PAIR, methods

BRIEF = "task=train", "train.conversations=40", "train.answer_tokens=24", "prompts=p.jsonl", "train.precision=f32"
NEW = *BRIEF, "train.steps=1", "train.layers=1", "train.head_dim=8", "train.mlp=32"
TARGET = f"target.path={PAIR / 'target'}"
PAIRS = [PAIR, GOLDEN / "e2e_zlab", methods("e2e_dflash2"), methods("e2e_dspine"), methods("e2e_eagle3_deepspec")]


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt_ids": [n, 3, 7]}) + "\n" for n in range(40)))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def drafts(target, drafter):
    engine = Engine.load(target, drafter, policy=Fixed(3), dtype="float32")
    return [round.draft for round in engine.generate([1, 3, 7], max_new_tokens=24, ignore_eos=True).rounds]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_a_refit_starts_where_the_published_drafter_is(cli, pair):
    """With a rate of zero there is no gain, so the run keeps the drafter that it was given."""
    target = pair / "target"
    assert cli(*BRIEF, f"target.path={target}", f"train.start={pair}", "train.steps=1", "train.lr=0", "out=o") is None
    summary = Run("o").summary
    engine = Engine.load(target, pair, policy=Fixed(summary["settings"]["train"]["block"]), dtype="float32")
    held_out = read_corpus(Path("o/corpus")).examples[: summary["held_out"]]
    requests = [engine.generate(example.tokens[:3].tolist(), max_new_tokens=24) for example in held_out]
    length = sum(len(request.token_ids) - 1 for request in requests) / sum(len(request.rounds) for request in requests)
    assert summary["accepted_length"] == summary["before"]["accepted_length"] == pytest.approx(length, rel=0.05)
    assert summary["kept"] == "start" and length > 1.2 and drafts(target, "o/drafter") == drafts(target, pair)


@pytest.mark.slow
def test_a_refit_keeps_the_better_drafter(cli, capsys, monkeypatch):
    assert cli(*NEW, TARGET, "train.steps=8", "train.draft_vocab=32", "out=first") is None
    assert cli("task=convert", TARGET, "drafter.path=first/drafter", "convert.drafter=speculators", "out=copy") is None
    refit = *BRIEF, TARGET, "train.steps=30", "train.lr=0.012", "train.start=copy"
    assert cli(*refit, "train.draft_vocab=44", "train.window=8", "out=better") is None
    better = Run("better").summary
    assert better["before"]["accepted_length"] == Run("first").summary["accepted_length"] < better["accepted_length"]
    assert better["kept"] == "trained" and len(load_file("better/drafter/model.safetensors")["d2t"]) == 44
    assert " before and " in capsys.readouterr().out

    monkeypatch.setattr(Distill, "weights", lambda *_: -1.0)  # so that it unlearns
    assert cli(*refit, "train.start=better/drafter", "train.steps=6", "train.lr=0.1", "out=worse") is None
    assert Run("worse").summary["kept"] == "start" and "no gain" in capsys.readouterr().out
    torch.testing.assert_close(*(load_file(f"{run}/drafter/model.safetensors") for run in ("worse", "better")))
    assert "has mlp = 32" in cli(*refit, "train.mlp=64", "out=other") and not Path("other").exists()
    assert "never overwritten" in cli(
        "task=convert", TARGET, "drafter.path=copy", "convert.drafter=speculators", "out=copy"
    )


def test_a_reduced_vocabulary_comes_with_its_rows_of_the_head(cli):
    assert cli(*NEW, TARGET, "train.draft_vocab=32", "out=o") is None
    tensors, target = load_file("o/drafter/model.safetensors"), load_file(PAIR / "target/model.safetensors")
    ids = tensors["d2t"] + torch.arange(32)
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], ids)
    assert torch.equal(tensors["lm_head.weight"], target["lm_head.weight"][ids].bfloat16())


@pytest.mark.slow
def test_gguf_files_serve_as_the_target_and_as_the_start(cli):
    """speculators reads a target's ends from safetensors, so the export for it gets a copy of them."""
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    assert cli(*NEW, "target.path=m.gguf", "train.draft_vocab=32", "train.taps=[0,1]", "out=o") is None
    config = json.loads(Path("o/drafter/config.json").read_text())
    assert config["speculators_config"]["verifier"]["name_or_path"] == "m"
    assert (
        cli("task=convert", "target.path=m.gguf", "drafter.path=o/drafter", "convert.drafter=speculators", "out=e")
        is None
    )
    config = json.loads(Path("e/config.json").read_text())
    ends = load_file(Path(config["speculators_config"]["verifier"]["name_or_path"]) / "model.safetensors")
    for name, tensor in load_file(tiny() / "model.safetensors").items():
        if name in ("model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"):
            torch.testing.assert_close(ends.pop(name).float(), tensor.float(), atol=0.02 * tensor.abs().max(), rtol=0)
    assert not ends
    assert (
        cli("task=convert", "target.path=m.gguf", "drafter.path=o/drafter", "convert.drafter=f32", "out=d.gguf") is None
    )
    assert cli(*BRIEF, "target.path=m.gguf", "train.start=d.gguf", "train.steps=1", "train.lr=0", "out=again") is None
    assert drafts("m.gguf", "again/drafter") == drafts("m.gguf", "d.gguf")


@pytest.mark.parametrize(
    "choice, programs",
    [
        ("train.markov=vanilla", []),
        ("train.portable=false", ["vLLM"]),
        ("train.markov=gated", ["vLLM", "llama.cpp"]),
        ("train.method=eagle3", ["llama.cpp"]),
    ],
)
def test_what_other_programs_cannot_run_is_named_before_training(cli, monkeypatch, caplog, choice, programs):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("experiments.tasks.train.resumable", interrupted)
    with caplog.at_level(logging.WARNING):
        assert cli(*NEW, TARGET, "train.draft_vocab=32", choice, "out=o") == 130
    assert [message.split()[0] for message in caplog.messages if " cannot run " in message] == programs
