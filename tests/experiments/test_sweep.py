import json
from itertools import count
from types import SimpleNamespace

import pandas as pd
import pytest

from experiments.best_k import Search
from experiments.curves import sweep_curve
from experiments.pricing import Pricing
from experiments.report.findings import pacing_sentence
from experiments.report.sweep import points_table
from spec import Engine, Fixed, Run, Sampling
from spec.prompts.records import Job
from target.base.progress import progress
from target.step.capture import captured
from tests.support import PAIR, Scripted, fixed_engine


def test_break_even_is_where_the_speedup_is_one():
    pricing = Pricing(tau=2, t=0.01, v=1.5, h=0.001, o=0.004)
    assert pricing.speedup(1 / 0.011) == pytest.approx(2 * 0.011 / 0.019)
    assert pricing.break_even() == (pytest.approx(200), None)
    assert pricing.speedup(200) == pytest.approx(1)
    assert Pricing(2, 0.01, 1.5, 0.001, pricing.overhead_for(130)).break_even()[0] == pytest.approx(130)


@pytest.mark.parametrize("tau, o, reason", [(1.2, 0.004, "even a slow target loses"), (2, 0.001, "every speed wins")])
def test_no_crossing_has_a_reason(tau, o, reason):
    speed, why = Pricing(tau, 0.01, 1.5, 0.001, o).break_even()
    assert speed is None and reason in why


@pytest.fixture
def tick(monkeypatch):
    """Moves a simulated clock, on which a pass costs 10 ms plus 2 for each extra row."""
    clock = SimpleNamespace(now=0.0)

    def tick(seconds=2e-6):
        clock.now += seconds
        return clock.now

    for module in ("spec.engine.stopwatch", "spec.bench.timing"):
        monkeypatch.setattr(f"{module}.perf_counter", tick)
    monkeypatch.setattr("spec.engine.verifier.captured", lambda kernels, step: priced(kernels, step, tick))
    return tick


@pytest.mark.parametrize("speeds, draft", [([], 0.004), ([], 0.0005), ([20, 300], 0.004)])
def test_a_sweep_recovers_known_costs(llama, tick, speeds, draft):
    """A round yields three tokens."""
    sampling = Sampling(max_new_tokens=13, ignore_eos=True)
    drafter = Scripted(Engine.load(llama, None).generate([1], max_new_tokens=200, ignore_eos=True).tokens, 3, right=2)
    propose = drafter.propose
    drafter.propose = lambda *arguments: tick(draft) and propose(*arguments)
    curve = sweep_curve(fixed_engine(llama, drafter), [Job([1], sampling, "all")], speeds, repeats=1)

    assert curve.figures["speedup"] == pytest.approx(3 * 0.010 / (0.016 + draft), rel=0.01)
    assert curve.figures["break_even_tps"] == pytest.approx((3 - 1.6) / draft, rel=0.05)
    assert curve.figures["paced_error"] < 0.01
    paced = [point for point in curve.points if point.kind == "paced"]
    if speeds:
        assert [point.target_tps for point in paced] == pytest.approx(speeds, rel=0.01)
    else:
        assert min(point.speedup for point in paced) < 1 < max(point.speedup for point in paced)


def drifting_sweep(llama, tick, monkeypatch, slowness, speeds):
    """Sweeps on a machine whose n-th pass takes `slowness(n)` times as long as usual."""
    passes = count()

    def busy(kernels, step):
        return priced(kernels, step, lambda seconds: tick(seconds * slowness(next(passes))))

    tokens = Engine.load(llama, None).generate([1], max_new_tokens=200, ignore_eos=True).tokens
    monkeypatch.setattr("spec.engine.verifier.captured", busy)
    drafter = Scripted(tokens, 3, right=2)
    propose = drafter.propose
    drafter.propose = lambda *arguments: tick(0.004) and propose(*arguments)
    engine = fixed_engine(llama, drafter)
    monkeypatch.setattr(engine.target.kernels, "keep_awake", lambda: tick(2e-4))
    return sweep_curve(engine, [Job([1], Sampling(max_new_tokens=37, ignore_eos=True), "all")], speeds, repeats=3)


