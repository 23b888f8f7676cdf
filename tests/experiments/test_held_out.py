"""Which prompts a run trains on and which judge it, and what it takes from other runs."""

import json
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from drafter.dspark.load import SHIPPED
from drafter.train.loss import Distill
from drafter.train.trainer import Trainer
from experiments.ablation import calibration
from experiments.tasks import train
from experiments.trace import Trace
from experiments.training.corpus import read_corpus
from experiments.training.writer import Recorder
from spec import Run
from tests.support import GOLDEN, PAIR, altered

RECIPE = "steps=1 layers=1 heads=2 kv_heads=1 head_dim=8 mlp=8 rank=4 block=2 taps=[1]"
SHAPE = [f"train.{setting}" for setting in RECIPE.split()]
BRIEF = "task=train", f"target.path={PAIR / 'target'}", *SHAPE
OWN = *BRIEF, "prompts=p.jsonl", "train.answer_tokens=4"
VERSION_1, VERSION_2 = GOLDEN.with_name("released") / "training", GOLDEN.with_name("training_v2")


def prompts_of(examples):
    return [tuple(example.tokens[: example.prompt].tolist()) for example in examples]


@pytest.fixture(autouse=True)
def used(monkeypatch):
    """The prompts that the last run trained on, and those that its figures came from."""
    found, update, accepted = {}, Trainer.update, train.accepted

    def updating(trainer, *shares):
        found["trained"] = prompts_of(trainer.examples)
        update(trainer, *shares)

    def judging(student, states, examples, ranks):
        found["judged"] = prompts_of(examples)
        return accepted(student, states, examples, ranks)

    monkeypatch.setattr(Trainer, "update", updating)
    monkeypatch.setattr(train, "accepted", judging)
    monkeypatch.setattr("experiments.training.plan.step_seconds", lambda *_: 1e-3)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    return found


