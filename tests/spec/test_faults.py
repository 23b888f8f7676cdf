"""Interrupts, values that are not finite, and arguments of the wrong type. The engine must stay usable."""

import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from spec import Auto, Drafter, Engine, Fixed, Proposal, Sampling, UserError
from target.kernels.select import select_kernels
from target.step.piecewise import PiecewiseCapture
from tests.serving import COMPLETIONS, in_process
from tests.support import PAIR, ROOT, Scripted, altered, fixed_engine, slow

OURS = tuple(str(ROOT / package) for package in ("spec", "drafter", "target"))


def interrupted(call, after):
    """Raises KeyboardInterrupt at that line of our code, as Ctrl-C would. Returns how many lines ran."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if lines > after:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(OURS) else None

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("tries", [12, slow(150)])
@pytest.mark.parametrize("kind", ["dspark", "ratio", "text"])
def test_an_interrupt_anywhere_leaves_the_right_text(llama, kind, tries):
    rng, models = random.Random(tries), (llama, "ngram") if kind == "text" else (PAIR / "target", PAIR)
    shared = dict(max_new_tokens=30, temperature=1, logprobs=1, rule="ratio" if kind == "ratio" else "match")
    kinds = [{}, {"frequency_penalty": 0.5}, {"prompt_logprobs": 0}]
    kinds += [{"regex": "(abc[a-zé]){3,}"}, {"stop": ["zz"]}] if kind == "text" else []
    jobs = [([n + 1] * (9 + 11 * n), Sampling(seed=n, **shared | more)) for n, more in enumerate(kinds)]

    def load():
        sizes = dict(context=96, cache_tokens=200, batch_size=3, prefill_chunk=20, share_prefixes=True)
        return Engine.load(*models, policy=Fixed(3) if kind == "ratio" else Auto(), **sizes)

    def results(requests):
        return [(r.tokens, r.text, r.logprobs, r.prompt_logprobs, r.finish_reason) for r in requests]

    engine = load()
    expected = [engine.add(*job) for job in jobs]
    while engine.step():
        pass
    for n in range(tries):
        engine = load() if n % 4 == 0 else engine  # a new one is also stopped while it records its steps
        requests, spare, lines = [engine.add(*job) for job in jobs], engine.add([7] * 5), 3000
        for _ in range(12):
            if rng.random() < 0.2:
                interrupted(lambda engine=engine, spare=spare: engine.abort(spare), rng.randrange(40))
            if rng.random() < 0.6:
                interrupted(engine.step, rng.randrange(lines))
            else:
                lines = interrupted(engine.step, 10**9)
        engine.abort(spare)
        while engine.step():
            pass
        assert results(requests) == results(expected) and not any(engine.store.pages.owners)
        assert all(sum(round.length for round in r.rounds) >= len(r.token_ids) - 1 for r in requests)


def test_an_interrupt_never_counts_a_token_twice():
    engine = Engine.load(PAIR / "target", None)
    for line in range(40):
        request = engine.add([1, 2], Sampling(presence_penalty=1))
        request.commit([3, 3])
        request.penalties()
        request.commit([3, 4])
        interrupted(request.penalties, line)
        assert request.penalties()[:2, :5].tolist() == [[2, 3, 4, 5, 0], [1, 1, 4, 2, 0]]  # numbers and levels


def test_an_interrupted_recording_leaves_nothing_in_the_next():
    ops, x = select_kernels(), torch.ones(1, 8)
    piecewise, pool, slots = PiecewiseCapture(ops), torch.zeros(1, 1, 8), torch.zeros(1, dtype=torch.int64)

    def record():
        piecewise.record(lambda: ops.store(pool, slots, x[:, None]))

    for line in range(interrupted(record, 10**9)):
        interrupted(record, line)
        assert ops.add(x, x).sum() == 16 == piecewise.record(lambda: ops.add(x, x))().sum() and not pool.any()


def poisoned(llama, folder, name, place, value):
    tensor = load_file(llama / "model.safetensors")[name]
    tensor[place] = value
    return altered(llama, folder, tensors={name: tensor})


@pytest.mark.parametrize("quant", ["none", "q8_0"])
@pytest.mark.parametrize("value", [torch.nan, 1e30])
def test_a_damaged_weight_is_an_error(llama, tmp_path, value, quant):
    folder = poisoned(llama, tmp_path / "model", "model.layers.1.mlp.down_proj.weight", (3, 5), value)
    engine = fixed_engine(folder, "ngram", quant=quant)
    for call in (lambda: engine.generate("Hi", temperature=1), lambda: engine.bench(["Hi"], max_new_tokens=4)):
        with pytest.raises(UserError, match="not finite"):
            call()


def test_only_the_request_that_reaches_a_nan_fails(llama, tmp_path):
    options = dict(max_new_tokens=20, ignore_eos=True)
    expected = Engine.load(llama, None).generate([1, 2], **options)
    bad = next(token for token in range(3, 256) if token not in expected.tokens)
    folder = poisoned(llama, tmp_path / "model", "model.embed_tokens.weight", bad, torch.nan)
    drafts = [bad if at % 3 == 0 else token for at, token in enumerate(expected.tokens)]
    engine = fixed_engine(folder, Scripted(drafts, 4))
    sound, failing = (engine.add(ids, Sampling(**options)) for ids in ([1, 2], [1, bad]))
    with pytest.raises(UserError, match="not finite"):
        engine.step()
    while engine.step():
        pass
    assert sound.tokens == expected.tokens and (failing.finish_reason, failing.token_ids) == ("error", [])
    with in_process(engine) as client, client.sending(COMPLETIONS, {"prompt": [1, 2], "max_tokens": 20}) as other:
        status, reply = client(COMPLETIONS, {"prompt": [bad]})
        assert status == 500 and "not finite" in reply["error"]["message"] and other.getresponse().status == 200


def test_a_drafter_that_computes_nan_is_named_once_and_changes_no_text(llama, caplog):
    class Broken(Drafter):
        block = 2

        def propose(self, texts, k):
            return [Proposal([0] * k, [torch.nan] * k) for _ in texts]

    texts = [
        Engine.load(llama, drafter, policy=Auto()).generate([1], max_new_tokens=20).tokens
        for drafter in (None, Broken())
    ]
    assert texts[0] == texts[1] and caplog.text.count("drafter computes NaN") == 1


@pytest.fixture(scope="module")
def engine(llama):
    return fixed_engine(llama, "ngram")


@pytest.mark.parametrize(
    "options",
    [
        *({name: value} for name in ("max_new_tokens", "top_k", "seed", "logprobs") for value in (10.5, "3", [1])),
        *(
            {name: value}
            for name in ("temperature", "top_p", "min_p", "presence_penalty")
            for value in ("1", None, torch.nan)
        ),
        *({"stop": [1]}, {"stop": b"a"}, {"stop_ids": ["a"]}, {"logit_bias": [1]}, {"logit_bias": {1: "a"}}),
        *({"max_tokens": 1}, {"tools": "f"}, {"regex": 1}, {"rule": 1}),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_the_call(engine, options):
    with pytest.raises(UserError, match=next(iter(options))):
        engine.generate("Hi", **options)
    assert not engine.waiting and not engine.running


@pytest.mark.parametrize(
    "prompt", [None, 5, {"role": "user"}, Path("a"), [1.5], ["a"], [[1]], [{"content": "a"}]], ids=str
)
def test_a_bad_prompt_is_refused_at_the_call(engine, prompt):
    with pytest.raises(UserError, match=r"prompt|role"):
        engine.generate(prompt)


def test_loose_types_that_work(engine):
    request = engine.generate(
        torch.tensor([1, 2]), seed=None, temperature=1, max_new_tokens=3.0, stop=None, stop_ids=263
    )
    assert engine.generate([1, 2], seed=request.sampling.seed, temperature=1, max_new_tokens=3).tokens == request.tokens


def test_bench_takes_records_and_files(engine, tmp_path):
    (path := tmp_path / "p.jsonl").write_text('{"turns": ["a", "b"], "category": "two"}')
    for prompts in (path, [{"turns": ["a", "b"], "category": "two"}]):
        assert "two" in engine.bench(prompts, max_new_tokens=4, repeats=1, ignore_eos=True)["domains"]
    for name in (str(path), "absent.jsonl"):
        with pytest.raises(UserError, match="Path"):
            engine.bench(name)


def test_bias_and_min_p_are_transformers(llama):
    from transformers import AutoModelForCausalLM, MinPLogitsWarper

    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(llama)(torch.tensor([[1, 2]])).logits[:, -1]
    logits[0, 9] += 2
    expected = MinPLogitsWarper(0.1)(None, logits / 0.8).softmax(-1)[0]
    engine, options = Engine.load(llama, None, dtype="float32", batch_size=64), dict(min_p=0.1, logit_bias={9: 2})
    requests = [engine.add([1, 2], Sampling(max_new_tokens=1, temperature=0.8, seed=n, **options)) for n in range(1500)]
    while engine.step():
        pass
    shares = torch.tensor([request.token_ids[0] for request in requests]).bincount(minlength=264) / 1500
    assert (shares > 0).equal(expected > 0) and (shares - expected).abs().max() < 0.04 and (expected > 0).sum() > 1
