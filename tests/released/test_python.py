"""Programs written against the exports of `spec`, as the manual has described them."""

from dataclasses import dataclass

import pytest

from spec import Auto, Drafter, Engine, Fixed, Proposal, Run, Runs, Sampling, Threshold, UserError
from tests.support import PAIR

TARGET = PAIR / "target"


class Echo(Drafter):
    def __init__(self, block=4):
        self.block = block

    def propose(self, texts, k):
        return [Proposal(self.guess(text.tokens, k)) for text in texts]

    def guess(self, tokens, k):
        earlier = [at for at, token in enumerate(tokens[:-1]) if token == tokens[-1]]
        return tokens[earlier[-1] + 1 :][:k] if earlier else []


class Reader(Drafter):
    """It uses every hook, and returns more drafts than it is asked for."""

    name, block, taps, confident, scratch, context, lookahead, on_device = "reader", 3, (0, 2), True, 3, 400, 1, False

    def allocate(self, pages):
        self.pages, self.rows = pages, []

    def observe(self, chunks, taps, next_tokens):
        assert taps.shape == (len(next_tokens), 64)
        self.rows += [(token, chunk.start + n) for chunk in chunks for n, token in enumerate(chunk.tokens)]

    def propose(self, texts, k):
        assert all(text.sampling.rule == "match" and max(text.pages) < self.pages for text in texts)
        return [Proposal([1, 2, 3], confidences=[0.9, 0.6, 0.1], probabilities=None) for _ in texts]


class Half(Fixed):
    def length(self, proposal):
        return (len(proposal.tokens) + 1) // 2


@dataclass(frozen=True)
class Capped(Threshold):
    cap: int = 1

    def length(self, proposal):
        return min(super().length(proposal), self.cap)


@pytest.fixture(scope="module")
def plain():
    return Engine.load(TARGET, None).generate([1, 2, 1], max_new_tokens=30)


def test_every_argument_of_load(plain):
    engine = Engine.load(
        target=str(TARGET),
        drafter="mix",
        drafter_path=PAIR,
        policy=Auto(3),
        dtype="auto",
        cache_dtype="f16",
        quant="none",
        drafter_quant="none",
        device="cpu",
        kernels="auto",
        threads=1,
        download=False,
        overcommit=False,
        context=128,
        prefill_chunk=2,
        batch_size=2,
        cache_tokens=200,
        share_prefixes=True,
    )
    assert engine.generate([1, 2, 1], max_new_tokens=30).token_ids == plain.token_ids
    assert (engine.policy, engine.k, engine.context) == (Auto(3), 3, 128)


@pytest.mark.parametrize(
    "drafter, policy, most",
    [(Echo(6), Half(), 3), (Echo(), Half(k=2), 1), (Reader(), Fixed(2), 2), (Reader(), Threshold(threshold=0.5), 2)],
)
def test_drafters_and_policies_of_ones_own(plain, drafter, policy, most):
    request = Engine.load(TARGET, drafter, policy=policy).generate([1, 2, 1], max_new_tokens=30)
    assert request.token_ids == plain.token_ids and max(len(round.draft) for round in request.rounds) == most
    if isinstance(drafter, Reader):
        assert drafter.rows[:32] == [(token, n) for n, token in enumerate([1, 2, 1, *request.token_ids[:-1]])]


def test_policies_are_values():
    assert Fixed(3) == Fixed(k=3) != Auto(3) and len({Auto(), Auto(), Threshold(2, threshold=0.3)}) == 2
    assert isinstance(Threshold(), Fixed) and Threshold().threshold == 0.4
    assert [policy.name for policy in (Fixed(), Auto(), Threshold(), Half())] == ["fixed", "auto", "threshold", "half"]
    assert (Fixed().most(7), Fixed(2).most(7), Fixed().length(Proposal([4, 5]))) == (7, 2, 2)
    with pytest.raises(UserError, match="confidence"):
        Threshold().check(Echo())
    engine = Engine.load(TARGET, Reader(), policy=Capped(threshold=0.5))
    assert len(engine.generate([1], max_new_tokens=4).rounds[0].draft) == 1
    engine.policy = Fixed(3)
    assert len(engine.generate([1], max_new_tokens=4).rounds[0].draft) == 3


def test_every_field_of_sampling_and_of_a_request(llama):
    sampling = dict(max_new_tokens=9, temperature=0.7, top_k=20, top_p=0.9, seed=3, stop=["never"], stop_ids=[0])
    sampling |= dict(repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1, ignore_eos=True)
    sampling |= dict(rule="match", logprobs=2)
    engine = Engine.load(llama, "ngram")
    ids = engine.tokenizer.chat("Hi")
    assert engine.tokenizer.decode(engine.tokenizer.encode("Hi")) == "Hi"
    request, dropped = engine.add(ids, Sampling(**sampling)), engine.add(ids)
    engine.abort(dropped)
    while advanced := engine.step():
        assert advanced == [request]
    assert (request.prompt_ids, request.finish_reason, dropped.finish_reason) == (ids, "length", "abort")
    assert [(entry.token, len(entry.top)) for entry in request.logprobs] == [(token, 2) for token in request.token_ids]
    assert all(entry.value <= entry.top[0][1] for entry in request.logprobs)
    round = request.rounds[0]
    assert round.accepted <= len(round.draft) == len(round.parents) and round.length == round.accepted + 1
    seconds = round.seconds
    assert tuple(seconds) == (seconds.draft, seconds.target, seconds.observe, seconds.host)

    messages = [{"role": "user", "content": "Hi"}]
    assert engine.generate(messages, thinking=None, **sampling).text == request.text
    assert "".join(engine.stream("Hi", thinking=None, **sampling)) == request.text
    assert engine.generate("Hi", thinking=False, max_new_tokens=1).prompt_ids != ids


def test_bench_returns_the_summarys_figures():
    figures = Engine.load(TARGET, PAIR).bench([[1, 2]], repeats=2, thinking=None, max_new_tokens=12)
    names = "k policy rule drafter_name baseline_tps spec_tps speedup speedup_low speedup_high prefill_tps identical"
    names += " mismatches domains verify_costs step_seconds round_seconds accepted_length acceptance_rate"
    assert {*names.split(), "drafting_share", "accepted_by_position"} <= set(figures) and figures["trials"] == 2


@pytest.mark.parametrize(
    "mistake", [lambda: Sampling(rule="other"), lambda: Fixed(-1), lambda: Run("absent"), lambda: Runs("absent")]
)
def test_mistakes_are_user_errors(mistake):
    with pytest.raises(UserError) as caught:
        mistake()
    assert isinstance(caught.value, ValueError)


def test_classes_named_in_a_config(cli, stored):
    for name, text in {"drafter/echo": "Echo\noptions: {block: 6}", "policy/half": "Half"}.items():
        (file := stored / "mine" / f"{name}.yaml").parent.mkdir(parents=True)
        file.write_text(f"_target_: tests.released.test_python.{text}")
    line = "--config-dir mine drafter=echo policy=half drafter.options.block=4 target.path=pair/target prompts=p.jsonl"
    assert cli(*line.split(), "out=o") is None
    summary = Run("o").summary
    assert (summary["drafter"]["name"], summary["policy"], summary["k"]) == ("Echo", "half", 4)
