"""Other people's drafters, policies and targets, and many runs at once."""

import json
import re
import shlex

import pytest
import torch

from spec import Engine, Fixed, Run, Runs, UserError
from tests.support import PAIR, ROOT, command, fixed_engine, forward, save_model

TINY = f"target.path={PAIR / 'target'}", "prompt_ids=[1,2,1]", "max_new_tokens=20"


@pytest.mark.slow
def test_the_manuals_drafter_runs_from_outside_the_checkout(tmp_path):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    for name, text in zip(("echo.py", "drafter/echo.yaml", "policy/half.yaml"), blocks, strict=False):
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).write_text(text)
    result = command(*shlex.split(blocks[3])[3:], *TINY, "out=o", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    run = Run(tmp_path / "o")
    assert (run.summary["drafter"]["name"], run.summary["policy"], run.summary["k"]) == ("Echo", "half", 4)
    assert run.summary["identical"] and run.rounds["drafted"].max() <= 2 and run.rounds["accepted"].any()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}, {"temperature": 1, "rule": "ratio"}])
def test_a_model_accepts_all_of_its_own_drafts(glm, sampling):
    engine = Engine.load(glm, "model", drafter_path=glm, policy=Fixed(5), prefill_chunk=2)
    request = engine.generate([1, 2, 3], max_new_tokens=37, ignore_eos=True, seed=0, **sampling)
    assert [round.accepted for round in request.rounds] == [5] * 6


def test_a_small_model_drafts_its_own_greedy_text(llama, tmp_path):
    """Its vocabulary is padded otherwise than the target's."""
    for vocab in (260, 288):
        save_model(small := tmp_path / str(vocab), "Qwen3", vocab_size=vocab)
        target, request = Engine.load(small, None).target, None
        engine = Engine.load(llama, "model", drafter_path=small, policy=Fixed(3))
        request = engine.generate([1, 263, 3], max_new_tokens=12, ignore_eos=True)
        assert (
            request.tokens == Engine.load(llama, None).generate([1, 263, 3], max_new_tokens=12, ignore_eos=True).tokens
        )
        at = 4
        for round in request.rounds:
            text = [token * (token < vocab) for token in request.tokens[:at] + round.draft[:-1]]
            assert forward(target, text)[0][-3:, :264].argmax(-1).tolist() == round.draft
            at += round.length
    tokenizer = json.loads((small / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": tokenizer["model"]["vocab"]["b"], "b": tokenizer["model"]["vocab"]["a"]}
    (small / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="another vocabulary: its token"):
        fixed_engine(llama, "model", drafter_path=small)


@pytest.mark.slow
@pytest.mark.hub
def test_distilgpt2_runs_through_the_adapter():
    engine = Engine.load("distilbert/distilgpt2", "ngram", policy=Fixed(4), prefill_chunk=5, context=128)
    request = engine.generate("The cat sat on the mat. The dog ran off. Then", max_new_tokens=24)
    model, prompt = engine.target.architecture.model, torch.tensor([request.prompt_ids])
    assert request.tokens == model.generate(prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    assert any(round.accepted > 0 for round in request.rounds) and any(
        r.accepted < len(r.draft) for r in request.rounds
    )


def test_the_adapter_gives_a_drafter_the_engines_taps(cli):
    for name in ("true", "false"):
        assert cli(*TINY, f"drafter.path={PAIR}", "policy=fixed", f"target.adapter={name}", f"out={name}") is None
    adapted, native = ([r["draft"] for r in Run(name).generations["rounds"][0]] for name in ("true", "false"))
    assert adapted == native and "transformers" in Run("true").summary["target"]["caveats"][0]


@pytest.mark.slow
def test_a_sliding_window_rewinds_and_trains(cli, tmp_path):
    model = save_model(tmp_path / "m", "Mistral", sliding_window=6)
    options = "train.layers=1", "train.conversations=4", "train.answer_tokens=8", "train.steps=2", "prompt_ids=[1,2]"
    assert cli("task=train", "target.path=m", *options, "out=o") is None
    request = Engine.load("m", "o/drafter", policy=Fixed()).generate([1, 2, 3], max_new_tokens=20, ignore_eos=True)
    assert model(torch.tensor([request.tokens])).logits[0, 2:-1].argmax(-1).tolist() == request.token_ids


@pytest.mark.slow
def test_a_failed_job_costs_no_other(cli, tmp_path):
    problem = cli("--multirun", "task=bench", *TINY, f"drafter.path={PAIR}", "policy.k=1,9,3", "out=many")
    runs = Runs("many")
    assert "policy.k=9" in problem and list(runs.table["job"]) == ["0", "1", "2"]
    assert "past the drafter's trained block" in runs.table["error"][1]
    assert runs.table.dropna(subset="speedup")["policy.k"].tolist() == [1, 3]
    assert runs.rounds.groupby("policy.k")["drafted"].max().to_dict() == {1: 1, 3: 3}
    page = (tmp_path / "many" / "report.html").read_text()
    assert "2 of 3 jobs" in page and "data:image/png" in page and (tmp_path / "many" / "runs.csv").exists()
    assert "already in use" in cli("--multirun", "task=bench", *TINY, "drafter=ngram", "policy.k=1", "out=many")
    assert (tmp_path / "many" / "report.html").read_text() == page
    assert "already in use" in cli("--multirun", *TINY, "drafter=ngram", "policy.k=1", "out=many/0")