def write_prompts(numbers, category=lambda _: "all"):
    records = ({"prompt_ids": [n % 48, n // 48, 7], "category": category(n)} for n in numbers)
    Path("p.jsonl").write_text("\n".join(map(json.dumps, records)))


def numbers_of(prompts):
    return [low + 48 * high for low, high, _ in prompts]


def test_a_sorted_file_is_sampled_by_the_seed_with_each_category_in_proportion(cli, caplog, used):
    write_prompts(range(300), lambda n: ["math", "chat", "code"][n // 100])
    assert cli(*OWN, "train.conversations=120", "out=o") is None
    trained, judged = numbers_of(used["trained"]), numbers_of(used["judged"])
    assert Counter(n // 100 for n in trained) == dict.fromkeys(range(3), 36)
    assert Counter(n // 100 for n in judged) == dict.fromkeys(range(3), 4)
    assert len({*trained, *judged}) == 120 and 40 < sum(n % 100 >= 50 for n in trained + judged) < 80
    summary = Run("o").summary
    assert summary["conversations_by_domain"] == {"chat": 36, "code": 36, "math": 36}
    assert summary["held_out_by_domain"] == {"chat": 4, "code": 4, "math": 4}
    assert "108 conversations (chat 36, code 36, math 36), and holding out 12" in caplog.text
    assert cli(*OWN, "train.conversations=120", "seed=1", "out=other") is None
    assert len({*trained} & {*numbers_of(used["trained"])}) < 70


def test_a_repeated_prompt_takes_one_place_in_the_sample(cli, used):
    write_prompts([*[0] * 50, *range(20)])
    assert cli(*OWN, "train.conversations=20", "out=o") is None
    assert sorted(numbers_of(used["trained"] + used["judged"])) == [*range(20)]


@pytest.mark.parametrize("start", [(), (f"train.start={PAIR}",)], ids=["new", "refit"])
def test_one_prompt_gives_a_drafter_and_no_held_out_figure(cli, capsys, start):
    write_prompts([5, 5])
    line = [word for word in OWN if not start or word not in SHAPE[1:]]
    assert cli(*line, *start, "train.conversations=4", "out=o") is None
    summary = Run("o").summary
    assert (summary["accepted_length"], summary["held_out"], summary["kept"]) == (None, 0, "trained")
    assert "before" not in summary and "accepted_length" not in Path("o/log.jsonl").read_text()
    assert "is not measured" in capsys.readouterr().out and Path("o/drafter/config.json").exists()


@pytest.mark.slow
def test_a_refit_is_not_judged_on_what_any_earlier_run_trained_on(cli, used):
    write_prompts(range(60))
    trained, start = set(), ()
    for seed, conversations in enumerate([20, 30, 60]):
        assert cli(*OWN, *start, f"seed={seed}", f"train.conversations={conversations}", f"out={seed}") is None
        trained, start = trained | {*used["trained"]}, [f"train.start={seed}/drafter"]
        assert len(used["judged"]) == conversations // 10 and trained.isdisjoint(used["judged"])


@pytest.mark.slow
def test_ablations_are_not_judged_on_prompts_of_their_corpus(cli, llama, monkeypatch, used):
    monkeypatch.setattr("experiments.trace.LEAST_ROUNDS", 1)
    monkeypatch.setattr("experiments.tasks.ablate.HEADS", {"DFlash": "none", "vanilla": "vanilla"})
    write_prompts(range(12))
    assert cli(*OWN, f"target.path={llama}", "train.conversations=12", "out=first") is None
    line = *BRIEF, "task=ablate", f"target.path={llama}", "train.corpus=first", "prompts=p.jsonl", "ablate.blocks=[]"
    assert "only the prompts that are to judge" in cli(*line, "max_new_tokens=8", "out=all")
    write_prompts([0, 0, 1, 2, 3], lambda n: ["block", "head"][n % 2])
    assert cli(*line, "max_new_tokens=8", "ignore_eos=true", "out=o") is None
    assert min(numbers_of(used["trained"])) >= 4 and Run("o").summary["conversations"] == 7
    assert "block (category)" in Path("o/report.html").read_text()

    trace = Trace.read(Path("o/vanilla-2/trace.json"))
    trace.texts[:] = [trace.texts[n] for n in (0, 2)]
    once = calibration(trace)
    trace.texts.insert(0, trace.texts[0])  # which, dealt out in turn, would also be scored
    assert calibration(trace) == [pytest.approx(row) for row in once]


def tuned(folder):
    """Returns the target with one matrix changed after its first rows, as by a fine-tune."""
    name = "model.layers.1.self_attn.o_proj.weight"
    (matrix := load_file(PAIR / "target/model.safetensors")[name])[-8:] *= -3
    return f"target.path={altered(PAIR / 'target', folder / 'tuned', tensors={name: matrix})}"


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2, "new"])
def test_a_corpus_serves_another_target_only_when_asked(cli, tmp_path, version):
    write_prompts(range(4))
    assert version != "new" or cli(*OWN, "train.conversations=4", "out=first") is None
    line = *BRIEF, f"train.corpus={ {1: VERSION_1, 2: VERSION_2 / 'run', 'new': 'first'}[version] }"
    other = "target.quant=q8_0" if version == 2 else tuned(tmp_path)
    assert cli(*line, "out=same") is None
    assert "another target" in cli(*line, other, "out=o") and not Path("o").exists()
    assert cli(*line, other, "train.any_corpus=true", "out=o") is None


def test_an_earlier_releases_sorted_corpus_is_sampled_too(cli, used):
    assert cli(*BRIEF, f"train.corpus={VERSION_2 / 'run'}", "train.conversations=20", "out=o") is None
    assert Counter(n // 35 for n in numbers_of(used["trained"])) == {0: 9, 1: 9}
    assert (
        cli(*BRIEF, f"train.corpus={VERSION_2 / 'run'}", "train.conversations=20", "train.domains=[b]", "out=b") is None
    )
    assert len(used["trained"]) == 18 and min(numbers_of(used["trained"])) >= 35


def test_a_run_of_version_2_resumes_in_its_own_order_and_can_be_refitted(cli, tmp_path, used):
    """Commit e29db40 wrote that run, up to step 2, and the weights that it reached when it was not interrupted."""
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)
    shutil.copytree(PAIR / "target", "target")
    Path("run/corpus/00001.safetensors").unlink()
    line = *OWN, "target.path=target", "target.dtype=float32", "train.conversations=70"
    assert cli(*line, "train.steps=4", "out=run") is None and numbers_of(used["judged"]) == [*range(7)]
    ours, theirs = load_file("run/drafter/model.safetensors"), load_file("trained.safetensors")
    torch.testing.assert_close(ours, theirs, atol=0.003, rtol=0.02)
    assert numbers_of(prompts_of(read_corpus(Path("run/corpus")).examples)) == [*range(70)]

    Path("run/trained-prompts.json").unlink()  # which that release did not write
    assert cli(*line, "train.start=run/drafter", "out=refit") is None
    assert sorted(numbers_of(used["judged"])) == [*range(7)]


@pytest.mark.parametrize(
    "length, prompt, cause",
    [(3, 3, "9 of the corpus's 9 answers are empty"), (2, 0, "an empty prompt"), (0, 0, "an empty"), (3, 5, "lengths")],
)
def test_a_corpus_with_nothing_to_learn_says_so(cli, length, prompt, cause):
    tokens = torch.tensor(random.Random(0).choices(range(48), k=9 * length), dtype=torch.int64)
    Path("c").mkdir()
    shard = {"tokens": tokens, "lengths": torch.tensor([[length, prompt]] * 9)}
    save_file(shard, "c/00000.safetensors", {"format_version": "2"})
    assert cause in cli(*BRIEF, "train.corpus=c", "train.any_corpus=true", "out=o")


@pytest.mark.slow
def test_a_loss_that_never_was_finite_is_not_blamed_on_the_rate(cli, monkeypatch):
    write_prompts(range(4))
    monkeypatch.setattr(Recorder, "observe", lambda recorder, *_: recorder.pool.fill_(torch.nan))
    assert "train.lr is not the cause" in cli(*OWN, "train.conversations=4", "out=states")
    monkeypatch.setattr(Distill, "weights", lambda *_: torch.nan)
    assert "not finite before any training" in cli(*OWN, "train.conversations=4", "out=loss")


@pytest.mark.slow
def test_a_trained_drafter_holds_no_local_path(cli, tmp_path, monkeypatch):
    private = tmp_path / "alice"
    shutil.copytree(PAIR / "target", private / "model")
    write_prompts(range(4))
    shutil.move("p.jsonl", private)
    (tmp_path / "weighed.py").write_text(
        "from drafter.train.loss import Distill\nclass Own(Distill):\n    def __init__(self, files): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    line = *BRIEF, f"target.path={private / 'model'}"
    own = f"prompts={private / 'p.jsonl'}", "train.conversations=4", "train.answer_tokens=4"
    assert cli(*line, *own, "out=alice/first") is None
    lengths = iter([1, 2])  # a gain, so that the run keeps what it trained
    monkeypatch.setattr(train, "accepted", lambda *_: {"accepted_length": next(lengths), "accepted_by_domain": {}})
    loss = "train.loss=weighed.Own", f"train.loss_options.files=[{private / 'p.jsonl'}]"
    assert cli(*line, *loss, "train.corpus=alice/first", f"train.start={private / 'first/drafter'}", "out=o") is None
    assert cli("task=convert", line[-1], "drafter.path=o/drafter", "convert.drafter=speculators", "out=export") is None
    for file in [*Path("o/drafter").iterdir(), *(private / "first/drafter").iterdir()]:
        assert b"alice" not in file.read_bytes() and tmp_path.name.encode() not in file.read_bytes(), file
    config, exported = (json.loads(Path(folder, "config.json").read_text()) for folder in ("o/drafter", "export"))
    recipe, digests = config["spec"]["training"], config["spec"]["digests"]
    assert (recipe["corpus"], recipe["start"], recipe["loss_options"]) == ("first", "drafter", {"files": ["p.jsonl"]})
    assert config["speculators_config"]["verifier"]["name_or_path"] == "model"
    assert [*digests] == ["target", "corpus", "start"] and len({*digests.values()}) == 3
    assert Path(exported["speculators_config"]["verifier"]["name_or_path"]).samefile(private / "model")
    head = "train.head=spec.Head", f"train.head_options.table={private / 'p.jsonl'}"
    assert "Make it relative" in cli(*line, *own, *head, "out=head")


def test_the_shipped_drafter_holds_no_path():
    text = (SHIPPED / "config.json").read_text()
    assert re.findall(r'"[^"\n]*[/\\~][^"\n]*"', text) == ['"HuggingFaceTB/SmolLM2-135M-Instruct"']
