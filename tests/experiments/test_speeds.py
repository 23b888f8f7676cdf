"""task=speeds, and what a sweep's report says first."""

import json
import logging

import pandas as pd
import pytest

from drafter.adapt import store
from experiments.report import answer
from experiments.report.speeds import findings_of, points_of
from experiments.tasks import adapt, speeds
from spec import Run, Runs
from spec.cli.settings import Settings
from target.base.errors import UserError
from tests.experiments.test_adapt import twins
from tests.support import PAIR, ROOT


@pytest.mark.parametrize(
    "entry, name, path, quant",
    [
        ("smollm2", "smollm2", None, None),
        ("smollm2_1_7b:q4_0", "smollm2_1_7b", None, "q4_0"),
        (f"{PAIR}:none", "", str(PAIR), "none"),
        ("someone/model-GGUF:q4_0", "", "someone/model-GGUF:q4_0", None),
        ("a:b.gguf", "", "a:b.gguf", None),
    ],
)
def test_an_entry_names_a_target_and_its_packing(tmp_path, entry, name, path, quant):
    target = speeds.settings_for(entry, Settings("speeds"), tmp_path).target
    assert (target.name, target.path, target.quant) == (name, path, quant) and bool(target.preset.label) == bool(name)


@pytest.mark.parametrize(
    "setting, cause",
    [
        ("speeds.targets=[]", "at least one target"),
        ("speeds.targets=[smollm2,smollm2]", "only once"),
        ("speeds.targets=[smollm2:q5]", "q5"),
        ("speeds.targets=[missing.gguf]", "speeds.targets has missing.gguf"),
        ("target=smollm2", "it times speeds.targets"),
        ("drafter=ngram", "it times speeds.targets"),
    ],
)
def test_a_mistake_is_refused_before_any_work(cli, tmp_path, setting, cause):
    assert cause in cli("+experiment=speeds", setting, "out=o") and not (tmp_path / "o").exists()


@pytest.mark.slow
def test_it_adapts_each_model_once_resumes_and_survives_a_failed_target(cli, tmp_path, monkeypatch, caplog):
    old, new = twins(PAIR / "target", tmp_path)
    monkeypatch.setattr(adapt, "USUAL", adapt.USUAL | {"answer_tokens": 16, "conversations": 12, "domains": ["math"]})
    timed, bench = [], speeds.bench

    def failing(engine, *rest):
        timed.append(engine.target.quant)
        if problem := {2: KeyboardInterrupt(), 4: UserError("It does not fit.")}.get(len(timed)):
            raise problem
        return bench(engine, *rest)

    monkeypatch.setattr(speeds, "bench", failing)
    line = "+experiment=speeds", f"speeds.targets=[{new},{new}:q8_0,{new}:q4_0]", "prompt=abc", "max_new_tokens=8"
    line += f"adapt.source={PAIR}", f"adapt.source_target={old}", "adapt.minutes=0.01", "ignore_eos=true", "out=o"
    with caplog.at_level(logging.INFO):
        assert cli(*line) is not None
    assert caplog.text.index("takes about 1 minute") < caplog.text.index("task=adapt makes one")
    first = (tmp_path / "o" / "0" / "summary.json").read_bytes()
    assert cli(*line) is None and timed == ["none", "q8_0", "q8_0", "q4_0"]
    assert (tmp_path / "o" / "0" / "summary.json").read_bytes() == first
    assert len([*store.store_folder().rglob("*.safetensors")]) == 1

    run, own = Run("o"), Runs("o").runs
    measured = run.sweep.query("kind == 'measured'")
    assert [*measured["curve"]] == ["new, f32", "new, q8_0"] and set(run.sweep["kind"]) == {"measured", "modelled"}
    assert [*measured["speedup"]] == pytest.approx([own[job].summary["speedup"] for job in "01"])
    assert all(own[job].summary["identical"] and own[job].summary["drafter_name"] == "DSpark" for job in "01")
    assert "new, q4_0 is left out. It does not fit." in (tmp_path / "o" / "report.html").read_text()


def row(name, tps, speedup, low, high, **pricing):
    figures = {"curve": name, "baseline_tps": tps, "speedup": speedup, "speedup_low": low, "speedup_high": high}
    terms = {"tau": 2, "t": 1 / tps, "v": 1.25, "h": 0.001, "o": 0.001} | pricing
    return figures | {"adaptive": False, "identical": True, "pricing": terms}


def test_the_line_has_the_median_of_each_term():
    rows = [row("a", 10, 2, 1.9, 2.1, tau=3), row("b", 100, 1, 0.9, 1.1, v=2), row("c", 400, 0.8, 0.7, 0.9, o=0.009)]
    line = {point.target_tps: point.speedup for point in points_of(rows) if point.kind == "modelled"}
    assert line[100] == pytest.approx(2 * 0.01 / (1.25 * 0.009 + 0.001))
    assert findings_of(rows)[0] == "Speculation gains on 1 of the 3 targets that were timed, and loses on 1."
    assert {point.kind for point in points_of([rows[0] | {"adaptive": True}])} == {"measured"}


@pytest.mark.parametrize(
    "low, high, pays, bet",
    [
        (1.75, 1.9, "Speculation pays", "is more than 1.7x"),
        (1.2, 1.6, "Speculation pays", "is less than 1.7x"),
        (0.9, 1.8, "It is not clear", "cannot be told from 1.7x"),
        (0.5, 0.9, "Speculation does not pay", "is less than 1.7x"),
        (None, None, "It is not clear", "cannot be told from 1.7x"),
    ],
)
def test_the_answer_follows_the_intervals(low, high, pays, bet):
    curve = json.loads((ROOT / "notebooks" / "sample_run" / "summary.json").read_text())["curves"][0]
    curve |= {"speedup_low": low, "speedup_high": high}
    point = {"curve": curve["curve"], "kind": "paced", "speedup": 1.8, "speedup_low": low, "speedup_high": high}
    near, far = (pd.DataFrame([point | {"target_tps": tps}]).astype({"speedup_low": float}) for tps in (16.5, 19))
    assert answer.opening(curve, near).startswith(pays) and bet in answer.on_the_bet(curve, near)[1]
    assert "no point at 16 t/s" in answer.on_the_bet(curve, far)[1]
