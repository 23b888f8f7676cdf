"""Intervals, on simulated timings whose true figures are known."""

import random
from types import SimpleNamespace

import pandas as pd
import pytest

from experiments.pricing import Pricing, break_even_interval
from experiments.report.findings import break_even_range, break_even_sentence, timed_sentence
from spec import Run
from spec.bench import metrics
from spec.bench.intervals import Samples, t_quantile
from spec.bench.verdict import samples_sentence
from tests.support import PAIR

TINY = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "max_new_tokens=12", "prompts=p.jsonl"


def id_prompts(count):
    return "".join(f'{{"prompt_ids": [{n + 1}]}}\n' for n in range(count))


def timed(rng, prompts, repeats=1, speedup=1.5):
    """Prompts differ in their gain by up to 20%. Drift is common to a pair, so it must not widen the interval."""
    gains = [rng.uniform(0.8, 1.2) for _ in range(prompts)] * repeats
    drift = [rng.uniform(1, 3) for _ in gains]
    plain = [SimpleNamespace(tokens=100, seconds=d * speedup) for d in drift]
    spec = [SimpleNamespace(tokens=100, seconds=d * gain) for d, gain in zip(drift, gains, strict=True)]
    return metrics.speeds(plain, spec, prompts)


def test_the_quantiles_are_those_of_the_tables():
    assert [t_quantile(n) for n in (4, 9, 29, 1000)] == pytest.approx([2.776, 2.262, 2.045, 1.962], abs=0.002)


@pytest.mark.parametrize("prompts, repeats", [(5, 1), (6, 4), (30, 1)])
def test_the_interval_covers_the_true_speedup(prompts, repeats):
    rng = random.Random(0)
    runs = [timed(rng, prompts, repeats) for _ in range(400)]
    assert 0.91 < sum(run["speedup_low"] < 1.5 < run["speedup_high"] for run in runs) / len(runs) < 0.98
    assert max(run["speedup_high"] - run["speedup_low"] for run in runs) < 2.5 / prompts**0.5


def test_the_samples_asked_for_usually_settle_it():
    rng, settled = random.Random(0), []
    while len(settled) < 100:
        if 5 < (needed := timed(rng, 8, speedup=1.08)["samples_needed"] or 0) < 200:
            settled.append(not samples_sentence(timed(rng, needed, speedup=1.08)))
    assert sum(settled) > 70


def rounds_of(rng, prompts, tau):
    """Steps take 10 ms in the target and 0.1 outside. A verify pass is 1.4 steps, and a draft 3 ms."""
    rows = []
    for _ in range(prompts):
        tokens, pace = 20 * tau * rng.uniform(0.8, 1.2), rng.uniform(0.9, 1.1)
        target = 20 * 0.014 * pace * rng.uniform(0.95, 1.05)
        rows.append([70, 50, 0.5 * pace, 0.505 * pace, tokens, 20, target, target + 20 * 0.003 * pace])
    return Samples.of(rows)


@pytest.mark.parametrize("prompts, tau", [(6, 2.4), (20, 2.4), (12, 1.5)])
def test_the_interval_covers_the_true_break_even(prompts, tau):
    rng, truth = random.Random(0), 1 / ((0.003 - tau * 0.0001) / (tau - 1.4) + 0.0001)
    assert Pricing(tau, 0.01, 1.4, 0.0001, 0.003).speedup(truth) == pytest.approx(1)
    found = [break_even_interval(rounds_of(rng, prompts, tau)) for _ in range(400)]
    covered = sum((run["break_even_low"] or 0) < truth < run["break_even_high"] for run in found)
    assert 0.91 < covered / len(found) < 0.99
    assert any(run["break_even_low"] is None for run in found) == (tau < 2)


def test_a_drafter_that_surely_loses_has_no_break_even():
    figures = break_even_interval(rounds_of(random.Random(0), 12, 1.1))
    assert not figures["break_even_possible"] and break_even_range(figures | {"speedup_low": 0.5}) == ""


def test_an_open_interval_does_not_deny_a_gain():
    curve = {"speedup_low": 0.9, "break_even_tps": 400, "break_even_possible": True}
    curve |= {"break_even_low": None, "break_even_high": 900}
    rows = (16, 1.22, 3.51), (40, 1.1, 2.0), (130, 0.9, 1.9), (300, None, None), (1200, 0.3, 0.8)
    timed = pd.DataFrame(rows, columns=["target_tps", "speedup_low", "speedup_high"]).to_dict("records")
    assert break_even_sentence(curve).endswith(
        "By the model, above the interval a target loses. "
        "The samples vary too much to bound it from below: give more prompts."
    )
    said = "speculation gains at 16 and 40 t/s; is too close to call at 130 t/s; loses at 1200 t/s."
    assert timed_sentence(curve, timed).endswith(said)
    assert "the opposite at 40 t/s" in timed_sentence(curve | {"break_even_high": 30}, timed)
    assert "the opposite at 1200 t/s" in timed_sentence(
        curve | {"break_even_low": 1500, "break_even_high": None}, timed
    )
    losing = {"break_even_possible": False, "pricing": {"tau": 1.1, "t": 0.01, "v": 1.4, "h": 1e-4, "o": 0.003}}
    assert "the opposite at 16 and 40 t/s" in timed_sentence(losing, timed)


def test_three_prompts_are_too_few(cli, tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text(id_prompts(3))
    assert cli("task=bench", *TINY, "repeats=1", "out=a") is None
    summary, said = Run("a").summary, capsys.readouterr().out
    assert (summary["speedup_low"], summary["speedup_high"], summary["samples"]) == (None, None, 3)
    assert "too few samples to call" in said and "An interval needs 5 pairs, and this has 3" in said


@pytest.mark.slow
def test_a_sweep_states_the_interval_of_break_even(cli, tmp_path, capsys, monkeypatch):
    (tmp_path / "p.jsonl").write_text(id_prompts(6))
    interval = {"break_even_low": 123.0, "break_even_high": 456.0, "break_even_possible": True}
    monkeypatch.setattr("experiments.curves.break_even_interval", lambda _: interval)
    assert cli("task=sweep", *TINY, "policy.k=2", "sweep.speeds=[500]", "out=a") is None
    assert interval.items() <= Run("a").summary["curves"][0].items()
    assert "123-456 t/s" in capsys.readouterr().out and "123-456 t/s" in (tmp_path / "a" / "report.html").read_text()
