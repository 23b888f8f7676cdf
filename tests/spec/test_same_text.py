"""Batch invariance, and the one text that follows from it."""

import random
from collections import Counter

import pytest
import torch

from drafter.lookup.drafters import Mix
from spec import Auto, Engine, Fixed, Sampling, Threshold, UserError
from target.kernels.select import select_kernels
from tests.files import tiny
from tests.support import PAIR, Scripted, fixed_engine, forward, open_target, slow

PROMPT = [5, 9, 20, 31, 7]


def random_sampling(rng, vocab):
    return dict(
        temperature=rng.choice([0, 0.7, 1.5]),
        top_k=rng.choice([0, 5]),
        top_p=rng.choice([1, 0.8]),
        repetition_penalty=rng.choice([1, 1, 1.3]),
        frequency_penalty=rng.choice([0, 0, 0.5, -0.3]),
        presence_penalty=rng.choice([0, 0, 1]),
        max_new_tokens=rng.randint(1, 40),
        seed=rng.getrandbits(31),
        stop_ids=[rng.randrange(vocab)],
    )


@pytest.mark.parametrize("seed", [slow(seed) if seed % 3 == 2 else seed for seed in range(24)])
def test_nothing_but_the_request_decides_its_text(seed):
    rng, stem = random.Random(seed), random.Random(seed).choices(range(48), k=40)
    glm = tiny("glm-tiny-q2k.gguf") if seed % 3 == 2 else None
    target, drafter = (
        (glm, ["mtp", "ngram"][seed % 2]) if glm else (PAIR / "target", [PAIR, "ngram", PAIR, "mix"][seed % 4])
    )
    policies = [Fixed(rng.randint(1, 7)), Auto(), Auto(rng.randint(1, 7))]
    policy = rng.choice(policies + [Threshold(threshold=rng.random())] * (drafter != "mtp"))
    quant = rng.choice(["q8_0", "q4_0", "none"])

    def load(**options):
        if drafter == "mix":
            options["drafter"] = Mix(fixed_engine(target, PAIR, quant=quant).drafter)
        return Engine.load(
            target, **{"drafter": drafter} | options, policy=policy, quant=quant, context=96, lookup_memory=0
        )

    options = dict(batch_size=rng.randint(1, 4), prefill_chunk=rng.randint(1, 30), share_prefixes=rng.random() < 0.5)
    engine, alone, baseline = load(threads=rng.randint(1, 3), **options), load(), Engine.load(target, None, quant=quant)
    jobs = []
    for _ in range(8):
        prompt, sampling = (
            stem[: rng.randint(18, 40)] + rng.choices(range(48), k=rng.randint(0, 9)),
            random_sampling(rng, 48),
        )
        jobs.append((engine.add(prompt, Sampling(**sampling)), prompt, sampling))
        for _ in range(rng.randint(0, 3)):
            engine.step()
    while engine.step():
        pass
    for request, prompt, sampling in jobs:
        assert request.tokens == baseline.generate(prompt, **sampling).tokens
        if not isinstance(policy, Auto):
            assert [r.draft for r in request.rounds] == [r.draft for r in alone.generate(prompt, **sampling).rounds]
    assert any(request.shared for request, *_ in jobs) == options["share_prefixes"]
    assert len(engine.store.pages.free) == len(engine.store.pages.owners)


@pytest.mark.parametrize("quant", ["none", "q8_0", "q4_0"])
@pytest.mark.parametrize("family", ["llama", "glm"])
def test_pitfall_6_every_width_and_thread_count_gives_the_same_bits(request, family, quant):
    folder, tokens = request.getfixturevalue(family), random.Random(0).choices(range(264), k=150)
    logits, taps = forward(open_target(folder, select_kernels(threads=1), quant=quant), tokens, (1, 3))
    for threads, width in ((1, 1), (2, 8), (3, 3), (5, 37), (2, 150)):
        target = open_target(folder, select_kernels(threads=threads), quant=quant)
        assert all(map(torch.equal, forward(target, tokens, (1, 3), width), (logits, taps)))


@pytest.mark.hub
@pytest.mark.parametrize("quant", ["q8_0", "none"])
def test_pitfalls_6_and_8_on_a_real_model(smollm2, quant):
    """The identifier is copied alone with no drafts, and then beside other requests at growing K."""
    engine = Engine.load("smollm2", quant=quant, policy=Fixed(0), context=256, prefill_chunk=24)
    prompt = "Repeat this identifier exactly, twice: zx81_Qrt7-kv0042b"
    alone = engine.generate(prompt, max_new_tokens=40)
    assert "zx81" in alone.text
    for k in (1, 3, 7):
        engine.policy = Fixed(k)
        for length in (3, 20):
            engine.add(range(100, 100 + length * k), Sampling(max_new_tokens=20, temperature=1))
        beside = engine.generate(prompt, max_new_tokens=40)
        assert beside.tokens == alone.tokens and any(round.accepted for round in beside.rounds)


def by_hand(target, tokens, count, repetition_penalty=1, frequency_penalty=0, presence_penalty=0):
    """transformers' repetition penalty, then OpenAI's two."""
    from transformers import RepetitionPenaltyLogitsProcessor

    text = list(tokens)
    for _ in range(count):
        logits = forward(target, text)[0][-1:]
        logits = RepetitionPenaltyLogitsProcessor(float(repetition_penalty))(torch.tensor([text]), logits)[0]
        for token, times in Counter(text[len(tokens) :]).items():
            logits[token] -= times * frequency_penalty + presence_penalty
        text.append(int(logits.argmax()))
    return text


@pytest.mark.parametrize("rule", ["match", "ratio"])
@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 0.4},
        {"frequency_penalty": -1.5},
        {"repetition_penalty": 0.2, "frequency_penalty": 4, "presence_penalty": -2},
    ],
)
def test_pitfall_12_each_row_is_penalised_for_the_drafts_before_it(llama, penalties, rule):
    plain = Engine.load(llama, None)
    expected = by_hand(plain.target, PROMPT, 30, **penalties)
    assert expected != by_hand(plain.target, PROMPT, 30)
    sampling = dict(max_new_tokens=30, ignore_eos=True, temperature=1, top_k=1, rule=rule, **penalties)
    request = fixed_engine(llama, Scripted(expected, 7)).generate(PROMPT, **sampling)
    assert request.tokens == expected == plain.generate(PROMPT, **sampling).tokens
    assert request.rounds[0].accepted == 7


def test_pitfall_12_a_repeated_draft_is_cut(llama):
    settings = dict(max_new_tokens=12, ignore_eos=True, frequency_penalty=100)
    text = Engine.load(llama, None).generate(PROMPT, **settings).tokens
    request = fixed_engine(llama, Scripted(text[:7] + text[6:7] * 20, 4)).generate(PROMPT, **settings)
    assert (request.tokens, request.rounds[0].draft, request.rounds[0].accepted) == (text, text[6:7] * 4, 1)


@pytest.mark.parametrize("name, value", [("repetition_penalty", 0), ("presence_penalty", "nan"), ("logit_bias", 1)])
def test_pitfall_12_a_bad_or_unknown_option_is_an_error(cli, name, value):
    assert name in cli(f"{name}={value}")
    with pytest.raises((UserError, TypeError), match=name):
        Sampling(**{name: float(value)})
