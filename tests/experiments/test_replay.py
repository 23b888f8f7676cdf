import json
import random
import re

import pytest

from experiments.ablation import calibration
from experiments.replay import Outcome, held_out, outcomes, replay
from experiments.report.figures import save
from experiments.trace import Trace, TracedText, record
from spec import Engine, Fixed, Proposal, Run, Sampling, Threshold, Tree
from spec.bench.intervals import Samples
from spec.prompts.records import Job
from tests.files import tiny
from tests.spec.test_auto import World
from tests.support import PAIR, altered, slow


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.9])
@pytest.mark.parametrize("drafter", ["dspark", "narrow", "ngram", "mtp"])
def test_replay_gives_the_live_rounds(tmp_path, drafter, temperature):
    """The texts end by their budget, by a stop token and at the context's edge."""
    paths = {"dspark": PAIR, "narrow": altered(PAIR, tmp_path / "narrow", {"max_position_embeddings": 24})}
    target = tiny("glm-tiny-q2k.gguf") if drafter == "mtp" else PAIR / "target"
    engine, rng = Engine.load(target, paths.get(drafter, drafter), policy=Fixed(), context=48), random.Random(0)
    jobs = []
    for number in range(9):
        stops = rng.sample(range(48), 6 * (number % 3 == 0))
        limits = dict(max_new_tokens=[30, rng.randint(1, 25), 60][number % 3], stop_ids=stops, ignore_eos=True)
        sampling = Sampling(temperature=temperature, seed=number, top_k=8, presence_penalty=number % 2 / 4, **limits)
        jobs.append(Job(rng.choices(range(48), k=rng.randint(1, 12)), sampling, "all"))
    record(engine, jobs).save(tmp_path / "trace.json")
    trace = Trace.read(tmp_path / "trace.json")
    thresholds = [Threshold(k, threshold=t) for k in (3, None) for t in (0.2, 0.5, 0.8) if trace.confident]
    for engine.policy in [*map(Fixed, range(trace.block + 1)), *thresholds]:
        live = [engine.add(job.prompt_ids, job.sampling) for job in jobs]
        while engine.step():
            pass
        for request, rounds in zip(live, replay(trace, engine.policy), strict=True):
            assert [round[:3] for round in rounds] == [round[:3] for round in request.rounds]
    assert drafter == "mtp" or {request.finish_reason for request in live} == {"stop", "length"}


@pytest.mark.parametrize("drafter", ["dspark", "mix", slow("mtp")])
def test_replay_gives_the_live_trees(tmp_path, drafter):
    target, path = (tiny("glm-tiny-q2k.gguf"), None) if drafter == "mtp" else (PAIR / "target", PAIR)
    engine = Engine.load(target, drafter, drafter_path=path, policy=Tree(3, nodes=9), context=48)
    jobs = [
        Job([n, 2], Sampling(max_new_tokens=30 * n, temperature=n - 1, seed=n, ignore_eos=True), "all") for n in (1, 2)
    ]
    record(engine, jobs).save(tmp_path / "trace.json")
    trace = Trace.read(tmp_path / "trace.json")
    for engine.policy in [Tree(3, nodes=9), *([Tree(3, nodes=4)] * (drafter != "mix"))]:
        for job, rounds in zip(jobs, replay(trace, engine.policy), strict=True):
            live = engine.add(job.prompt_ids, job.sampling)
            list(engine.follow(live))
            assert [(*round[:3], round.parents) for round in rounds] == [(*r[:3], r.parents) for r in live.rounds]


@pytest.mark.slow
def test_the_task_prices_every_size_of_tree(cli):
    pair = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1,2]", "max_new_tokens=30"
    assert cli("task=replay", *pair, "policy=tree", "policy.nodes=5", "out=a") is None
    trees = [row for row in Run("a").summary["policies"] if row["policy"].startswith("tree")]
    assert [row["policy"] for row in trees] == [f"tree {n}" for n in range(1, 6)] and Run("a").summary[
        "best_tree"
    ] in trees
    assert cli("task=replay", pair[0], "replay.trace=a", "out=b") is None
    assert "trees of 5 nodes" in cli("task=replay", pair[0], "replay.trace=a", "policy.nodes=6", "out=c")


