"""The loop against its own baseline.

`-k pitfall` runs the numbered tests, here and elsewhere, for faults that were reported against other engines:

- 1-4: end tokens, stop strings, the budget and the context's edge, inside a block
- 5-8: rejected tokens in a cache, batch-dependent rounding, and sparse attention
- 9-14: wrong distributions, shared noise, stale penalties, seeds and constraints
- 15-22: wrong slots, taps, RoPE, vocabulary or K, quantized targets, and cached prompts
- 23-28: costs, memory, workloads and metrics that flatter the result
"""

import pytest
import torch

from spec import Engine, Fixed, Sampling, UserError
from spec.bench import metrics
from target.kernels.reference.deepseek import slots_of
from tests.files import tiny
from tests.support import PAIR, Scripted, altered, fixed_engine, slow

PROMPT = [5, 9, 200, 31, 7]


def plain(folder, prompt=PROMPT, tokens=60, **options):
    return Engine.load(folder, None, **options).generate(prompt, max_new_tokens=tokens, ignore_eos=True)


@pytest.mark.parametrize("declared", [0, 1, 2])
@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_pitfall_1_an_end_token_inside_an_accepted_block(llama, tmp_path, file, declared):
    text = plain(llama)
    ends = [262, 263]
    ends.insert(declared, text.token_ids[2])
    folder = altered(llama, tmp_path / "model", {"eos_token_id": ends} if file == "config.json" else {})
    if file != "config.json":
        (folder / file).write_text(f'{{"eos_token_id": {ends}}}')
    engine = fixed_engine(folder, Scripted(text.tokens, 4))
    request = engine.generate(PROMPT)
    assert (request.token_ids, request.finish_reason) == (text.token_ids[:3], "stop")
    assert request.text == engine.tokenizer.decode(text.token_ids[:2])
    assert [round[1:3] for round in request.rounds] == [(2, 2)]


def test_pitfall_2_a_stop_string_inside_a_block(llama, tmp_path):
    from tokenizers import Tokenizer, decoders, models

    text, folder = plain(llama), altered(llama, tmp_path / "model")
    pieces = {token: f"<{token}>" for token in range(264)} | {text.token_ids[2]: "a E", text.token_ids[3]: "ND b"}
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in pieces.items()}, "<0>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    engine = fixed_engine(folder, Scripted(text.tokens, 8))
    request = engine.generate(PROMPT, stop="END")
    assert (request.token_ids, request.finish_reason) == (text.token_ids[:4], "stop")
    assert request.text == "<{}><{}>a ".format(*text.token_ids)
    assert "".join(Engine.load(folder, None).stream(PROMPT, stop=["END", "never"])) == request.text


@pytest.mark.parametrize("k", [0, 1, 3, 7])
def test_pitfall_3_the_budget_is_exact(llama, k):
    text = plain(llama)
    engine = Engine.load(llama, Scripted(text.tokens, 7), policy=Fixed(k))
    for budget in range(10):
        request = engine.generate(PROMPT, max_new_tokens=budget, ignore_eos=True)
        assert (request.token_ids, request.finish_reason) == (text.token_ids[:budget], "length")


def test_pitfall_4_the_edge_of_either_window(tmp_path):
    target = altered(PAIR / "target", tmp_path / "target", {"max_position_embeddings": 64})
    narrow = altered(PAIR, tmp_path / "drafter", {"max_position_embeddings": 32})
    for drafter, length in ((PAIR, 61), (PAIR, 63), (PAIR, 40), (narrow, 10), (narrow, 40)):
        prompt = [n % 48 for n in range(length)]
        request = Engine.load(target, drafter, policy=Fixed(5), batch_size=1).generate(prompt)
        assert request.tokens == plain(target, prompt).tokens
        assert (len(request.tokens), request.finish_reason) == (64, "length")
        anchor = length
        for round in request.rounds:
            assert anchor + len(round.draft) < 64
            assert drafter == PAIR or bool(round.draft) == (anchor + 7 <= 32)
            anchor += round.length
    with pytest.raises(UserError, match="64 tokens, which leaves no room in a context of 64"):
        plain(target, [1] * 64)


def committed_rows(cache, request):
    slots = slots_of(torch.tensor(request.pages), torch.arange(request.consumed))
    return [pool[slots] for pools in cache for pool in pools]


def test_pitfall_5_rejected_tokens_leave_no_trace(glm):
    """GLM has a second cache, of indexer keys."""
    engines = Engine.load(glm, None), fixed_engine(glm, Scripted(plain(glm).tokens, 5, right=0))
    requests = [engine.add(PROMPT, Sampling(max_new_tokens=40, ignore_eos=True)) for engine in engines]
    while not requests[0].finish_reason:
        for engine in engines:
            engine.step()
        rows = [committed_rows(engine.cache.layers, request) for engine, request in zip(engines, requests, strict=True)]
        assert len(rows[0]) == 5 and all(map(torch.equal, *rows))
    assert {(len(round.draft), round.accepted) for round in requests[1].rounds} == {(5, 0)}


