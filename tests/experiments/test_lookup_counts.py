"""The counts behind lookup's forecast, against the engine's own rounds."""

import json
import random
from collections import Counter

import pytest

from experiments.forecast import count_lookup
from experiments.forecast.lookup import Lookup, Stretch, by_position, counted, pooled, stretches_of
from spec import Engine, Fixed
from spec.cli.predicting import WORKLOADS


def test_a_copy_with_one_change():
    # After 9 nothing matches. After 1, lookup copies 2 and 3, and then offers 4 for 7. The last 6 ends a stretch.
    found = stretches_of([1, 2, 3, 4, 5, 6], [9, 1, 2, 3, 7, 4, 5, 6])
    assert found == {Stretch(0, 0): 2, Stretch(1, 2): 1, Stretch(1, 1): 1}
    rounds = Lookup().rounds([1, 1, 1], found)
    assert rounds == {(0, 0): 2, (2, 2): 1, (2, 1): 1} and by_position(rounds) == [1, 0.5]
    assert Lookup().outcome([1, 1.5, 2], found) == (7 / 4, 6 / 4, 0.5)
    assert Lookup(least_match=2).rounds([1, 1, 1], found) == {(0, 0): 4, (2, 1): 1, (2, 0): 1}


@pytest.mark.parametrize("k", [1, 3, 7])
def test_the_counts_give_the_engines_rounds(llama, k):
    engine, rng = Engine.load(llama, "ngram", policy=Fixed(k)), random.Random(0)
    prompts = [[rng.randrange(3, 40) for _ in range(20)] for _ in range(6)]
    few = dict.fromkeys(range(3, 9), 100)  # with few tokens to choose from, the text repeats itself
    requests = [engine.generate(prompt, max_new_tokens=80, logit_bias=few) for prompt in prompts]
    rounds = [round for request in requests for round in request.rounds]
    stretches = pooled(stretches_of(request.prompt_ids, request.token_ids) for request in requests)
    length, _, drafting = Lookup().outcome([1] * (k + 1), stretches)
    assert length == pytest.approx(sum(round.length for round in rounds) / len(rounds), rel=0.03) and length > 1.15
    assert drafting == pytest.approx(sum(bool(round.draft) for round in rounds) / len(rounds), abs=0.03)


def test_every_policy_yields_each_token_once():
    rng = random.Random(0)
    for _ in range(100):
        stretches = Counter({Stretch(rng.randint(1, 32), rng.randint(0, 60)): rng.randint(1, 9) for _ in range(9)})
        costs = [1, *sorted(rng.uniform(1, 4) for _ in range(rng.randint(1, 9)))]
        rounds = Lookup(adapts=rng.random() < 0.5, least_match=rng.randint(1, 12)).rounds(costs, stretches)
        tokens = sum((right + 1) * count for (_, right), count in stretches.items())
        assert sum((kept + 1) * count for (_, kept), count in rounds.items()) == tokens


def test_drafts_that_cannot_pay_are_not_verified():
    for workload in WORKLOADS:
        assert Lookup(workload, adapts=True).outcome([1, 2, 3, 4]) == (1, 1, 0)
        assert Lookup(workload).outcome([1, 2, 3, 4]).speedup < 1


def test_the_command_counts_each_workload(llama, tmp_path, capsys):
    (prompts := tmp_path / "p.jsonl").write_text(
        '{"category": "chat", "prompt": "a b"}\n{"category": "code", "prompt": "c"}'
    )
    count_lookup.main([str(llama), f"--prompts={prompts}", "--tokens=9", f"--out={tmp_path / 'counts.json'}"])
    entries, engine = json.loads((tmp_path / "counts.json").read_text()), Engine.load(llama, None)
    for (_, _, name, rows), workload, prompt in zip(entries, ("chat", "code"), ("a b", "c"), strict=True):
        tokens = len(engine.generate(prompt, max_new_tokens=9).token_ids) - 1
        assert name == workload and sum((right + 1) * n for _, right, n in rows) == tokens
    with pytest.raises(SystemExit):
        count_lookup.main([str(tmp_path / "absent.gguf"), f"--out={tmp_path / 'counts.json'}"])
    assert "absent.gguf" in capsys.readouterr().err


def test_every_workload_is_counted():
    assert {each.workload for each in counted()} == set(WORKLOADS)


def test_the_halves_part_the_answers_that_copy_from_those_that_do_not():
    fresh, copied = stretches_of([1], range(2, 30)), stretches_of(range(2, 30), range(2, 30))
    assert count_lookup.halves([copied, fresh, fresh, copied]) == [fresh + fresh, copied + copied]


def test_a_counted_model_gets_its_own_counts():
    own, unknown = (Lookup("code", shape=shape).nearest for shape in ((2048, 24, 49152), (64, 2, 99)))
    assert {each.model for each in own} == {"smollm2-1.7b-q4_k_m"} and len({each.model for each in unknown}) == 2