def test_the_price_is_the_measured_speedup(monkeypatch):
    engine = Engine.load(PAIR / "target", PAIR, policy=Fixed())
    world = World(monkeypatch, engine)
    monkeypatch.setattr("spec.bench.timing.perf_counter", lambda: world.now)
    baseline = Engine.load(PAIR / "target", None)
    world.charge(baseline.verifier, "forward", lambda *_: 1)
    for module in ("experiments.trace", "spec.bench.paired"):
        monkeypatch.setattr(f"{module}.baseline_of", lambda loop: baseline)
    prompts = [[1, 2, 3], [9], [40, 4]]
    trace = record(engine, [Job(prompt, Sampling(max_new_tokens=60), "all") for prompt in prompts])
    for outcome in outcomes(trace, [0.5])[:-1]:
        engine.policy = outcome.policy
        measured = engine.bench(prompts, repeats=1, max_new_tokens=60)["speedup"]
        assert outcome.figures()["speedup"] == pytest.approx(measured, rel=0.01)


@pytest.mark.slow
def test_the_task(cli, tmp_path, llama):
    target = f"target.path={PAIR / 'target'}"
    assert cli("task=replay", target, f"drafter.path={PAIR}", "prompt_ids=[1,2]", "max_new_tokens=30", "out=a") is None
    assert cli("task=replay", target, "replay.trace=a", "replay.thresholds=[0.9]", "sweep.speeds=[5]", "out=b") is None
    first, second = Run("a"), Run("b")
    assert first.summary["policies"][:7] == second.summary["policies"][:7]
    assert [row["policy"] for row in second.summary["policies"][7:]] == ["threshold 0.9", "auto"]
    slow = second.sweep.query("target_tps == 5")
    assert f"K={second.summary['best_k_by_speed'][0]['k']}" == slow.loc[slow["speedup"].idxmax(), "curve"]
    assert set(slow["kind"]) == {"modelled"} and (tmp_path / "b" / "speedup.png").exists()
    assert "<del>" in (tmp_path / "b" / "report.html").read_text()

    assert "from another model" in cli("task=replay", f"target.path={llama}", "replay.trace=a", "out=c")
    assert "verify.rule=match" in cli("task=replay", target, "temperature=1", "verify.rule=ratio", "out=c")
    stored = json.loads((tmp_path / "a" / "trace.json").read_text())
    for damage, word in (({"rounds": []}, "damaged"), ({"texts": [3]}, "damaged"), ({"format_version": 2}, "version")):
        (tmp_path / "bad.json").write_text(json.dumps(stored | damage))
        assert word in cli("task=replay", target, "replay.trace=bad.json", "out=c")
    assert not (tmp_path / "c").exists()


def test_the_chart_has_plain_ticks_and_no_bare_axis(cli, monkeypatch):
    figures = []
    monkeypatch.setattr("experiments.report.page.save", lambda *given: figures.append(given[0]) or save(*given))
    assert (
        cli("task=replay", f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1]", "out=a") is None
    )
    axes, speeds = figures[0].axes[0], Run("a").sweep["target_tps"]
    assert all(re.fullmatch(r"[\d,.]*", label.get_text()) for label in axes.get_xticklabels(which="both"))
    assert speeds.min() / 2 < axes.get_xlim()[0] and axes.get_xlim()[1] < 2 * speeds.max()


def test_a_released_trace_still_opens():
    rounds = replay(Trace.read(PAIR.parents[1] / "trace-v1.json"), Fixed(3))
    assert sum(round.length for round in rounds[0]) >= 11 and any(round.accepted for round in rounds[0])


def test_temperature_scaling_finds_an_overconfident_head():
    rng, texts = random.Random(0), []
    for prompt in range(2):
        logits = [rng.gauss(0, 1.5) for _ in range(4000)]
        proposals = [Proposal([int(rng.random() < 1 / (1 + 2.718**-z))], [1 / (1 + 2.718 ** (-2 * z))]) for z in logits]
        texts.append(TracedText([prompt], [1] * 4001, 4001, "length", "all", proposals))
    (row,) = calibration(Trace({}, "", 1, True, 9999, texts, None, []))
    assert row["temperature"] == pytest.approx(2, rel=0.15) and row["scaled_error"] < 0.03 < 0.07 < row["raw_error"]


def test_the_best_k_is_judged_on_prompts_that_did_not_choose_it():
    """Each of two choices doubles the speed of one prompt, and halves the other's."""

    def choice(*seconds):
        rows = [[20, 10, 10, 10, 10, 10, own, own] for own in seconds]
        return Outcome("", Fixed(), [], Samples.of(rows, unit="prompts"))

    assert held_out([choice(5, 20), choice(20, 5)])["speedup"] == pytest.approx(0.5)
    assert held_out([choice(5, 8), choice(20, 9)])["speedup"] == pytest.approx(20 / 13)
    assert held_out([choice(5), choice(20)]).items() >= {"speedup": 2, "held_out": False}.items()
