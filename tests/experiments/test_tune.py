"""task=tune in this engine: the search, its answer, and the later runs that use it."""

import json
import random
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest

from drafter.adapt import store
from experiments.tune import verdict
from experiments.tune.prompts import OURS, split
from experiments.tune.race import Race
from experiments.tune.samples import Drafts, Sample, Setting
from spec import Engine, Run
from spec.bench import timing
from spec.loading import tuned
from spec.prompts.files import read_prompts
from spec.prompts.records import Prompt
from tests.commands import serve
from tests.files import tiny
from tests.support import GOLDEN, PAIR, ROOT

TARGET = PAIR / "target"
STEP = 0.01


@pytest.fixture
def priced(monkeypatch):
    """Replaces the clock: a pass costs a step, and `row` more for each draft."""

    def time_job(arms, job, number, real=timing.time_job):
        real(arms, job, number)
        prices["jobs"].append(job.prompt_ids)
        for trial in (arm.trials[-1] for arm in arms):
            trial.prefill_seconds, trial.seconds = (
                0,
                sum(STEP * (1 + prices["row"] * len(r.draft)) for r in trial.rounds),
            )

    prices = {"row": 0.01, "jobs": []}
    monkeypatch.setattr(timing, "time_job", time_job)
    return prices


@pytest.fixture
def line(tmp_path):
    records = ({"prompt_ids": [n + 1, 2], "category": ["<b>", "code"][n % 2]} for n in range(18))
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    shutil.copytree(PAIR, tmp_path / "my drafter")
    given = f"target.path={TARGET}", "drafter.path=my drafter", "prompts=p.jsonl", "threads=1"
    return "task=tune", *given, "max_new_tokens=24", "ignore_eos=true", "out=o"


def later(cli, *settings):
    shutil.rmtree("later", ignore_errors=True)
    assert (
        cli(f"target.path={TARGET}", "threads=1", "prompt_ids=[3]", "max_new_tokens=4", "out=later", *settings) is None
    )
    return Run("later").summary


@pytest.mark.slow
def test_it_finds_the_drafter_and_later_runs_use_it(cli, line, priced, capsys, caplog, tmp_path, monkeypatch):
    assert cli(*line) is None
    summary, shown = Run("o").summary, capsys.readouterr().out.splitlines()
    assert shown[-1] == summary["command"] and summary["why"] in shown and summary["pays"] and summary["identical"]
    assert 1.3 < summary["speedup_low"] < summary["speedup"] < summary["accepted_length"]
    assert [*summary["domains"]] == ["<b>", "code"] and all(kind["speedup_low"] for kind in summary["domains"].values())
    assert {row["setting"].split(",")[0] for row in summary["rows"] if row["stage"] == "probe"} == {"n-gram", "DSpark"}
    reported = Run("o").generations["prompt_ids"].tolist()
    assert len(reported) == 10 and priced["jobs"][-10:] == reported
    assert not any(prompt in reported for prompt in priced["jobs"][:-10])
    assert "<b>" not in Path("o/report.html").read_text().partition("<h2")[2]

    python, _, module, *pasted = shlex.split(summary["command"])
    assert (python, module) == ("python", "spec.run") and "threads=1" in pasted
    assert cli(*pasted, "prompt_ids=[3]", "max_new_tokens=4", "out=pasted") is None
    chosen = Run("pasted").summary
    assert "task=tune chose" not in caplog.text

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    used = later(cli)
    assert (used["drafter"], used["settings"]["policy"]) == (chosen["drafter"], chosen["settings"]["policy"])
    assert "task=tune chose" in caplog.text and used["drafter"]["name"] == "DSpark"
    assert later(cli, "task=bench", "repeats=1")["drafter"] == chosen["drafter"]
    assert Engine.load(TARGET, threads=1).drafter.name == "DSpark"
    for other in ("tune.use=false", "policy=auto", "policy.k=2", "threads=2", "cache.dtype=f32"):
        assert later(cli, other)["drafter"]["name"] == "n-gram"
    shutil.rmtree(tmp_path / "my drafter")
    assert later(cli)["drafter"]["name"] == "n-gram" and "Tune again" in caplog.text


@pytest.mark.slow
def test_leaving_it_off_is_an_answer(cli, line, priced, capsys):
    priced["row"] = 3
    assert cli(*line) is None
    summary = Run("o").summary
    assert not summary["pays"] and summary["speedup"] <= 1 and summary["command"].endswith(" drafter=none")
    assert "Leave speculation off" in capsys.readouterr().out
    assert later(cli)["drafter"] is None and later(cli, "task=bench", "repeats=1")["drafter"]


@pytest.mark.slow
def test_it_resumes_with_the_same_decisions(cli, line, priced, monkeypatch):
    def time_job(arms, job, number, real=timing.time_job):
        if len(priced["jobs"]) == 6 and not stops:
            stops.append(job.prompt_ids)
            raise KeyboardInterrupt
        real(arms, job, number)

    stops = []
    monkeypatch.setattr(timing, "time_job", time_job)
    assert cli(*line) == 130 and not tuned.folder().exists()
    assert cli(*line) is None and priced["jobs"][6] == stops[0]
    timed = max(row["samples"] for row in Run("o").summary["rows"] if row["stage"] == "search")
    assert timed >= 4 and priced["jobs"][:6].count(stops[0]) == 0


