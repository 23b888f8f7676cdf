"""Block verification, by exact enumeration and in the engine."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from drafter.draws import noise_key
from spec import Engine, Fixed, Proposal, Sampling
from spec.verify import Block, thresholds
from target.kernels.select import select_kernels
from tests.support import PAIR, fixed_engine, forward

OPS = select_kernels()


def outcomes(p, q, stops):
    """Yields each round's accepted drafts and bonus token with their exact chance. p and q map a prefix to chances."""
    pending = [((), 1.0)]
    for draft, chance in pending:
        if not stops(draft):
            pending += [((*draft, token), chance * share) for token, share in enumerate(q(draft)) if share]
            continue
        ps, qs = (torch.tensor([model(draft[:k]) for k in range(len(draft) + 1)]) for model in (p, q))
        proposal, sampling = Proposal(list(draft), None, qs), Sampling(temperature=1)
        entry = SimpleNamespace(draft=list(draft), proposal=proposal, sampling=sampling, position=0)
        ws, masses, tokens = Block().launch(entry, ps.log(), OPS).tolist()
        passing, weights = [1, *thresholds(ws, masses)], [1, *ws]
        for count in range(len(draft) + 1):
            kept = passing[count] * np.prod([1 - later for later in passing[count + 1 :]])
            rest = ps[count] if count == len(draft) else (weights[count] * ps[count] - qs[count]).clamp(min=0)
            if kept > 1e-6:
                assert count == len(draft) or rest[int(tokens[count])] > 0
                for bonus, share in enumerate((rest / rest.sum()).tolist()):
                    yield draft[:count], bonus, chance * kept * share


def test_the_papers_example():
    found = outcomes(lambda _: [1 / 3, 2 / 3], lambda _: [2 / 3, 1 / 3], lambda draft: len(draft) == 2)
    assert sum(len(kept) * chance for kept, _, chance in found) == pytest.approx(11 / 9)


@pytest.mark.parametrize("seed", range(6))
def test_it_keeps_the_distribution(seed):
    """With an odd seed, the drafts so far decide whether another follows, as under policy=threshold."""

    def model(name):
        def chances(prefix):
            rng = random.Random(f"{seed} {name} {prefix}")
            weights = [rng.choice([0, rng.random(), rng.random()]) for _ in range(2)] + [0.2]
            return [weight / sum(weights) for weight in weights]

        return chances

    def chance_of(text, start=0):
        return np.prod([model("p")(text[:at])[text[at]] for at in range(start, len(text))])

    texts = Counter()
    for kept, bonus, chance in outcomes(model("p"), model("q"), lambda d: len(d) == 3 or (seed % 2 and 0 in d)):
        for rest in itertools.product(range(3), repeat=3 - len(kept)):
            texts[*kept, bonus, *rest] += chance * chance_of((*kept, bonus, *rest), len(kept) + 1)
    for text in itertools.product(range(3), repeat=4):
        assert texts[text] == pytest.approx(chance_of(text), abs=1e-5)


@pytest.mark.slow
def test_the_engine_samples_the_targets_distribution_over_several_rounds():
    engine = Engine.load(PAIR / "target", PAIR, policy=Fixed(3), batch_size=64, dtype="float32")
    options, count = dict(max_new_tokens=5, temperature=2.5, top_k=2, ignore_eos=True), 4000
    requests = [engine.add([1, 2], Sampling(seed=seed, rule="block", **options)) for seed in range(count)]
    while engine.step():
        pass
    seen, texts = Counter(tuple(request.token_ids) for request in requests), {(): 1.0}
    for _ in range(5):
        tops = {text: (forward(engine.target, [1, 2, *text])[0][-1] / 2.5).topk(2) for text in texts}
        texts = {
            (*text, token): texts[text] * share
            for text, top in tops.items()
            for token, share in zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
        }
    assert seen.keys() <= texts.keys()
    assert sum((seen[text] - count * share) ** 2 / (count * share) for text, share in texts.items()) < 62  # p = 0.001


@pytest.mark.slow
def test_the_command_line(cli):
    pair = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}", "prompt_ids=[1]", "max_new_tokens=20"
    assert cli(*pair, "verify.rule=block", "temperature=1") is None
    assert cli(*pair, "verify=block", "temperature=1", "drafter=ngram", "drafter.path=null", "out=b") is None


def test_a_position_that_is_drafted_again_gets_fresh_noise():
    """The rule has looked at the drafts that it refused, so their noise is no longer independent of the text."""
    engine = fixed_engine(PAIR / "target", PAIR)
    for rule, fresh in (("block", True), ("ratio", False)):
        early, late = (engine.add(ids, Sampling(temperature=1, seed=0, rule=rule)) for ids in ([1], [1, 2]))
        assert (noise_key(early, 2) != noise_key(late, 1)) == fresh
