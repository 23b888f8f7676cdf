"""Drafters and policies that remember. The truth is always that of a new one that answers each prompt once."""

import collections
import functools
import json
import random
import sqlite3
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from drafter.snapshot import Snapshot
from spec import Auto, Drafter, Engine, Fixed, Planner, Policy, Proposal, Run, Tree, UserError
from spec.bench.learning import crosses_salts
from spec.bench.timing import Arm, time_jobs
from spec.prompts.records import Job
from target.step.sampling import Sampling
from tests.support import PAIR, ROOT, Scripted, fixed_engine, forward

PROMPTS = [[5, 6, 7], [9, 3], [20, 21, 22, 23]]
LENGTH = {"max_new_tokens": 24, "ignore_eos": True}
TABLE = {}


class Remembering(Drafter):
    """Keeps what followed each pair of tokens, across requests, and has no hook."""

    block, branches = 7, True

    def __init__(self):
        self.kept, self.lock = {}, threading.Lock()

    def table(self):
        return self.kept

    def propose(self, texts, k):
        table, proposals = self.table(), []
        for text in texts:
            tokens = text.tokens.copy()
            for at in range(2, len(tokens)):
                table[tokens[at - 2], tokens[at - 1]] = tokens[at]
            for _ in range(k):
                tokens.append(int(table.get(tuple(tokens[-2:]), 0)))
            proposals.append(Proposal(tokens[len(text.tokens) :]))
        return proposals


class InGlobal(Remembering):
    def table(self):
        return TABLE


class InClass(Remembering):
    def table(self):
        if not hasattr(InClass, "shared"):
            InClass.shared = {}
        return self.shared


class InTensor(Remembering):
    class Table:
        __slots__ = ("following",)

        def __setitem__(self, pair, token):
            self.following[pair] = token

        def get(self, pair, default):
            return self.following[pair]

    def __init__(self):
        self.kept = self.Table()
        self.kept.following = torch.zeros(264, 264, dtype=torch.long)


class InDatabase(Remembering):
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table t (a, b, token, primary key (a, b))")

    def table(self):
        return self

    def __setitem__(self, pair, token):
        self.database.execute("replace into t values (?, ?, ?)", (*pair, token))

    def get(self, pair, default):
        return (self.database.execute("select token from t where a=? and b=?", pair).fetchone() or [default])[0]


class Hooked(InDatabase):
    def learnt(self):
        return self.database.execute("select * from t").fetchall()

    def forget(self, learnt):
        self.database.execute("delete from t")
        self.database.executemany("insert into t values (?, ?, ?)", learnt)


@pytest.fixture(autouse=True)
def nothing_learnt():
    TABLE.clear()
    if hasattr(InClass, "shared"):
        del InClass.shared


def length_of(requests):
    rounds = [round for request in requests for round in request.rounds]
    return sum(round.length for round in rounds) / len(rounds)


@pytest.fixture(scope="module")
def truth(llama):
    @functools.cache
    def truth(k=7, prompts=3):
        engine = Engine.load(llama, Remembering(), policy=Fixed(k))
        found = length_of([engine.generate(prompt, **LENGTH) for prompt in PROMPTS[:prompts]])
        assert length_of([engine.generate(PROMPTS[0], **LENGTH)]) > 1.5 * found  # what a leak would give
        return found

    return truth


@pytest.mark.parametrize("kind", [Remembering, InGlobal, InClass, InTensor, Hooked])
def test_a_benchmark_shows_a_drafter_no_answer_wherever_it_keeps_them(llama, truth, kind):
    engine = Engine.load(llama, kind(), policy=Fixed(), share_prefixes=True)
    for repeats in (1, 3):
        figures = engine.bench(PROMPTS, repeats=repeats, **LENGTH)
        assert figures["accepted_length"] == truth() and figures["drafter_learns"] and figures["identical"]
    assert length_of([engine.generate(prompt, **LENGTH) for prompt in PROMPTS]) == truth()
    assert engine.bench(PROMPTS, repeats=1, **LENGTH)["accepted_length"] == truth()


def test_a_prompt_that_is_listed_twice_gains_nothing(llama, truth):
    figures = Engine.load(llama, Remembering(), policy=Fixed()).bench(PROMPTS[:1] * 3, repeats=1, **LENGTH)
    assert figures["accepted_length"] == truth(prompts=1)


def test_what_other_prompts_taught_carries_over(llama, truth):
    engine = Engine.load(llama, Remembering(), policy=Fixed())
    longer = engine.generate(PROMPTS[0], **LENGTH).tokens[: len(PROMPTS[0]) + 1]
    engine = Engine.load(llama, Remembering(), policy=Fixed())
    assert engine.bench([longer, PROMPTS[0]], repeats=1, **LENGTH)["accepted_length"] > 1.3 * truth(prompts=1)
    engine = Engine.load(llama, Remembering(), policy=Fixed())
    engine.generate(longer, **LENGTH)
    assert engine.bench(PROMPTS[:1], repeats=1, **LENGTH)["accepted_length"] > 3 * truth(prompts=1)


