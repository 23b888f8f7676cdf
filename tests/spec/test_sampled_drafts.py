"""Drafters follow a request's bias, penalties and min_p, and their confidences use its noise."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from drafter.base import Text
from drafter.draws import noise_key
from spec import Auto, Engine, Fixed, Sampling, Tree
from spec.verify import Block, Ratio
from target.kernels.select import select_kernels
from target.step.penalties import LEAST_SIZE, paths_of
from target.step.sampling import uniform
from tests.deepseek import tiny_v4
from tests.files import tiny
from tests.support import GOLDEN, PAIR, TUNED, fixed_engine, slow

METHODS = GOLDEN.with_name("methods")
OPTIONS = (
    {"repetition_penalty": 1.7},
    {"frequency_penalty": 6, "presence_penalty": -9},
    {"logit_bias": {token: 2.0 for token in range(0, 48, 3)}},
    {"min_p": 0.5, "repetition_penalty": 1.1},
    {},
)


def penalising(rule):
    return type(rule.__name__, (rule,), {"penalises_drafts": True})()


def finished(engine, samplings, prompt=(5, 9, 20, 31, 7)):
    requests = [engine.add(prompt, sampling) for sampling in samplings]
    while engine.step():
        pass
    return requests


def paths_in(round):
    paths = []
    for token, parent in zip(round.draft, round.parents, strict=True):
        paths.append([*(paths[parent] if parent >= 0 else ()), token])
    return paths


def by_hand(logits, sampling, prompt, generated):
    """One token at a time, with each step rounded to float32."""
    row, times, factor = logits.copy(), Counter(generated), np.float32(sampling.repetition_penalty)
    for token, bias in sampling.logit_bias:
        row[token] += np.float32(bias)
    for token in {*prompt, *generated}:
        offset = float(np.float32(sampling.frequency_penalty) * np.float32(times[token]))
        row[token] = row[token] / factor if row[token] > 0 else row[token] * factor
        row[token] -= np.float32(offset + sampling.presence_penalty * (times[token] > 0))
    return np.where(row < row.max() + np.float32(sampling.temperature * math.log(sampling.min_p)), -np.inf, row)


@pytest.mark.parametrize("kernels", [TUNED[0], "torch", slow("triton")])
@pytest.mark.parametrize("vocab, length, drafts", [(12, 0, 0), (12, 30, 70), (3, 2 * LEAST_SIZE, 5), (2000, 700, 9)])
def test_every_back_end_penalises_to_the_bit(kernels, vocab, length, drafts):
    """The text grows between two calls, past the table's size where it is long."""
    rng, ops = random.Random(length), select_kernels(kernels)
    penalties = {
        name: rng.uniform(0.3, 1.9) for name in ("repetition_penalty", "frequency_penalty", "presence_penalty")
    }
    bias = {token: rng.gauss(0, 1) for token in rng.sample(range(vocab), 3)}
    sampling = Sampling(logit_bias=bias, temperature=rng.choice([1.5, 900]), min_p=0.01, **penalties)
    prompt, generated, draft = (rng.choices(range(vocab), k=count) for count in (4, 2 * length, drafts))
    parents = [node - 1 if drafts > 64 else rng.randrange(-1, node) for node in range(drafts)]
    text = Text([*prompt], [], sampling, prompt_tokens=len(prompt))
    text.penalties()
    text.tokens += generated
    logits, own = torch.randn(1 + drafts, vocab, generator=torch.Generator().manual_seed(0)) * 5, [generated]
    for token, parent in zip(draft, parents, strict=True):
        own.append([*own[parent + 1], token])
    expected = [by_hand(row, sampling, prompt, tokens) for row, tokens in zip(logits.numpy(), own, strict=True)]
    ops.penalise(logits, torch.from_numpy(text.penalties(drafts)[None]), torch.from_numpy(paths_of(draft, parents)))
    assert np.array_equal(logits.numpy(), expected)


@pytest.mark.parametrize(
    "policy, temperature, rule",
    [
        (Fixed(5), 0, "match"),
        (Fixed(5), 1, "match"),
        (Fixed(5), 1, penalising(Ratio)),
        (Fixed(5), 1, penalising(Block)),
        (Tree(5, nodes=5), 0, "match"),
    ],
)
def test_a_target_that_drafts_for_itself_is_always_right(llama, policy, temperature, rule):
    """So each draft counts those before it, and the rules get the distributions that the drafts came from."""
    engine = Engine.load(llama, "model", drafter_path=llama, policy=policy, quant="none", drafter_quant="none")
    engine.drafter.width = 1
    common = dict(max_new_tokens=40, temperature=temperature, rule=rule, seed=1, ignore_eos=True)
    requests = finished(engine, [Sampling(**common, **options) for options in (*OPTIONS, {"frequency_penalty": -1})])
    assert {round.accepted for request in requests for round in request.rounds} == {5}
    assert len({tuple(request.tokens) for request in requests}) >= len(requests) - 1  # so the options mattered


def engine_of(name, **options):
    if name in ("mtp", "v4"):
        return Engine.load(*((tiny(), "mtp") if name == "mtp" else (tiny_v4(),)), **options)
    folder = GOLDEN / name if (GOLDEN / name).exists() else METHODS / name
    return Engine.load(folder / "target", folder, **options)


