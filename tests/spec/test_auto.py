"""policy=auto, on a clock that the tests set, so that nothing here depends on this machine's speed."""

import itertools
import json
import random
from statistics import fmean

import pytest

from spec import Auto, Drafter, Engine, Fixed, Proposal, Run, Sampling, Threshold
from spec.policy.auto import CLOSE_REMEASURE, schedule
from spec.policy.calibration import Calibration
from spec.policy.costs import Curve, Profile, identity_of
from tests.support import PAIR, altered

PAPER_STEPS_A_SECOND = [1, 0.5, 0.45]


@pytest.fixture(autouse=True)
def own_profiles(monkeypatch, tmp_path):
    monkeypatch.setattr("spec.policy.costs.cache_folder", lambda: tmp_path)


@pytest.mark.parametrize("early_stop, expected", [(True, 0.7), (False, 0.85)])
def test_the_papers_counterexample(early_stop, expected):
    """The chance that token A comes first, summed exactly over the draft and the ratio test."""
    p, q, chance = (0.7, 0.3), (0.5, 0.5), 0
    for draft, next_confidence in enumerate((0.9, 0)):
        (length,) = schedule([[0.8, 0.8 * next_confidence]], lambda n: 1 / PAPER_STEPS_A_SECOND[n], early_stop)
        passes = min(1, p[draft] / q[draft])
        chance += q[draft] * (passes * (draft == 0) + (1 - passes) if length else p[0])
    assert chance == pytest.approx(expected)


def test_the_schedule_is_the_best_of_all():
    rng = random.Random(0)
    for _ in range(100):
        a, b = (sorted((rng.random() for _ in range(3)), reverse=True) for _ in range(2))
        costs = sorted(1 + 2 * rng.random() for _ in range(7))
        speeds = {(i, j): (2 + sum(a[:i]) + sum(b[:j])) / costs[i + j] for i in range(4) for j in range(4)}
        assert tuple(schedule([a, b], costs.__getitem__, early_stop=False)) == max(speeds, key=speeds.get)


def test_calibration_corrects_a_boastful_drafter():
    rng, calibration = random.Random(0), Calibration()
    truths, errors = {0.99: 0.7, 0.9: 0.4, 0.6: 0.2}, []
    for _ in range(3000):
        proposal = Proposal([0], [claim := rng.choice(list(truths))])
        errors.append(abs(calibration.survival(proposal)[0] - truths[claim]))
        calibration.learn(proposal, [int(rng.random() >= truths[claim])])
    assert fmean(errors[1000:]) < 0.07
    assert len(calibration.survival(Proposal([1, 2, 3], [float("nan"), 7]))) == 3


def test_a_curve_keeps_its_shape_when_the_machine_slows():
    curve = Curve()
    for drafts, seconds in [(0, 50), (3, 50), *[(0, 1), (3, 1.5)] * 3, *[(3, 3)] * 40]:
        curve.add(drafts, seconds)
    assert curve.table(3)[3] == pytest.approx(3, rel=0.02) and curve.table(3)[0] > 1.65


def test_a_curve_keeps_a_bend_that_many_samples_show():
    curve, seconds = Curve(), [1, 1, 1, 1, 1.4, 1.5]
    for drafts in [*range(6)] * 3:
        curve.add(drafts, seconds[drafts])
    assert curve.table(5)[3] == pytest.approx(1.1)
    for drafts in [*range(6)] * 200:
        curve.add(drafts, seconds[drafts])
    assert curve.table(5) == pytest.approx(seconds, abs=0.01)


class Guesser(Drafter):
    """Each draft is right with a chance that the test sets. It has no confidences."""

    block, taps = 7, (1,)

    def __init__(self, truth, chance):
        self.truth, self.chance, self.rng, self.rows = truth, chance, random.Random(0), 0

    def observe(self, chunks, taps, next_tokens):
        self.rows += len(taps)

    def propose(self, texts, k):
        blocks = [(self.truth[len(text.tokens) :] + [0] * k)[:k] for text in texts]
        return [Proposal([token ^ (self.rng.random() > self.chance) for token in block]) for block in blocks]


