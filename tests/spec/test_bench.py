import pytest

from spec import Engine, Sampling, UserError
from spec.bench.paired import bench
from spec.bench.verdict import acceptance_sentence, caveats
from spec.prompts.records import Job
from target.kernels.cpu.build import BuildError
from tests.support import PAIR, Scripted, fixed_engine, forward


def test_a_changed_text_is_reported_with_its_place(llama, monkeypatch):
    text = Engine.load(llama, None).generate([1, 2], max_new_tokens=20, ignore_eos=True)
    engine = fixed_engine(llama, Scripted(text.tokens, 3, right=2))
    monkeypatch.setattr("spec.engine.logits.kept_tokens", lambda entry, samples, *_: [*entry.draft, samples[-1]])
    figures = engine.bench([[1, 2]], max_new_tokens=20, ignore_eos=True)
    logits = forward(engine.target, text.tokens[:5])[0][-1]
    gap = (logits[text.tokens[5]] - logits[text.tokens[5] ^ 1]).item()
    assert not figures["identical"]
    assert figures["mismatches"] == [{"prompt": 0, "position": 3, "logit_gap": pytest.approx(gap)}]


def test_pitfall_27_an_easy_domain_cannot_hide_a_hard_one(llama):
    """Each has its own figures and interval, from paired repeats on the target's own text."""
    text, sampling = Engine.load(llama, None).generate([1], max_new_tokens=99, ignore_eos=True), {"ignore_eos": True}
    jobs = [Job([n], Sampling(max_new_tokens=17, **sampling), name) for n, name in ((1, "easy"), (2, "hard"))]
    figures = bench(fixed_engine(llama, Scripted(text.tokens, 3)), jobs, repeats=5).figures
    easy, hard = figures["domains"].values()
    assert easy["accepted_length"] == 4 > figures["accepted_length"] > hard["accepted_length"]
    assert all(row["speedup_low"] <= row["speedup"] <= row["speedup_high"] for row in (easy, hard, figures))


def test_bench_measures_every_width():
    figures = fixed_engine(PAIR / "target", PAIR).bench([[1, 2, 3], [4]], max_new_tokens=20)
    assert [cost["width"] for cost in figures["verify_costs"]] == list(range(1, 9))
    assert figures["identical"] and (figures["prompts"], figures["trials"]) == (2, 6)


def test_bad_news_is_said():
    assert "No draft was accepted" in acceptance_sentence({"acceptance_rate": 0})
    assert "flatters" in caveats({"target": {"standin": False, "tuned_kernels": False}})[0]


@pytest.mark.parametrize("task", ["bench", "sweep", "compare", "replay", "traffic"])
def test_a_missing_compiler_stops_a_timed_task(cli, no_compiler, tmp_path, task):
    error = cli(f"task={task}", f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1]", "out=o")
    assert "C compiler" in error and "kernels=torch" in error and not (tmp_path / "o").exists()


@pytest.fixture
def no_compiler(monkeypatch):
    def fail(*_):
        raise BuildError("There is no compiler.")

    monkeypatch.setattr("target.kernels.select.checked", fail)


def test_the_reference_kernels_generate_unasked_and_are_timed_only_if_asked(no_compiler):
    engine = fixed_engine(PAIR / "target", PAIR)
    assert len(engine.generate([1], max_new_tokens=4).token_ids) == 4
    with pytest.raises(UserError, match="kernels=torch"):
        engine.bench([[1]], max_new_tokens=4)
    assert fixed_engine(PAIR / "target", PAIR, kernels="torch").bench([[1]], repeats=1, max_new_tokens=4)["identical"]


@pytest.mark.parametrize("fault", ["varying", "gave way"])
def test_a_kernel_that_fails_its_check_midway_ends_the_timing(monkeypatch, fault):
    engine = fixed_engine(PAIR / "target", PAIR)
    spoilt = (
        (engine.target, "varying", "Rows differ.") if fault == "varying" else (engine.target.kernels, "tuned", False)
    )
    monkeypatch.setattr("spec.bench.paired.warm_up", lambda *_: setattr(*spoilt))
    with pytest.raises(UserError, match="kernels=torch"):
        engine.bench([[1]], max_new_tokens=4)
