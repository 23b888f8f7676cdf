"""Models that only transformers runs give its own tokens, or are refused for their true cause."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from spec import Engine, Run, Sampling, UserError
from target.models.own_cache import OwnCaches, Reader
from tests.files import Hole, write_gguf
from tests.kinds import GEMMA3N, REWINDING, STATEFUL, greedy, save_kind
from tests.serving import COMPLETIONS, in_process, started
from tests.support import Scripted, altered, fixed_engine, slow

NEW, PROMPT = 8, [*range(40, 59)]
SAMPLING = Sampling(max_new_tokens=NEW, ignore_eos=True)
GIVEN = f"prompt_ids={PROMPT}", f"max_new_tokens={NEW}", "ignore_eos=true", "prefill_chunk=7"
NO_DRAFTS = "its convolution layers keep a state .* cannot rewind. Use drafter=none"


@pytest.fixture(scope="module")
def lfm2(llama, tmp_path_factory):
    """A folder, and its model."""
    return (folder := tmp_path_factory.mktemp("lfm2")), save_kind(folder, "lfm2", llama)


def prompts_of(*lengths):
    return [random.Random(length).choices(range(3, 200), k=length) for length in lengths]


def held(engine):
    return [state.caches | state.tokens for state in engine.store.states if isinstance(state, OwnCaches)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*REWINDING, *STATEFUL])
def test_a_kind_gives_transformers_tokens_by_every_route(llama, tmp_path, cli, caplog, kind):
    model, prompts = save_kind(tmp_path / "m", kind, llama), [PROMPT, [*PROMPT[:17], 9], *prompts_of(1, 10)]
    expected = [greedy(model, prompt, NEW) for prompt in prompts]
    assert cli("target.path=m", *GIVEN, "out=o") is None
    assert Run("o").generations["token_ids"][0] == expected[0]
    if kind in STATEFUL:
        assert f"m runs with drafter=none, as its {STATEFUL[kind][0]} layers keep a state" in caplog.text
    drafter = Scripted(PROMPT + expected[0], 3, right=1) if kind in REWINDING else None
    engine = fixed_engine(tmp_path / "m", drafter, prefill_chunk=7, context=64, batch_size=3, share_prefixes=True)
    requests, cancelled = [engine.add(prompt, SAMPLING) for prompt in prompts], engine.add(PROMPT[::-1], SAMPLING)
    while engine.step():
        if cancelled.consumed:
            engine.abort(cancelled)
    assert [request.token_ids for request in requests] == expected and cancelled.finish_reason == "abort"
    with in_process(engine) as client, ThreadPoolExecutor(2) as pool:
        bodies = [dict(prompt=prompt, max_tokens=NEW, ignore_eos=True, temperature=0) for prompt in prompts[:2]]
        replies = [reply for _, reply in pool.map(lambda body: client(COMPLETIONS, body), bodies)]
    assert [reply["choices"][0]["text"] for reply in replies] == [request.text for request in requests[:2]]
    cached = replies[0]["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert (cached, held(engine)) == ((16, []) if kind in REWINDING else (0, [{}]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lfm2", "jamba", "recurrent_gemma", "gemma3_text"])
def test_a_preempted_request_goes_on_with_the_same_text(llama, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("spec.engine.scheduler.HEADROOM", 0)
    model, prompts = save_kind(tmp_path, kind, llama), prompts_of(13, 14, 15)
    engine = Engine.load(tmp_path, None, prefill_chunk=9, context=48, cache_tokens=64, share_prefixes=True)
    requests = [engine.add(prompt, Sampling(max_new_tokens=22, ignore_eos=True)) for prompt in prompts]
    while engine.step():
        pass
    assert any(request.given > len(request.prompt_ids) for request in requests)
    assert [request.token_ids for request in requests] == [greedy(model, prompt, 22) for prompt in prompts]


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 5))])
def test_an_interrupt_in_any_layer_leaves_the_text_as_it_was(lfm2, seed):
    engine, prompts, chance = Engine.load(lfm2[0], None, prefill_chunk=5), prompts_of(12, 3), random.Random(seed)
    requests, interrupts = [engine.add(prompt, SAMPLING) for prompt in prompts], 0

    def interrupt(*_):
        if chance.random() < 0.08:
            raise KeyboardInterrupt

    for layer in engine.target.architecture.model.model.layers:
        layer.register_forward_hook(interrupt)
    while engine.running or engine.waiting:
        try:
            engine.step()
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts and [r.token_ids for r in requests] == [greedy(lfm2[1], prompt, NEW) for prompt in prompts]


def test_each_token_is_read_once_and_a_prompt_is_scored(lfm2, monkeypatch):
    engine, counts, read = Engine.load(lfm2[0], None, prefill_chunk=7), [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *given: counts.append(len(given[2])) or read(*given))
    request = engine.generate(PROMPT, max_new_tokens=3, ignore_eos=True, prompt_logprobs=0)
    assert counts == [7, 7, 5, 1, 1]
    expected = lfm2[1](torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert [entry.value for entry in request.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_python_drops_only_the_default_drafter(lfm2, caplog):
    assert Engine.load(lfm2[0]).drafter is None and "runs with drafter=none, as its convolution" in caplog.text
    for drafter in ("dspark", "ngram", "mtp", Scripted([], 2)):
        with pytest.raises(UserError, match=NO_DRAFTS):
            Engine.load(lfm2[0], drafter)
    with pytest.raises(UserError, match=NO_DRAFTS):
        Engine.load(lfm2[0], drafter_path="mine")


@pytest.mark.parametrize(
    "given",
    ["drafter=dspark", *map(slow, ["drafter=ngram", "drafter=mix", "drafter.path=d"])]
    + [slow(f"task={task}") for task in "bench sweep compare train adapt replay doctor ablate traffic".split()],
)
def test_a_command_that_needs_drafts_is_refused_for_the_cause(lfm2, cli, tmp_path, given):
    (tmp_path / "d").mkdir()
    problem = cli(f"target.path={lfm2[0]}", given)
    assert "its convolution layers keep a state" in problem and "Use drafter=none" in problem
    assert not [*tmp_path.rglob("*.json*")]


@pytest.mark.slow
def test_the_server_starts_with_no_drafter_and_frees_a_dropped_request(lfm2, tmp_path):
    body = dict(prompt=PROMPT, max_tokens=NEW, ignore_eos=True, temperature=0)
    with started(f"target.path={lfm2[0]}", "server.requests=1", "server.cache_dir=c", cwd=tmp_path) as (_, client):
        with client.sending(COMPLETIONS, body | dict(max_tokens=230, stream=True)) as connection:
            connection.getresponse().readline()
        text = client(COMPLETIONS, body)[1]["choices"][0]["text"]
    assert text == Engine.load(lfm2[0], None).tokenizer.decode(greedy(lfm2[1], PROMPT, NEW))


@pytest.mark.slow
def test_only_a_run_with_no_drafter_goes_past_a_change_of_rope(llama, tmp_path):
    model = save_kind(tmp_path, "phi3", llama)
    for prompt in prompts_of(20, 30):  # it changes after 24 tokens
        request = Engine.load(tmp_path, None, prefill_chunk=7).generate(prompt, max_new_tokens=NEW, ignore_eos=True)
        assert request.token_ids == greedy(model, prompt, NEW)
    with pytest.raises(UserError, match=r"context of 24.* only drafter=none"):
        Engine.load(tmp_path, "ngram").generate(prompt)


@pytest.mark.slow
def test_text_needs_no_package_for_a_vision_tower(llama, tmp_path):
    """Gemma 3n's tower needs timm, which the tests do not install."""
    model, folder = save_kind(tmp_path / "text", "gemma3n_text", llama), tmp_path / "whole"
    tensors = dict.fromkeys(model.state_dict())
    tensors |= {name.replace("model.", "model.language_model.", 1): w for name, w in model.state_dict().items()}
    altered(tmp_path / "text", folder, tensors=tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": GEMMA3N}))
    engine = fixed_engine(folder, "ngram")
    assert engine.generate(PROMPT, max_new_tokens=NEW, ignore_eos=True).token_ids == greedy(model, PROMPT, NEW)
    assert engine.hidden_states(PROMPT, [0, 2, 4]).shape == (len(PROMPT), 3, 32)


def test_a_stored_mask_and_a_gpus_attention_are_no_obstacle(llama, tmp_path):
    model = save_kind(tmp_path / "m", "gpt_neox", llama)
    mask = {"gpt_neox.layers.0.attention.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril()}
    config = dict.fromkeys(["attn_implementation", "_attn_implementation"], "flash_attention_2")
    engine = Engine.load(altered(tmp_path / "m", tmp_path / "pythia", config, mask), None)
    assert engine.generate(PROMPT, max_new_tokens=NEW, ignore_eos=True).token_ids == greedy(model, PROMPT, NEW)


OWN_CODE = {"auto_map": {"AutoConfig": "x.C", "AutoModelForCausalLM": "x.M"}}


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"model_type": "mine"}, r"nor transformers \S+ knows the 'model_type' 'mine'. Check its spelling"),
        ({"model_type": "mine", "transformers_version": "9.1.0"}, "saved by transformers 9.1.0, so upgrade"),
        ({"model_type": "mine"} | OWN_CODE, "'mine'. It needs the checkpoint's own code, which is never run"),
        ({"model_type": "phi"} | OWN_CODE, "'phi' model lacks .* own code, which is never run"),
        ({"model_type": "mistral", "intermediate_size": 8}, r"down_proj.weight as \[64, 96\], not \[64, 8\]"),
        ({"model_type": "mistral", "hidden_size": "wide"}, "cannot read the config .*'hidden_size'"),
        ({"model_type": "t5"}, "'t5' is an encoder-decoder model"),
        ({"model_type": "bart"}, "'bart' is an encoder-decoder model"),
        ({"model_type": "bert"}, "'bert' is an encoder-only model"),
        ({"model_type": "distilbert"}, "'distilbert' is an encoder-only model"),
        ({"model_type": "vit"}, "no class that generates text with a 'vit'"),
        slow({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "'gptq', .* cannot: .*(optimum|gptqmodel)"),
    ],
)
def test_a_refusal_names_its_cause(llama, tmp_path, config, cause):
    folder = altered(llama, tmp_path / "m", config)
    (folder / "x.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match=cause):
        Engine.load(folder, "ngram")
    assert not (tmp_path / "ran").exists()


def test_a_missing_or_old_transformers_is_named(lfm2, monkeypatch):
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", "4.57.1")
    with pytest.raises(UserError, match=r"transformers 5.27 or later, and 4.57.1 is installed"):
        Engine.load(lfm2[0])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="transformers, which is not installed"):
        Engine.load(lfm2[0])


def test_a_gguf_file_of_another_architecture_points_to_safetensors(tmp_path):
    with pytest.raises(UserError, match=r"is 'jamba', which is not supported.* needs their safetensors"):
        Engine.load(write_gguf(tmp_path / "m.gguf", "jamba", {}, {"w": Hole("F16", (64,))}))