class World:
    """A step takes `verify(rows, context)`, a draft 0.1 and 0.01 a slot, and observing 0.02 and 0.003 a row."""

    def __init__(self, monkeypatch, engine, verify=lambda rows, context: 1 + 0.08 * (rows - 1)):
        self.now, self.engine, self.verify = 0.0, engine, verify
        monkeypatch.setattr("spec.engine.stopwatch.perf_counter", lambda: self.now)
        self.charge(engine.verifier, "forward", lambda tokens, positions, *_: self.verify(len(tokens), positions.max()))
        self.charge(engine.drafter, "propose", lambda texts, k: 0.1 + 0.01 * k)
        self.charge(engine.drafter, "observe", lambda chunks, taps, following: 0.02 + 0.003 * len(following))

    def charge(self, owner, name, cost):
        def charged(*arguments, work=getattr(owner, name)):  # noqa: B008
            self.now += cost(*arguments)
            return work(*arguments)

        setattr(owner, name, charged)

    def run(self, prompt, tokens, count=1):
        """The speedup over plain steps, and the first request."""
        requests = [self.engine.add(prompt, Sampling(max_new_tokens=tokens, ignore_eos=True)) for _ in range(count)]
        while not all(request.decoding for request in requests):
            self.engine.step()
        began, left = self.now, sum(tokens - len(request.token_ids) for request in requests)
        while self.engine.step():
            pass
        return left / count * self.verify(count, len(prompt)) / (self.now - began), requests[0]


@pytest.fixture(scope="module")
def long(llama, tmp_path_factory):
    """A model with a long window, and its text."""
    folder = altered(llama, tmp_path_factory.mktemp("long") / "model", {"max_position_embeddings": 2048})
    return folder, Engine.load(folder, None).generate([1, 2], max_new_tokens=1500, ignore_eos=True).tokens


def world(monkeypatch, long, chance, policy=None, **options):
    engine = Engine.load(long[0], Guesser(long[1], chance), policy=policy or Auto(), batch_size=16, prefill_chunk=1100)
    return World(monkeypatch, engine, **options)


@pytest.mark.parametrize("chance", [0.4, 0.7, 0.95])
def test_with_no_confidence_head_it_nears_the_best_fixed_k(monkeypatch, long, chance):
    best = max(sum(chance**n for n in range(k + 1)) / (1.12 + 0.09 * k + 0.006) for k in range(1, 8))
    speedup, request = world(monkeypatch, long, chance).run([1, 2], 1000)
    assert request.tokens == long[1][:1002] and speedup > 0.9 * best > 1


def test_pitfall_24_every_cost_is_counted_and_off_costs_what_plain_costs(monkeypatch, long):
    useless = world(monkeypatch, long, 0)
    useless.run([1, 2], 60)
    began = useless.now
    speedup, request = useless.run([1, 2], 250)
    assert 0.98 < speedup < 1 and sum(bool(round.draft) for round in request.rounds) < 8
    prompt = useless.verify(2, 0) + 0.026
    assert sum(sum(round.seconds) for round in request.rounds) == pytest.approx(useless.now - began - prompt)
    silent = world(monkeypatch, long, 0, Threshold(threshold=0))
    monkeypatch.setattr(Threshold, "length", lambda self, proposal: 0)
    assert silent.run([1, 2], 50)[0] == pytest.approx(1 / (1 + 0.17 + 0.023))


def test_a_long_match_is_drafted_even_in_a_pause(monkeypatch, long):
    paused = world(monkeypatch, long, 0, Auto(lookup=True))
    engine, unlike = paused.engine, Sampling(max_new_tokens=60, temperature=5, seed=0, ignore_eos=True)
    engine.add([1, 2], unlike)
    while engine.step():
        pass
    assert engine.applied.paused
    request = engine.add([5] * 20, Sampling(max_new_tokens=64, logit_bias={5: 100}))
    while engine.step():
        pass
    assert len(request.rounds) <= 10 and engine.applied.paused


def test_it_tries_again(monkeypatch, long):
    changing = world(monkeypatch, long, 0)
    changing.run([1, 2], 250)
    changing.engine.drafter.chance = 0.9
    changing.run([1, 2], 250)
    assert changing.run([1, 2], 250)[0] > 2.5


def test_one_hard_passage_does_not_cost_the_next_text(monkeypatch, long):
    changing = world(monkeypatch, long, 0.7)
    usual = changing.run([1, 2], 250)[0]
    changing.engine.drafter.chance = 0
    changing.run([1, 2], 90)
    changing.engine.drafter.chance = 0.7
    assert changing.run([1, 2], 100)[0] > 0.75 * usual


def test_a_clear_gain_is_checked_less_often_and_its_end_is_still_noticed(monkeypatch, long):
    changing, taught = world(monkeypatch, long, 0.7), []
    changing.run([1, 2], 250)
    monkeypatch.setattr(Calibration, "learn", lambda *given, learn=Calibration.learn: taught.append(learn(*given)))
    speedup, request = changing.run([1, 2], 250)
    assert speedup > 1.6 and len(taught) < len(request.rounds) / 3
    changing.engine.drafter.chance = 0
    changing.run([1, 2], 250)
    assert changing.run([1, 2], 250)[0] > 0.95


