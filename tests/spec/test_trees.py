"""Trees never change the text, whatever their shape."""

import random

import pytest

from spec import Auto, Drafter, Engine, Fixed, Proposal, Run, Sampling, Tree, UserError
from tests.files import tiny
from tests.support import PAIR, fixed_engine, slow


class Bushy(Drafter):
    """Random trees, in which the right text lies on a random path."""

    block, branches = 6, True

    def __init__(self, vocab, seed):
        self.vocab, self.rng, self.texts = vocab, random.Random(seed), []

    def propose(self, texts, k):
        return [Proposal([]) for _ in texts]

    def propose_tree(self, texts, k, nodes):
        return [self.tree(text.tokens, k, nodes) for text in texts]

    def tree(self, tokens, k, nodes):
        rng, right = self.rng, next((t for t in self.texts if t[: len(tokens)] == tokens), [])[len(tokens) :]
        paths = [()]
        for _ in range(rng.randint(0, 2 * nodes)):
            parent = (
                max(paths, key=lambda p: (list(p) == right[: len(p)], len(p)))
                if rng.random() < 0.4
                else rng.choice(paths)
            )
            likely = right[len(parent) :][:1] if rng.random() < 0.6 else []
            if len(parent) < k and (path := (*parent, *(likely or [rng.randrange(self.vocab)]))) not in paths:
                paths.append(path)
        return Proposal([p[-1] for p in paths[1:]], parents=[paths.index(p[:-1]) - 1 for p in paths[1:]])


def outcome(request):
    return request.tokens, request.finish_reason, request.logprobs


def random_jobs(rng, vocab, count):
    opening = rng.choices(range(vocab), k=40)
    for _ in range(count):
        options = dict(max_new_tokens=rng.randint(1, 50), temperature=rng.choice([0, 0.7, 1.3]), seed=rng.randrange(99))
        options |= rng.choice(
            [{}, {"frequency_penalty": 1, "repetition_penalty": 1.4}, {"top_p": 0.8}, {"logprobs": 2}]
        )
        prompt = opening[: rng.randint(0, 40)] + rng.choices(range(vocab), k=rng.randint(1, 30))
        yield prompt, Sampling(stop_ids=rng.sample(range(vocab), 2), ignore_eos=True, **options)


def run_all(engine, jobs):
    requests = [engine.add(*job) for job in jobs]
    while engine.step():
        pass
    return requests


@pytest.mark.parametrize("seed", [0, 1, *(slow(n) for n in range(2, 8))])
@pytest.mark.parametrize("model", ["llama", "glm", slow("glm-tiny-q2k.gguf")])
def test_random_trees_among_neighbours(request, model, seed):
    """GLM's indexer chooses among fewer positions than these texts have. The small cache preempts requests."""
    path, rng = tiny(model) if "." in model else request.getfixturevalue(model), random.Random(seed)
    plain = Engine.load(path, None, context=96)
    jobs = list(random_jobs(rng, plain.sizes.vocab, 10))
    expected = [run_all(plain, [job])[0] for job in jobs]
    options = dict(batch_size=rng.choice([1, 3, 6]), prefill_chunk=rng.choice([7, 128]), share_prefixes=True)
    drafter, policy = Bushy(plain.sizes.vocab, seed), Tree(nodes=[12, 64, 3][seed % 3])
    drafter.texts = [done.tokens for done in expected]
    found = run_all(Engine.load(path, drafter, policy=policy, context=96, cache_tokens=200, **options), jobs)
    assert [*map(outcome, found)] == [*map(outcome, expected)]
    rounds = [round for done in found for round in done.rounds]
    assert sum(round.accepted > 0 and round.depth < len(round.draft) for round in rounds) > 10
    for done in found:  # the accepted drafts come first
        new = done.token_ids[1:]
        for round in done.rounds[:-1]:
            assert round.draft[: round.accepted] == new[: round.accepted]
            assert round.parents[: round.accepted] == list(range(-1, round.accepted - 1))
            new = new[round.length :]


