import itertools
import json
import random

import pytest

from drafter.base import Text
from drafter.lookup.archive import LONGEST_MATCH, SIZES, Archive, keys_of
from drafter.lookup.drafters import LONG_MATCH, Mix, Ngram
from spec import Auto, Engine, Fixed, Run, Sampling
from tests.files import tiny
from tests.support import PAIR, Scripted, slow


def text_of(tokens, prompt_tokens=0, **more):
    return Text(list(tokens), [], Sampling(), prompt_tokens=prompt_tokens, **more)


def matched(source, stop, tokens):
    return next(n for n in range(stop + 1) if n in (stop, len(tokens)) or source[stop - n - 1] != tokens[-n - 1])


def repetitive(rng, length, tokens):
    while len(tokens) < length:
        tokens = tokens + rng.choice([rng.choices(range(4), k=2), tokens[rng.randrange(len(tokens)) :][:20]])
    return tokens


@pytest.mark.parametrize("seed", range(5))
def test_an_archive_against_a_plain_search(seed):
    rng, archive, added, missed = random.Random(seed), Archive(400, least=2), [], 0
    for _ in range(200):
        archive.add(tokens := repetitive(rng, rng.randint(3, 90), [0]), salt := rng.choice([None, "a", "b"]))
        added.append((salt, tokens))
        while sum(len(tokens) for _, tokens in added) > 400:
            del added[0]
        assert [(salt, [*tokens]) for _, salt, tokens in archive.texts] == added
        ending, salt = rng.choice(added)[1][: rng.randint(2, 60)], rng.choice([None, "a", "b"])
        own = [tokens for owner, tokens in added if owner == salt]
        longest = max([0, *(matched(one, stop, ending) for one in own for stop in range(len(one)))])
        length, source, stop = archive.find(ending, len(ending), keys_of(ending, len(ending)), salt)
        assert not length or ([*source] in own and length == min(matched(source, stop, ending), LONGEST_MATCH))
        missed += length < next((size for size in SIZES[:-1] if size <= longest), 0)
    assert missed < 20  # a later key may take an ending's slot


@pytest.mark.parametrize("seed", range(5))
def test_drafts_do_not_depend_on_when_they_were_asked_for(seed):
    rng, drafter = random.Random(seed), Ngram()
    tokens = repetitive(rng, 250, [9])
    sources = {"prompt_tokens": 40, "prediction": [token for token in tokens[40:] if rng.random() < 0.9]}
    text = text_of(tokens[:41], **sources)
    while more := tokens[len(text.tokens) :][: rng.randint(1, 9)]:
        assert drafter.propose([text], 9) == Ngram().propose([text_of(text.tokens, **sources)], 9)
        text.tokens += more


def rounds_to_write(answer, prompt, **sources):
    """With no limit on a round's drafts."""
    drafter, text, rounds = Ngram(), text_of([*prompt, answer[0]], len(prompt), **sources), 0
    while rest := answer[len(text.tokens) - len(prompt) :]:
        (proposal,), rounds = drafter.propose([text], len(rest)), rounds + 1
        text.tokens += rest[: len(proposal.path(rest)) + 1]
    return rounds


@pytest.mark.parametrize(("old", "new"), [([1], [2]), ([1], [2, 3, 4]), ([1, 2, 3], [4]), ([1], [1, 2]), ([1, 2], [1])])
def test_an_edit_is_made_again_wherever_it_fits(old, new):
    lines = [[*range(10 * n, 10 * n + 9)] for n in range(1, 30)]
    file, edited = ([token for line in lines for token in (*line, *name)] for name in (old, new))
    assert rounds_to_write(edited, [*file, 0]) <= 4 + len(new)
    assert rounds_to_write(edited, [0], prediction=file) <= 4 + len(new)
    once = [*edited[: edited.index(20)], *file[file.index(20) :]]
    assert rounds_to_write(once, [*file, 0]) <= 6 + len(new)


def test_a_copy_keeps_its_place_among_passages_that_are_alike():
    common = [*range(100, 130)]
    file = [token for n in range(8) for token in (n, *common)]
    assert rounds_to_write(file, [*file, 99]) == 1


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
    assert max(round.accepted for round in joined) > 7 and len(joined) < 16
    monkeypatch.setattr("drafter.lookup.drafters.Ngram.matched", None)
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