def test_going_back_before_an_answer_keeps_the_users_later_settings(llama):
    class Switched(Remembering):
        on = True

        def propose(self, texts, k):
            return [proposal.prefix(k if self.on else 1) for proposal in super().propose(texts, k)]

    (engine := Engine.load(llama, Switched(), policy=Fixed())).generate(PROMPTS[0], **LENGTH)
    engine.drafter.on = False
    assert len(engine.bench(PROMPTS, repeats=1, **LENGTH)["accepted_by_position"]) == 1


def test_memory_that_cannot_be_set_aside_is_refused(llama):
    with pytest.raises(UserError, match=r"InDatabase.*remembers its answers.*`learnt` and `forget`"):
        fixed_engine(llama, InDatabase()).bench(PROMPTS, **LENGTH)
    (large := Remembering()).padding = [0] * 100_000
    (engine := fixed_engine(llama, large)).generate(PROMPTS[0], **LENGTH)
    with pytest.raises(UserError, match="has answered one of these prompts"):
        engine.bench(PROMPTS, **LENGTH)
    with pytest.raises(UserError, match="only one of"):
        fixed_engine(llama, type("Half", (Remembering,), {"forget": lambda *_: None})())


def test_earlier_turns_are_answered_unseen(llama):
    engine = Engine.load(llama, Remembering(), policy=Fixed())
    first = engine.generate("Hi", **LENGTH)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": first.text}]
    second = engine.generate([*turns, {"role": "user", "content": "More"}], **LENGTH)
    figures = Engine.load(llama, Remembering(), policy=Fixed()).bench([{"turns": ["Hi", "More"]}], **LENGTH)
    assert figures["accepted_length"] == length_of([first, second])


@pytest.fixture
def line(llama, tmp_path):
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt_ids": ids}) for ids in PROMPTS))
    length = [f"{key}={value}" for key, value in LENGTH.items()]
    return f"target.path={llama}", f"drafter._target_={__name__}.InGlobal", "prompts=p.jsonl", *length, "out=o"


def test_bench_says_what_carries_over(cli, line, truth, capsys):
    assert cli("task=bench", *line, "policy.k=7", "repeats=2") is None
    assert Run("o").summary["accepted_length"] == truth() and "prompts before it" in capsys.readouterr().out


@pytest.mark.slow
def test_no_arm_of_a_comparison_teaches_another(cli, line, truth):
    assert cli("task=compare", *line, "compare.policies=[fixed:2,fixed:7,tree:7]", "repeats=2") is None
    rows = [row["accepted_length"] for row in Run("o").summary["rows"] if row["drafter"] == "InGlobal"]
    assert rows == [truth(2), truth(), truth()]


def test_a_sweep_teaches_nothing_by_its_search_or_its_paced_arms(cli, line, truth, monkeypatch):
    monkeypatch.setattr("experiments.tasks.sweep.write_report", lambda *_: None)
    assert cli("task=sweep", *line, "repeats=2", "sweep.speeds=[2000]") is None
    summary = Run("o").summary
    assert summary["accepted_length"] == truth(summary["k"]) and summary["whole_block"]["accepted_length"] == truth()


@pytest.mark.slow
def test_a_trace_of_trees_does_not_teach_that_of_chains(cli, line, truth):
    assert cli("task=replay", *line, "policy.nodes=7") is None
    lengths = {row["policy"]: row["accepted_length"] for row in Run("o").summary["policies"]}
    assert lengths["K=7"] == lengths["tree 7"] == pytest.approx(truth(), rel=0.05)


@pytest.mark.slow
def test_traffic_repeats_no_prompt_to_a_drafter_that_remembers_it(cli, line, truth, monkeypatch):
    requests, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda *arguments: requests.append(add(*arguments)) or requests[-1])
    assert cli("task=traffic", *line, "policy.k=7", "repeats=2", "traffic.clients=[1,2,8]") is None
    summary = Run("o").summary
    assert [load["clients"] for load in summary["loads"]] == [1, 2] and summary["clients_left_out"] == [8]
    timed = [length_of([request]) for request in requests if request.prompt_ids in PROMPTS]
    assert len(timed) > 20 and max(timed) < 1.5 * truth()


@dataclass(frozen=True)
class Recalling(Policy):
    """Drafts only where it has been before."""

    def planner(self):
        return RecallingPlanner()


class RecallingPlanner(Planner):
    def __init__(self):
        self.own = set()

    def depth(self, requests, most):
        known = (text := tuple(requests[0].tokens)) in self.own or text in TABLE
        self.own.add(text)
        TABLE[text] = True
        return most * known


def test_a_policy_is_shown_no_answer_either():
    figures = Engine.load(PAIR / "target", PAIR, policy=Recalling()).bench([[1, 2]], repeats=3, **LENGTH)
    assert figures["drafting_share"] == 0


