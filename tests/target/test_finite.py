"""A NaN, an infinity or an overflow reaches the logits, and only those of the rows that depend on it."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from spec import Engine, UserError
from target.checkpoint.finite import is_finite
from target.checkpoint.hf import Checkpoint
from target.checkpoint.kinds import QUANTIZED, block_of, dequantize
from target.checkpoint.quantize import quantize
from target.checkpoint.synthetic import random_weight, set_scales
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.kernels.reference.router import Routing
from target.kernels.select import select_kernels
from target.models.load import read_architecture
from target.models.target import Target
from target.step.batch import Batch, Chunk, Visible, lay_out
from tests.support import QWEN3_MOE, TUNED, altered, forward, save_model, slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in the interpreter

WITH_TRITON = True
BAD = torch.nan, torch.inf, -torch.inf
TOKENS = list(range(20, 32))  # past the indexer's top-k
FAMILIES = {
    "GlmMoeDsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "n_routed_experts": 3},
    "Qwen3Moe": QWEN3_MOE | {"num_hidden_layers": 1, "num_experts": 3},
    "Llama": {"num_hidden_layers": 1, "attention_bias": True},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Every row chooses every expert, so that each tensor counts."""
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in folders.items():
        save_model(folder, family, **FAMILIES[family])
    return folders


def bad_rows(x):
    return (~x.isfinite()).flatten(1).any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "q4_k", "iq2_xxs", "f16"])
def test_a_product_keeps_a_bad_input_in_its_row(ops, kind):
    x = torch.randn(7, 256)
    spoilt = x.clone()
    spoilt[[1, 3, 4], torch.randint(256, (3,))] = torch.tensor(BAD)
    for repack in (False, True):
        matrix = ops.pack(random_weight(kind, (19, 256)), "none", repack)
        out = ops.linear(spoilt, matrix)
        assert not out[[1, 3, 4]].isfinite().any() and not ops.linear(spoilt[1:2], matrix).isfinite().any()
        assert torch.equal(out[[0, 2, 5, 6]], ops.linear(x, matrix)[[0, 2, 5, 6]])


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_packing_keeps_a_bad_weight_wherever_it_lies(ops, quant):
    weight = torch.randn(4 * 32 + 1, 32)
    weight[torch.arange(128), torch.arange(128) % 32] = torch.tensor([*BAD, 1e30]).repeat_interleave(32)
    for kernels in (ops, Kernels()):
        assert bad_rows(kernels.linear(torch.randn(1, 32), kernels.pack(weight, quant)).T) == list(range(128))


@pytest.mark.parametrize("kind", [*sorted(QUANTIZED - {"mxfp4", "nvfp4"}), "f16", "bf16", "fp8"])
def test_a_bad_scale_or_weight_in_a_file(ops, kind):
    weight, x = random_weight(kind, (4, 256)), torch.randn(2, 256)
    data = weight.bytes.copy()
    if kind in QUANTIZED:
        for row, value in enumerate(BAD):
            set_scales(data[row].reshape(-1, block_of(kind)[1])[-1:], kind, np.array([value]))
    elif kind == "fp8":
        data[:3, 9] = 0x7F, 0xFF, 0x7F
    else:
        torch.from_numpy(data).view(torch.float16 if kind == "f16" else torch.bfloat16)[:3, 9] = torch.tensor(BAD)
    for repack in (False, True)[ops.interpreted :]:
        assert bad_rows(ops.linear(x, ops.pack(replace(weight, source=data.reshape(-1)), "none", repack)).T) == [
            0,
            1,
            2,
        ]


def test_norms_that_overflow(ops):
    x, (weight, bias) = torch.randn(6, 40), torch.randn(2, 40)
    x[1:, 7] = torch.tensor([*BAD, 1e30, 1e18])
    for kernels in (ops, Kernels()):
        for out in (kernels.rms_norm(x, weight, 1e-5), kernels.layer_norm(x, weight, bias, 1e-5)):
            assert bad_rows(out) == [1, 2, 3, 4] and out[1:5].isnan().all()


