import json
import random

import pytest
import torch
from safetensors.torch import load_file

from drafter.dspark.recipe import Recipe
from drafter.dspark.trainer import Trainer
from drafter.train.examples import Example
from drafter.train.optimizer import orthogonalise
from experiments.tasks.train import split
from experiments.training.corpus import read_corpus
from spec import Engine, Fixed, Run
from spec.bench import metrics
from tests.support import PAIR, forward, open_target

SMALL = "task=train", "train.layers=2", "train.head_dim=8", "train.mlp=32", "train.rank=16", "train.answer_tokens=40"


@pytest.fixture
def prompted(tmp_path):
    lines = [json.dumps({"prompt_ids": [n % 48, n // 48, 7]}) for n in range(100)]
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    return (
        *SMALL,
        f"target.path={PAIR / 'target'}",
        "prompts=p.jsonl",
        "train.conversations=100",
        "train.draft_vocab=40",
    )


def test_training_learns_and_the_loop_agrees(cli, tmp_path, prompted):
    assert cli(*prompted, "train.steps=100", "train.window=16", "out=o") is None
    log = [json.loads(line) for line in (tmp_path / "o" / "log.jsonl").read_text().splitlines()]
    assert log[-1]["loss"] < 0.7 * log[0]["loss"] and log[-1]["accepted_length"] > max(2, log[0]["accepted_length"])
    engine = Engine.load(PAIR / "target", tmp_path / "o" / "drafter", policy=Fixed())
    _, held_out = split(read_corpus(tmp_path / "o" / "corpus"))
    rounds = [r for e in held_out for r in engine.generate(e.tokens[: e.prompt].tolist(), max_new_tokens=40).rounds]
    assert metrics.acceptance(rounds)["rounds"] == pytest.approx(
        39 * len(held_out) / Run("o").summary["accepted_length"], rel=0.05
    )


@pytest.mark.parametrize(
    "extra", [(), ("train.loss=paper", "train.optimizer=adamw", "train.markov=rnn", "train.window=0")]
)
def test_a_resumed_run_equals_an_unbroken_one(cli, tmp_path, monkeypatch, prompted, extra):
    arguments, step = (*prompted, "train.steps=6", *extra), Trainer.step
    assert cli(*arguments, "out=whole") is None

    def interrupted(trainer):
        if trainer.done == 3:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", interrupted)
    assert cli(*arguments, "out=broken") == 130
    done = []
    monkeypatch.setattr(Trainer, "step", lambda trainer: done.append(trainer.done) or step(trainer))
    (tmp_path / "broken/corpus/00001.safetensors").unlink()
    assert "`train.mlp` differs" in cli(*arguments, "train.mlp=64", "out=broken")
    assert "`train.seed` differs" in cli(*arguments, "seed=5", "out=broken")
    assert cli(*arguments, "out=broken") is None
    assert done == [3, 4, 5]
    whole, broken = (load_file(tmp_path / name / "drafter" / "model.safetensors") for name in ("whole", "broken"))
    torch.testing.assert_close(whole, broken)


def test_the_target_writes_its_own_prompts(cli, tmp_path, glm):
    assert (
        cli(*SMALL, f"target.path={glm}", "train.conversations=6", "train.steps=2", "train.taps=[0,2]", "out=o") is None
    )
    examples = read_corpus(tmp_path / "o" / "corpus")
    assert len({tuple(example.tokens.tolist()) for example in examples}) == 6
    for example in examples:
        logits, taps = forward(Engine.load(glm, None).target, example.tokens[:-1].tolist(), [0, 2, 3])
        assert torch.equal(example.states, taps.bfloat16())
        assert torch.equal(logits.argmax(-1)[example.prompt - 1 :], example.tokens[example.prompt :])
    engine = Engine.load(glm, tmp_path / "o" / "drafter", policy=Fixed())
    assert engine.generate("Hi", max_new_tokens=5, ignore_eos=True).rounds[0].draft


def test_going_on_from_a_drafter(cli, tmp_path, prompted):
    assert cli(*prompted, "train.steps=30", "train.scored=20", "out=first") is None
    assert cli(*prompted, "train.steps=1", "train.lr=0", "train.start=first/drafter", "out=same") is None
    first, same = (load_file(tmp_path / name / "drafter" / "model.safetensors") for name in ("first", "same"))
    torch.testing.assert_close(first, same)
    wider = "train.draft_vocab=48", "train.steps=1", "train.lr=0", "train.start=first/drafter"
    assert cli(*prompted[:-1], *wider, "out=wider") is None
    assert Run("wider").summary["accepted_length"] > 0.9 * Run("first").summary["accepted_length"] > 1.2
    assert "has width = 32" in cli(*prompted, "train.mlp=64", "train.start=first/drafter", "out=other")
    assert not (tmp_path / "other").exists()


def test_a_sample_of_the_vocabulary_stands_for_all_of_it():
    target, tokens = open_target(PAIR / "target"), torch.arange(6).repeat(3)
    states = forward(target, tokens[:-1].tolist(), [1, target.architecture.depth])[1]
    examples, rng = [Example(tokens, 2, states)], random.Random(0)
    trainer = Trainer(target, examples, Recipe(layers=1, taps=[1], scored=20))
    weights = torch.zeros(48)
    for _ in range(2000):
        columns, offsets = trainer._choose(examples, rng)
        assert len(columns) == 20 and set(range(6)) <= set(columns.tolist())
        weights[columns] += offsets.exp() / 2000
    assert (weights - 1).abs().max() < 0.2


def test_orthogonalise():
    matrix = torch.randn(60, 20, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 10, 20)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrix) - u @ vh, 2) < 0.35


def test_the_papers_ablations(cli, tmp_path, glm):
    (tmp_path / "p.txt").write_text("One\nTwo\n")
    small = *SMALL[1:-1], "train.answer_tokens=12", "train.conversations=6", "train.steps=2", "train.block=3"
    arguments = "+experiment=paper", f"target.path={glm}", *small, "ablate.blocks=[2]", "prompts=p.txt", "out=o"
    assert cli(*arguments, "max_new_tokens=12", "ignore_eos=true") is None
    summary = Run("o").summary
    variants = [(v["head"], v["block"], len(v["accepted_by_position"])) for v in summary["variants"]]
    assert variants == [(head, 3, 3) for head in ("DFlash", "vanilla", "gated", "rnn")] + [
        ("DFlash", 2, 2),
        ("vanilla", 2, 2),
    ]
    assert len(summary["calibration"]) == 3 and summary["scheduling"][-1]["policy"] == "auto"
    assert "5.33 (GSM8K)" in (tmp_path / "o" / "report.html").read_text()
