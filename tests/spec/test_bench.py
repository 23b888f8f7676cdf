import pytest

from spec import Engine, Sampling
from spec.bench.paired import bench
from spec.bench.verdict import acceptance_sentence, caveats
from spec.prompts.records import Job
from tests.support import PAIR, Scripted, forward


def test_a_changed_text_is_reported_with_its_place(llama, monkeypatch):
    text = Engine.load(llama, None).generate([1, 2], max_new_tokens=20, ignore_eos=True)
    engine = Engine.load(llama, Scripted(text.tokens, 3, right=2))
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
    figures = bench(Engine.load(llama, Scripted(text.tokens, 3)), jobs, repeats=5).figures
    easy, hard = figures["domains"].values()
    assert easy["accepted_length"] == 4 > figures["accepted_length"] > hard["accepted_length"]
    assert all(row["speedup_low"] <= row["speedup"] <= row["speedup_high"] for row in (easy, hard, figures))


def test_bench_measures_every_width():
    figures = Engine.load(PAIR / "target", PAIR).bench([[1, 2, 3], [4]], max_new_tokens=20)
    assert [cost["width"] for cost in figures["verify_costs"]] == list(range(1, 9))
    assert figures["identical"] and (figures["prompts"], figures["trials"]) == (2, 6)


def test_bad_news_is_said():
    assert "No draft was accepted" in acceptance_sentence({"acceptance_rate": 0})
    assert "flatters" in caveats({"target": {"standin": False, "tuned_kernels": False}})[0]
