"""Each tuned operation against its reference kernel, on every instruction set that this CPU runs."""

import math
import os
import platform
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
import torch

from spec import UserError
from target.kernels.cpu import build
from target.kernels.ops import Kernels
from target.kernels.reference.router import Routing
from target.kernels.select import select_kernels
from target.step.batch import Visible
from tests.support import TUNED, reference_for
from tests.target import qemu

REFERENCE, EXACT_REFERENCE = Kernels(), select_kernels("torch", exact=True)
WITH_TRITON = True
# The other tests build the sets that this CPU runs, with gcc.
BUILDS = [
    (compiler, name)
    for compiler in ("gcc", "clang")
    for name in build.INSTRUCTION_SETS
    if name != "neon" and (compiler == "clang" or name not in TUNED)
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def agree(ops, call, atol=2e-5):
    reference = EXACT_REFERENCE if ops.interpreted else reference_for(ops)
    torch.testing.assert_close(call(ops), call(reference), atol=atol, rtol=2e-5)


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("outputs, inputs", [(1, 32), (19, 96), (48, 45), (700, 576)])
def test_linear(ops, kind, outputs, inputs):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(getattr(torch, kind, torch.float32))
    weight[0, :32] = 0
    x, add, quant = (
        torch.randn(21, inputs + 3)[:, 3:],
        torch.randn(21, outputs),
        kind if kind.startswith("q") else "none",
    )
    x[2] = 0
    agree(ops, lambda k: k.linear(x, k.pack(weight, quant), add))
    agree(ops, lambda k: k.linear(x, k.pack(weight, quant), add[0]))
    matrix = ops.pack(weight, quant)
    whole = ops.linear(x, matrix)
    whole = ops.linear(x[:16], matrix) if ops.interpreted else whole  # NumPy's sums depend on the tile
    for rows in (1, 8) if ops.interpreted else range(1, 12):
        assert torch.equal(ops.linear(x[5 : 5 + rows], matrix), whole[5 : 5 + rows])


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_packing_is_ggmls(ops, quant):
    weight = torch.randn(16, 64) * torch.logspace(-5, 2, 16)[:, None]
    weight[3, :4] = torch.tensor([127.0, 0.5, -2.5, 1.5])
    weight[4, :2], weight[5] = torch.tensor([9.0, -9.0]), 0
    kind = gguf.GGMLQuantizationType[quant.upper()]
    expected = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    torch.testing.assert_close(ops.linear(torch.eye(64), ops.pack(weight, quant)).T, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("quant", ["q8_0", "none"])
def test_grouped(ops, quant):
    stack, x, ids = torch.randn(5, 20, 64) / 8, torch.randn(9, 5, 80)[..., 16:], torch.randint(4, (9, 5))
    agree(ops, lambda k: k.grouped(x, k.pack(stack, quant)))
    agree(ops, lambda k: k.grouped(x, k.pack(stack, quant), ids))
    agree(ops, lambda k: k.grouped(x[:, :1], k.pack(stack, quant), ids))
    agree(ops, lambda k: k.grouped(x, k.pack(stack[:2], quant), ids, first=1))


@pytest.mark.parametrize("rows, dim", [(1, 6), (3, 38), (70, 128)])
def test_row_operations(ops, rows, dim):
    (x, y, z), (weight, bias) = torch.randn(3, rows, dim) * 3, torch.randn(2, dim)
    heads, ids = torch.randn(rows, 3, 2 * dim)[..., :dim] * 30, torch.randint(rows, (5,))
    positions, frequencies, shares = torch.randint(5000, (rows,)), torch.rand(dim // 2 - 1), torch.randn(rows, 3)
    agree(ops, lambda k: k.take(x, ids))
    agree(ops, lambda k: k.concat([heads, heads[..., :3]]))
    agree(ops, lambda k: k.add(x, y))
    agree(ops, lambda k: k.rms_norm(heads, weight, 0.1))
    agree(ops, lambda k: k.layer_norm(x, weight, bias, 0.1))
    agree(ops, lambda k: k.rope(heads, k.angles(positions, frequencies, 1.5), interleaved=True))
    agree(ops, lambda k: k.rope(heads, k.angles(positions, frequencies), interleaved=False))
    agree(ops, lambda k: k.swiglu(heads))
    agree(ops, lambda k: k.blend(x, y, z))
    agree(ops, lambda k: k.blend(x, y))
    agree(ops, lambda k: k.tanh(x))
    agree(ops, lambda k: k.combine(heads, shares[..., None], x))


@pytest.mark.parametrize("experts", [8, 21, 160, 256, 384])
def test_route(ops, experts):
    logits, bias = torch.randn(7, experts), torch.randn(experts) / 4
    logits[0, -1] = bias[-1] = 9
    agree(ops, lambda k: k.route(logits, Routing(bias, 8, 2.5, False, "sigmoid")))
    for kernels in (ops, REFERENCE):
        found = kernels.route(logits, Routing(bias, 8, 2.5, True, "sigmoid"))
        for row, ids, weights in zip(logits.tolist(), *found, strict=True):
            scores = [1 / (1 + math.exp(-logit)) for logit in row]
            best = sorted(range(experts), key=lambda e, scores=scores: -scores[e] - float(bias[e]))[:8]
            assert ids.tolist() == best
            assert weights.tolist() == pytest.approx([2.5 * scores[e] / sum(scores[b] for b in best) for e in best])
    assert ops.route(logits * 0, Routing(bias * 0, 3, 1, True, "sigmoid"))[0].tolist() == [[0, 1, 2]] * 7


def paged(rows):
    stops = torch.randint(1, 161, (rows,))
    return torch.randperm(20).view(2, 10), torch.stack([torch.randint(2, (rows,)), stops * 0, stops], 1)


@pytest.mark.parametrize("heads, kv, dim, value", [(4, 2, 12, 12), (9, 3, 64, 64), (7, 1, 200, 136), (2, 2, 8, 8)])
def test_attention(ops, heads, kv, dim, value):
    q, (keys, values), (pages, ranges) = torch.randn(11, heads, dim), torch.randn(2, 320, kv, dim), paged(11)
    selection = REFERENCE.index(q, torch.randn(11, heads), keys, Visible(pages, ranges), 40)
    agree(ops, lambda k: k.attention(q, keys, keys[..., :value], Visible(pages, ranges, selection), 0.2))
    ranges[:, 1] = ranges[:, 2] // 3
    agree(ops, lambda k: k.attention(q, keys, values[..., :value], Visible(pages, ranges), 0.2))
    whole = ops.attention(q, keys, values, Visible(pages, ranges), 0.2)
    assert torch.equal(whole[4:5], ops.attention(q[4:5], keys, values, Visible(pages, ranges[4:5]), 0.2))


@pytest.mark.parametrize("top_k", [1, 33, 200])
def test_index_breaks_ties_by_position(ops, top_k):
    """With two heads, a quarter of the scores are exactly zero."""
    q, weights, keys, (pages, ranges) = torch.randn(9, 2, 20), torch.randn(9, 2), torch.randn(320, 1, 20), paged(9)
    agree(ops, lambda k: k.index(q, weights, keys, Visible(pages, ranges), top_k))


@pytest.mark.parametrize("top_k", [512, 1024, 2048])
def test_index_at_real_sizes(ops, top_k):
    """Small whole numbers make every sum exact, and many ties."""
    stops, pages = [top_k - 1, top_k, top_k + 1, 3001], torch.randperm(188)[None]
    q, weights, keys = (torch.randint(-2, 3, shape).float() for shape in ((4, 32, 128), (4, 32), (3008, 1, 128)))
    ranges, ordered = torch.tensor([[0, 0, stop] for stop in stops]), keys.view(188, 16, 128)[pages[0]].flatten(0, 1)
    expected = []
    for row, stop in enumerate(stops):
        scores = weights[row].numpy() @ np.maximum(q[row].numpy() @ ordered[:stop].numpy().T, 0)
        best = sorted(sorted(range(stop), key=lambda at, scores=scores: -scores[at])[:top_k])
        expected.append(best + [-1] * (top_k - len(best)))
    for kernels in (ops, REFERENCE):
        selection = kernels.index(q, weights, keys, Visible(pages, ranges), top_k)
        assert selection.tolist() == expected
        wider = [[at for at in row if at >= 0] + [stop] for row, stop in zip(expected, stops, strict=True)]
        assert [row[row >= 0].tolist() for row in kernels.extend(selection, ranges[:, 2])] == wider


def test_sampling(ops):
    settings = [(0, 0, 1), (1, 0, 1), (0.5, 7, 1), (2, 0, 0.6), (1, 30, 0.8), (1, 1, 1), (1e-4, 0, 1e-6), (1, 9999, 1)]
    rows = len(settings := settings * (1 if ops.interpreted else 8))
    filters, keys = torch.tensor(settings, dtype=torch.float32), torch.randint(-(2**62), 2**62, (rows,))
    logits, ids = torch.randn(rows, 1001) * 2, torch.randperm(5000)[:1001]
    logits[0, [900, 17]] = 50
    logits[1, :500] = -torch.inf
    agree(ops, lambda k: k.distribution(logits, filters))
    agree(ops, lambda k: k.sample(logits, filters, keys))
    agree(ops, lambda k: k.sample(logits, filters, keys, ids))
    assert ops.sample(logits, filters, keys)[0] == 17
    assert set(ops.sample(logits * torch.nan, filters, keys).tolist()) <= set(range(1001))


@pytest.mark.parametrize("vocab", [1, 37, 17000])
def test_finite_marks_only_the_bad_rows(ops, vocab):
    logits, sampled = torch.randn(7, vocab + 2)[:, 1:-1], torch.randint(vocab, (7,))
    filters, keys = torch.tensor([[0.7, 5, 0.9], [0, 0, 1]]).repeat(4, 1)[:7], torch.arange(7)
    replay = ops.record(lambda: ops.finite(logits, sampled))
    logits[0, 0], logits[5], logits[6] = torch.finfo().max, torch.finfo().min, 0
    assert replay().tolist() == sampled.tolist()
    logits[1, -1], logits[2, vocab // 2], logits[3, 0], logits[4] = torch.nan, torch.inf, -torch.inf, -torch.inf
    expected = [-1 if 1 <= row <= 4 else token for row, token in enumerate(sampled.tolist())]
    assert replay().tolist() == REFERENCE.finite(logits, sampled).tolist() == expected
    for kernels in (ops, REFERENCE) if vocab < 100 else ():
        for rows in (logits, logits.roll(1, 0)):
            assert set(kernels.sample(rows, filters, keys).tolist()) <= set(range(vocab))


@pytest.mark.parametrize("vocab", [1, 32, 45, 1001])
def test_mask(ops, vocab):
    logits, allowed = (
        torch.randn(6, vocab),
        torch.rand(4, -(-vocab // 32) * 32) < torch.tensor([[0], [0.1], [0.5], [1]]),
    )
    bits, expected = torch.from_numpy(np.packbits(allowed, 1, bitorder="little").view(np.int32)), logits.clone()
    expected[1:5][~allowed[:, :vocab]] = -torch.inf
    for kernels in (ops, REFERENCE):
        kernels.mask((masked := logits.clone())[1:5], bits)
        assert torch.equal(masked, expected)


@pytest.mark.parametrize("count", [1, 3])
def test_sampling_from_a_few_allowed_tokens(ops, count):
    """The answer is that for the allowed tokens alone, as a reduced vocabulary."""
    settings = [(0, 0, 1), (1, 0, 1), (1e30, 0, 0.9), (1e-5, 2, 1), (0.5, 2, 0.7), (2, 40, 0.99), (1, 0, 1e-30)]
    filters, keys = torch.tensor(settings), torch.randint(-(2**62), 2**62, (len(settings),))
    ids, few = torch.tensor([1000, 257, 31][:count]).sort().values, torch.randn(len(settings), count) - 200
    logits, expected = torch.full((len(settings), 1001), -torch.inf), torch.zeros(len(settings), 1001)
    logits[:, ids], expected[:, ids] = few, REFERENCE.distribution(few, filters)
    for kernels in (ops, REFERENCE):
        assert torch.equal(kernels.sample(logits, filters, keys), REFERENCE.sample(few, filters, keys, ids))
        torch.testing.assert_close(kernels.distribution(logits, filters), expected)


def test_residual(ops):
    (p, q), draft, coins = torch.randn(2, 9, 37).softmax(-1), torch.randint(37, (9,)), torch.rand(9)
    q[0], coins[0] = p[0], 1
    agree(ops, lambda k: k.residual(p, q, draft, coins))
    agree(ops, lambda k: k.residual(p, None, draft, coins / 20))


def test_filters_are_transformers():
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = expected = torch.randn(20, 300) * 2
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(40), TopPLogitsWarper(0.8)):
        expected = warper(None, expected)
    torch.testing.assert_close(
        REFERENCE.distribution(logits, torch.tensor([[0.7, 40, 0.8]] * 20)), expected.softmax(-1)
    )


def test_a_recording_replays_on_new_values(ops):
    x, weight = torch.randn(3, 32), torch.randn(32, 32) / 6
    matrix = ops.pack(weight, "none")

    def step():
        first = y = ops.linear(x, matrix)[:, :]
        for _ in range(5):
            y = ops.linear(y, matrix)
        return first, y

    replay = ops.record(step)
    for _ in range(2):
        x.normal_()
        assert all(np.array_equal(ours, eager) for ours, eager in zip(replay(), step(), strict=True))


@pytest.mark.parametrize("compiler", ["no-such-compiler", shutil.which("false")])
def test_without_a_compiler_it_falls_back_aloud(monkeypatch, tmp_path, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("SPEC_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "compile_library", build.compile_library.__wrapped__)
    assert not select_kernels().tuned
    assert "reference kernels" in caplog.text and "CC" in caplog.text


@pytest.fixture
def probe(monkeypatch, tmp_path):
    """Builds the smallest library, in a cache of its own."""
    monkeypatch.setenv("SPEC_CACHE", str(tmp_path / "cache"))
    return lambda: build.compile_library.__wrapped__("probe.c", "")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:5000], lambda b: b[:4096] + bytes(len(b) - 4096)])
def test_a_damaged_library_is_built_again(probe, tmp_path, caplog, damage):
    features, (file,) = probe().features(), tmp_path.glob("cache/kernels/*")
    whole = file.read_bytes()
    file.unlink()  # this process has mapped it
    file.write_bytes(damage(whole))
    assert probe().features() == features and caplog.text.count("is damaged") == 1
    assert whole in map(Path.read_bytes, file.parent.iterdir())
    assert probe().features() == features and caplog.text.count("is damaged") == 1


def test_a_cache_that_cannot_be_written_is_named(probe, tmp_path):
    (tmp_path / "cache").write_text("")
    with pytest.raises(UserError, match=r"cache/kernels: Not a directory\. Set SPEC_CACHE"):
        probe()


@pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux's mount flags")
def test_a_noexec_cache_is_named(probe, monkeypatch):
    monkeypatch.setattr(build.ctypes, "CDLL", Mock(side_effect=OSError("failed to map segment from shared object")))
    with pytest.raises(UserError, match=r"cannot be loaded \(failed to map"):
        probe()
    monkeypatch.setattr(os, "statvfs", lambda _: Mock(f_flag=os.ST_NOEXEC | os.ST_NOSUID))
    with pytest.raises(UserError, match=r"noexec mount.* Set SPEC_CACHE"):
        probe()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.slow
@pytest.mark.parametrize("compiler, name", BUILDS)
def test_every_set_compiles(tmp_path, compiler, name):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    flags = f"{build.COMMON} {build.INSTRUCTION_SETS[name][1]} -O1 -Werror=implicit-function-declaration".split()
    line = [compiler, *flags, "-o", tmp_path / "kernels.so", build.SOURCES / "program.c"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_an_arm_cpu_without_dot_products_is_told_apart(tmp_path):
    (tmp_path / "main.c").write_text("int features(void);\nint main(void) { return features(); }\n")
    probe = qemu.cross_compile(tmp_path / "main.c", build.SOURCES / "probe.c")
    masks = [subprocess.run(qemu.emulate(probe, cpu)).returncode for cpu in ("cortex-a53", "neoverse-n1")]
    assert masks == [0, build.INSTRUCTION_SETS["neon"][0]]


def test_an_absent_instruction_set_is_refused(monkeypatch):
    monkeypatch.setattr("target.kernels.select.runnable", lambda: ["portable"])
    with pytest.raises(UserError, match="kernels=avx512: this CPU lacks"):
        select_kernels("avx512")
