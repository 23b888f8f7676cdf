"""Every model family against every feature. Each cell holds the text to the baseline's.

A new family joins by one row of MODELS: its class in transformers, and the sizes of a tiny one.
"""

import random
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from drafter.settings import DrafterSettings
from experiments.doctor import RecordedAnswers
from experiments.training.corpus import read_corpus
from spec import Drafter, Engine, Fixed, Proposal, Run, Sampling, Tree
from target.models.registry import FAMILIES
from tests.experiments.test_adapt import LETTERS, add_tokenizer
from tests.ranks import start, succeed
from tests.spec.server.test_saved_prefixes import serving
from tests.support import (
    GEMMA4,
    GLM5,
    GOLDEN,
    GRANITE,
    PAIR,
    QWEN3_MOE,
    QWEN35,
    QWEN35_MOE,
    V3,
    V4,
    V32,
    random_drafter,
    save_model,
    slow,
)

MODELS = {
    "llama": ("Llama", {}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {}),
    "qwen3_moe": ("Qwen3Moe", QWEN3_MOE),
    "granitemoe": ("GraniteMoe", GRANITE),
    "glm_moe_dsa": ("GlmMoeDsa", {}),
    "deepseek_v3": ("DeepseekV3", V3),
    "deepseek_v32": ("DeepseekV32", V32),
    "deepseek_v4": ("DeepseekV4", V4),
    "qwen3_5": ("Qwen3_5", QWEN35),
    "qwen3_5_moe": ("Qwen3_5Moe", QWEN35_MOE),
    "glm5_next": ("Glm5Next", GLM5),
    "gemma4": ("Gemma4", GEMMA4),
}