@pytest.mark.slow
def test_it_finds_mtp_and_takes_plug_ins_with_one_prompt(cli, priced, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "mine")
    line = (
        "--config-dir",
        "mine",
        "task=tune",
        f"target.path={tiny()}",
        "prompt=Hi",
        "max_new_tokens=8",
        "ignore_eos=true",
    )
    assert cli(*line, "tune.drafters=[recycling]", "tune.minutes=0.2", "out=o") is None
    summary = Run("o").summary
    probed = {row["setting"].split(",")[0].lower() for row in summary["rows"] if row["stage"] == "probe"}
    assert probed == {"n-gram", "mtp", "recycling"} and (summary["samples"], summary["sample_unit"]) == (5, "pairs")
    assert "--config-dir mine" in summary["command"] and len({*map(tuple, priced["jobs"][-5:])}) == 1
    assert priced["jobs"][-1] not in priced["jobs"][:-5]


def keep(choice):
    engine = Engine.load(TARGET, None, threads=1)
    target, machine = tuned.TargetSettings(path=str(TARGET)), tuned.Machine(threads=1)
    assert tuned.keep(choice, target, machine, "auto", engine.target.checkpoint)
    return engine.target.checkpoint, tuned.file_for(target, machine, "auto")


@pytest.mark.slow
def test_a_server_takes_the_drafter_but_a_policy_that_can_pause(cli, caplog):
    keep(tuned.Choice(tuned.DrafterSettings(path=str(PAIR)), {"name": "fixed", "k": 2}))
    for requests, policy in ((4, "policy=auto."), (1, "policy=fixed policy.k=2.")):
        serve(
            cli,
            ["task=serve", f"target.path={TARGET}", "threads=1", "server.port=0", f"server.requests={requests}"],
            bool,
        )
        assert f"drafter.path={PAIR} {policy}" in caplog.text


def test_a_choice_gives_way_to_a_newly_adapted_drafter_and_never_names_code(caplog):
    checkpoint, file = keep(tuned.Choice(tuned.DrafterSettings("none")))
    stored = json.loads(file.read_text())
    assert Engine.load(TARGET, threads=1).drafter is None and stored["format_version"] == 1
    code = stored | {"drafter": {"_target_": "tests.support.Scripted"}}
    for text in (json.dumps(code), json.dumps(stored | {"policy": {"name": "other"}}), "[]", "{"):
        file.write_text(text)
        assert Engine.load(TARGET, threads=1).drafter.name == "n-gram"
    file.write_text(json.dumps(stored))
    store.keep(PAIR, checkpoint)
    assert Engine.load(TARGET, threads=1).drafter.name == "DSpark" and caplog.text.count("Tune again") == 5


@pytest.mark.parametrize(
    "setting, message",
    [
        ("tune.drafters=[./absent]", "absent does not exist"),
        (f"tune.drafters=[{GOLDEN.with_name('methods') / 'absent'}]", "does not exist"),
        ("tune.drafters=[none]", "baseline is always timed"),
        ("tune.minutes=0", "tune.minutes=0"),
        ("policy.k=2", "chooses the policy"),
        ("hardware=h100", "tune.url"),
    ],
)
def test_mistakes_are_found_before_anything_runs(cli, line, setting, message):
    assert message in cli(*line, setting) and not Path("o").exists()


def test_no_prompt_is_on_both_sides():
    rng, ours = random.Random(0), read_prompts(OURS)
    for _ in range(300):
        given = [
            Prompt(f"p{rng.randrange(40)}", rng.choice("abcdefg"[: rng.randrange(1, 8)]))
            for _ in range(rng.randrange(30))
        ]
        given += ours[:1] * rng.randrange(2)
        parts = split(given, lambda: ours, lambda prompt: prompt.content)
        search, report = ({prompt.content for prompt in side} for side in (parts.search, parts.report))
        assert search and report and not search & report and {prompt.content for prompt in given} <= search | report
        assert not given or report <= {prompt.content for prompt in given}
    usual = split([], lambda: ours, lambda prompt: prompt.content)
    assert {*Counter(prompt.domain for prompt in usual.report).values()} == {7}
    assert len({prompt.domain for prompt in usual.search[: usual.heat]}) == 4


class Simulated(Race):
    """Each setting has a true speedup, and each reply 3% of noise."""

    def __init__(self, speedups, minutes, rng):
        super().__init__(Setting("off", ()), split([], lambda: read_prompts(OURS), lambda p: p.content), minutes)
        self.speedups, self.rng = speedups | {self.off: 1}, rng
        self.begin(50, None)

    def time(self, settings, prompts):
        def reply(setting, prompt):
            self.spend(seconds := self.tokens / 50 / self.speedups[setting] * self.rng.lognormvariate(0, 0.03))
            return Sample(prompt.domain, self.tokens, seconds, "", Drafts(self.tokens, self.tokens * 3 // 4))

        return {setting: [reply(setting, prompt) for prompt in prompts] for setting in settings}


def test_the_race_keeps_its_time_and_finds_nearly_the_best():
    rng, covered = random.Random(0), 0
    for _ in range(60):
        speedups = {Setting(str(n), ()): rng.uniform(1.3, 2) for n in range(6)}
        race = Simulated(speedups, minutes := rng.uniform(2, 10), rng)
        best, _ = race.report(race.ranked([*speedups]))
        answer = verdict.answer(race.rows)
        assert speedups[best] > 0.97 * max(speedups.values()) and race.spent < 1.02 * 60 * minutes
        covered += answer["speedup_low"] < speedups[best] < answer["speedup_high"]
    assert covered >= 52  # of 60, for a 95% interval


def test_the_default_races_to_the_end_and_only_a_clear_win_displaces_it():
    for others, kept in (1.53, True), (1.7, False):
        speedups = {Setting(str(n), ()): others for n in range(5)} | {(default := Setting("default", ())): 1.5}
        race = Simulated(speedups, 10, random.Random(0))
        race.default = default
        assert (race.ranked([*speedups])[0] == default) == kept
        samples = {row["setting"]: row["samples"] for row in race.rows}
        assert samples["default"] == max(samples.values())
