"""Training multiplies in bfloat16 where the hardware has it, so these tests give it both kinds of CPU."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from spec import Run
from tests.ranks import start, succeed
from tests.support import PAIR, slow

RECIPE = "conversations=70 answer_tokens=6 draft_vocab=40 batch=5 steps=1 optimizer=adamw layers=2 head_dim=8 mlp=16"
LINE = "task=train", f"target.path={PAIR / 'target'}", "prompts=p.jsonl", *(f"train.{s}" for s in RECIPE.split())


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt_ids": [n % 48, n // 48]}) for n in range(70)))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.mark.parametrize(
    "native, extra, dtype",
    [(True, (), "bfloat16"), (False, (), "float32"), (True, ["target.dtype=float32"], "float32")],
)
def test_the_default_follows_the_cpu(cli, monkeypatch, native, extra, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert cli(*LINE, *extra, "train.conversations=4", "out=o") is None
    assert Run("o").summary["training_dtype"] == dtype


@pytest.mark.slow
@pytest.mark.parametrize("precision, tolerance", [("f32", 1e-5), slow("bf16", 2e-2)])
def test_two_ranks_have_one_processs_gradients(cli, tmp_path, precision, tolerance):
    """After one step, each first moment is the gradient times a constant. In bfloat16 each rank rounds its share."""
    line = *LINE, f"train.precision={precision}"
    ranks = start(2, *line, "out=two", cwd=tmp_path)
    error = cli(*line, "out=one")
    succeed(ranks)
    assert error is None
    one, two = (load_file(Path(name, "state.safetensors")) for name in ("one", "two"))
    gradients = [name for name in one if name.endswith("/exp_avg")]
    assert sum(bool(one[name].any()) for name in gradients) > 5
    for name in gradients:
        torch.testing.assert_close(
            two[name], one[name], atol=tolerance * float(one[name].abs().max()) + 1e-12, rtol=1e-4
        )
    assert Run("two").summary["held_out"] == 7 and Path("two/drafter/model.safetensors").exists()