PROMPT = random.Random(0).choices(range(256), k=364)  # whose answer passes a multiple of 128
SAMPLING = {"max_new_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 3, "logprobs": 0}
GREEDY = {"max_new_tokens": 70, "ignore_eos": True}
TRAINING = "train.conversations=8", "train.answer_tokens=12", "train.steps=2", "train.batch=2", "train.precision=f32"


class Knowing(Drafter):
    """Knows each text, and goes wrong at a random draft. In a tree, wrong branches lie around the right one."""

    block, branches = 9, True

    def __init__(self, texts):
        self.texts, self.rng = [list(text) for text in texts], random.Random(0)

    def coming(self, text, k):
        whole = next(known for known in self.texts if known[: len(text.tokens)] == text.tokens)
        right = self.rng.randint(0, k)
        return [token ^ (n >= right) for n, token in enumerate((whole[len(text.tokens) :] + [0] * k)[:k])]

    def propose(self, texts, k):
        return [Proposal(self.coming(text, k)) for text in texts]

    def propose_tree(self, texts, k, nodes):
        return [self.tree(self.coming(text, k), nodes) for text in texts]

    def tree(self, coming, nodes):
        paths, best = [()], 0
        while len(paths) <= nodes:
            if best < len(coming) and self.rng.random() < 0.4:
                path, best = tuple(coming[: best + 1]), best + 1
            else:
                path = (
                    *self.rng.choice([path for path in paths if len(path) < len(coming)][-4:]),
                    self.rng.randrange(256),
                )
            paths += [path] * (path not in paths)
        return Proposal([path[-1] for path in paths[1:]], parents=[paths.index(path[:-1]) - 1 for path in paths[1:]])


class Model(NamedTuple):
    path: Path
    baseline: Engine

    def engine(self, drafter=None, policy=None, **options):
        return Engine(self.baseline.target, self.baseline.tokenizer, drafter, policy, **options)

    def drafted(self, policy, **sampling):
        """Returns the rounds of a request, beside another, after checking both against the baseline."""
        prompts = PROMPT, PROMPT[:110]
        expected = [self.baseline.generate(prompt, **SAMPLING | sampling) for prompt in prompts]
        engine = self.engine(Knowing(text.tokens for text in expected), policy, prefill_chunk=512)
        requests = [engine.add(prompt, Sampling(**SAMPLING | sampling)) for prompt in prompts]
        while engine.step():
            pass
        assert [request.logprobs for request in requests] == [text.logprobs for text in expected]
        return [round for request in requests for round in request.rounds]

    def check_drafter(self, drafter):
        engine = Engine.load(self.path, drafter, policy=Tree(nodes=6))
        request = engine.generate(PROMPT[:20], **SAMPLING)
        assert request.logprobs == self.baseline.generate(PROMPT[:20], **SAMPLING).logprobs and request.rounds[0].draft


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, sizes = MODELS[request.param]
    save_model(path := tmp_path_factory.mktemp("model"), family, max_position_embeddings=512, **sizes)
    return Model(path, Engine.load(path, None))


def test_every_family_has_a_row():
    assert MODELS.keys() == FAMILIES.keys()


def test_chain(model):
    accepted = [round.accepted for round in model.drafted(Fixed())]
    assert min(accepted) < 2 and max(accepted) > 6


@pytest.mark.parametrize("nodes", [12, 64])
def test_tree(model, nodes):
    rounds = model.drafted(Tree(nodes=nodes))
    assert any(round.accepted > 3 and round.depth < len(round.draft) for round in rounds)


def test_shared_prefix(model):
    engine, other = model.engine(share_prefixes=True), PROMPT[:300] + PROMPT[:20]
    found = [engine.generate(prompt, **SAMPLING) for prompt in (PROMPT, other)]
    assert found[1].shared >= 256 and found[1].logprobs == model.baseline.generate(other, **SAMPLING).logprobs


def test_preemption(model):
    sampling, prompts = SAMPLING | {"max_new_tokens": 120}, (PROMPT[:20], PROMPT[20:45])
    expected = [model.baseline.generate(prompt, **sampling) for prompt in prompts]
    engine = model.engine(Knowing(text.tokens for text in expected), Fixed(), context=200, cache_tokens=256)
    requests = [engine.add(prompt, Sampling(**sampling)) for prompt in prompts]
    while engine.step():
        pass
    assert requests[1].given > len(prompts[1])  # so it ran its text again
    assert [request.logprobs for request in requests] == [text.logprobs for text in expected]


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_trees_shared_prefixes_and_preemption_together(model, seed):
    rng, sampling = random.Random(seed), SAMPLING | {"max_new_tokens": 60}
    prompts = [PROMPT[: rng.choice([5, 120, 130, 250, 364])] + [n] * rng.randint(1, 40) for n in range(8)]
    expected = [model.baseline.generate(prompt, **sampling) for prompt in prompts]
    expected += [model.baseline.generate([*text.tokens, 9], **sampling) for text in expected if len(text.tokens) < 400]
    options = dict(batch_size=rng.randint(1, 5), prefill_chunk=rng.choice([7, 50, 300]), share_prefixes=True)
    options |= dict(cache_tokens=rng.choice([512, 768, 4096]))
    engine = model.engine(Knowing(text.tokens for text in expected), Tree(nodes=rng.choice([5, 30, 64])), **options)
    requests = []
    for text in expected:
        requests.append(engine.add(text.prompt_ids, Sampling(**sampling)))
        for _ in range(rng.choice([0, 2, 30])):
            engine.step()
    while engine.step():
        pass
    assert [request.logprobs for request in requests] == [text.logprobs for text in expected]
    assert any(request.shared for request in requests)


def test_saved_prefix(model, tmp_path):
    for _ in range(2):
        with serving(tmp_path, (model.path, DrafterSettings("ngram")), context=512) as engine:
            request = engine.generate(PROMPT, **SAMPLING)
    assert request.shared >= 256 and request.logprobs == model.baseline.generate(PROMPT, **SAMPLING).logprobs


@pytest.mark.slow
def test_ranks(model, tmp_path):
    text = Engine.load(model.path, None, dtype="float32").generate(PROMPT, **SAMPLING)
    line = "--multirun", "split=layers,heads", f"target.path={model.path}", "target.dtype=float32", "policy=tree"
    line += f"drafter._target_={__name__}.Knowing", f"drafter.options.texts=[{text.tokens}]", f"prompt_ids={PROMPT}"
    line += "max_new_tokens=40", "ignore_eos=true", "temperature=1", "seed=3", "hydra.sweep.dir=hydra", "out=o"
    succeed(start(2, *line, cwd=tmp_path))
    for run in (Run(tmp_path / "o" / job) for job in "01"):
        assert run.generations["token_ids"][0] == text.token_ids and run.rounds["accepted"].max() > 3


def test_constraints(model):
    rounds = model.drafted(Tree(nodes=12), regex="([a-f]{3}, ){20}", ignore_eos=False)
    assert any(round.accepted > 1 for round in rounds)


def test_hidden_states(model):
    class Reading(Knowing):
        def bind(self, target):
            self.target, self.taps, self.read = target, [0, target.last_tap], []

        def observe(self, chunks, taps, next_tokens):
            self.read.append(taps.clone())

    text = model.baseline.generate(PROMPT, **GREEDY)
    engine = model.engine(drafter := Reading([text.tokens]), Fixed())
    assert engine.generate(PROMPT, **GREEDY).tokens == text.tokens
    states = engine.hidden_states(text.tokens[:-1], drafter.taps)
    read = torch.cat(drafter.read)[: len(states)]
    assert len(read) > len(PROMPT) + 55 and torch.equal(read, states[: len(read)].flatten(1))
    assert torch.equal(states[:, 0], drafter.target.embedding(text.tokens[:-1]))
    logits = drafter.target.head(drafter.target.norm(states[len(PROMPT) - 1 :, 1]))
    assert logits.argmax(1).tolist() == text.token_ids


def test_training(model, cli, monkeypatch):
    monkeypatch.setattr("experiments.tasks.train.save", lambda *_: b"")
    sizes = "train.layers=1", "train.head_dim=8", "train.mlp=32"
    assert cli("task=train", f"target.path={model.path}", "prompt_ids=[1,2,3]", *TRAINING, *sizes, "out=o") is None
    tokens, _, states, _ = read_corpus(Path("o/corpus")).examples[0]
    assert tokens.tolist() == model.baseline.generate([1, 2, 3], max_new_tokens=12).tokens
    target = model.baseline.target
    taught = target.kernels.linear(target.normed(states[2:, -model.baseline.sizes.hidden :].float()), target.head)
    assert (taught.argmax(1) == tokens[3:]).sum() >= len(taught) - 1  # as the corpus holds bfloat16
    model.check_drafter("o/drafter")


def test_adapting(model, cli, tmp_path):
    own = add_tokenizer(shutil.copytree(PAIR / "target", tmp_path / "own"), LETTERS[:48])
    line = "task=adapt", f"target.path={model.path}", f"adapt.source={PAIR}", f"adapt.source_target={own}"
    assert cli(*line, "prompt=abcabc", *TRAINING, "out=o") is None and Run("o").summary["regressed"]
    model.check_drafter("dspark")


def test_doctor(model, cli, tmp_path, monkeypatch):
    def score(self, *arguments, own=RecordedAnswers.score):
        answers.append(self.examples[0].tokens.tolist())
        return own(self, *arguments)

    answers = []
    monkeypatch.setattr(RecordedAnswers, "score", score)
    monkeypatch.setattr("experiments.doctor.THETAS", ())
    drafter = random_drafter(tmp_path / "d", GOLDEN / "deepspec_vanilla", model.baseline.sizes, target_layer_ids=[0, 1])
    line = f"target.path={model.path}", f"drafter.path={drafter}", "prompt_ids=[1,2,3]", "max_new_tokens=70"
    assert "not sound" in cli("task=doctor", *line, "ignore_eos=true", "out=o")
    assert len(answers) > 3 and answers[0] == model.baseline.generate([1, 2, 3], **GREEDY).tokens
    assert 1 <= Run("o").summary["accepted_length"] < 1.25
