"""A user's own rule, policy or drafter: what it may use, how it is labelled, and what its mistakes say."""

import json
import runpy
import traceback
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from spec import Accepted, Drafter, Engine, Fixed, Planner, Policy, Proposal, Rule, Run, Runs, Sampling, UserError
from tests.serving import CHAT, COMPLETIONS, in_process
from tests.support import GRANITE, PAIR, ROOT, fixed_engine, forward, methods, save_model

TARGET, PROMPT = PAIR / "target", [1, 2, 1]
LINE = f"target.path={TARGET}", f"drafter.path={PAIR}", "prompt_ids=[1,2,1]", "max_new_tokens=20", "repeats=1"
EXAMPLES = "--config-dir", ROOT / "examples"
TopK = runpy.run_path(str(ROOT / "examples" / "top_k_rule.py"))["TopK"]


@pytest.fixture(scope="module")
def plain():
    return Engine.load(TARGET, None).generate(PROMPT, max_new_tokens=20)


def test_hidden_states_are_upstreams_features():
    folder = methods("eagle3_deepspec")
    case, config = load_file(folder / "case.safetensors"), json.loads((folder / "config.json").read_text())
    taps, tokens = [layer + 1 for layer in config["target_layer_ids"]], case["input_ids"][:-1].tolist()
    states = Engine.load(folder / "target", None, dtype="float32", prefill_chunk=7).hidden_states(tokens, taps)
    assert states.shape == (len(tokens), len(taps), config["hidden_size"])
    torch.testing.assert_close(states.flatten(1), case["features"], atol=1e-4, rtol=0)


