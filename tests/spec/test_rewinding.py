"""Recurrent states, windows and pooled keys are rewound exactly, whatever is rejected, shared or preempted."""

import random
from contextlib import suppress

import pytest
import torch

from drafter.settings import DrafterSettings
from spec import Drafter, Engine, Fixed, Proposal, Sampling, Tree
from tests.spec.server.test_saved_prefixes import serving
from tests.support import RELEASES, slow

NAMES = ["qwen3_5", slow("qwen3_5_moe"), "glm5_next", "gemma4", slow("gemma4_moe")]
SAMPLING = {"max_new_tokens": 48, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 1}
DEPTH = 7


class Rejected(Drafter):
    """Knows each text, and goes wrong at each depth in turn. In a tree the right path has wrong siblings."""

    block, branches = DEPTH, True

    def __init__(self, texts, rng):
        self.texts, self.rng, self.rounds = [text.tokens for text in texts], rng, {}

    def coming(self, text, k):
        whole = next(known for known in self.texts if known[: len(text.tokens)] == text.tokens)
        self.rounds[id(whole)] = turn = self.rounds.get(id(whole), self.rng.randrange(DEPTH)) + 1
        return [token ^ (n >= turn % (DEPTH + 1)) for n, token in enumerate((whole[len(text.tokens) :] + [0] * k)[:k])]

    def propose(self, texts, k):
        return [Proposal(self.coming(text, k)) for text in texts]

    def propose_tree(self, texts, k, nodes):
        return [self.tree(self.coming(text, k)) for text in texts]

    def tree(self, coming):
        paths = [()]
        for depth, token in enumerate(coming):
            level = [(*coming[:depth], token ^ flip) for flip in (0, 2)] + [(*paths[-1], token ^ 4)]
            paths += self.rng.sample(level, 3)
        paths = [path for path in dict.fromkeys(paths) if len(path) <= len(coming)]
        return Proposal([path[-1] for path in paths[1:]], parents=[paths.index(path[:-1]) - 1 for path in paths[1:]])


@pytest.fixture(scope="module", params=NAMES)
def baseline(request):
    return Engine.load(RELEASES / request.param / "hf", None)


def beside(baseline, drafter=None, policy=None, **options):
    return Engine(baseline.target, baseline.tokenizer, drafter, policy, **options)


def run(engine, prompts, sampling=SAMPLING):
    requests = [engine.add(prompt, Sampling(**sampling)) for prompt in prompts]
    while engine.step():
        pass
    return requests


@pytest.mark.parametrize("policy", [Fixed(), Tree(nodes=24)], ids=["chain", "tree"])
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 12))])
def test_a_rejection_at_every_depth_leaves_the_baselines_bits(baseline, policy, seed):
    """Pools have 4 tokens, and pages and windows 16. The first prompts are shorter than the convolution."""
    rng, sampling = random.Random(seed), SAMPLING | {"max_new_tokens": 100}
    prompts = [
        [20 + n, *rng.choices(range(20, 290), k=size - 1)]
        for n, size in enumerate([1, 2, 3, *rng.sample(range(4, 40), 4)])
    ]
    expected = [baseline.generate(prompt, **sampling) for prompt in prompts]
    options = dict(
        prefill_chunk=rng.choice([1, 5, 16, 128]), batch_size=rng.randint(3, 6), share_prefixes=seed % 2 == 1
    )
    found = run(
        beside(baseline, Rejected(expected, rng), policy, context=160, cache_tokens=288, **options), prompts, sampling
    )
    assert [request.logprobs for request in found] == [text.logprobs for text in expected]
    assert any(request.given > len(request.prompt_ids) for request in found)  # so one was preempted
    rejections = set()
    for request in found:
        position = len(request.prompt_ids)
        for each in request.rounds:
            rejections.add((each.accepted, (position := position + each.length) % 16))
    assert {depth for depth, _ in rejections} == {*range(DEPTH + 1)} and len({at for _, at in rejections}) == 16


