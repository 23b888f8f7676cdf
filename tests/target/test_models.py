"""The targets against transformers, the golden GLM, and explicit attention."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

from target.checkpoint.config import Config
from target.kernels.ops import Kernels
from target.kernels.select import select_kernels
from target.layers.decoder import Step
from target.models.glm import Glm, indexed_layers
from target.step.batch import Batch, Chunk, lay_out
from tests.support import BEST_FIRST, DENSE, forward, open_target, save_model, shared

TOKENS = random.Random(0).choices(range(256), k=40)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(
    "family, overrides",
    [
        *DENSE,
        ("GlmMoeDsa", {}),  # pitfall 7: the top-k is 8, and the second chunk straddles position 8
        ("GlmMoeDsa", {"norm_topk_prob": False, "n_shared_experts": 2, "index_topk": 256}),
    ],
)
def test_logits_and_taps_are_transformers(tmp_path, family, overrides, kernels):
    with torch.no_grad():
        expected = save_model(tmp_path, family, **overrides)(torch.tensor([TOKENS]), output_hidden_states=True)
    logits, taps = forward(open_target(tmp_path, kernels, latent_eps=1e-6), TOKENS, taps=[2, 0], chunk=6)
    torch.testing.assert_close(logits, expected.logits[0], atol=3e-4, rtol=0)
    torch.testing.assert_close(taps, torch.cat([expected.hidden_states[t][0] for t in (2, 0)], 1), atol=3e-4, rtol=1e-4)


def test_absorbed_attention_equals_explicit(glm):
    target = open_target(glm, Kernels(torch.float64))
    sizes, rows, prefix = (
        target.architecture.latent,
        target.architecture.latent.index_top_k,
        "model.layers.0.self_attn.",
    )
    w = {
        k.removeprefix(prefix).removesuffix(".weight"): v.double()
        for k, v in load_file(glm / "model.safetensors").items()
    }
    x, frequencies = torch.randn(rows, sizes.hidden, dtype=torch.float64), target.architecture.rotary.frequencies
    turn = torch.exp(1j * torch.arange(rows).double()[:, None, None] * frequencies.double())

    def norm(v, name):
        return torch.nn.functional.rms_norm(v, v.shape[-1:], w[name], sizes.eps)

    def rotate(v):
        return torch.view_as_real(torch.view_as_complex(v.contiguous().unflatten(-1, (-1, 2))) * turn).flatten(-2)

    q = (norm(x @ w["q_a_proj"].T, "q_a_layernorm") @ w["q_b_proj"].T).view(rows, sizes.heads, -1)
    latent, k_rope = (x @ w["kv_a_proj_with_mqa"].T).split([sizes.kv_rank, sizes.rope], 1)
    kv = (norm(latent, "kv_a_layernorm") @ w["kv_b_proj"].T).view(rows, sizes.heads, -1)
    q = torch.cat([q[..., : sizes.nope], rotate(q[..., sizes.nope :])], 2)
    k = torch.cat([kv[..., : sizes.nope], rotate(k_rope[:, None]).expand(-1, sizes.heads, -1)], 2)
    heads = [part.transpose(0, 1) for part in (q, k, kv[..., sizes.nope :])]
    explicit = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)

    batch = Batch(*(torch.from_numpy(field.copy()) for field in lay_out([Chunk([0] * rows, 0, [0])])))
    step = Step(batch, target.kernels.angles(batch.positions, frequencies))
    absorbed = target.layers[0].attention(x, x * 0, step, target.allocate(1).layers[0])
    assert (absorbed - explicit @ w["o_proj"].T).abs().max() < 2e-8


@pytest.mark.parametrize("quant", ["q8_0", "none"])
@pytest.mark.parametrize("kernels", BEST_FIRST)
def test_a_row_has_the_same_bits_in_any_batch(glm, llama, kernels, quant):
    for folder in (glm, llama):
        alone = forward(open_target(folder, select_kernels(kernels, 1), quant=quant), TOKENS, [3], chunk=1)
        for threads, chunk in ((2, 3), (3, 8), (5, 40)):
            together = forward(open_target(folder, select_kernels(kernels, threads), quant=quant), TOKENS, [3], chunk)
            assert all(map(torch.equal, alone, together))


@pytest.mark.slow
def test_the_released_config_gives_the_released_sizes():
    path = shared("golden/glm-5.2/config.json")
    values = json.loads(path.read_text())
    glm = Glm(Config(values, path))
    assert round(sum(torch.Size(shape).numel() for shape in glm.shapes().values()) / 1e9, 1) == 743.4
    assert [n for n, full in enumerate(glm.indexed) if full] == [0, 1, *range(2, 78, 4)]
    assert indexed_layers(Config(values | {"indexer_types": None}, path), 78) == glm.indexed
    assert glm.rotary.frequencies[1].item() == pytest.approx(8e6 ** (-2 / 64))
