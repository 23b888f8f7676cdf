"""Products with every stored type, against their reference kernels and against the `gguf` package's values."""

import copy

import gguf
import numpy as np
import pytest
import torch

from target.checkpoint.kinds import GGML, QUANTIZED, block_of
from target.checkpoint.synthetic import BASE_AT, SCALE_AT
from target.checkpoint.weight import Weight
from target.kernels.cpu.stored import NUMBERS
from target.kernels.loader import Loader
from target.kernels.matrix import NATIVE, ROUNDING
from target.kernels.ops import Kernels
from tests.files import random_matrix
from tests.support import reference_for

PUBLISHED = "q4_0 q8_0 q2_k q3_k q4_k q5_k q6_k iq2_xxs iq2_xs iq2_s iq3_xxs iq4_xs mxfp4 tq1_0 tq2_0".split()
KINDS = [*sorted(QUANTIZED), "f32", "f16", "bf16"]


def stored(kind, *shape):
    """The weight and its values. It starts at an odd address, as a safetensors file may have it."""
    data = random_matrix(kind.upper(), shape, np.random.default_rng(0)).data()
    if kind == "q1_0":
        bits = data[:, 2:, None] >> np.arange(8) & 1
        values = np.where(bits.reshape(len(data), -1), 1, -1) * data[:, :2].copy().view(np.float16)
    else:
        values = gguf.dequantize(data.reshape(np.prod(shape[:-1]), -1), GGML[kind])
    weight = Weight(np.concatenate([np.zeros(3, np.uint8), data.reshape(-1)]), 3, kind, shape)
    return weight, torch.from_numpy(values.astype(np.float32)).view(shape)


def exact(kernels):
    kernels = copy.copy(kernels)
    kernels.exact = True
    return kernels


def inputs(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-5 * float(theirs.std()), rtol=1e-5)


def test_every_type_is_tuned():
    assert set(PUBLISHED) <= QUANTIZED <= NATIVE


@pytest.mark.parametrize("kind", KINDS)
def test_every_type(ops, kind):
    width = {1: 1301, 32: 1312, 64: 1344, 128: 1408}.get(
        block_of(kind)[0], 1280
    )  # past one chunk of runs, and ragged where it can be
    (weight, values), x, add = stored(kind, 37, width), inputs(53, width), inputs(53, 37)
    x[1], x[2, 300:] = 0, 0
    for kernels in (exact(ops), exact(Kernels())):
        matrix = kernels.pack(weight, "none", repack=False)
        close(kernels.linear(x[:7], matrix, add[:7]), x[:7] @ values.T + add[:7])
        close(kernels.take(matrix, torch.tensor([36, 0, 5])), values[[36, 0, 5]])
    for repack in (False, True):
        matrix = ops.pack(weight, "none", repack)
        whole = ops.linear(x, matrix, add)
        close(whole, Kernels().linear(x, reference_for(ops).pack(weight, "none", repack), add))
        assert (whole - add - x @ values.T).std() < 0.012 * (x @ values.T).std()
        for rows in (1, 2, 3, 4, 5, 9):
            assert torch.equal(ops.linear(x[44 : 44 + rows], matrix, add[44 : 44 + rows]), whole[44 : 44 + rows])


@pytest.mark.parametrize("width", [1, 33, 700])
def test_bfloat16_products_keep_within_their_stated_error(ops, width):
    """An input moves by at most 1 part in 256. In float32, and in a router, it does not move."""
    (weight, values), x = stored("bf16", 70, width), inputs(11, width) * 10.0 ** torch.arange(-5, 6)[:, None]
    right, sizes = x.double() @ values.double().T, x.abs() @ values.abs().T

    def error(kernels, matrix):
        return float(((kernels.linear(x, matrix) - right).abs() / sizes).max())

    found = error(ops, ops.pack(weight, "none"))
    assert found < 2**-8 and (found > 1e-5) == ops.multiplies_bf16
    assert error(exact(ops), exact(ops).pack(weight, "none")) < 1e-6
    assert error(ops, Loader({"gate.weight": weight}, ops).unrounded.matrix("gate")) < 1e-6