def test_pitfall_23_a_slow_target_is_no_promise(monkeypatch, long):
    """Its rows cost nearly a step each, as with experts read from disk. The curve is learnt on the real tokens."""
    slow = world(monkeypatch, long, 0.5, verify=lambda rows, context: 100 * (0.1 + 0.9 * rows))
    slow.run([1, 2], 60)
    assert 0.98 < slow.run([1, 2], 180)[0] <= 1
    assert slow.engine.applied.planner.profile.curves[0, 0].points[1] == pytest.approx(190)
    slow.engine.policy = Fixed(3)
    assert slow.run([1, 2], 100)[0] < 0.6


def test_a_crowd_that_gains_goes_on_drafting(monkeypatch, long):
    worlds = (world(monkeypatch, long, 0.8, p, verify=lambda rows, _: 1 + rows / 200) for p in (Auto(), Fixed(7)))
    (speedup, request), (best, _) = (roomy.run([1, 2], 200, count=16) for roomy in worlds)
    assert speedup > 0.85 * best > 1.5 and request.tokens == long[1][:202], (speedup, best)


def test_a_paused_crowd_costs_the_drafter_next_to_nothing(monkeypatch, long):
    full = world(monkeypatch, long, 0.5, verify=lambda rows, context: rows)
    full.run([1, 2], 100, count=16)
    full.engine.drafter.rows = 0
    assert full.run([1, 2], 60, count=16)[0] > 0.99 and full.engine.drafter.rows < 16 * 60 / 10


def test_pitfall_25_the_gain_reverses_with_depth(monkeypatch, long):
    deep = world(monkeypatch, long, 0.8, verify=lambda rows, context: rows if context > 1000 else 1 + 0.05 * rows)
    for _ in range(2):
        shallow, far = deep.run([1, 2], 200)[0], deep.run(long[1][:1050], 400)[0]
    assert shallow > 2 and 0.97 < far < 1
    deep.engine.policy = Fixed(7)
    assert deep.run(long[1][:1050], 50)[0] < 0.7


def test_a_paused_text_stays_paused_as_it_grows_into_the_next_load(monkeypatch, long):
    _, request = world(monkeypatch, long, 0).run(long[1][:440], 110)
    assert any(round.draft for round in request.rounds[:30]) and not any(r.draft for r in request.rounds[72:])


def test_where_drafting_barely_pays_it_notices_that_rows_have_become_dear(monkeypatch, long):
    marginal = world(monkeypatch, long, 0.5, verify=lambda rows, context: 1 + 0.25 * (rows - 1))
    marginal.run([1, 2], 100)
    marginal.verify = lambda rows, context: 1 + 0.9 * (rows - 1)
    assert marginal.run([1, 2], 240)[0] > 0.94


@pytest.mark.parametrize("phase", range(CLOSE_REMEASURE + 1))
def test_the_plain_steps_of_a_close_call_do_not_keep_it_from_revising(monkeypatch, long, phase):
    marginal = world(monkeypatch, long, 0.4, verify=lambda rows, context: 1 + 0.12 * (rows - 1))
    marginal.run([1, 2], 60)
    stats = marginal.engine.applied.planner.stats
    stats.close, stats.depth, stats.probe_at = True, 1, 0
    stats.plain_at = stats.steps - phase
    marginal.engine.drafter.chance = 0.95
    marginal.run([1, 2], 200)
    assert marginal.run([1, 2], 200)[0] > 2.2


def test_pitfall_25_the_gain_reverses_with_load(monkeypatch, long):
    busy = world(monkeypatch, long, 0.8, verify=lambda rows, context: max(1, rows / 6))
    for _ in range(2):
        alone, crowded = busy.run([1, 2], 200)[0], busy.run([1, 2], 200, count=16)[0]
    assert alone > 2.5 and 0.97 < crowded < 1


def test_the_profile_is_cached(monkeypatch, long):
    monkeypatch.setattr("spec.policy.costs.SAVE_SECONDS", 0)
    first = world(monkeypatch, long, 0.9)
    first.run([1, 2], 200)
    (curve,) = Profile(identity_of(first.engine.target)).curves.values()
    assert curve.table(7)[0] == pytest.approx(1) and curve.table(7)[7] == pytest.approx(1.56)
    assert world(monkeypatch, long, 0.9).run([1, 2], 20)[1].rounds[0].draft
    other = Engine.load(long[0], None, threads=5)
    assert not Profile(identity_of(other.target)).curves
    monkeypatch.setattr("spec.policy.costs.source_digest", lambda: "of other kernels")
    assert not Profile(identity_of(first.engine.target)).curves


