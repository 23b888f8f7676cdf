import json
import random

import pytest

from drafter.base import Text
from drafter.lookup import LONG_MATCH, Mix, Ngram
from spec import Sampling
from tests.support import PAIR, Scripted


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