@pytest.mark.parametrize("kind", PUBLISHED)
def test_extreme_blocks_do_not_overflow(ops, kind):
    scale_bytes = [at + n for at in (SCALE_AT.get(kind, 0), *BASE_AT.get(kind, ())[:1]) for n in (0, 1)]
    blocks = random_matrix(kind.upper(), (1, 256), np.random.default_rng(0)).data()
    for byte in (0x7F, 0x80, 0xFF, 0x00):
        data = np.full_like(blocks, byte)
        data[:, scale_bytes] = blocks[:, scale_bytes]
        weight = Weight(data.reshape(-1), 0, kind, (1, 256))
        patterns = [
            [1],
            [-1],
            [1, -1],
            [1, 1, *[0] * 30],
            [1, 0],
            [1, 1, 0, 0],
            [1, 0, 0, 0, 1, *[0] * 27],
            [0.51, 0.5],
        ]
        x = torch.tensor([pattern * (256 // len(pattern)) for pattern in patterns])
        for repack in (False, True):
            ours, reference = (kernels.linear(x, kernels.pack(weight, "none", repack)) for kernels in (ops, Kernels()))
            torch.testing.assert_close(ours, reference, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(ours[:2], x[:2] @ weight.read().T, atol=1e-4, rtol=0.015)


@pytest.mark.parametrize(
    "kinds", [("iq2_xxs", "iq2_s"), ("q4_k", "q6_k"), ("q8_0", "q8_0"), ("q4_0", "tq2_0"), ("bf16", "f32")]
)
def test_experts_of_mixed_types_in_a_recording(ops, kinds, monkeypatch):
    """TQ2_0 stands for a type with no kernel."""
    monkeypatch.delitem(NUMBERS, "tq2_0")
    monkeypatch.delitem(ROUNDING, "tq2_0")
    stacks = [stored(kind, 5, outputs, 256)[0].unbind() for kind, outputs in zip(kinds, (21, 30), strict=True)]
    x, ids, reference = inputs(9, 1, 256), torch.zeros(9, 3, dtype=torch.int64), reference_for(ops)
    matrices = ops.join(stacks, "none", repack=True)
    replay = ops.record(lambda: ops.tanh(ops.grouped(x, matrices, ids).flatten(1)))
    for seed in range(2):
        ids.random_(4, generator=torch.Generator().manual_seed(seed))
        close(replay(), reference.grouped(x, reference.join(stacks, "none", repack=True), ids).flatten(1).tanh())
    assert torch.equal(ops.grouped(x[4:5], matrices, ids[4:5]), ops.grouped(x, matrices, ids)[4:5])


def test_every_scale_of_nvfp4(ops):
    """Among them are subnormal ones, the NaN, and those with the unused sign."""
    blocks = np.random.default_rng(0).integers(256, size=(256, 36), dtype=np.uint8)
    blocks[:, :4] = np.arange(256)[:, None]
    weight, values = Weight(blocks.reshape(-1), 0, "nvfp4", (256, 64)), gguf.dequantize(blocks, GGML["nvfp4"])
    for repack in (False, True):
        found = ops.linear(torch.eye(64), ops.pack(weight, "none", repack)).T
        torch.testing.assert_close(found, torch.from_numpy(values), atol=0, rtol=1e-6)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile", [(128, 128), (7, 100)])
def test_fp8(ops, tile, scale_type):
    numbers = torch.tensor([n for n in range(256) if n % 128 != 127], dtype=torch.uint8)  # all but the two NaNs
    data = numbers.repeat(200)[: 131 * 352].view(131, 352).view(torch.float8_e4m3fn)
    scales = (inputs(-(-131 // tile[0]), -(-352 // tile[1])).abs() / 100).to(scale_type)
    values = data.float() * torch.kron(scales.float(), torch.ones(tile))[:131, :352]
    weight, x = (
        Weight(data.view(torch.uint8).flatten().numpy(), 0, "fp8", (131, 352), Weight.of(scales), tile),
        inputs(5, 352),
    )
    for kernels in (ops, Kernels()):
        assert torch.equal(kernels.take(kernels.pack(weight, "none"), torch.arange(131)), values)
        close(kernels.linear(x, kernels.pack(weight, "none")), x @ values.T)
        close(kernels.linear(x, kernels.pack(weight, "q8_0")), kernels.linear(x, kernels.pack(values, "q8_0")))
