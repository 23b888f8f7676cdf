from pydoc_data.topics import topics

import pytest
import torch

from spec import Engine, Fixed
from spec.prompts.files import BUNDLED
from target.checkpoint.hf import Checkpoint
from target.models import standin
from target.text.tokenizer import Tokenizer
from tests.support import ROOT, forward, open_target, save_model


def test_the_construction_takes_its_sizes_from_the_source(tmp_path):
    from transformers import GlmMoeDsaForCausalLM

    tokens = list(range(0, 200, 5))
    source = save_model(
        tmp_path / "source", "Llama", num_hidden_layers=5, intermediate_size=128, tie_word_embeddings=True
    )
    standin.build(Checkpoint(tmp_path / "source"), tmp_path / "built")
    with torch.no_grad():
        expected = source(torch.tensor([tokens]), output_hidden_states=True)
        theirs = GlmMoeDsaForCausalLM.from_pretrained(tmp_path / "built")(torch.tensor([tokens])).logits
    logits, taps = forward(open_target(tmp_path / "built"), tokens, [4])
    torch.testing.assert_close(theirs, expected.logits, atol=5e-3, rtol=0)
    torch.testing.assert_close(logits, expected.logits[0], atol=5e-3, rtol=0)
    torch.testing.assert_close(taps, expected.hidden_states[4][0], atol=0.05, rtol=0)


def texts(tokenizer):
    prose = tokenizer.encode(" ".join(topics[name] for name in sorted(topics))[:120_000])
    whole = [tokenizer.chat((ROOT / "LICENSE").read_text()), tokenizer.encode(BUNDLED.read_text())]
    return whole + [prose[start : start + 256] for start in range(0, 20_000, 1000)]


@pytest.mark.slow
@pytest.mark.hub
def test_logits(smollm2):
    from transformers import AutoModelForCausalLM

    source = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    target = Engine.load("glm_standin", None, quant="none", dtype="float32").target
    for tokens in texts(Tokenizer(smollm2))[:3]:  # those that start at their beginning
        with torch.no_grad():
            assert (forward(target, tokens)[0] - source(torch.tensor([tokens])).logits[0]).abs().max() < 0.02


@pytest.mark.hub
@pytest.mark.slow
def test_perplexity(smollm2):
    """Rounding moves single tokens' losses either way, so telling 1% apart takes thousands of tokens."""
    perplexity = {}
    for quant in ("none", "q8_0"):
        target, losses = open_target(standin.standin_folder(), quant=quant), []
        for tokens in texts(Tokenizer(smollm2)):
            logits, _ = forward(target, tokens)
            losses.append(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:]), reduction="none"))
        perplexity[quant] = torch.cat(losses).mean().exp().item()
    assert perplexity["q8_0"] == pytest.approx(perplexity["none"], rel=0.01)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("target", ["glm_standin", "smollm2"])
def test_the_shipped_drafter_serves_both(smollm2, target):
    engine = Engine.load(target, policy=Fixed(7))
    assert "Paris" in engine.generate("What is the capital of France?", max_new_tokens=16).text
    figures = engine.bench(
        ["Write a Python function that adds up the even numbers in a list."], repeats=1, max_new_tokens=64
    )
    assert figures["identical"] and figures["accepted_length"] > 1.6