def test_auto_forgets_a_prompts_acceptance_and_keeps_its_costs():
    arm, job = Arm(Engine.load(PAIR / "target", PAIR, policy=Auto())), Job([1, 2], Sampling(max_new_tokens=60), "all")
    time_jobs([arm], [job], lambda: None)
    assert (earlier := arm.applied.planner).calibrations
    with arm.history.trial([job]):
        planner = arm.applied.planner
        assert not planner.calibrations and not any(stats.positions for stats in planner.by_load.values())
        assert planner.by_load[0, 0].target is earlier.by_load[0, 0].target


def test_no_arm_finds_the_experts_that_another_has_just_read(cli, glm, monkeypatch):
    """The cache has room for every expert, so only a trial that follows its own prompt could miss none."""
    missed, decode_to = collections.Counter(), Arm.decode_to

    def counted(arm, tokens):
        before = (counts := arm.loop.target.expert_cache.counts).missed
        decode_to(arm, tokens)
        missed[arm.trials[-1].request] += counts.missed - before

    monkeypatch.setattr(Arm, "decode_to", counted)
    line = f"target.path={glm}", "drafter=none", "prompt_ids=[1]", "max_new_tokens=20", "ignore_eos=true", "repeats=2"
    assert cli("task=bench", *line, "offload.cache_gib=0.01", "out=o") is None
    assert len(missed) == 4 and min(missed.values()) > max(missed.values()) / 2  # early reads may race


class Listening(Scripted):
    def feedback(self, rounds):
        self.heard += [(r.text.tokens.copy(), r.proposal, r.accepted, r.tokens, r.logits.clone()) for r in rounds]

    def propose_tree(self, texts, k, nodes):
        first, second, *_ = self.propose(texts, 2)[0].tokens
        return [Proposal([first ^ 1, first, second ^ 2, second], parents=[-1, -1, 1, 1])]


@pytest.mark.parametrize("policy, accepted", [(Fixed(3), [0, 1]), (Tree(3, nodes=4), [1, 3])])
def test_feedback_has_the_rejected_drafts_and_the_targets_logits(llama, policy, accepted):
    drafter = Listening(Engine.load(llama, None).generate([1], max_new_tokens=30, ignore_eos=True).tokens, 3, right=2)
    drafter.heard, engine = [], Engine.load(llama, drafter, policy=policy)
    request = engine.generate([1], max_new_tokens=12, ignore_eos=True)
    assert [token for *_, tokens, _ in drafter.heard for token in tokens] == request.token_ids[1:]
    for text, proposal, kept, tokens, logits in drafter.heard:
        assert kept == accepted and len(logits) == 1 + len(proposal.tokens)
        paths = [text[: -len(tokens)]]
        paths += (paths[parent + 1] + [token] for token, parent in zip(proposal.tokens, proposal.edges, strict=True))
        torch.testing.assert_close(logits, torch.stack([forward(engine.target, path)[0][-1] for path in paths]))


def test_the_example_learns_and_keeps_salts_apart(llama, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from learning_drafter import Recycling

    engine = Engine.load(PAIR / "target", Recycling(), policy=Fixed())
    figures = engine.bench(PROMPTS, repeats=2, **LENGTH)
    assert figures["accepted_length"] == length_of([engine.generate(prompt, **LENGTH) for prompt in PROMPTS]) > 1.1
    assert not crosses_salts(fixed_engine(llama, Recycling())) and crosses_salts(fixed_engine(llama, Remembering()))


def test_a_snapshot_undoes_random_changes():
    def counter():
        count = 0

        def add(amount=0, history=[]):  # noqa: B006
            nonlocal count
            count += amount
            history += [amount] * bool(amount)
            return count, history.copy()

        return add

    class Holder:
        def __init__(self):
            self.counts, self.recent = collections.defaultdict(collections.Counter), collections.deque(maxlen=3)
            self.array, self.add, self.pair = np.zeros(4), counter(), ([], {1})
            self.layer = torch.nn.Linear(2, 1)
            self.optimizer = torch.optim.Adam(self.layer.parameters())

        def shown(self):
            return repr([vars(self), self.add(), self.layer.state_dict(), self.optimizer.state, self.layer.bias.grad])

        def change(self, rng):
            n = rng.randrange(4)
            self.counts[n][rng.randrange(3)] += 1
            self.array[n] += 1
            self.recent.append(self.add(n))
            self.pair[0].append(n)
            self.pair[1].symmetric_difference_update({n})
            setattr(self, f"new{n}", n)
            self.layer(torch.ones(2) * n).sum().backward()
            self.optimizer.step()

    rng, holder, states = random.Random(0), Holder(), []
    for _ in range(30):
        states.append((Snapshot(holder), holder.shown()))
        holder.change(rng)
        if rng.random() < 0.5:
            snapshot, shown = rng.choice(states)
            snapshot.restore()
            assert holder.shown() == shown
