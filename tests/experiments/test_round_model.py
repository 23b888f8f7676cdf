"""What task=tune makes of a server's replies: their times, the round model and the verdict."""

import random
from itertools import accumulate
from types import SimpleNamespace

import pytest

from experiments.clients import Stream
from experiments.tune.engines import Dialect, Method
from experiments.tune.round_model import pieces_of, played, row_cost, speedups
from experiments.tune.samples import Drafts, Sample, figures_of
from experiments.tune.server import Server, timed
from experiments.tune.verdict import pays
from spec.cli.settings import Settings
from spec.prompts.records import Prompt


def test_tokens_that_come_together_are_not_timed_as_one():
    def chunk(count):
        return {"choices": [{"delta": {"content": "x"}}], "usage": {"completion_tokens": count}}

    role = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    assert timed(Stream([role, chunk(5), chunk(9), chunk(21)], [0, 10, 14, 26]), 21) == (20, 20, [4, 12])
    assert timed(Stream([chunk(21)], [3]), 21) == (0, 0, [])


def test_the_round_model_matches_a_simulation():
    """Each of a text's tokens is right or wrong whatever K is, and a draft costs a fixed share of a step."""
    rng = random.Random(0)

    def simulated(right, k, row):
        at, rounds = 0, []
        while at < len(right):
            rounds.append((k, [*right[at : at + k], False].index(False)))
            at += rounds[-1][1] + 1
        return [Sample("", at, len(rounds) * (1 + row * k), "", Drafts.of(rounds))]

    for _ in range(20):
        chance, row = rng.uniform(0.2, 0.85), rng.uniform(0.02, 0.4)
        right = [rng.random() < chance for _ in range(3000)]
        probe, method = simulated(right, 6, row), Method("", "model", 6)
        modelled = speedups(probe, method, row_cost([Sample("", 100, 100, "", Drafts())], probe, method))
        true = {k: (run := simulated(right, k, row)[0]).tokens / run.seconds for k in range(1, 7)}
        assert modelled == pytest.approx(true, rel=0.05)


def test_lookup_is_played_on_the_baselines_text():
    words = [f" {a}{b}" for a in "abcdef" for b in "ghijk"]
    copy = pieces_of(Prompt([{"role": "user", "content": "".join(words)}]), Sample("", 0, 0, "".join(words), None))
    fresh = pieces_of(Prompt("".join(words[:9])), Sample("", 0, 0, "".join(words[9:19]), None))
    assert played([copy], 3, 8, 0.1) == pytest.approx(30 / (3 + 3 * 1.8))
    assert played([copy, fresh], 5, 24, 0.5) == pytest.approx(40 / (5 + 13 + 10))


@pytest.mark.parametrize(("kept", "launch", "worth"), [(7, 1.03, True), (7, 1.2, False), (1, 0.95, False)])
def test_rare_drafts_are_priced_by_the_passes_around_them(kept, launch, worth):
    """A reply has 98 plain passes, and 2 with 7 drafts that cost a quarter each. `launch` slows them all."""

    def reply(noise):
        waits = [*[1] * 40, 2.75, *[0] * kept, *[1] * 30, 2.75, *[0] * kept, *[1] * 28]
        times = [*accumulate((wait * launch * noise for wait in waits), initial=0)]
        chunks = [{"choices": [{"text": "a"}], "usage": {"completion_tokens": n + 1}} for n in range(len(times))]
        client = SimpleNamespace(stream=lambda body: Stream(chunks, times))
        dialect = Dialect()
        dialect.drafts = lambda *_: Drafts.of([(7, kept)] * 2)
        return Server(client, dialect, {}, Settings()).ask(Prompt("a"), 200)

    spec = [reply(noise) for noise in (0.8, 1.2, 0.9, 1.1, 1)]
    plain = [Sample("", one.tokens, one.tokens, "", Drafts()) for one in spec]
    assert row_cost(plain, spec, Method("", "ngram", 7, match=3)) == pytest.approx(0.25)
    figures = figures_of(plain, spec)
    assert figures["over_undrafted"] == pytest.approx((100 + 2 * kept) / 103.5)
    assert figures["speedup_low"] < 1 and pays(figures) == worth
