"""A setting is honoured, refused or warned of."""

import pytest

from spec import Drafter, Run
from spec.cli.overrides import is_group, known_keys
from spec.cli.task import TASKS
from spec.cli.unused import CASES, GROUPS, matches
from spec.loading.options import conf_folder
from tests.files import tiny
from tests.support import PAIR

KEYS = [key for key in known_keys() if not is_group(key) and not key.startswith("target.preset")]


class Mine(Drafter):
    block = 1

    def propose(self, texts, k):
        raise AssertionError("no run starts")


@pytest.fixture
def checked(cli, monkeypatch):
    """Checks a command line, and runs nothing."""
    monkeypatch.setattr("spec.run.run_task", lambda *_: None)
    return lambda line: cli(*line.split())


def test_every_setting_has_a_task_and_every_name_a_setting():
    assert [key for key in KEYS if not any(matches(key, f"task out {task.reads}") for task in TASKS.values())] == []
    names = " ".join([*GROUPS.values(), *(case.keys for case in CASES), *(task.reads for task in TASKS.values())])
    assert [name for name in names.split() if not any(matches(key, name) for key in KEYS)] == []


@pytest.mark.parametrize(
    "line",
    [
        "drafter=none drafter.path=d",
        "drafter=none drafter._target_=mine.Mine",
        f"drafter._target_={__name__}.Mine drafter.path=d",
        f"drafter._target_={__name__}.Mine drafter.rope_theta=5",
        "drafter.options.block=2",
        "policy.options.share=2",
        "policy._target_=spec.Fixed policy.threshold=0.3",
        "policy._target_=spec.Fixed policy.options.k=1 policy.k=2",
        "target=smollm2_1_7b drafter.borrow=true",
        "split=heads",
        "task=train temperature=1",
        "task=doctor stop=a",
        "task=serve regex=a",
        "task=replay json_schema={}",
        "task=sweep regex=a",
        "task=traffic tool_choice=required",
        "task=peer device=cuda",
        "task=convert target.template=t",
        "task=convert convert.drafter=f16 drafter.quant=q8_0",
        "task=plan offload.layers=1",
        "task=plan device=cuda",
        "task=plan predict.bits=2",
        "task=plan hardware=h200 hardware.count=2 split=heads",
        "task=predict hardware=m4 offload.experts=3",
        "task=predict context=32768",
        "task=predict predict.bits=4 target.quant=q8_0",
        "task=predict drafter=ngram drafter.path=d",
        "task=predict policy.threshold=0.3 policy=threshold policy.threshold=0.2",
    ],
)
def test_what_would_change_the_result_is_refused(checked, line):
    key = line.split()[-1].partition("=")[0]
    error = checked(line)
    assert "cannot take effect" in error and key.startswith(error.split()[1])


@pytest.mark.parametrize(
    "line",
    [
        "drafter=none policy.k=2",
        "drafter=ngram drafter.borrow=true",
        "top_k=5",
        "repeats=2",
        "draft_forced=false",
        "train.steps=5",
        "server.api_key=secret",
        "prompt_ids=[1] thinking=false",
        "task=traffic server.port=1",
        "task=train drafter.path=d",
        "task=plan temperature=1",
        "task=replay replay.trace=t prompt=a",
        "task=selftest target.path=m",
        "task=predict predict.k=2 policy.k=3",
        "-m drafter=none,dspark drafter.path=d",
    ],
)
def test_what_is_harmless_gets_a_warning(checked, caplog, line):
    assert checked(line) is None
    (message,) = caplog.messages
    assert message.startswith(f"{line.split()[-1].partition('=')[0]} has no effect") and "secret" not in message


@pytest.mark.slow
def test_the_shipped_configs_use_all_that_they_give(checked, caplog, tmp_path):
    (tmp_path / "drafter").mkdir()
    (tmp_path / "drafter" / "mine.yaml").write_text("_target_: mine.Mine\noptions: {file: '${drafter.path}'}")
    lines = [f"+experiment={file.stem}" for file in (conf_folder() / "experiment").iterdir()]
    lines += ["task=serve top_k=5", "--config-dir . drafter=mine drafter.path=d", "task=plan hardware=h200 policy.k=2"]
    assert [checked(line) for line in lines] == [None] * len(lines) and caplog.messages == []


@pytest.mark.slow
def test_what_the_model_lacks(cli, llama, tmp_path, caplog):
    dense, plan = (f"target.path={llama}", "drafter=none"), ("task=plan", "hardware=h200")
    assert "has no routed experts" in cli(*plan, *dense, "offload.experts=1")
    assert "has no routed experts" in cli("task=predict", "hardware=h200", dense[0], "predict.expert_bits=2")
    assert "thinking cannot take effect" in cli(*dense, "target.template=none", "thinking=true")
    assert cli(*plan, *dense, "target.indexer=false", "out=a") is None and "no latent attention" in caplog.text
    assert cli(*plan, f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "drafter.d2t=ids", "out=b") is None
    assert "drafter.d2t has no effect" in caplog.text
    assert cli("task=convert", f"target.path={tiny()}", "convert.experts=q8_0", "out=q.gguf") is None
    for task in ("plan", "predict"):
        line = f"task={task}", "hardware=h200", "target.path=q.gguf", "drafter=ngram"
        assert "target.quant cannot take effect" in cli(*line, "target.quant=q4_0")
        assert "Choose from: q8_0" in cli(*line, "target.quant=q4_k")


@pytest.mark.slow
def test_a_plan_offloads_and_a_forecast_drops_the_indexer(cli, glm):
    plan = "task=plan", "hardware=h200", f"target.path={glm}", "drafter=none"
    assert cli(*plan, "out=whole") is None and cli(*plan, "offload.experts=9", "out=part") is None
    whole, part = (Run(out).summary for out in ("whole", "part"))
    moved = whole["devices"][0]["bytes"]["target weights"] - part["devices"][0]["bytes"]["target weights"]
    assert moved == 2 * 10 * 3 * 32 * 64 * 4 <= part["host_bytes"] and whole["host_bytes"] == 0

    line = "task=predict", "hardware=h200", "target=glm_5_2", "predict.context=12048"
    assert cli(*line, "out=sparse") is None and cli(*line, "target.indexer=false", "out=dense") is None
    assert Run("dense").summary["step_bytes"] - Run("sparse").summary["step_bytes"] == 10_000 * 78 * 576 * 2