@pytest.mark.parametrize("before, after", [(1, 1.8), (1.8, 1)])
def test_paced_points_keep_their_speed_when_the_machines_changes(llama, tick, monkeypatch, before, after):
    curve = drifting_sweep(
        llama, tick, monkeypatch, lambda n: before + (after - before) * min(n / 600, 1), [16, 1e6, 300]
    )
    paced = [point for point in curve.points if point.kind == "paced"]
    assert [point.target_tps for point in paced] == pytest.approx([16, 300], rel=0.04)
    true = [3 / speed / (1.6 / speed + 0.004) for speed in (16, 300)]
    assert [point.speedup for point in paced] == pytest.approx(true, rel=0.04)
    assert pacing_sentence(curve.figures).startswith("There is no point at 1e+06 t/s")


def test_a_paced_point_that_misses_its_speed_says_so(llama, tick, monkeypatch):
    """The machine slows down faster than pacing can follow."""
    curve = drifting_sweep(llama, tick, monkeypatch, lambda n: 1.01**n, [40])
    (speed,) = (point.target_tps for point in curve.points if point.kind == "paced")
    assert speed < 38 and f"gave {speed:.1f} for 40 t/s" in pacing_sentence(curve.figures)
    assert "paced, missed 40 t/s" in points_table(pd.DataFrame(curve.points), [curve.figures]).terminal()


def test_a_first_prompt_that_ends_at_once_costs_no_paced_point(llama, tick):
    engine = fixed_engine(llama, Scripted(Engine.load(llama, None).generate([1], max_new_tokens=9).tokens * 30, 3))
    jobs = [Job([1], Sampling(max_new_tokens=most, ignore_eos=True), "all") for most in (1, 7)]
    (asked,) = sweep_curve(engine, jobs, [200], repeats=1).figures["asked_speeds"]
    assert asked["target_tps"] == pytest.approx(200, rel=0.02)


@pytest.mark.parametrize("draft, most_k, best", [(0.001, 8, 5), (0.001, 3, 2), (0.012, 8, 1)])
def test_a_sweep_finds_the_k_that_measures_best(llama, tick, draft, most_k, best):
    """Every sixth token is drafted wrongly, and each draft has its cost."""
    tokens = Engine.load(llama, None).generate([1], max_new_tokens=400, ignore_eos=True).tokens
    drafter = Scripted([token ^ (n % 6 == 1) for n, token in enumerate(tokens)], 8)
    propose = drafter.propose
    drafter.propose = lambda texts, k: tick(draft * k) and propose(texts, k)
    engine, sampling = fixed_engine(llama, drafter), {"max_new_tokens": 61, "ignore_eos": True}
    jobs = [Job([1], Sampling(**sampling), "all")]
    curve = sweep_curve(engine, jobs, [50], repeats=1, search=Search(most_k, jobs))
    assert engine.policy == Fixed(best) and curve.figures["k"] == best

    measured = {}
    for k in range(1, most_k + 1):
        engine.policy = Fixed(k)
        measured[str(k)] = engine.bench([[1]], repeats=1, **sampling)["speedup"]
    assert curve.figures["modelled_speedup_by_k"] == pytest.approx(measured, rel=0.03)
    assert max(measured, key=measured.get) == str(best)


@pytest.mark.slow
def test_the_job_says_which_k_it_found_unless_one_is_given(cli, capsys):
    line = (
        "+experiment=glm_dspark",
        f"target.path={PAIR / 'target'}",
        "drafter=model",
        f"drafter.path={PAIR / 'target'}",
    )
    line += "prompt_ids=[1,2]", "max_new_tokens=20", "repeats=1", "sweep.speeds=[900]"
    assert cli(*line, "sweep.most_k=6", "out=found") is None
    summary = Run("found").summary
    by_k = summary["modelled_speedup_by_k"]
    assert list(by_k) == list("123456") and max(by_k, key=by_k.get) == str(summary["k"])
    assert f"K={summary['k']} " in capsys.readouterr().out
    assert cli(*line, "policy.k=3", "out=given") is None
    assert Run("given").summary["k"] == 3 and not Run("given").summary["modelled_speedup_by_k"]
    assert "finds its own K" in cli(*line, "policy.k=3", "sweep.most_k=6")
    assert "sweep.most_k" in cli(*line, "sweep.most_k=0")


