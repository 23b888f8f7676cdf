"""The trials of a GPU's kernels, and what happens when one fails. They run in Triton's interpreter."""

import pytest
import torch

from spec import Engine, Tree, UserError
from spec.selftest.widths import check_widths
from target.checkpoint.synthetic import random_weight
from target.kernels.checks import trials, values
from target.kernels.checks.cases import WIDTHS, all_cases, selected
from target.kernels.checks.examples import REAL, SMALL
from target.kernels.checks.inputs import Inputs
from target.kernels.checks.operations import PLAIN
from target.kernels.cpu.stored import NUMBERS
from target.kernels.reference.router import Routing
from target.kernels.select import select_kernels
from target.machine.devices import CPU
from tests.files import tiny
from tests.support import GOLDEN, PAIR, V4, save_model, slow
from tests.test_conformance import Knowing

cuda = pytest.importorskip("target.kernels.cuda.ops")
TINY = SMALL._replace(hidden=256, heads=2, width=40)
CASES = [c for c in selected(all_cases(TINY), [*PLAIN, "q4_k", "fp8", "f16"]) if "mapped" not in c.name]


@pytest.fixture
def thorough(monkeypatch):
    monkeypatch.setattr(trials, "THOROUGH", trials.BRIEF)
    (ops := select_kernels("triton", cache="bf16")).thorough = True
    return ops


def spoil(monkeypatch, name, when=lambda *arguments: True, factor=1.2):
    """The last row of the kernel's result becomes wrong."""

    own = getattr(cuda.TritonKernels, name)

    def spoilt(self, *arguments):
        result = own(self, *arguments)
        out = arguments[0] if result is None else result[0] if isinstance(result, tuple) else result
        if when(*arguments):
            rows = slice(None) if name == "store" else -1
            out[rows] = out[rows] * factor + (factor - 1) if out.is_floating_point() else out[rows] + 1
        return result

    monkeypatch.setattr(cuda.TritonKernels, name, spoilt)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_trial_passes_a_sound_kernel_and_fails_a_wrong_one(monkeypatch, thorough, case):
    case.prepare(thorough)()
    name, _, variant = case.name.partition(" ")
    assert thorough.tried.keys() == {name} and not thorough.without
    spoil(monkeypatch, name if name in PLAIN else "look_up" if variant == "rows" else "multiply")
    case.prepare(ops := select_kernels("triton", cache="bf16"))()
    assert ops.without == {name}


@pytest.mark.parametrize("case", selected(all_cases(REAL._replace(rows=1)), PLAIN), ids=lambda case: case.name)
def test_at_real_sizes_a_trial_raises_no_false_alarm(monkeypatch, case):
    """The CPU's kernels stand in, as they too sum in another order than the reference kernels."""
    name, spy, found = case.name.split()[0], select_kernels(cache="bf16"), []
    ops = select_kernels(cache="bf16")
    monkeypatch.setattr(spy, name, lambda *real: found.append(trials.try_operation(ops, name, real, True)))
    case.prepare(spy)()
    assert found == [None]


def test_no_rounding_can_reorder_the_experts_of_the_widest_case():
    make = Inputs(select_kernels(), max(WIDTHS))
    routing = Routing(make.floats(REAL.experts), REAL.top_k, 1, True, "sigmoid", 8, 4)
    logits, routing, _ = values.route(make, make.blank(REAL.experts), routing)
    ranks = logits.sigmoid() + routing.bias
    for ranked in (ranks, ranks.unflatten(1, (8, -1)).topk(2).values.sum(2)):
        assert ranked.sort().values.diff().min() > 2e-5


def test_each_tile_and_each_size_has_its_own_trial(monkeypatch, thorough, caplog):
    spoil(monkeypatch, "multiply", lambda out, *_: len(out) > 16)
    spoil(monkeypatch, "rope", lambda x, *_: x.shape[1] == 64)
    make, weight = Inputs(thorough), random_weight("q8_0", (40, 256))
    x, matrix = make.floats(17, 256), thorough.pack(weight, "none")
    thorough.linear(x[:16], matrix), thorough.rope(make.floats(3, 18, 8), make.floats(3, 2, 4), True)
    assert thorough.tuned
    torch.testing.assert_close(thorough.linear(x, matrix), x @ weight.read().T, atol=0.05, rtol=0)
    thorough.rope(make.floats(3, 64, 8), make.floats(3, 2, 4), True)
    assert thorough.without == {"q8_0", "rope"} and "several times as long" in caplog.text


