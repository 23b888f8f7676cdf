"""A target with no known drafter still gets an answer, and drafter=mix takes any partner."""

import pytest

from spec import Engine, Fixed, Run, Tree, UserError
from spec.loading import options
from spec.loading.options import Preset
from tests.deepseek import tiny_v4
from tests.files import as_gguf, tiny
from tests.support import PAIR, save_model, slow

TARGET = PAIR / "target"
BRIEF = "prompt_ids=[1,2,1,2]", "max_new_tokens=12", "ignore_eos=true", "repeats=1"
COPYING = {"prompt": [7] * 20, "max_new_tokens": 25, "logit_bias": {7: 100}}  # which only lookup foresees


@pytest.mark.parametrize(
    "task",
    [
        "task=bench",
        slow("task=sweep sweep.speeds=[100]"),
        slow("task=replay"),
        slow("task=traffic traffic.clients=[1]"),
    ],
)
def test_a_timed_task_falls_back_and_names_what_drafted(cli, caplog, monkeypatch, task):
    monkeypatch.setattr("experiments.trace.LEAST_ROUNDS", 1)
    assert cli(*task.split(), f"target.path={TARGET}", *BRIEF, "out=o") is None
    assert Run("o").summary["drafter"]["name"] == "n-gram" and "so this uses drafter=ngram" in caplog.text


@pytest.mark.slow
def test_a_table_and_a_plan_fall_back(cli, capsys):
    line = "task=compare", f"target.path={TARGET}", *BRIEF, "compare.policies=[fixed]"
    assert cli(*line, "out=o") is None and {row["drafter"][:6] for row in Run("o").summary["rows"]} == {"n-gram"}
    assert cli("task=plan", f"target.path={TARGET}") is None and "Drafter: lookup" in capsys.readouterr().out


@pytest.mark.parametrize(
    "line", ["task=bench drafter=dspark", "task=compare compare.drafters=[dspark]", "task=convert convert.drafter=f16"]
)
def test_nothing_stands_in_for_a_dspark_that_is_asked_for(cli, line):
    assert "No drafter is known" in cli(*line.split(), f"target.path={TARGET}")


def test_python_falls_back_and_says_so(caplog):
    assert Engine.load(TARGET).bench([[1, 2, 1]], max_new_tokens=4, repeats=1)["drafter_name"] == "n-gram"
    assert [record.levelname for record in caplog.records if "drafter=ngram" in record.message] == ["WARNING"]
    with pytest.raises(UserError, match="No drafter is known"):
        Engine.load(TARGET, "dspark")


@pytest.mark.slow
def test_a_deepseek_file_with_no_drafter_uses_lookup_and_mixes_its_mtp_file(caplog):
    assert Engine.load(target := tiny_v4("v4-tiny.gguf")).drafter.name == "n-gram" and "drafter.path" in caplog.text
    assert Engine.load(target, "mix", drafter_path=tiny_v4("v4-tiny-mtp.gguf")).drafter.name == "n-gram + MTP"


@pytest.mark.parametrize("policy", [Fixed(3), slow(Tree(3, nodes=5))], ids=["chain", "tree"])
@pytest.mark.parametrize("partner", ["folder", "preset", slow("gguf"), slow("mtp"), "none"])
def test_mix_takes_any_partner_and_keeps_the_text(monkeypatch, tmp_path, partner, policy):
    target, path, name = TARGET, None, "n-gram + small model"
    if partner == "folder":
        path = TARGET
    elif partner == "gguf":
        as_gguf(save_model(target := tmp_path / "hf", "Llama"), path := tmp_path / "small.gguf")
    elif partner == "preset":
        preset = Preset("tiny", str(TARGET), small_model=str(TARGET), without_dspark="model")
        monkeypatch.setattr("spec.api.presets", lambda: options.presets() | {"tiny": preset})
        target = "tiny"
    else:
        target, name = (tiny(), "n-gram + MTP") if partner == "mtp" else (TARGET, "n-gram")
    engine, plain = Engine.load(target, "mix", drafter_path=path, policy=policy), Engine.load(target, None)
    assert engine.drafter.name == name
    fresh = {"prompt": [1, 2, 3], "max_new_tokens": 40, "ignore_eos": True}
    assert (request := engine.generate(**fresh)).token_ids == plain.generate(**fresh).token_ids
    assert bool(request.rounds[0].draft) == (partner != "none" or request.token_ids[0] in fresh["prompt"])
    assert {round.accepted for round in engine.generate(**COPYING).rounds} == {3}


@pytest.mark.slow
def test_a_small_model_on_the_command_line(cli):
    line = f"target.path={TARGET}", f"drafter.path={TARGET}", "task=bench", *BRIEF
    assert cli(*line, "drafter=mix", "policy=fixed", "out=o") is None
    assert Run("o").summary["drafter_name"] == "n-gram + small model" and Run("o").summary["identical"]
    assert "keeps its own embedding" in cli(*line, "drafter=mix", "drafter.borrow=true")
    assert "add drafter=model" in cli(*line)
