import itertools
import json
import random

import pytest

from drafter.base import Text
from drafter.lookup import LONG_MATCH, Mix, Ngram
from spec import Auto, Engine, Fixed, Run, Sampling
from tests.files import tiny
from tests.support import PAIR, Scripted, slow


def text_of(tokens):
    return Text(list(tokens), [], Sampling())


def matched(tokens, stop):
    return next(n for n in range(stop + 1) if n == stop or tokens[stop - n - 1] != tokens[-n - 1])


@pytest.mark.parametrize("seed", range(5))
def test_lookup_against_a_plain_search(seed):
    rng, drafter, text = random.Random(seed), Ngram(), text_of([9])
    while len(text.tokens) < 200:
        tokens = text.tokens
        longest, match = max([matched(tokens, stop) for stop in range(len(tokens))]), drafter.find(text)
        assert match.length == min(matched(tokens, match.stop), 32)
        assert match.length == longest or (longest > 4 and match.length >= min(longest // 2, 16))
        assert drafter.propose([text], 5) == Ngram().propose([text_of(tokens)], 5)
        tokens += rng.choice([rng.choices(range(4), k=rng.randint(1, 3)), tokens[rng.randrange(len(tokens)) :][:12]])


def test_proposals():
    fresh, copied, looping = Ngram().propose(map(text_of, ([1, 2, 3], [1, 2, 3, 4, 5, 6, 1, 2], [7, 1, 2, 1, 2])), 3)
    assert (fresh.tokens, copied.tokens, looping.tokens) == ([], [3, 4, 5], [1, 2, 1])
    assert copied.confidences == sorted(copied.confidences)


def test_the_mix_takes_only_a_long_match():
    short, long = ([*range(20), *range(length)] for length in (LONG_MATCH - 1, LONG_MATCH))
    proposals = Mix(Scripted([44] * 40, 2)).propose([text_of(short), text_of(long)], 2)
    assert [proposal.tokens for proposal in proposals] == [[44, 44], [LONG_MATCH, LONG_MATCH + 1]]


def test_each_is_reported_under_its_own_name(cli, tmp_path, capsys):
    common = "task=bench", f"target.path={PAIR / 'target'}", "prompt_ids=[1,2,1,2]", "max_new_tokens=30", "policy.k=4"
    for name, choice in (("n-gram", ["drafter=ngram"]), ("n-gram + DSpark", ["drafter=mix", f"drafter.path={PAIR}"])):
        assert cli(*common, *choice, f"out={choice[0][8:]}") is None
        summary = json.loads((tmp_path / choice[0][8:] / "summary.json").read_text())
        assert summary["drafter"]["name"] == name and summary["identical"] and summary["acceptance_rate"] is not None
        assert f"with {name} and K=4" in capsys.readouterr().out
    assert "no weights" in cli(*common, "drafter=ngram", f"drafter.path={PAIR}")
    assert "at most policy.k=32" in cli(*common[:-1], "drafter=ngram", "policy.k=33")


@pytest.mark.parametrize("kind", ["dspark", "model", slow("mtp")])
def test_lookup_joins_a_drafter_under_auto_and_not_at_a_fixed_k(kind, monkeypatch):
    """A bias makes the target copy one token, which no drafter knows of."""
    paths = {"dspark": PAIR, "model": PAIR / "target", "mtp": None}
    engine = Engine.load(tiny() if kind == "mtp" else PAIR / "target", kind, drafter_path=paths[kind])
    clock = itertools.count()
    monkeypatch.setattr("spec.engine.stopwatch.perf_counter", lambda: next(clock))

    def rounds():
        request = engine.generate([5] * 20, max_new_tokens=70, logit_bias={5: 100})
        assert request.token_ids == [5] * 70
        return request.rounds

    joined = rounds()
    assert max(round.accepted for round in joined) == 7 and len(joined) < 16
    monkeypatch.setattr("drafter.lookup.Ngram.find", None)
    for engine.policy in Auto(lookup=False), Fixed(3):
        assert max(round.accepted for round in rounds()) <= engine.k
    engine.policy = Auto(2)
    monkeypatch.undo()
    assert max(len(round.draft) for round in rounds()) <= 2


@pytest.mark.slow
def test_a_figure_that_lookup_shares_in_says_so(cli, capsys):
    line = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1,2,1,2]", "max_new_tokens=12"
    for out, more, name in ("a", [], "n-gram + DSpark"), ("b", ["policy.lookup=false"], "DSpark"):
        assert cli("task=bench", *line, *more, f"out={out}") is None and f"with {name} and" in capsys.readouterr().out
        assert Run(out).summary["lookup"] is (not more)
    assert "Add policy=auto" in cli(*line, "policy=fixed", "policy.lookup=true")
    assert (
        cli("task=compare", *line, "compare.drafters=[own,dspark]", "compare.policies=[fixed:2,auto]", "out=c") is None
    )
    names = [row["drafter"] for row in Run("c").summary["rows"]]
    assert names == ["DSpark (own)", "n-gram + DSpark", "DSpark (dspark)", "DSpark (dspark)"]
    assert Engine.load(PAIR / "target", Scripted([0] * 9, 2)).bench([[1]], max_new_tokens=4)["drafter_name"] == "custom"
