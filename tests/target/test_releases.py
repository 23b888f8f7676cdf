"""Qwen3.5, Gemma 4 and GLM-5.3-Flash, against what transformers and llama.cpp gave for the same tiny files."""

import json

import pytest
import torch

from spec import Engine, Fixed, Tree
from tests.support import BEST_FIRST, RELEASES, forward, slow
from tests.test_conformance import Knowing

WITH_MTP = ["qwen3_5", "qwen3_5_moe", "glm5_next"]
FORMATS = ["hf", "model.gguf"]
KERNELS = [*BEST_FIRST, slow("torch")]


def expected(name):
    return json.loads((RELEASES / name / "expected.json").read_text())


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("file", FORMATS)
@pytest.mark.parametrize("name", [*WITH_MTP, "gemma4", "gemma4_moe"])
def test_golden_prompts(name, file, kernels):
    engine = Engine.load(RELEASES / name / file, None, dtype="float32", kernels=kernels, prefill_chunk=37)
    assert engine.target.architecture.native
    for prompt in expected(name)["prompts"].values():
        logits, _ = forward(engine.target, prompt["ids"])
        torch.testing.assert_close(logits[-1], torch.tensor(prompt["last_prompt_logits"]), atol=1e-3, rtol=0)
        assert (
            engine.generate(prompt["ids"], max_new_tokens=32).token_ids == prompt["transformers"] == prompt["llama_cpp"]
        )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("file", FORMATS)
@pytest.mark.parametrize("name", WITH_MTP)
def test_golden_mtp_drafts(name, file, kernels):
    def spy(*inputs):
        outputs = draft(*inputs)
        logits.append(torch.cat(outputs[1]))
        return outputs

    engine = Engine.load(
        RELEASES / name / file, "mtp", policy=Fixed(4), dtype="float32", kernels=kernels, prefill_chunk=37
    )
    draft, engine.drafter.draft, golden = engine.drafter.draft, spy, expected(name)
    for length, right in golden["mtp"].items():
        logits, prompt = [], golden["prompts"][length]
        request = engine.generate(prompt["ids"], max_new_tokens=32)
        assert request.token_ids == prompt["transformers"] and request.rounds[0].draft == right["drafts"]
        torch.testing.assert_close(logits[0], torch.tensor(right["logits"]), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITH_MTP, "gemma4", "gemma4_moe"])
def test_tritons_kernels_rewind_to_the_golden_tokens(name):
    """In the interpreter, with padded steps. The text passes the window, and the indexer's top-k."""
    prompt = expected(name)["prompts"]["short"]
    drafter = Knowing([prompt["ids"] + prompt["transformers"]])
    engine = Engine.load(
        RELEASES / name / "hf",
        drafter,
        policy=Tree(nodes=9),
        dtype="float32",
        kernels="triton",
        batch_size=1,
        context=64,
        prefill_chunk=9,
    )
    request = engine.generate(prompt["ids"], max_new_tokens=12)
    assert request.token_ids == prompt["transformers"][:12] and any(round.accepted for round in request.rounds)
    assert engine.target.kernels.tuned and not engine.target.kernels.without
