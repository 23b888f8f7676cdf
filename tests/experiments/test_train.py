import json
import logging
import random
import re
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drafter.train.examples import Example
from drafter.train.optimizer import orthogonalise
from drafter.train.trainer import Trainer
from drafter.train.vocabulary import Vocabulary
from experiments.training.corpus import read_corpus
from experiments.training.fit import split
from experiments.training.openers import DOMAINS, opener
from spec import Engine, Fixed, Run
from tests.support import PAIR, ROOT, forward, slow

SMALL = "task=train", "train.layers=2", "train.head_dim=8", "train.mlp=32", "train.answer_tokens=40"


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """A chart costs more than most of these runs, so only the test that looks at one draws it."""
    if request.function is not test_training_learns_and_the_loop_agrees:
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def prompted(tmp_path):
    lines = [json.dumps({"prompt_ids": [n % 48, n // 48, 7]}) for n in range(100)]
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    return *SMALL, f"target.path={PAIR / 'target'}", "prompts=p.jsonl", "train.conversations=100", "train.precision=f32"


def weights(run):
    return load_file(Path(run) / "drafter" / "model.safetensors")


def rounds_in_the_loop(run, **options):
    """Returns the rounds that the engine takes for a run's held-out answers, and those that training counted."""
    engine = Engine.load(PAIR / "target", Path(run) / "drafter", policy=Fixed(7), dtype="float32", **options)
    _, held_out = split(read_corpus(Path(run) / "corpus").examples, 128)
    requests = [engine.generate(e.tokens[: e.prompt].tolist(), max_new_tokens=40) for e in held_out]
    return sum(len(request.rounds) for request in requests), 39 * len(held_out) / Run(run).summary["accepted_length"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [
        ("train.draft_vocab=40", "train.rank=16"),
        slow(("train.draft_vocab=40", "train.rank=16", "train.precision=bf16")),
        ("train.method=dflash2", "train.rank=16"),
        ("train.method=dspine", "train.rank=16"),
        ("train.method=eagle3",),
    ],
    ids=["dspark", "bf16", "dflash2", "dspine", "eagle3"],
)
def test_training_learns_and_the_loop_agrees(cli, tmp_path, prompted, extra):
    assert cli(*prompted, *extra, "train.steps=60", "train.batch=6", "train.window=16", "out=o") is None
    log = [json.loads(line) for line in (tmp_path / "o" / "log.jsonl").read_text().splitlines()]
    assert log[-1]["loss"] < 0.8 * log[0]["loss"] and log[-1]["accepted_length"] > max(1.7, log[0]["accepted_length"])
    engine, training = rounds_in_the_loop("o")
    assert engine == pytest.approx(training, rel=0.05)
    assert (tmp_path / "o" / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [
        ("train.precision=bf16",),
        ("train.loss=paper", "train.optimizer=adamw", "train.markov=rnn", "train.window=0"),
        ("train.method=dspine", "train.steps=12"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(cli, tmp_path, monkeypatch, prompted, extra):
    arguments, update = (*prompted, "train.steps=6", *extra), Trainer.update
    monkeypatch.setattr("experiments.training.fit.SAVE_SECONDS", -1)
    assert cli(*arguments, "out=whole") is None

    def interrupted(trainer, *shares):
        if trainer.done == 3:
            raise KeyboardInterrupt
        return update(trainer, *shares)

    monkeypatch.setattr(Trainer, "update", interrupted)
    assert cli(*arguments, "out=broken") == 130
    done = []
    monkeypatch.setattr(
        Trainer, "update", lambda trainer, *shares: done.append(trainer.done) or update(trainer, *shares)
    )
    (tmp_path / "broken/corpus/00001.safetensors").unlink()
    assert "`train.mlp` differs" in cli(*arguments, "train.mlp=64", "out=broken")
    assert "`train.seed` differs" in cli(*arguments, "seed=5", "out=broken")
    assert cli(*arguments, "out=broken") is None
    assert done == [*range(3, Run("whole").summary["settings"]["train"]["steps"])]
    torch.testing.assert_close(weights("whole"), weights("broken"))


@pytest.mark.slow
def test_the_target_writes_its_own_prompts(cli, tmp_path, glm):
    assert (
        cli(*SMALL, f"target.path={glm}", "train.conversations=6", "train.steps=2", "train.taps=[0,2]", "out=o") is None
    )
    examples = read_corpus(tmp_path / "o" / "corpus").examples
    assert len({tuple(example.tokens.tolist()) for example in examples}) == 6
    target = Engine.load(glm, None).target
    for example in examples:
        logits, taps = forward(target, example.tokens[:-1].tolist(), [0, 2, 3])
        assert torch.equal(example.states, taps.bfloat16())
        assert torch.equal(logits.argmax(-1)[example.prompt - 1 :], example.tokens[example.prompt :])
    engine = Engine.load(glm, tmp_path / "o" / "drafter", policy=Fixed())
    assert engine.generate("Hi", max_new_tokens=5, ignore_eos=True).rounds[0].draft
    last = max(domains := [example.domain for example in reversed(examples)], key=domains.count)
    one = "train.corpus=o", f"train.domains=[{last}]", "train.steps=1"
    assert cli(*SMALL[:-1], f"target.path={glm}", *one, "out=one") is None
    assert list(Run("one").summary["accepted_by_domain"]) == [last]


def test_every_opener_can_be_filled_in():
    rng = random.Random(0)
    for domain in DOMAINS.values():
        for text in domain.openers:
            start, ending = opener(rng, domain._replace(openers=[text]), ["Some {words} here."])
            assert start.strip() and "…" not in start + (ending or "")
    assert sum(domain.share for domain in DOMAINS.values()) == 100


@pytest.mark.slow
def test_computed_states_give_the_same_drafter(cli, tmp_path, prompted, caplog):
    """Another run's corpus serves too, even if it lacks the wanted taps."""
    line = *prompted, "train.steps=3", "train.taps=[1,2]"
    assert cli(*line, "out=disk") is None and cli(*line, "train.states=computed", "out=computed") is None
    assert cli(*line, "train.taps=[0]", "out=other") is None
    reusing = (word for word in line if not word.startswith(("prompts", "train.answer_tokens")))
    caplog.clear()
    assert cli(*reusing, "train.corpus=other", "out=reused") is None and "computed at each step" in caplog.text
    torch.testing.assert_close(weights("computed"), weights("disk"))
    torch.testing.assert_close(weights("reused"), weights("disk"))
    sizes = [(tmp_path / run / "corpus/00000.safetensors").stat().st_size for run in ("computed", "disk")]
    assert 10 * sizes[0] < sizes[1] and not (tmp_path / "reused" / "corpus").exists()


@pytest.mark.slow
def test_a_budget_in_minutes_sets_the_corpus_and_the_schedule(cli, monkeypatch, caplog, prompted):
    """The clock is ours: a step takes a second, and all else next to nothing."""
    now, shares, backward, update = [0.0], [], Trainer.backward, Trainer.update
    monkeypatch.setattr(time, "monotonic", lambda: now.append(now.pop() + 1e-3) or now[0])
    monkeypatch.setattr(
        "experiments.training.plan.step_seconds", lambda loop, requests, prompt, _: 0.01 * requests * prompt
    )
    monkeypatch.setattr(Trainer, "backward", lambda trainer: now.append(now.pop() + 1) or backward(trainer))
    monkeypatch.setattr(Trainer, "update", lambda trainer, *own: shares.append(own) or update(trainer, *own))
    line = [word for word in prompted if "conversations" not in word]
    with caplog.at_level(logging.INFO, "experiments"):
        assert cli(*line, "train.minutes=0.5", "out=o") is None
    assert 27 < now[0] < 32 and shares[0][0] == 0 and shares[-1][1] == 1 and 20 < len(shares) < 30
    summary, said = Run("o").summary, re.search(r"Estimate: (\d+) seconds and \S+ [kM]B.* (\d+) conv", caplog.text)
    assert int(said[1]) == pytest.approx(28, abs=2) and int(said[2]) == summary["conversations"] + summary["held_out"]
    assert len(Path("o/log.jsonl").read_text().splitlines()) == 12
    assert "Drop one" in cli(*line, "train.minutes=1", "train.steps=5", "out=both")


def test_a_run_that_cannot_fit_the_disk_is_refused_at_once(cli, prompted):
    assert "train.states=computed" in cli(*prompted, "train.conversations=1000000000", "train.states=disk", "out=o")


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(cli, monkeypatch, tmp_path, prompted):
    update, good = Trainer.update, {}

    def spoiling(trainer, *shares):
        good.update({name: tensor.detach().bfloat16() for name, tensor in trainer.student.tensors().items()})
        update(trainer, *shares)
        if trainer.done == 3:
            trainer.student.parameters["fc.weight"].data[0, 0] = torch.nan

    monkeypatch.setattr("experiments.training.fit.SAVE_SECONDS", -1)
    monkeypatch.setattr(Trainer, "update", spoiling)
    error = cli(*prompted, "train.steps=9", "out=o")
    assert "finite at step 4" in error and "after step 2 is kept" in error and "train.start=o/last-good" in error
    torch.testing.assert_close(load_file(tmp_path / "o/last-good/model.safetensors"), good)
    assert not (tmp_path / "o" / "drafter").exists()


@pytest.mark.slow
def test_the_worked_example_of_a_loss_and_a_head(cli, monkeypatch, prompted):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert len((ROOT / "examples/own_training.py").read_text().splitlines()) <= 40
    own = "train.loss=own_training.Focal", "train.head=own_training.Repeats"
    assert "do not fit" in cli(*prompted, *own, "train.loss_options.beta=2", "out=o")
    assert "subclass of spec.Head" in cli(*prompted, "train.head=own_training.Focal", "out=o")
    assert cli(*prompted, *own, "train.loss_options.gamma=2", "train.steps=30", "out=o") is None
    engine, training = rounds_in_the_loop("o", drafter_head="own_training.Repeats")
    assert engine == pytest.approx(training, rel=0.05) and Run("o").summary["accepted_length"] > 1.3
    using = f"target.path={PAIR / 'target'}", "drafter.path=o/drafter", "prompt_ids=[1,2]", "max_new_tokens=4"
    assert "Name its class in drafter.head" in cli(*using, "out=refused")
    assert cli(*using, "drafter.head=own_training.Repeats", "out=used") is None
    examined = "task=doctor", "drafter.head=own_training.Repeats", "max_new_tokens=70", "ignore_eos=true", "out=doctor"
    cli(*using, *examined)
    assert Run("doctor").summary["tried"]

    def only_repeats(self, hidden, previous, logits, ids):
        return logits + 1e4 * (ids == previous[:, None])

    monkeypatch.setattr("own_training.Repeats.forward", only_repeats)
    engine = Engine.load(PAIR / "target", "o/drafter", policy=Fixed(3), drafter_head="own_training.Repeats")
    request = engine.generate([1, 2], max_new_tokens=8)
    assert request.rounds[0].draft == request.token_ids[:1] * 3


def test_a_sample_of_the_vocabulary_stands_for_all_of_it():
    examples, rng = [Example(torch.arange(6).repeat(3), 2, torch.empty(0))], random.Random(0)
    vocabulary, weights = Vocabulary(torch.arange(48), torch.arange(48)), torch.zeros(48)
    for _ in range(2000):
        columns, offsets = vocabulary.choose(examples, 20, rng)
        assert len(columns) == 20 and set(range(6)) <= set(columns.tolist())
        weights[columns] += offsets.exp() / 2000
    assert (weights - 1).abs().max() < 0.2


def test_orthogonalise():
    matrix = torch.randn(60, 20, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 10, 20)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrix) - u @ vh, 2) < 0.35


@pytest.mark.slow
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
