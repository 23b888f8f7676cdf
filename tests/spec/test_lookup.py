"""Long copies under policy=auto, and what lookup draws on beside a request's own text."""

import itertools
import json
import random

import pytest

from spec import Auto, Engine, Fixed, Run, Sampling, UserError
from spec.prompts import corpus
from tests.serving import CHAT, MESSAGES, RESPONSES, in_process
from tests.support import GEMMA4, GLM5, PAIR, QWEN35, V4, save_model, slow

PROMPT, RANDOM = [5, 9, 20, 31, 7], {"temperature": 3, "seed": 1, "ignore_eos": True}
LETTERS = {"logit_bias": dict.fromkeys(range(64, 90), 30), "max_new_tokens": 60, **RANDOM}  # a to z, one token each


@pytest.fixture
def rows_are_free(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("spec.engine.stopwatch.perf_counter", lambda: next(clock))


def answered(engine, prediction, **sampling):
    request = engine.add(PROMPT, Sampling(**sampling))
    request.prediction = prediction
    while engine.step():
        pass
    return request


def drafts(request):
    return [round.draft for round in request.rounds]


def accepted(request):
    return sum(round.accepted for round in request.rounds)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("Llama", {}),
        *(slow(*case) for case in [("GlmMoeDsa", {}), ("Qwen3_5", QWEN35), ("Glm5Next", GLM5), ("Gemma4", GEMMA4)]),
        slow("DeepseekV4", V4),
        slow("Mistral", {"sliding_window": 20}),
    ],
)
def test_long_copies_that_fail_partway_keep_the_text(family, sizes, tmp_path, rows_are_free):
    save_model(tmp_path, family, **sizes | {"max_position_embeddings": 512})
    engine, sampling = Engine.load(tmp_path, "ngram", share_prefixes=True, lookup_memory=0), {"max_new_tokens": 400}
    engine.policy = Fixed(0)
    plain = engine.generate(PROMPT, **sampling, **RANDOM).token_ids
    engine.policy = Auto()
    request = answered(engine, [token ^ (at % 67 == 66) for at, token in enumerate(plain)], **sampling, **RANDOM)
    assert request.token_ids == plain
    assert any(round.accepted < len(round.draft) >= 31 for round in request.rounds) and len(request.rounds) < 50


def test_a_copy_is_only_as_long_as_pays(monkeypatch):
    """Rows past the eighth cost a step each."""
    engine, now = Engine.load(PAIR / "target", "ngram", context=512), [0.0]
    plain, verify = engine.generate(PROMPT, max_new_tokens=240, **RANDOM).token_ids, engine.verifier.__class__.__call__

    def priced(self, fields, sampling):
        now[0] += 1 + max(len(fields[0]) - 8, 0)
        return verify(self, fields, sampling)

    monkeypatch.setattr("spec.engine.stopwatch.perf_counter", lambda: now[0])
    monkeypatch.setattr(engine.verifier.__class__, "__call__", priced)
    engine.target.label, engine.policy = "priced", Auto()  # so that it has no cached costs
    lengths = [*map(len, drafts(answered(engine, plain, max_new_tokens=240, **RANDOM)))]
    assert max(lengths) == 15 and lengths[-11:-1].count(7) >= 9


@pytest.mark.parametrize("seed", range(3))
def test_a_drafter_that_rested_during_a_copy_drafts_as_if_it_had_not(seed, rows_are_free):
    engine, rng = Engine.load(PAIR / "target", PAIR, policy=Fixed(), context=256), random.Random(seed)
    sampling, seen = RANDOM | {"seed": seed, "max_new_tokens": 150}, []
    plain = engine.generate(PROMPT, **sampling).token_ids
    observe, engine.policy = engine.drafter.observe, Auto(nodes=0)
    engine.drafter.observe = lambda chunks, *rest: (seen.append(len(chunks[0].tokens)), observe(chunks, *rest))
    request = answered(engine, plain[: (copied := rng.randint(50, 70))] + [0] * 50, **sampling)
    assert request.token_ids == plain and max(seen) > 40
    engine.policy, ends = Fixed(), itertools.accumulate((round.length for round in request.rounds), initial=1)
    later = [(end, round) for end, round in zip(ends, request.rounds, strict=False) if end > copied + 4 and round.draft]
    for end, round in later[:5]:
        again = engine.generate(PROMPT + plain[: end - 1], **sampling | {"max_new_tokens": 2})
        assert again.rounds[0].draft[: len(round.draft)] == round.draft
    assert later


def test_lookup_goes_on_past_the_drafters_context(rows_are_free):
    engine = Engine.load(PAIR / "target", PAIR, context=256)
    engine.drafter.context, engine.policy = 12, Auto()
    assert accepted(engine.generate([5] * 20, max_new_tokens=70, logit_bias={5: 100})) > 50


def test_replies_are_remembered_only_under_their_own_salt(llama):
    def load(**options):
        return Engine.load(llama, "ngram", policy=Fixed(), **{"share_prefixes": True} | options)

    engine = load()
    first = engine.generate("Hello", cache_salt="a", **LETTERS)
    for salt in ("b", None):
        assert drafts(engine.generate("Hello", cache_salt=salt, **LETTERS)) == drafts(first)
    assert accepted(first) < 15 and accepted(engine.generate("Hello", cache_salt="a", **LETTERS)) > 45
    for forgetful in load(share_prefixes=False), load(lookup_memory=0):
        assert [drafts(forgetful.generate("Hello", **LETTERS)) for _ in range(2)] == [drafts(first)] * 2