def test_a_trial_launches_the_real_calls_programs(thorough, monkeypatch):
    from target.kernels.cuda.graphs import Launch

    def note(launch, device, own=Launch.__call__):
        alignments = [a.data_ptr() % 16 == 0 if isinstance(a, torch.Tensor) else a for a in launch.arguments]
        seen.append((launch.kernel, alignments, launch.options))
        own(launch, device)

    seen, x = [], torch.randn(3, 4, 41)[:, ::2, 3:35]
    monkeypatch.setattr(Launch, "__call__", note)
    thorough.rms_norm(x, torch.ones(32), 1e-5)
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["dspark", slow("mtp"), slow("eagle31_speculators_deep"), slow("dflash2_zlab_scaled"), slow("dspine_tencent")],
)
def test_every_call_of_a_tree_round_passes_its_trial(monkeypatch, thorough, name):
    """As on a GPU, each layout of arguments is tried, so a kernel that takes a strided tensor as dense would fail."""
    monkeypatch.setattr("spec.loading.device_map.select_kernels", lambda *_: thorough)
    folder = GOLDEN.with_name("methods") / name
    known = {"dspark": (PAIR / "target", PAIR), "mtp": (tiny("glm-tiny-q2k.gguf"), "mtp")}
    engine = Engine.load(*known.get(name, (folder / "target", folder)), policy=Tree(2, nodes=3))
    engine.generate([1], max_new_tokens=2, temperature=1, ignore_eos=True)
    assert not thorough.without and thorough.tried["children"]


def test_the_selftest_checks_every_width(monkeypatch):
    def problem(name):
        return next(found() for _, found in check_widths(cuda.TritonKernels(CPU), [name], TINY, (1, 9, 17)))

    assert problem("q8_0") is problem("swiglu") is problem("store") is None
    spoil(monkeypatch, "multiply", lambda out, *_: len(out) == 9)
    spoil(monkeypatch, "swiglu", lambda x: len(x) == 1, factor=1 + 1e-6)
    assert "at 9 rows" in problem("q8_0") and "depend on the batch" in problem("swiglu")


@pytest.mark.slow
def test_a_faulty_kernel_gives_way_aloud(monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("ptxas fatal")

    monkeypatch.setattr(cuda.TritonKernels, "swiglu", lambda self, x: x.chunk(2, -1)[0])
    monkeypatch.setattr(cuda.TritonKernels, "multiply", no_compiler)
    ours, theirs = (Engine.load(PAIR / "target", None, kernels=name, device="cpu") for name in ("triton", "auto"))
    assert ours.generate([1, 2], max_new_tokens=3).tokens == theirs.generate([1, 2], max_new_tokens=3).tokens
    assert caplog.text.count("The swiglu kernel is not used") == 1 and "ptxas fatal. The CPU multiplies" in caplog.text
    assert not ours.target.kernels.tuned and ours.target.kernels.recorder([]) is None


def test_a_fallback_that_does_not_fit_is_refused(monkeypatch):
    spoil(monkeypatch, "multiply")
    monkeypatch.setattr("target.kernels.checks.guard.free_host_memory", lambda: 50_000)
    engine = Engine.load(PAIR / "target", None, kernels="triton", device="cpu")
    with pytest.raises(UserError, match=r"f32 kernel .* The CPU cannot take over"):
        engine.generate([1], max_new_tokens=1)
    assert not engine.target.kernels.on_host


def test_a_broken_gpu_is_not_taken_for_a_wrong_kernel(monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSearch for the cause.")

    monkeypatch.setattr(cuda.TritonKernels, "launch", broken)
    monkeypatch.setattr(cuda.TritonKernels, "wait", broken)
    with pytest.raises(UserError, match=r"The GPU has failed \(CUDA error: an illegal memory access was encountered\)"):
        select_kernels("triton").tanh(torch.ones(2, 2))


def test_a_type_with_no_kernel_runs_on_the_cpu(caplog, monkeypatch):
    """As for a type that a later release of the `gguf` package adds."""
    monkeypatch.setattr("target.kernels.checks.guard.NATIVE", {"f16"})
    monkeypatch.delitem(NUMBERS, "tq2_0")
    ops, weight, x = select_kernels("triton"), random_weight("tq2_0", (5, 256)), torch.randn(2, 256)
    matrix = ops.join([[weight], [random_weight("f16", (3, 256))]], "none", False)
    torch.testing.assert_close(ops.linear(x, matrix)[:, :5], x @ weight.read().T)
    assert torch.equal(ops.take(matrix[:1], torch.tensor([4])), weight.read()[4:]) and "tq2_0 kernel" in caplog.text


@pytest.mark.slow
def test_deepseek_v4s_trees_pass_their_trials_and_keep_the_text(monkeypatch, thorough, tmp_path):
    save_model(tmp_path, "DeepseekV4", **V4)
    expected = Engine.load(tmp_path, None, dtype="float32").generate([1, 2], max_new_tokens=12, ignore_eos=True)
    monkeypatch.setattr("spec.loading.device_map.select_kernels", lambda *_: thorough)
    thorough.exact, thorough.cache = True, "f32"
    engine = Engine.load(tmp_path, Knowing([expected.tokens]), policy=Tree(4, nodes=9), dtype="float32")
    request = engine.generate([1, 2], max_new_tokens=12, ignore_eos=True)
    assert request.tokens == expected.tokens and any(round.accepted > 1 for round in request.rounds)
    assert not thorough.without and thorough.tried.keys() > {"move", "fused compress", "fused dispatch", "fused routed"}