def test_pitfall_5_in_the_drafters_cache():
    engines = [Engine.load(PAIR / "target", PAIR, policy=Fixed(k)) for k in (0, 7)]
    requests = [engine.generate([1, 2, 3], max_new_tokens=50) for engine in engines]
    assert any(round.accepted < 7 for round in requests[1].rounds)
    assert all(
        map(torch.equal, *(committed_rows(e.drafter.cache.layers, r) for e, r in zip(engines, requests, strict=True)))
    )


def test_pitfall_7_blocks_across_the_indexers_top_k(glm):
    text = plain(glm, tokens=35)
    assert (
        fixed_engine(glm, Scripted(text.tokens, 6, 4)).generate(PROMPT, max_new_tokens=35, ignore_eos=True).tokens
        == text.tokens
    )


@pytest.mark.parametrize("rule", ["match", "ratio"])
def test_pitfall_13_a_seed_repeats(rule):
    first, second = (fixed_engine(PAIR / "target", PAIR) for _ in range(2))
    runs = ((first, 42), (first, 42), (second, 42), (first, 43))
    texts = [engine.generate([1, 2], temperature=2, seed=seed, rule=rule).tokens for engine, seed in runs]
    assert texts[0] == texts[1] == texts[2] != texts[3]


def test_pitfall_28_metrics_count_tokens(llama):
    engine = fixed_engine(llama, Scripted(plain(llama).tokens, 5, right=3))
    request = engine.add(PROMPT, Sampling(max_new_tokens=41, ignore_eos=True))
    assert "".join(engine.follow(request)) == request.text
    expected = {"rounds": 10, "accepted_length": 4, "acceptance_rate": 0.6, "accepted_by_position": [1, 1, 1, 0, 0]}
    assert metrics.acceptance(request.rounds) == expected | {"drafting_share": 1}
    figures = engine.bench([PROMPT], max_new_tokens=41, ignore_eos=True)
    assert (figures["accepted_length"], figures["acceptance_rate"]) == (4, 0.6)
    assert figures["spec_tps"] == pytest.approx(4 / sum(figures["round_seconds"].values()))
    assert {"accepted_length", "acceptance_rate"} <= set(figures["definitions"])


def test_a_failed_step_commits_nothing(llama):
    text = plain(llama)
    engine = fixed_engine(llama, drafter := Scripted(text.tokens, 4))
    request = engine.add(PROMPT, Sampling(max_new_tokens=60, ignore_eos=True))
    engine.step()
    drafter.observe = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.step()
    assert (request.token_ids, request.rounds) == (text.token_ids[:1], [])
    del drafter.observe
    assert "".join(engine.follow(request)) == text.text


def test_a_drafter_observes_each_row_once_with_its_next_token(llama):
    text, seen = plain(llama), []
    drafter = Scripted(text.tokens, 4, right=2)
    drafter.observe = lambda chunks, _, following: seen.extend(zip(chunks[0].tokens, following, strict=True))
    fixed_engine(llama, drafter, prefill_chunk=2).generate(PROMPT, max_new_tokens=31, ignore_eos=True)
    assert seen == list(zip(text.tokens[:35], text.tokens[1:36], strict=True))


def test_leaving_a_stream_frees_its_pages(llama):
    engine = Engine.load(llama, None)
    stream = engine.stream("Hello", ignore_eos=True)
    next(stream)
    assert engine.running
    stream.close()
    assert not engine.running and not any(engine.store.pages.owners)


@pytest.mark.parametrize("prompt", [[], [264], [-1], "", " "])
def test_bad_prompts(llama, prompt):
    with pytest.raises(UserError, match="prompt"):
        Engine.load(llama, None).generate(prompt)


@pytest.mark.parametrize("drafter", ["dspark", slow("mtp")])
def test_pitfall_21_cold_chunked_and_cached_prompts_draft_alike(drafter):
    models, prompt = (
        (PAIR / "target", PAIR) if drafter == "dspark" else (tiny("glm-tiny-q2k.gguf"), "mtp"),
        [*range(40)],
    )
    cold, chunked = fixed_engine(*models, share_prefixes=True), fixed_engine(*models, prefill_chunk=4)
    requests = [engine.generate(prompt, max_new_tokens=20, ignore_eos=True) for engine in (cold, chunked, cold)]
    drafts = [[round.draft for round in request.rounds] for request in requests]
    assert drafts[0] == drafts[1] == drafts[2] and all(drafts[0]) and [r.shared for r in requests] == [0, 0, 32]


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("drafter", [None, PAIR])
def test_requests_that_give_up_their_pages_lose_nothing(drafter, share):
    tight = fixed_engine(
        PAIR / "target", drafter, context=256, cache_tokens=300, share_prefixes=share, prefill_chunk=50
    )
    sampling = dict(max_new_tokens=200, temperature=1, seed=1, frequency_penalty=0.1, logprobs=2)
    requests = [tight.add([n] * 10, Sampling(**sampling)) for n in range(4)]
    while tight.step():
        pass
    assert sum(request.given > 10 for request in requests) > 1 and not any(tight.store.pages.owners)
    for request in requests:
        alone = Engine.load(PAIR / "target", None).generate(request.prompt_ids, **sampling)
        assert (request.tokens, request.logprobs) == (alone.tokens, alone.logprobs)