def test_a_seed_repeats_where_the_text_depends_on_the_drafts(llama):
    engine = Engine.load(llama, "ngram", share_prefixes=True)
    first, second = (engine.generate("Hello", rule="ratio", **LETTERS) for _ in range(2))
    assert first.tokens == second.tokens and drafts(first) == drafts(second)


def test_no_benchmark_profits_from_an_earlier_answer(llama):
    engine = Engine.load(llama, "ngram", policy=Fixed(), share_prefixes=True)
    first = engine.generate("Hello", **LETTERS)
    assert engine.bench(["Hello"], repeats=2, **LETTERS)["accepted_length"] == 59 / len(first.rounds) < 1.3
    assert accepted(engine.generate("Hello", **LETTERS)) > 45


def test_a_prediction_is_drafted_from_its_first_token(llama):
    engine = Engine.load(llama, "ngram", policy=Fixed())
    first = engine.generate("Hello", **LETTERS)
    predicted = engine.generate("Hello", prediction=first.text, **LETTERS)
    assert predicted.text == first.text and len(predicted.rounds) == 8
    assert engine.generate("Hello", prediction="\ud800" + "x" * 10**6, **LETTERS).text == first.text
    with pytest.raises(UserError, match="should be text"):
        Sampling(prediction=[1])
    with pytest.raises(UserError, match="needs a tokenizer"):
        Engine.load(PAIR / "target", "ngram").generate([1], prediction="a")


def test_a_corpus_serves_every_salt(llama, tmp_path):
    text = Engine.load(llama, None).generate("Hello", **LETTERS).text
    (tmp_path / "notes.txt").write_text(f"Notes: {text}.")
    engine = Engine.load(llama, "ngram", policy=Fixed(), lookup_corpus=tmp_path)
    assert all(accepted(engine.generate("Hello", cache_salt=salt, **LETTERS)) > 45 for salt in (None, "a"))


def test_which_files_make_a_corpus(tmp_path, monkeypatch):
    (tmp_path / "src" / ".git").mkdir(parents=True)
    files = {"a.py": b"\xef\xbb\xbfone\r\ntwo", "b.txt": "trois é".encode("utf-16"), "c.bin": b"\x89\0\xff", "d": b""}
    for name, data in (files | {".env": b"key", ".git/config": b"key", "../outside": b"key"}).items():
        (tmp_path / "src" / name).write_bytes(data)
    (tmp_path / "src" / "link").symlink_to(tmp_path / "outside")
    assert corpus.read_corpus([tmp_path / "src", tmp_path / "src" / "a.py"]) == ("one\ntwo", "trois é")
    for name, message in {"c.bin": "c.bin.*UTF-8", "d": "holds no text", "e": "no file or folder"}.items():
        with pytest.raises(UserError, match=message):
            corpus.read_corpus([tmp_path / "src" / name])
    monkeypatch.setattr(corpus, "MOST_BYTES", 20)
    with pytest.raises(UserError, match="Name fewer"):
        corpus.read_corpus([tmp_path / "src"])


@pytest.mark.slow
def test_a_corpus_on_the_command_line(llama, cli, tmp_path, capsys):
    sampling = "temperature=3", "seed=1", "ignore_eos=true", f"logit_bias={json.dumps(LETTERS['logit_bias'])}"
    line = f"target.path={llama}", "drafter=ngram", "policy.k=7", "prompt=Hello", "max_new_tokens=60", *sampling
    assert cli(*line, "out=a") is None
    (tmp_path / "my notes, 1.txt").write_text(Run("a").generations["text"][0])
    assert cli(*line, "lookup.corpus=my notes, 1.txt", "out=b") is None
    assert Run("a").summary["accepted_length"] < 1.3 < 4 < Run("b").summary["accepted_length"]
    assert cli("task=bench", *line, "lookup.corpus=a", "repeats=1", "out=c") is None
    assert "could draw on lookup.corpus" in capsys.readouterr().out
    assert "no file or folder" in cli(*line, "lookup.corpus=[absent,a]")
    assert "lookup.memory" in cli(*line, "lookup.memory=-1")


def test_no_reply_crosses_from_one_key_or_salt_to_another_by_any_route(llama):
    def counts(path, key, salt, **more):
        body = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": "Hello"}], "seed": 1, **more}
        status, reply = client(path, body | {"max_tokens": 60, "cache_salt": salt}, {"Authorization": f"Bearer {key}"})
        assert status == 200
        return reply["usage"]["drafted_tokens"], reply["usage"]["accepted_tokens"]

    engine, routes = Engine.load(llama, "ngram", policy=Fixed(), share_prefixes=True), (CHAT, RESPONSES, MESSAGES)
    alone, clients = engine.generate("Hello", **LETTERS), [*itertools.product(("k", "other"), (None, "a", "k"))]
    with in_process(engine, Sampling(**LETTERS), api_key="k,other") as client:
        for n, (key, salt) in enumerate(clients):
            assert counts(routes[n % 3], key, salt) == (sum(map(len, drafts(alone))), accepted(alone))
        for n, (key, salt) in enumerate(clients):
            assert counts(routes[(n + 1) % 3], key, salt)[1] > 45
        assert counts(CHAT, "k", "new", prediction={"type": "content", "content": alone.text})[1] > 45