@pytest.mark.parametrize("slowdown, start", [(4, 5), (4, 3), (4, 9), (2, 5), (1.4, 5), (10, 6)])
def test_a_profile_does_not_outlive_a_busy_spell(monkeypatch, long, slowdown, start):
    monkeypatch.setattr("spec.policy.costs.SAVE_SECONDS", 0)
    fresh = (first := world(monkeypatch, long, 0.6)).run([1, 2], 128)[0]
    first.engine.applied.planner.profile.path.unlink()
    busy = world(monkeypatch, long, 0.6)
    quiet, steps = busy.verify, itertools.count()
    busy.verify = lambda *step: quiet(*step) * (slowdown if next(steps) >= start else 1)
    busy.run([1, 2], 128)
    assert world(monkeypatch, long, 0.6).run([1, 2], 128)[0] > 0.9 * fresh > 1.25
    busy.verify = quiet  # nor does the curve of the engine that was busy
    monkeypatch.setattr("spec.engine.stopwatch.perf_counter", lambda: busy.now)
    busy.run([1, 2], 250)
    assert slowdown < 1.5 or busy.run([1, 2], 128)[0] > 0.9 * fresh


def test_a_machine_that_is_never_steady_is_not_measured_again_and_again(monkeypatch, long):
    rng = random.Random(0)
    jumpy = world(monkeypatch, long, 0, verify=lambda rows, _: rows * rng.choice([1, 2, 2]))
    jumpy.run([1, 2], 250)
    rounds = [round for _ in range(4) for round in jumpy.run([1, 2], 250)[1].rounds]
    assert sum(len(round.draft) for round in rounds) < 0.05 * len(rounds)


STORED = {"format_version": 1, "identity": {"cpu": "this"}, "curves": [{"load": [0, 0], "seconds": {"1": 0.5}}]}
DAMAGE = [
    {"identity": {"cpu": "another"}},
    {"format_version": 2},
    {"curves": 3},
    {"curves": [{"load": [0], "seconds": {"1": 1}}]},
    *({"curves": [{"load": [0, 0], "seconds": s}]} for s in ({"1": 0}, {"1": float("nan")}, {"x": 1}, {"0": 1}, [1])),
]


@pytest.mark.parametrize("text", ["", "[", "[]", "\0", *(json.dumps(STORED | damage) for damage in DAMAGE)])
def test_a_damaged_or_foreign_profile_is_measured_again(caplog, text):
    path = Profile(STORED["identity"]).path
    path.parent.mkdir()
    path.write_text(json.dumps(STORED))
    assert Profile(STORED["identity"]).curves[0, 0].table(0) == [0.5] and not caplog.text
    path.write_text(text)
    profile = Profile(STORED["identity"])
    assert not profile.curves and "measured again" in caplog.text
    profile.save()
    assert json.loads(path.read_text()) == STORED | {"curves": []}


@pytest.mark.slow
def test_auto_is_the_default_outside_sweeps(cli, tmp_path):
    pair = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1]", "max_new_tokens=12"
    cases = {
        "task=bench": ("auto", 7),
        "task=bench policy.k=3": ("fixed", 3),
        "task=bench policy=auto policy.k=3": ("auto", 3),
        "task=bench temperature=1 verify.rule=ratio": ("fixed", 7),
        "task=sweep policy=auto": ("auto", 7),
    }
    for number, (options, expected) in enumerate(cases.items()):
        assert cli(*pair, *options.split(), f"out={number}") is None
        summary = json.loads((tmp_path / str(number) / "summary.json").read_text())
        assert (summary["policy"], summary["k"]) == expected
    assert summary["break_even_tps"] is None and "modelled" not in (tmp_path / "4" / "sweep.csv").read_text()


@pytest.mark.parametrize("rule", ["match", "ratio"])
def test_python_has_the_command_lines_defaults(cli, rule):
    line = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1,2]", "temperature=1", "seed=3"
    assert cli(*line, f"verify.rule={rule}", "max_new_tokens=40", "out=o") is None
    engine, run = Engine.load(PAIR / "target", PAIR), Run("o")
    sampling = {"temperature": 1, "seed": run.generations["seed"][0], "rule": rule, "max_new_tokens": 40}
    assert engine.generate([1, 2], **sampling).token_ids == run.generations["token_ids"][0]
    policy = engine.bench([[1, 2]], repeats=1, **sampling)["policy"]
    assert policy == run.summary["policy"] == {"match": "auto", "ratio": "fixed"}[rule]


def test_a_threshold_has_one_default(cli):
    assert (
        cli(f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1]", "policy=threshold", "out=o")
        is None
    )
    assert Run("o").summary["settings"]["policy"]["threshold"] == Threshold().threshold