def pairs(llama):
    glm = tiny("glm-tiny-q2k.gguf")
    return {
        "dspark": (PAIR / "target", PAIR, None),
        "mix": (PAIR / "target", "mix", PAIR),
        "mtp": (glm, "mtp", None),
        "model": (llama, "model", llama),
        "ngram": (llama, "ngram", None),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark", "mix", "mtp", "model", "ngram"])
def test_each_drafters_trees(llama, name):
    target, drafter, path = pairs(llama)[name]
    engine = fixed_engine(target, drafter, drafter_path=path, batch_size=3, context=128, cache_tokens=256)
    jobs = list(random_jobs(random.Random(0), engine.sizes.vocab, 8))
    expected, lengths = [*map(outcome, run_all(Engine.load(target, None, context=128), jobs))], []
    for engine.policy in (Fixed(1), Tree(nodes=20), Tree(2, nodes=5), Auto()):
        found = run_all(engine, jobs)
        assert [*map(outcome, found)] == expected
        lengths.append(sum(len(done.rounds) for done in found))
    assert lengths[1] < lengths[0] or name in ("ngram", "mtp")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark", "mtp", "model"])
def test_drafts_do_not_depend_on_earlier_trees(llama, name):
    """The drafter's own cache must hold the kept path. Each tree is compared with one drafted from a fresh prompt."""
    target, drafter, path = pairs(llama)[name]
    engine = Engine.load(target, drafter, drafter_path=path, policy=Tree(nodes=9))
    options = dict(ignore_eos=True, temperature=0.5, seed=3)
    whole, at = engine.generate([1, 2, 3], max_new_tokens=40, **options), 3
    for round in whole.rounds[:-1]:
        (fresh, *_) = engine.generate(whole.tokens[:at], max_new_tokens=9, **options).rounds
        assert (fresh.draft, fresh.parents) == (round.draft, round.parents)
        at += round.length


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark", "mtp", "model"])
def test_a_tree_of_width_one_is_the_chain(llama, name):
    target, drafter, path = pairs(llama)[name]
    engine, drafts = fixed_engine(target, drafter, drafter_path=path), []
    engine.drafter.width = 1
    for engine.policy in (Fixed(3), Tree(3, nodes=3)):
        drafts.append([round.draft for round in engine.generate([1, 2], max_new_tokens=30, ignore_eos=True).rounds])
    assert drafts[0] == drafts[1]


def test_lookup_joins_as_a_branch():
    engine = Engine.load(PAIR / "target", "mix", drafter_path=PAIR, policy=Tree(nodes=12))
    text = engine.add([*range(5, 30), *range(10, 20)], Sampling(max_new_tokens=9, ignore_eos=True))
    engine.step()
    text.tokens[-1] = 20  # the anchor, which no model has read
    (tree,) = engine.drafter.propose_tree([text], 4, 12)
    assert len(tree.path([21, 22, 23])) == 3 and len(tree.tokens) == 12 and tree.parents.count(-1) > 1


@pytest.mark.parametrize("parents", [[0, 0], [-1], [-1, -1], [-2, 0], ["a", 0], 3])
def test_a_malformed_tree_names_the_drafter(llama, parents):
    drafter = Bushy(9, 0)
    drafter.tree = lambda *_: Proposal([4, 4], parents=parents)
    with pytest.raises(UserError, match="Bushy proposed"):
        Engine.load(llama, drafter, policy=Tree()).generate([1], max_new_tokens=3, ignore_eos=True)


def test_what_cannot_take_a_tree(cli, llama):
    pair, sampled = (f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"), dict(temperature=1, rule="ratio")
    assert "from 1 to 64" in cli("policy=tree", "policy.nodes=65") and "policy=tree" in cli(
        "policy=fixed", "policy.nodes=3"
    )
    assert "`ratio` cannot verify a tree" in cli(*pair, "policy=tree", "temperature=1", "verify.rule=ratio")
    adapted = f"target.path={llama}", "target.adapter=true", "drafter=model", f"drafter.path={llama}", "prompt=Hi"
    assert "transformers runs cannot verify a tree" in cli(*adapted, "policy=tree")
    assert cli(*adapted, "max_new_tokens=30", "ignore_eos=true", "out=a") is None
    engine = Engine.load(PAIR / "target", PAIR, policy=Tree())
    with pytest.raises(UserError, match="cannot verify a tree"):
        engine.generate([1], **sampled)
    engine.policy = Auto()
    assert all(round.depth == len(round.draft) for round in engine.generate([1], **sampled).rounds)


def test_rounds_record_their_parents(cli):
    pair = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"
    assert (
        cli("task=bench", *pair, "policy=tree", "policy.nodes=10", "prompt_ids=[1]", "max_new_tokens=30", "out=a")
        is None
    )
    run = Run("a")
    first = run.generations["rounds"][0][0]
    assert len(first["parents"]) == len(first["draft"]) == 10 and first["parents"] != list(range(-1, 9))
    assert run.summary["identical"] and len(run.summary["accepted_by_position"]) <= 7