@pytest.mark.parametrize("source", ["prompt_ids=[1,2]", "prompt=Hello", "prompts=timed.txt"])
def test_k_is_found_on_prompts_that_are_not_timed(cli, llama, tmp_path, monkeypatch, source):
    searched, target = [], llama if source[6] != "_" else PAIR / "target"
    monkeypatch.setattr("experiments.curves.speedups_by_k", lambda whole, _: searched.extend(whole) or [1, 2])
    monkeypatch.setattr("experiments.tasks.sweep.write_report", lambda *_: None)
    (tmp_path / "timed.txt").write_text("Hello\nBye\n")
    (tmp_path / "search.txt").write_text("Hello\nAnother\n")
    line = "task=sweep", f"target.path={target}", "drafter=model", f"drafter.path={target}", source, "out=o"
    given = ["sweep.search_prompts=search.txt"] * source.endswith("txt")
    assert cli(*line, *given, "max_new_tokens=6", "ignore_eos=true", "repeats=1", "sweep.speeds=[900]") is None
    timed = [*Run("o").generations["prompt_ids"]]
    assert searched and not any(request.prompt_ids in timed for request in searched) and Run("o").summary["k"] == 2
    assert not given or ["Another" in request.tokenizer.decode(request.prompt_ids) for request in searched] == [True]


def test_a_log_shows_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=iter([0, 1, 10, 20, 50, 60]).__next__)
    monkeypatch.setattr("target.base.progress.time", clock)
    with progress("Timing", 5) as advance:
        for _ in range(5):
            advance()
    assert capsys.readouterr().err.splitlines()[:2] == ["Timing: 40%, 0:00:15 left.", "Timing: 80%, 0:00:12 left."]


def priced(kernels, step, tick):
    run = captured(kernels, step)
    return lambda tokens, *rest: tick(0.008 + 0.002 * len(tokens)) and run(tokens, *rest)


@pytest.mark.slow
def test_the_files_of_a_sweep(cli, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt_ids": [1, 2, 3], "category": "<b>$x^$"}))
    paths = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"
    assert (
        cli(
            "+experiment=glm_dspark",
            *paths,
            "prompts=p.jsonl",
            "kernels=torch",
            "repeats=1",
            "max_new_tokens=12",
            "out=o",
        )
        is None
    )
    run, page = Run("o"), (tmp_path / "o" / "report.html").read_text()
    assert set(run.sweep["kind"]) == {"measured", "paced", "modelled"} and set(run.sweep["curve"]) == {"target"}
    assert run.summary["identical"] and (run.summary["break_even_tps"] is None) != (
        run.summary["break_even_reason"] is None
    )
    for format, start in (("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")):
        assert (tmp_path / "o" / f"speedup.{format}").read_bytes().startswith(start)
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert "&lt;b&gt;$x^$" in page and "reference kernels" in page and "stand-in" not in page
    assert "`" not in page and "<code>repeats</code>" in page
    (slow,) = run.summary["asked_speeds"]
    assert slow["asked_tps"] == 16 and slow["target_tps"] == pytest.approx(
        run.sweep.query("kind == 'paced'")["target_tps"].iloc[-1]
    )
    lead = page.partition('<p class="lead">')[2].partition("</p>")[0]
    assert len(lead.split(". ")) == 3 and f"{run.summary['speedup']:.2f} times" in lead


@pytest.mark.slow
@pytest.mark.hub
def test_the_main_job(cli, smollm2, capsys):
    assert cli("+experiment=glm_dspark", "prompt=Name three fruits.", "max_new_tokens=8", "repeats=1", "out=o") is None
    run = Run("o")
    assert [curve["target"]["model_type"] for curve in run.summary["curves"]] == ["glm_moe_dsa", "llama"]
    assert all(curve["identical"] and curve["target"]["tuned_kernels"] for curve in run.summary["curves"])
    assert "not GLM-5.2's" in capsys.readouterr().out
