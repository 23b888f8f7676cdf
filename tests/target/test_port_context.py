"""A file with no indexer is the true model only up to the indexer's top-k."""

import pytest

from spec import Engine, Run
from tests.files import tiny, tiny_as_port

TOP_K = 32


@pytest.mark.slow
def test_its_context_ends_at_the_top_k_unless_dense_attention_is_asked_for(cli, tmp_path):
    prompt = list(range(40, 60))
    line = f"target.path={tiny_as_port(tmp_path / 'port.gguf')}", "target.dtype=float32", "drafter=none"
    line += "max_new_tokens=24", "ignore_eos=true"
    true = Engine.load(tiny("glm-tiny-bf16.gguf"), None, dtype="float32")
    expected = true.generate(prompt, max_new_tokens=TOP_K - len(prompt), ignore_eos=True).token_ids
    assert cli(*line, f"prompt_ids={prompt}", "out=cut") is None
    assert Run("cut").generations["token_ids"][0] == expected
    assert f"context of {TOP_K}" in cli(*line, f"prompt_ids={prompt * 2}", "out=long")
    assert cli(*line, f"prompt_ids={prompt}", "target.indexer=false", "out=dense") is None
    assert len(Run("dense").generations["token_ids"][0]) == 24