KINDS = "e2e_deepspec", "eagle3_speculators", *map(slow, ("e2e_zlab", "e2e_dflash2", "e2e_dspine", "mtp", "v4"))


@pytest.mark.parametrize("policy", [Fixed(), Tree(nodes=12)], ids=["chain", "tree"])
@pytest.mark.parametrize("name", KINDS)
def test_no_drafter_drafts_what_a_penalty_or_a_bias_forbids(name, policy):
    """A neighbour with no penalty shows that it otherwise would, and keeps the drafts that it has alone."""

    def repeats(request):
        found, done = 0, 1
        for round in request.rounds:
            found += sum(path[-1] in [*request.token_ids[:done], *path[:-1]] for path in paths_in(round))
            done += round.length
        return found

    engine, common = engine_of(name, policy=policy, context=64), dict(ignore_eos=True, seed=0)
    (alone,) = finished(engine, [Sampling(max_new_tokens=30, **common)])
    ((usual, _),) = Counter(token for round in alone.rounds for token in round.draft).most_common(1)
    penalised, plain, biased = finished(
        engine,
        [
            Sampling(
                max_new_tokens=4 if "dflash2" in name or "dspine" in name else 16, presence_penalty=1000, **common
            ),
            Sampling(max_new_tokens=30, **common),
            Sampling(max_new_tokens=30, logit_bias={usual: -1000}, **common),
        ],
    )
    assert repeats(penalised) == 0 < repeats(plain)
    assert all(usual not in round.draft for round in biased.rounds) and biased.rounds[0].draft
    assert [round.draft for round in plain.rounds] == [round.draft for round in alone.rounds]


@pytest.mark.parametrize("name", KINDS[:2])
def test_a_trees_node_counts_its_own_path_and_no_other(name):
    """A reward for repeating makes each path one token over and over, whichever tokens its siblings have."""
    engine = engine_of(name, policy=Tree(3, nodes=6))
    text = engine.add([5, 9, 20], Sampling(frequency_penalty=-100, seed=0))
    engine.step()
    text.prompt_tokens, text._tally = len(text.tokens), None  # so that the anchor has no reward
    (tree,) = engine.drafter.propose_tree([text], 3, 6)
    assert tree.parents.count(-1) > 1 and max(tree.parents) > 0
    assert all(
        parent < 0 or token == tree.tokens[parent] for token, parent in zip(tree.tokens, tree.parents, strict=True)
    )


@pytest.mark.parametrize("name", KINDS[:2])
def test_a_rule_gets_the_distributions_that_the_drafts_were_drawn_from(name):
    engine = engine_of(name, policy=Fixed(3))
    for seed in range(8):
        text = engine.add([5, 9, 20], Sampling(temperature=2, rule=penalising(Ratio), seed=seed, presence_penalty=1000))
        engine.step()
        (proposal,) = engine.drafter.propose([text], 3)
        for n, q in enumerate(proposal.probabilities.numpy()):
            noise = -np.log(uniform(np.array([noise_key(text, n)]), np.arange(len(q))))
            assert (q / noise).argmax() == proposal.tokens[n] and not q[[text.tokens[-1], *proposal.tokens[:n]]].any()
        engine.abort(text)


@pytest.mark.slow
def test_every_back_end_drafts_alike():
    policy = Tree(3, nodes=3)
    options = dict(max_new_tokens=3, temperature=1, seed=2, presence_penalty=3, repetition_penalty=2, logit_bias={7: 4})
    engines = [
        engine_of("e2e_deepspec", policy=policy, kernels=name, dtype="float32") for name in ("triton", "torch", "auto")
    ]
    first, *others = ([round.draft for round in engine.generate([1, 2], **options).rounds] for engine in engines)
    assert others == [first, first] and not engines[0].target.kernels.without


class Weighing(Fixed):
    """Asks for the confidences that policy=auto does, and verifies every draft."""

    weighs_noise = Auto.weighs_noise


def first_drafts(policy, rule):
    """Returns each round's first confidence, and whether that draft passed."""
    engine, found = fixed_engine(PAIR / "target", PAIR, policy=policy), []
    request = engine.add([1, 2, 3], Sampling(temperature=1.5, seed=0, rule=rule, max_new_tokens=120, ignore_eos=True))
    engine.step()
    propose = engine.drafter.propose
    engine.drafter.propose = lambda *call: found.extend(proposals := propose(*call)) or proposals
    while engine.step():
        pass
    return np.array(
        [(one.confidences[0], round.accepted > 0) for one, round in zip(found, request.rounds, strict=True)]
    ).T


def test_confidences_use_the_noise_only_where_the_rule_allows_it():
    """`Fixed` gets the head's own confidences. Under rejection sampling a cut by any others would bias the text."""
    (head, passed), (noisy, same) = (first_drafts(policy, "match") for policy in (Fixed(1), Weighing(1)))
    assert np.array_equal(passed, same) and np.corrcoef(noisy, passed)[0, 1] > np.corrcoef(head, passed)[0, 1] + 0.1
    assert np.array_equal(first_drafts(Fixed(1), "ratio"), first_drafts(Weighing(1), "ratio"))