def test_hidden_states_take_any_prompt_and_leave_requests_alone(tmp_path):
    model = save_model(tmp_path, "Qwen3")
    engine = fixed_engine(tmp_path, "ngram", dtype="float32", context=32)
    request = engine.add([1, 2], Sampling(max_new_tokens=9))
    engine.step()
    states = engine.hidden_states("Hi", np.array([2, 0, 2]))
    theirs = model(torch.tensor([engine.tokenizer.chat("Hi")]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(states, torch.stack([theirs[2][0], theirs[0][0], theirs[2][0]], 1), atol=1e-4, rtol=0)
    assert engine.hidden_states([1] * 32, range(4)).shape == (32, 4, 64)
    assert "".join(engine.follow(request)) == engine.generate([1, 2], max_new_tokens=9).text
    for prompt, taps in (
        ([1], []),
        ([1], [4]),
        ([1], [-1]),
        ([1], 2),
        ([1], [1.0]),
        ([], [1]),
        ([264], [1]),
        ([1] * 33, [1]),
    ):
        with pytest.raises(UserError, match=r"taps|prompt"):
            engine.hidden_states(prompt, taps)


class Bound(Drafter):
    block = 1

    def bind(self, target):
        self.target = target

    def propose(self, texts, k):
        return [Proposal([]) for _ in texts]


@pytest.mark.parametrize("family, sizes", [("GraniteMoe", GRANITE), ("Mistral", {})])
def test_a_drafter_binds_to_the_targets_own_parts(tmp_path, family, sizes):
    """Granite scales its embedding and logits, and Mistral runs in transformers."""
    model, tokens = save_model(tmp_path, family, **sizes), [5, 6, 7]
    engine = fixed_engine(tmp_path, Bound(), dtype="float32")
    target, (first, last) = engine.drafter.target, engine.hidden_states(tokens, [0, 3]).unbind(1)
    assert (target.hidden, target.depth, target.vocab) == engine.sizes == (64, 3, 264)
    torch.testing.assert_close(target.embedding([tokens])[0], first)
    torch.testing.assert_close(
        target.head(target.norm(last)), model(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=0
    )
    weight, x = torch.randn(5, 32, requires_grad=True), torch.randn(32, 2, 3).double().permute(2, 1, 0)
    torch.testing.assert_close(target.linear(weight)(x), x.float() @ weight.T, atol=1e-4, rtol=0)
    assert torch.equal(target.linear(weight, "q8_0")(x), target.linear(weight)(x))
    rounding = fixed_engine(TARGET, Bound()).drafter.target
    for quant, most in (("q8_0", 0.3), ("q4_0", 3)):
        assert most / 300 < (rounding.linear(weight, quant)(x) - target.linear(weight)(x)).abs().max() < most
    assert target.head(last[:0]).shape == (0, 264)
    for call, value in (("embedding", [264]), ("embedding", [0.5]), ("head", last[:, 1:]), ("norm", 3), ("linear", x)):
        with pytest.raises(UserError, match="Bound"):
            getattr(target, call)(value)


class Heavy(Bound):
    def __init__(self, cache=0):
        self.net, self.cache = torch.nn.Sequential(torch.nn.Linear(100, 10), torch.nn.BatchNorm1d(10)), cache
        self.more = {"again": self.net[0].weight, "table": [np.zeros(50, np.int16)]}

    def cache_bytes(self, target):
        return self.cache * target.hidden


def test_a_drafter_is_counted_in_the_plan(cli):
    own = f"target.path={TARGET}", f"drafter._target_={__name__}.Heavy", "drafter.options.cache=3"
    assert cli("task=plan", *own, "context=127", "out=o") is None
    needs = Run("o").summary["devices"][0]["bytes"]
    assert needs["drafter weights"] == 4 * (1010 + 40) + 8 + 100
    assert needs["drafter cache"] == 3 * 32 * 16 * 9
    with pytest.raises(UserError, match="does not fit"):
        fixed_engine(TARGET, Heavy(1 << 40))


def test_a_lossy_rule_keeps_what_it_says_and_is_measured(plain):
    engine = fixed_engine(TARGET, PAIR, dtype="float32")
    assert engine.generate(PROMPT, max_new_tokens=20, rule=TopK(1)).token_ids == plain.token_ids
    request = engine.generate(PROMPT, max_new_tokens=20, rule=TopK(4), logprobs=0)
    logits = [forward(engine.target, text.tokens[:-1])[0][2:] for text in (plain, request)]
    ranks = (logits[1] > logits[1][range(20), request.token_ids][:, None]).sum(1)
    assert 0 < ranks.max() < 4 and request.lossy and not plain.lossy

    figures = engine.bench([PROMPT], repeats=1, max_new_tokens=20, rule=TopK(4))
    assert (figures["rule"], figures["lossy"], figures["identical"], figures["mismatches"]) == ("topk", True, False, [])
    losses = [
        torch.nn.functional.cross_entropy(*pair)
        for pair in zip(logits, torch.tensor([plain.token_ids, request.token_ids]), strict=True)
    ]
    assert figures["departure"] == {
        "changed_share": 1,
        "first_difference": int(ranks.nonzero()[0]),
        "baseline_perplexity": pytest.approx(float(losses[0].exp()), rel=1e-3),
        "spec_perplexity": pytest.approx(float(losses[1].exp()), rel=1e-3),
    }
    assert sum(logprob.value for logprob in request.logprobs) == pytest.approx(-20 * float(losses[1]), rel=1e-3)


@pytest.mark.parametrize("task", ["generate", "bench", "sweep", "traffic"])
def test_a_lossy_rule_is_labelled_in_every_result(cli, capsys, caplog, task):
    assert (
        cli(*EXAMPLES, *LINE, f"task={task}", "verify=top_k", "sweep.speeds=[900]", "traffic.clients=[2]", "out=o")
        is None
    )
    run = Run("o")
    assert (run.summary["rule"], run.summary["lossy"], run.summary["policy"]) == ("topk", True, "fixed")
    assert "`topk` is lossy" in caplog.text and (task == "generate" or "`topk` is lossy" in capsys.readouterr().out)
    assert task == "traffic" or run.generations["lossy"].all()
    if task == "sweep":
        assert set(run.sweep["curve"]) == {"target (lossy)"} and "is lossy" in (run.folder / "report.html").read_text()


@pytest.mark.slow
def test_options_of_a_rule_can_be_swept_and_must_not_change_on_resuming(cli, tmp_path):
    assert cli("--multirun", *EXAMPLES, *LINE, "task=bench", "verify=top_k", "verify.options.k=1,4", "out=o") is None
    table = Runs("o").table[["verify.options.k", "lossy", "identical"]]
    assert table.to_numpy().tolist() == [[1, True, True], [4, True, False]]
    assert "is lossy" in (tmp_path / "o" / "report.html").read_text()
    (tmp_path / "o" / "0" / "unfinished.jsonl").touch()
    assert "`verify.options` differs" in cli(*EXAMPLES, *LINE, "task=bench", "verify=top_k", "out=o/0")
    assert "verify.rule=match" in cli(*EXAMPLES, *LINE, "task=replay", "verify=top_k")
    assert "Drop one" in cli(*EXAMPLES, *LINE, "verify=top_k", "verify.rule=ratio")


def test_a_server_labels_lossy_replies(llama):
    with in_process(fixed_engine(llama, "ngram"), sampling=Sampling(rule=TopK(9))) as client:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
        replies = [client(CHAT, body)[1], *client(COMPLETIONS, {"prompt": "Hi", "stream": True})[1]]
    assert all((reply["rule"], reply["lossy"]) == ("topk", True) for reply in replies)


class Exact(Rule):
    keeps_text = needs_probabilities = True

    def accept(self, entry, samples, tested):
        assert entry.proposal.probabilities.shape == (len(entry.draft), 48) and tested is None
        assert entry.proposal.probabilities.sum(1).tolist() == pytest.approx([1] * len(entry.draft))
        return Accepted(0, samples[0]) if entry.draft[0] != samples[0] else Accepted(np.int64(1), samples[1])


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_rule_that_keeps_the_text_is_not_lossy(temperature):
    figures = fixed_engine(TARGET, PAIR).bench([PROMPT], repeats=1, temperature=temperature, rule=Exact())
    assert figures["identical"] and not figures["lossy"] and "departure" not in figures


class Faulty:
    """While `fault` is set, the method of that name does something else."""

    def run(self, name, usual, *arguments):
        method, instead = self.fault or (None, None)
        return instead(*arguments) if method == name else usual


class OwnDrafter(Drafter, Faulty):
    block, taps, fault = 3, (1,), None

    def observe(self, chunks, taps, next_tokens):
        self.run("observe", None, chunks)

    def propose(self, texts, k):
        return self.run("propose", [Proposal(np.array([3, 4, 5])[:k]) for _ in texts], texts)


class OwnRule(Rule, Faulty):
    keeps_text, needs_probabilities, fault = True, True, None

    def launch(self, entry, logits, ops):
        return self.run("launch", None, logits)

    def accept(self, entry, samples, tested):
        return self.run("accept", Accepted(0, samples[0]), samples)


@dataclass(frozen=True)
class OwnPolicy(Policy):
    def planner(self):
        return OwnPlanner()


class OwnPlanner(Planner, Faulty):
    fault = None

    def depth(self, requests, most):
        return self.run("depth", most, most)

    def select(self, proposals):
        return self.run("select", [*proposals.values()], proposals)

    def learn(self, result):
        self.run("learn", None, result)


PROPOSED = [None, [], [[1]], [Proposal([1])] * 2, Proposal([1])]
PROPOSED += [[Proposal(tokens)] for tokens in ([48], [-1], [1.0], [[1]], 1, "a", None, torch.ones(1, 3).long())]
PROPOSED += [[Proposal([1], ["sure"])], [Proposal([1], 0.5)], [Proposal([1], None, [[1.0]])]]
PROPOSED += [[Proposal([1, 2], None, torch.ones(shape))] for shape in ((2, 47), (1, 48), (48,), (2, 48, 1))]
MISTAKES = [
    *(("OwnDrafter", "propose", value) for value in PROPOSED),
    *(
        ("OwnRule", "accept", Accepted(*pair))
        for pair in ((4, 0), (-1, 0), (0.0, 0), (0, 48), (0, -1), (0, None), (3, 0))
    ),
    *(("OwnRule", "accept", value) for value in (None, (0, 1), [1])),
    ("OwnRule", "launch", [1]),
    *(("OwnPolicy", "depth", value) for value in (4, -1, None, 1.5)),
    *(("OwnPolicy", "select", value) for value in (None, [], [2], [Proposal([9])], [Proposal([3, 4, 5, 6])])),
]


@pytest.fixture(scope="module")
def own():
    engine, rule = Engine.load(TARGET, OwnDrafter(), policy=OwnPolicy()), OwnRule()
    return engine, {"OwnDrafter": engine.drafter, "OwnRule": rule, "OwnPolicy": engine.applied.planner}


def failure(own, plain, name, method, instead):
    """Returns what a request raises, having checked that the next one is served."""
    engine, parts = own
    parts[name].fault = method, instead
    with pytest.raises(Exception) as caught:
        engine.generate(PROMPT, max_new_tokens=20, rule=parts["OwnRule"])
    parts[name].fault = None
    assert not any(engine.store.pages.owners)
    request = engine.generate(PROMPT, max_new_tokens=20, rule=parts["OwnRule"])
    assert request.token_ids == plain.token_ids and json.dumps(request.rounds)
    return caught.value


@pytest.mark.parametrize("name, method, value", MISTAKES)
def test_a_wrong_result_is_named_and_the_engine_stays_usable(own, plain, name, method, value):
    error = failure(own, plain, name, method, lambda _: value)
    assert isinstance(error, UserError) and name in str(error)


@pytest.mark.parametrize(
    "name, methods",
    {"OwnDrafter": "observe propose", "OwnRule": "launch accept", "OwnPolicy": "depth select learn"}.items(),
)
def test_an_exception_keeps_its_traceback(own, plain, name, methods):
    def broken(_):
        raise TypeError("its own")

    for method in methods.split():
        error = failure(own, plain, name, method, broken)
        assert str(error) == "its own" and traceback.extract_tb(error.__traceback__)[-1].name == "broken"


def test_a_server_outlives_a_policy_that_fails_after_the_commit(llama, caplog):
    engine = Engine.load(llama, OwnDrafter(), policy=OwnPolicy())
    engine.applied.planner.fault = "learn", lambda _: 1 / 0
    with in_process(engine) as client:
        assert client(COMPLETIONS, {"prompt": [1], "max_tokens": 2})[0] == 500
        engine.applied.planner.fault = None
        assert client(COMPLETIONS, {"prompt": [1], "max_tokens": 2})[0] == 200
    assert "Traceback" in caplog.text and "in learn" in caplog.text


class Lengthless(Fixed):
    def length(self, proposal):
        return -1


class Plannerless(Policy):
    def planner(self):
        return self


class Blockless(Drafter):
    def propose(self, texts, k):
        return []


def test_objects_of_the_wrong_class_are_named():
    deep = type("Deep", (Bound,), {"taps": [7]})()
    for name, drafter, policy in (
        ("policy=", PAIR, "auto"),
        ("policy=", PAIR, Fixed),
        ("Plannerless", PAIR, Plannerless()),
        ("Lengthless", PAIR, Lengthless()),
        ("drafter=", Bound, None),
        ("Blockless", Blockless(), None),
        ("Deep.taps", deep, None),
    ):
        with pytest.raises(UserError, match=name):
            Engine.load(TARGET, drafter, policy=policy).generate(PROMPT)
    with pytest.raises(UserError, match=r"spec\.Rule"):
        Engine.load(TARGET, None).generate(PROMPT, rule=TopK)


@pytest.mark.slow
@pytest.mark.parametrize("group, base", [("drafter", "Drafter"), ("policy", "Policy"), ("verify", "Rule")])
def test_mistakes_in_naming_a_class(cli, tmp_path, monkeypatch, capsys, group, base):
    for name in ("nowhere.Mine", "json.Mine", "json.nowhere.Mine", "Mine", "a..b", ".Mine"):
        assert f"{group}._target_={name} cannot be found" in cli(*LINE, f"{group}._target_={name}")
    for name in ("spec.Run", "json.loads", f"spec.{base}"):
        assert f"subclass of spec.{base}" in cli(*LINE, f"{group}._target_={name}")
    own = f"{group}._target_={__name__}.Own{base}"
    assert f"{group}.options do not fit" in cli(*LINE, own, f"{group}.options.size=1")

    monkeypatch.syspath_prepend(tmp_path)
    head = f"import spec\nfrom {__name__} import Own{base}\n"
    sources = {
        "ModuleNotFoundError": "import absent_dependency",
        "AttributeError": "spec.absent",
        "FileNotFoundError": f"class Mine(Own{base}):\n    def __init__(self):\n        open('absent')",
        "TypeError": f"class Mine(Own{base}):\n    def __init__(self):\n        len(3)",
    }
    for kind, source in sources.items():
        (tmp_path / f"{group}_{kind}.py").write_text(head + source)
        assert "A plug-in raised" in cli(*LINE, f"{group}._target_={group}_{kind}.Mine")
        shown = capsys.readouterr().err
        assert f'{group}_{kind}.py", line' in shown and f"\n{kind}: " in shown
