"""Both rules keep the target's distribution. Seeds are fixed, so these tests cannot flicker."""

import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from spec import Drafter, Engine, Fixed, Proposal, Sampling, Threshold, verify
from target.kernels.select import select_kernels
from target.step.sampling import Stream
from tests.support import PAIR, altered, fixed_engine


def surprise(counts, chances):
    """Pearson's statistic in standard deviations above its mean, with the rare outcomes pooled."""
    total = sum(counts.values())
    cells = [(counts[key], total * chance) for key, chance in chances.items() if total * chance >= 10]
    rest = total - sum(seen for seen, _ in cells), max(total - sum(expected for _, expected in cells), 1)
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in [*cells, rest])
    return (statistic - len(cells)) / (2 * len(cells)) ** 0.5


class Argmax(Drafter):
    """Pitfall 9: it does not sample, so its distribution is one-hot."""

    block = 3

    def propose(self, texts, k):
        return [Proposal([text.tokens[-1]] * k) for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["match", "ratio"])
@pytest.mark.parametrize(
    "drafter, policy, top_k",
    [(PAIR, Fixed(2), 0), (PAIR, Threshold(threshold=0.3), 4), (Argmax(), Fixed(), 4), ("reduced", Fixed(), 0)],
)
def test_pitfall_11_whole_texts_come_at_the_targets_rates(tmp_path, rule, drafter, policy, top_k):
    from transformers import AutoModelForCausalLM

    model, prompt, temperature = AutoModelForCausalLM.from_pretrained(PAIR / "target"), [3, 1, 4], 0.3
    chances = {(): 1.0}
    for _ in range(3):
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *text] for text in chances])).logits[:, -1] / temperature
        if top_k:
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
        rows = zip(chances.items(), logits.softmax(-1).tolist(), strict=True)
        chances = {(*text, token): c * p for (text, c), row in rows for token, p in enumerate(row)}

    engine = Engine.load(
        PAIR / "target", reduced(tmp_path) if drafter == "reduced" else drafter, policy=policy, batch_size=1
    )
    settings = dict(max_new_tokens=3, temperature=temperature, top_k=top_k, rule=rule)
    requests = [engine.generate(prompt, seed=seed, **settings) for seed in range(3000)]
    assert 0 < sum(request.rounds[0].accepted > 0 for request in requests) < 3000
    for part in (slice(1, 2), slice(2, 3), slice(0, 3)):
        expected = Counter()
        for text, chance in chances.items():
            expected[text[part]] += chance
        assert surprise(Counter(tuple(request.token_ids[part]) for request in requests), expected) < 4


def reduced(folder):
    """The drafter, cut down to two thirds of the vocabulary."""
    tensors, kept = load_file(PAIR / "model.safetensors"), torch.arange(48) % 3 > 0
    changes = {name: tensors[name][kept] for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
    changes |= {"t2d": kept, "d2t": kept.nonzero()[:, 0] - torch.arange(32)}
    return altered(PAIR, folder / "drafter", {"draft_vocab_size": 32}, changes)


@pytest.mark.parametrize("drawn_by", ["argmax", "bfloat16", "float32"])
def test_pitfalls_9_and_10_three_tokens(drawn_by):
    kernels, draws, p = select_kernels(threads=1), 6000, torch.tensor([0.1, 0.6, 0.3])
    logits = torch.tensor([4.3, 3.1, 3.9]).to(torch.bfloat16 if drawn_by == "bfloat16" else torch.float32).float()
    filters, q = torch.tensor([[1.0, 0, 1]] * 4), None if drawn_by == "argmax" else logits.softmax(0).expand(3, 3)
    counts, accepted = Counter(), 0
    for seed in range(draws):
        sampling = Sampling(temperature=1, seed=seed, rule="ratio")
        keys = [torch.tensor([sampling.key(stream, n) for n in range(4)]) for stream in (Stream.DRAFT, Stream.TARGET)]
        draft = [0] * 3 if q is None else kernels.sample(logits.expand(4, 3), filters, keys[0]).tolist()[:3]
        samples = kernels.sample(p.log().expand(4, 3), filters, keys[1]).tolist()
        verdicts = verify.ratio_test(draft, p.log().expand(4, 3), q, sampling, 0, kernels).tolist()
        kept = verify.first_mismatch(draft, verdicts + samples[3:])
        tokens = [*draft[: kept.count], kept.bonus]
        counts.update(tokens)
        accepted += len(tokens) > 1
    assert surprise(counts, dict(enumerate(p.tolist()))) < 4
    assert accepted / draws == pytest.approx(0.1 if q is None else torch.minimum(p, q[0]).sum().item(), abs=0.02)


def test_a_drafter_that_shares_the_noise_is_accepted_more(monkeypatch):
    def accepted():
        requests = [engine.generate([3, 1, 4], temperature=1.5, seed=seed) for seed in range(8)]
        return sum(r.accepted for request in requests for r in request.rounds), [request.tokens for request in requests]

    engine = fixed_engine(PAIR / "target", PAIR)
    shared, texts = accepted()
    monkeypatch.setattr(
        "drafter.draws.noise_key", lambda text, n: text.sampling.key(Stream.DRAFT, len(text.tokens) + n)
    )
    independent, same_texts = accepted()
    assert shared > 1.5 * independent and texts == same_texts


def test_pitfall_10_no_noise_serves_two_draws(monkeypatch):
    users, key = {}, Sampling.key

    def spy(sampling, stream, position):
        caller = sys._getframe(1)
        users.setdefault(value := key(sampling, stream, position), set()).add((caller.f_code, caller.f_lineno))
        return value

    monkeypatch.setattr(Sampling, "key", spy)
    fixed_engine(PAIR / "target", PAIR).generate([3, 1, 4], temperature=0.3, seed=0, rule="ratio")
    assert len(set().union(*users.values())) == 4  # the draft, the coin, the correction and the target's sample
    assert all(len(callers) == 1 for callers in users.values())