def test_routing_by_bad_logits(ops):
    logits, bias = torch.randn(5, 21), torch.randn(21)
    logits[[1, 2, 3], [20, 0, 9]] = torch.tensor(BAD)
    cases = [(None, [1, 2, 3]), (bias, [1, 2, 3])]
    cases += [(bias.index_fill(0, torch.tensor(5), value), [0, 1, 2, 3, 4]) for value in BAD]
    for kernels in (ops, Kernels()):
        for offsets, expected in cases:
            for score in [("softmax",)] if offsets is None else [("sigmoid",), ("sigmoid", 7, 2), ("sqrtsoftplus",)]:
                ids, weights = kernels.route(logits, Routing(offsets, 3, 2.5, offsets is not None, *score))
                assert bad_rows(weights) == expected and set(ids.flatten().tolist()) <= set(range(21))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_bad_key_or_value_reaches_just_the_rows_that_see_it(ops, dtype):
    """All queries are positive, so that a key of minus infinity would get no weight. Unwritten slots hold NaN."""
    q, pages = torch.rand(4, 2, 20), torch.arange(6)[None]
    ranges = torch.tensor([[0, 0, 69], [0, 0, 70], [0, 0, 71], [0, 70, 72]])
    for kernels in (ops, Kernels()):
        for which, value in ((0, torch.nan), (0, -torch.inf), (1, torch.inf)):
            pools, rows = torch.full((2, 96, 1, 20), torch.nan, dtype=dtype), torch.randn(2, 72, 1, 20)
            rows[which, 69, 0, 17] = value
            for pool, x in zip(pools, rows, strict=True):
                kernels.store(pool, torch.arange(72), x)
            assert bad_rows(kernels.attention(q, *pools, Visible(pages, ranges), 0.2)) == [1, 2]


def test_bad_queries(ops):
    """All keys are positive, so that no score is plus infinity where the query holds minus infinity."""
    q, keys, weights = torch.randn(6, 2, 20), torch.rand(80, 1, 20), torch.randn(6, 2)
    pages, ranges = torch.arange(5)[None], torch.tensor([[0, 0, stop] for stop in range(65, 71)])
    spoilt, heavy = q.clone(), weights.clone()
    spoilt[[0, 2, 3], 1, 4], heavy[4, 0] = torch.tensor(BAD), -torch.inf
    for kernels in (ops, Kernels()):
        assert bad_rows(kernels.attention(spoilt, keys, keys, Visible(pages, ranges), 0.2)) == [0, 2, 3]
        clean = kernels.attention(
            q, keys, keys, Visible(pages, ranges, kernels.index(q, weights, keys, Visible(pages, ranges), 9)), 0.2
        )
        selection = kernels.index(spoilt, heavy, keys, Visible(pages, ranges), 9)
        out = kernels.attention(q, keys, keys, Visible(pages, ranges, selection), 0.2)
        assert bad_rows(out) == [0, 2, 3, 4] and torch.equal(out[[1, 5]], clean[[1, 5]])
        wider, longer = kernels.extend(selection, ranges[:, 2]), ranges + torch.tensor([0, 0, 1])
        assert bad_rows(kernels.attention(q, keys, keys, Visible(pages, longer, wider), 0.2)) == [0, 2, 3, 4]