@pytest.mark.parametrize("length", range(60, 76, 3))
def test_a_chats_next_turn_reads_only_its_new_tokens(baseline, length):
    """One template keeps the reply. The other drops the thought, and with it the last tokens of the prompt."""
    prompt, more = random.Random(length).choices(range(20, 290), k=length), [7] * 30
    engine = beside(baseline, share_prefixes=True)
    first = engine.generate(prompt, **SAMPLING)
    for start, most_again in ((first.tokens, 16), (prompt[:-6], 18)):
        turn = engine.generate(start + more, **SAMPLING)
        assert len(start) - turn.shared <= most_again
        assert turn.logprobs == baseline.generate(start + more, **SAMPLING).logprobs


def test_a_saved_prefix_ends_before_the_reply(baseline, tmp_path):
    prompt = random.Random(0).choices(range(20, 290), k=307)
    for text in (prompt, prompt[:-5] + [7] * 9):
        with serving(tmp_path, (baseline.target.checkpoint.path, DrafterSettings("ngram")), context=512) as engine:
            request = engine.generate(text, **SAMPLING)
    assert request.shared == 288 and request.logprobs == baseline.generate(text, **SAMPLING).logprobs


def test_many_chats_share_a_few_checkpoints(baseline):
    rng, engine = random.Random(0), beside(baseline, batch_size=4, prefill_chunk=40, share_prefixes=True, context=400)
    sampling, chats = SAMPLING | {"max_new_tokens": 20}, [[9] * 35 for _ in range(9)]
    for _ in range(3):
        chats = [chat + rng.choices(range(20, 290), k=rng.randint(1, 50)) for chat in rng.sample(chats, len(chats))]
        found = run(engine, chats, sampling)
        assert [turn.logprobs for turn in found] == [baseline.generate(chat, **sampling).logprobs for chat in chats]
        chats = [turn.tokens for turn in found]
    assert any(turn.shared > 64 for turn in found)


def test_a_pass_that_is_interrupted_or_repeated_changes_nothing(baseline, monkeypatch):
    def forward(*inputs):
        outputs = own(*inputs)
        if rng.random() < 0.5:
            raise KeyboardInterrupt
        return outputs

    rng, prompt = random.Random(0), [*range(20, 70)]
    expected = baseline.generate(prompt, **SAMPLING)
    engine = beside(baseline, Rejected([expected], rng), Fixed(), prefill_chunk=9)
    own, request = engine.verifier.forward, engine.add(prompt, Sampling(**SAMPLING))
    monkeypatch.setattr(engine.verifier, "forward", forward)
    while not request.finish_reason:
        with suppress(KeyboardInterrupt):
            engine.step()
    assert request.logprobs == expected.logprobs and request.given == len(prompt)


@pytest.mark.parametrize("name", ["qwen3_5", "glm5_next"])
def test_mtp_drafts_trees_alike_in_a_batch_and_after_a_shared_prefix(name):
    engine = Engine.load(RELEASES / name / "hf", "mtp", policy=Tree(nodes=12), batch_size=3, share_prefixes=True)
    prompts = [[*range(20, 90 + n)] + [n] * 30 for n in range(3)]
    alone = [beside(engine, batch_size=1).generate(prompt, **SAMPLING) for prompt in prompts]
    together, again = run(engine, prompts), run(engine, prompts)
    assert (
        [text.logprobs for text in together] == [text.logprobs for text in again] == [text.logprobs for text in alone]
    )
    assert all(text.shared for text in again)
    assert [[r.draft for r in text.rounds] for text in together] == [[r.draft for r in text.rounds] for text in again]


def test_a_sliding_layer_touches_only_its_window():
    engine = Engine.load(RELEASES / "gemma4_moe" / "hf", None, prefill_chunk=16)
    engine.generate([5] * 400, max_new_tokens=200, ignore_eos=True)
    sliding, whole = (int(torch.count_nonzero(engine.cache.layers[layer][0].any(2).any(1))) for layer in (0, 3))
    assert sliding <= 3 * 16 and whole == 599