def poisoned(checkpoint, name, place, value, kernels, quant="none"):
    tensor = checkpoint.weights[name].read()
    tensor.view(-1)[place] = value
    weights = checkpoint.weights | {name: Weight.of(tensor)}
    return Target(read_architecture(checkpoint), checkpoint, Loader(weights, kernels, quant))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "name, quant",
    [
        *((name, quant) for name in (TUNED[0], "torch") for quant in ("none", "q8_0", "q4_0")),
        *(slow(name, quant) for name in TUNED[1:] for quant in ("none", "q8_0", "q4_0")),
        slow("triton", "q8_0"),
    ],
)
def test_each_tensor_of_a_model(models, family, name, quant):
    """A finite 1e30 must show too in a matrix that writes to the residual stream."""
    checkpoint, kernels, rng = Checkpoint(models[family]), select_kernels(name, 1, cache="f16"), random.Random(quant)
    sampled, missed = torch.tensor([7]), []
    names = [tensor for tensor in sorted(checkpoint.weights) if "embed_tokens" not in tensor]
    for tensor in rng.sample(names, 4) if kernels.interpreted else names:
        huge = [1e30] * tensor.endswith(("down_proj.weight", "o_proj.weight"))
        for value in [rng.choice(BAD), *huge] if name != TUNED[0] else [*BAD, *huge]:
            place = rng.randrange(np.prod(checkpoint.weights[tensor].shape))
            logits = forward(poisoned(checkpoint, tensor, place, value, kernels, quant), TOKENS)[0]
            if kernels.finite(logits[-1:], sampled).tolist() != [-1]:
                missed.append((tensor, place, value))
    assert missed == []


@pytest.mark.parametrize("family", ["GlmMoeDsa", "Llama"])
@pytest.mark.parametrize("name", [TUNED[0], "torch", slow("triton")])
def test_a_bad_token_spares_other_requests_and_those_that_reuse_its_pages(models, family, name):
    kernels = select_kernels(name, 1, cache="f16")
    target = poisoned(Checkpoint(models[family]), "model.embed_tokens.weight", 64 * 9, torch.nan, kernels, "q8_0")

    def run(cache, *texts):
        chunks = [Chunk(text, 0, [page], len(text)) for page, text in enumerate(texts)]
        return target.forward(Batch(*(torch.from_numpy(f.copy()) for f in lay_out(chunks, 2))), cache)[0]

    clean, cache = run(target.allocate(2), TOKENS, TOKENS), target.allocate(2)
    logits = run(cache, [*TOKENS[:3], 9, *TOKENS[4:]], TOKENS)
    assert bad_rows(logits) == list(range(3, 12))
    torch.testing.assert_close(logits[12:], clean[12:], atol=0 if kernels.tuned else 0.2, rtol=0)
    assert bad_rows(run(cache, TOKENS[:10], TOKENS[:2])) == []


@pytest.mark.parametrize("value", [*BAD, 1e30])
def test_a_transformers_model_whose_norms_would_hide_it(tmp_path, value):
    """Gemma 2 norms each layer's output, and caps its logits."""
    name = "model.layers.0.mlp.down_proj.weight"
    weight = save_model(tmp_path / "whole", "Gemma2", num_hidden_layers=1).state_dict()[name]
    weight[3, 5] = value
    target = Engine.load(altered(tmp_path / "whole", tmp_path / "bad", tensors={name: weight}), None).target
    assert bad_rows(forward(target, TOKENS)[0]) == list(range(len(TOKENS)))


@pytest.mark.parametrize("kind", ["q2_k", "q4_k", "q8_0", "f16"])
def test_conversion_refuses_what_a_type_cannot_hold(kind):
    rows = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    for value in (*BAD, 1e30, -1e9):
        rows[1, 77] = value
        with pytest.raises(UserError, match=f"output.weight holds .* {kind.upper()} cannot store"):
            quantize(rows, kind, "output.weight")
    rows[1, 77] = large = 6e4 if kind == "f16" else 1e5
    assert dequantize(quantize(rows, kind), kind)[1, 77] == pytest.approx(large, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_weight_is_finite_where_torch_says_so(dtype):
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)
    finite = values[values.isfinite()]
    assert is_finite(Weight.of(finite))
    assert not any(
        is_finite(Weight.of(torch.stack([finite[1], bad, finite[-1]]))) for bad in values[~values.isfinite()]
    )
