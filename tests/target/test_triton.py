"""The GPU's kernels without a GPU: interpreted and compiled, under each release of Triton that users have."""

import json
import math
import mmap
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from drafter.base import Proposal
from spec import Engine, Fixed, Sampling, Threshold, Tree
from spec.selftest.kernels import compile_for
from target.checkpoint.kinds import GGML
from target.checkpoint.synthetic import random_weight
from target.kernels.checks.cases import FUSED, all_cases, case_named, disagreement
from target.kernels.checks.examples import SMALL
from target.kernels.checks.inputs import Inputs
from target.kernels.checks.operations import PLAIN
from target.kernels.matrix import NATIVE, ROUNDING
from target.kernels.ops import Kernels
from target.machine.devices import CPU
from target.machine.names import ARCHITECTURES
from target.step.batch import Visible
from tests.deepseek import golden as v4_golden
from tests.deepseek import tiny_v4
from tests.files import tiny
from tests.spec.test_precompile import compiling_python
from tests.support import GOLDEN, PAIR, RELEASES, ROOT, LikeCuda, fixed_engine, slow

cuda = pytest.importorskip("target.kernels.cuda.ops")
tiling = pytest.importorskip("target.kernels.cuda.tiles")


def exact(kernels):
    kernels.exact = True
    return kernels


@pytest.mark.parametrize(
    "case", [case for case in all_cases(SMALL) if "mapped" not in case.name], ids=lambda case: case.name
)
def test_each_kernel_matches_its_reference(case):
    """A GPU has no mapped weights."""
    assert disagreement(case, exact(cuda.TritonKernels(CPU))) is None


@pytest.mark.parametrize("rows", [1, 17, 67])
def test_a_gpus_own_tiles(rows):
    """Segments of a sum, tiles of many rows, and experts that more than one tile of rows chose."""
    ops, reference, make = cuda.TritonKernels(CPU, tiling.GPU), exact(Kernels()), Inputs(Kernels())
    stack, x, add = random_weight("q5_0", (3, 35, 1056)), make.floats(rows, 1056), make.floats(rows, 35)
    ids = make.distinct(rows, 2, 4)
    for call in (
        lambda k: k.linear(x, k.pack(stack.unbind()[0], "none"), add),
        lambda k: k.grouped(x[:34, None], k.pack(stack, "none"), ids[:34], first=1),
    ):
        torch.testing.assert_close(call(ops), call(reference), atol=2e-5, rtol=0)


def test_attention_over_more_spans_than_splits():
    sizes = SMALL._replace(rows=1, heads=2, latent=264, context=2300, index_top_k=2200)
    assert disagreement(case_named("attention latent", sizes), exact(cuda.TritonKernels(CPU, tiling.GPU))) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, drafter, tokens",
    [
        ("short", "mtp", 3),
        slow("crossing", None, 9),
        slow("long", "mtp", 4),
    ],
)
def test_golden_tokens(name, drafter, tokens):
    golden = json.loads(tiny("expected.json").read_text())
    weights, file = ("iq2mix", "glm-tiny-iq2mix-00001-of-00003.gguf") if not drafter else ("bf16", "hf")
    expected = golden["weights"][weights][name]["sparse"]["transformers"][:tokens]
    engine = Engine.load(tiny(file), drafter, policy=Fixed(2), kernels="triton", device="cpu", dtype="float32")
    request = engine.generate(golden["prompts"][name]["ids"], max_new_tokens=len(expected), ignore_eos=True)
    assert request.token_ids == expected and not engine.target.kernels.without
    assert any("fused" in key for key in engine.target.kernels.tried)
    assert any(
        replay.size for _, replay in engine.verifier.forward.recordings.values()
    )  # so a frozen list of launches ran


@pytest.mark.slow
def test_deepseek_v4s_golden_tokens():
    cases, _ = v4_golden()
    engine = Engine.load(tiny_v4(), policy=Fixed(2), kernels="triton", device="cpu", dtype="float32", context=128)
    request = engine.generate(cases["prompts"]["tiny"]["ids"], max_new_tokens=2)
    assert request.token_ids == cases["weights"]["hf"]["tiny"]["transformers"][:2]
    assert request.rounds[0].draft == cases["dspark"]["hf"]["tiny"]["rounds"][0]["drafts"][:2]
    assert not engine.target.kernels.without


@pytest.mark.slow
def test_dspark_drafts_and_samples_as_on_the_cpu():
    options = {"policy": Fixed(3), "device": "cpu", "dtype": "float32"}
    engines = [fixed_engine(PAIR / "target", PAIR, kernels=name, **options) for name in ("triton", "auto")]
    ours, theirs = (
        e.generate([1, 2, 3], max_new_tokens=5, temperature=1, top_p=0.9, seed=2, rule="ratio") for e in engines
    )
    assert ours.tokens == theirs.tokens and [r.draft for r in ours.rounds] == [r.draft for r in theirs.rounds]


class Hollow(cuda.TritonKernels):
    """A GPU that holds no values, so that reading one is an error. It notes each launch, but for its addresses."""

    def __init__(self):
        super().__init__(torch.device("meta"))
        self.log, self.reads, self.token = [], 0, 1

    def recorder(self, shared):
        return None

    def launch(self, kernel, grid, *arguments, **options):
        assert all(argument.is_meta for argument in arguments if isinstance(argument, Tensor))
        plain = [(a.shape, a.stride(), a.storage_offset()) if isinstance(a, Tensor) else a for a in arguments]
        self.log.append((kernel, grid, plain, options))

    def read(self, tensors):
        self.reads += 1
        rows = [torch.full(t.shape, self.token if t.ndim == 1 else 1, dtype=t.dtype) for t in tensors]
        return [(row.cumsum(1) if row.ndim == 2 else row).tolist() for row in rows]  # as siblings must differ


class OnlyViews(TorchDispatchMode):
    """Inside a graph, torch may allocate and take views. Anything else could bring a host value in, or take one out."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.is_view or function is torch.ops.aten.empty.memory_format, function
        assert "lift_fresh" not in str(function), function
        return function(*args, **kwargs or {})


def hollow_engine(monkeypatch, *arguments, **options):
    ops = Hollow()
    monkeypatch.setattr("spec.loading.device_map.select_kernels", lambda *_: ops)
    monkeypatch.setattr("spec.loading.load.precompile", lambda _: None)
    engine = fixed_engine(*arguments, **options)
    for captured in (
        engine.verifier.forward,
        *([engine.drafter.draft, engine.drafter.append] if engine.drafter else []),
    ):
        captured.step = viewed(captured.step)
    return engine, ops


def viewed(step):
    def guarded(*inputs):
        with OnlyViews():
            return step(*inputs)

    return guarded


SAMPLINGS = {}, {"temperature": 1, "top_p": 0.9}, {"temperature": 1, "rule": "ratio"}, {"temperature": 1, "top_k": 5}
SAMPLINGS += ({"frequency_penalty": 1, "logit_bias": {3: 1}},)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("drafter", [slow(None), slow("mtp"), "dspark"])
def test_a_round_reads_the_device_twice_and_freezes_no_length(monkeypatch, drafter, sampling):
    monkeypatch.setattr("target.kernels.cuda.fused.ops.LONG_ROW", 40)
    models = (PAIR / "target", PAIR) if drafter == "dspark" else (tiny("glm-tiny-q2k.gguf"), drafter)
    engine, ops = hollow_engine(
        monkeypatch, *models, policy=Threshold(threshold=0.1) if drafter == "dspark" else Fixed()
    )
    request, logs = engine.add([1] * 20, Sampling(max_new_tokens=60, **sampling)), []
    engine.step()
    for _ in range(5):  # across a page, and across the indexer's top-k where there is a drafter
        ops.log, ops.reads = [], 0
        engine.step()
        logs.append(ops.log)
        assert ops.reads == (2 if drafter else 1)
    assert len(logs[0]) > 30 and all(log == logs[0] for log in logs) and len(request.rounds) == 5


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{"temperature": 1, "top_k": 5}, {"regex": '"+', "repetition_penalty": 1.2}])
@pytest.mark.parametrize("drafter", ["mtp", "model"])
def test_nor_does_a_tree_or_a_grammar_add_a_read(monkeypatch, drafter, sampling):
    target = tiny("glm-tiny-q2k.gguf")
    path = target if drafter == "model" else None
    engine, ops = hollow_engine(monkeypatch, target, drafter, drafter_path=path, policy=Tree(3, nodes=7))
    engine.drafter.grow.step, ops.token = viewed(engine.drafter.grow.step), engine.tokenizer.encode('"')[-1]
    request = engine.add([1] * 20, Sampling(max_new_tokens=60, **sampling))
    engine.step()
    for _ in range(3):
        ops.reads = 0
        engine.step()
        assert ops.reads == 2
    assert len(request.rounds) == 3 and not request.error


WHOLE_STEPS = {
    "V4": lambda: ((tiny_v4(),), Tree(2, nodes=5)),
    "recurrent": lambda: ((RELEASES / "qwen3_5_moe/hf", "mtp"), Tree(2, nodes=5)),
    "pooled": lambda: ((RELEASES / "glm5_next/hf", "mtp"), Fixed(2)),
    "window": lambda: ((RELEASES / "gemma4/hf", None), Fixed()),
    "block": lambda: ((PAIR / "target", PAIR), Fixed(3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE_STEPS)
def test_a_whole_step_mixes_no_devices_and_reads_no_more(monkeypatch, name):
    """Any other read would fail, as these tensors hold no values."""
    models, policy = WHOLE_STEPS[name]()
    engine, ops = hollow_engine(monkeypatch, *models, policy=policy)
    options = dict(temperature=1, top_k=9, top_p=0.9, min_p=0.05, logit_bias={3: 1}, ignore_eos=True)
    if name == "block":
        options["rule"] = "block"
    elif name == "V4":  # whose tree is read whole, as links
        monkeypatch.setattr("drafter.dspark.drafter.grown", lambda _: Proposal([1, 2, 3], parents=[-1, -1, 1]))
    request = engine.add([1] * 20, Sampling(max_new_tokens=40, **options))
    with LikeCuda(reads=False):
        engine.step()
        for _ in range(3):
            ops.reads = 0
            engine.step()
            assert ops.reads == (2 if engine.drafter else 1)
    assert len(request.rounds) == 3 and not request.error


def test_the_drafts_chances_take_one_set_of_launches(monkeypatch):
    engine, ops = hollow_engine(monkeypatch, PAIR / "target", PAIR, policy=Fixed(3))
    engine.generate([1, 2], max_new_tokens=2, temperature=1, top_k=9, top_p=0.9, rule="ratio")
    assert [grid[1] for kernel, grid, *_ in ops.log if kernel.__name__ == "write_chances"] == [3, 3]


@pytest.mark.parametrize("policy", [Fixed(), Tree(nodes=5)])
@pytest.mark.parametrize("name", ["eagle31_speculators_deep", "dflash2_zlab_scaled", "dspine_tencent"])
def test_the_other_methods_stay_on_the_device(monkeypatch, name, policy):
    folder = GOLDEN.with_name("methods") / name
    engine, ops = hollow_engine(monkeypatch, folder / "target", folder, policy=policy)
    tree = engine.drafter.grow
    tree.step, request = viewed(tree.step), engine.add([1] * 20, Sampling(temperature=1))
    engine.step()
    monkeypatch.setattr(ops, "read", lambda tensors: [torch.zeros(t.shape, dtype=t.dtype).tolist() for t in tensors])
    engine.drafter.propose_tree([request], 3, 5) if policy.needs_trees else engine.drafter.propose([request], 3)
    assert (tree if policy.needs_trees else engine.drafter.draft).misses > 0


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["mtp", "eagle31_speculators_deep", "model"])
def test_trees_grown_on_the_device_are_those_grown_on_the_host(llama, drafter):
    """The reference kernels run both. The host prunes nothing while a tree has room for every node."""
    folder = GOLDEN.with_name("methods") / drafter
    models, path = {"mtp": ((tiny(), drafter), None), "model": ((llama, drafter), llama)}.get(
        drafter, ((folder / "target", folder), None)
    )
    found = []
    for on_device in (False, True):
        engine = Engine.load(*models, drafter_path=path, policy=Tree(3, nodes=40), kernels="torch", dtype="float32")
        engine.drafter.captures, requests = on_device, []
        for seed in range(3):
            sampling = Sampling(max_new_tokens=12, temperature=seed, seed=seed, ignore_eos=True, presence_penalty=seed)
            requests.append(engine.add(range(1, 20 + 9 * seed), sampling))
        while engine.step():
            pass
        found.append([[(round.draft, round.parents) for round in request.rounds] for request in requests])
        assert bool(engine.drafter.grow.misses) == on_device
    assert found[0] == found[1] and len(found[0][0][0][0]) == 36


@pytest.mark.slow
def test_a_tree_keeps_the_text():
    plain, branched = (
        Engine.load(PAIR / "target", drafter, kernels="triton", policy=Tree(3, nodes=6)).generate([1, 2], **options)
        for drafter in (None, PAIR)
        for options in [dict(max_new_tokens=6, temperature=1.5, seed=2, logprobs=0)]
    )
    assert branched.logprobs == plain.logprobs and any(round.depth < len(round.draft) for round in branched.rounds)


def test_that_guard_can_fail(monkeypatch):
    for fault in (lambda x: x + 1, lambda x: int(x[0, 0]) and x, lambda x: x[: int(torch.tensor(1))]):
        engine, _ = hollow_engine(monkeypatch, PAIR / "target", None)
        engine.target.norm = fault
        with pytest.raises(AssertionError):
            engine.generate([1])


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_packing_on_the_device_is_ggmls(kind):
    import gguf

    from target.kernels.cuda.upload import quantize

    rows = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, 2, 16)[:, None]
    rows[3, :4], rows[5] = torch.tensor([127.0, 0.5, -2.5, 1.5]), 0
    assert (quantize(rows, kind).numpy() == gguf.quantize(rows.numpy(), GGML[kind])).all()


def check_compiles(architecture, names):
    reports = compile_for(architecture, names)
    assert [report for report in reports if report["problem"] or report["remark"]] == []
    most = {"gfx942": 512, "gfx1151": 256}.get(architecture, 255)  # that a thread can have
    assert len(reports) > 8 and all(0 < report["registers"] <= most for report in reports)


@pytest.mark.slow
@pytest.mark.parametrize("turn, architecture", list(enumerate(ARCHITECTURES)))
def test_the_kernels_compile_within_a_gpus_limits(turn, architecture):
    """Each architecture gets a share of the operations, and a type."""
    operations = list(PLAIN)[turn :: len(ARCHITECTURES)]
    check_compiles(architecture, [*operations, ["fp8", "q8_0", "iq2_xxs", "q5_k", "iq3_xxs", "q4_k"][turn]])


@pytest.mark.slow
def test_no_kernel_touches_an_activation_before_the_one_before_has_finished():
    """In sm_90's PTX for whole steps. Nothing is read sooner at all, as weights are only prefetched."""
    script = """
import json, re
from experiments.gpu_check.layers import QWEN3
from spec.selftest.random_model import RandomCheckpoint
from target.kernels.checks.compile import absent_kernels
from target.kernels.cuda.workers import compile_launch
from tests.gpu_check.budget import launches_of
target, first = RandomCheckpoint(QWEN3 | {"num_hidden_layers": 1}, {"": "bf16"}, True).load(absent_kernels("sm_90")), []
for launch in launches_of(target, 8):
    code = compile_launch(launch, "sm_90").asm["ptx"]
    first.append(re.search(r"griddepcontrol.wait|(ld|st|atom|red)\\.global|cp\\.async", code)[0])
print(json.dumps(first))
"""
    first, _ = compiling_python("-c", script)
    assert len(first) > 10 and set(first) == {"griddepcontrol.wait"}


def test_the_indexers_rows_are_found_past_two_to_the_31(monkeypatch):
    """Row 4,200 of 512K positions. The scores' memory is only reserved, and the other rows have no keys to score."""
    ops, room, row = exact(cuda.TritonKernels(CPU)), 1 << 19, 4200
    memory = np.frombuffer(mmap.mmap(-1, 4 * room * (2 * row + 2), flags=mmap.MAP_PRIVATE), np.int32)
    monkeypatch.setattr(ops, "empty", partial(past_the_start, torch.from_numpy(memory)[room * (row + 1) :], ops.empty))
    monkeypatch.setattr(ops, "launch", partial(only_program, row, ops.launch, monkeypatch))
    q, keys, ranges = (
        torch.ones(row + 1, 1, 16),
        torch.arange(32.0)[:, None, None].expand(-1, 1, 16),
        torch.tensor([0, 0, 20]),
    )
    seen = Visible(torch.arange(room // 16)[None], ranges.repeat(row + 1, 1))
    assert ops.index(q, torch.ones(row + 1, 1), keys.contiguous(), seen, 3)[row].tolist() == [17, 18, 19]
    assert memory[room * (2 * row + 1) :][:20].all()


def past_the_start(memory, empty, *shape, dtype=None):
    return memory[: math.prod(shape)].view(shape) if dtype == torch.int32 else empty(*shape, dtype=dtype)


def only_program(row, launch, monkeypatch, kernel, grid, *arguments, **options):
    """Runs the first program of that row, as the interpreter would take hours over all."""
    from triton.runtime.interpreter import interpreter_builder

    place = tuple(row if size == row + 1 else 0 for size in (*grid, 1, 1))[:3]
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: setattr(interpreter_builder, "grid_idx", place))
    launch(kernel, (1,), *arguments, **options)


@pytest.fixture(params=["3.6.0", "3.7.1"])
def pinned(request, monkeypatch):
    """Later processes get the Triton that a CUDA build of torch 2.11 or 2.13 pins."""
    if not (folder := ROOT / ".venv" / f"triton-{request.param}").exists():
        pytest.skip(f"needs {folder}, which `make test-slow` installs")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    assert (
        subprocess.check_output([sys.executable, "-c", "import triton; print(triton.__version__)"], text=True).strip()
        == request.param
    )
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "gfx1151"])
def test_users_releases_compile_them(pinned, architecture):
    """For sm_90 each takes 2-bit GLM-5.2's types and half of the others, and the older one every operation.

    Elsewhere they take less. gfx1151 is slow to compile for, and shares its compiler with gfx942.
    """
    older, glm = pinned == "3.6.0", ["iq2_xxs", "q8_0", "iq3_xxs", "q4_k", "q5_k", "q6_k", "f32"]
    whole = [*list(PLAIN)[:: 2 - older], *FUSED[: 1 + older], *glm, *sorted(NATIVE - set(glm))[older::2]]
    half = list(PLAIN)[list(ARCHITECTURES).index(architecture) % 2 :: 2]
    some = [*half, *glm[: architecture.startswith("gfx")]] if older else glm[:2]
    some += FUSED if architecture == "gfx942" and not older else ()
    check_compiles(architecture, whole if architecture == "sm_90" else some)


@pytest.mark.slow
def test_the_fused_kernels_fit_a_gpu_with_little_shared_memory():
    check_compiles("sm_120", FUSED)


@pytest.mark.slow
def test_users_releases_interpret_them(pinned):
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "its_reference or tiles or spans",
    ]
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.parametrize("kind", sorted(ROUNDING))
def test_blocks_come_back_from_their_bands(monkeypatch, kind):
    from target.kernels.cuda.upload import download, upload

    monkeypatch.setattr("target.kernels.cuda.upload.PIECE_BYTES", 700)  # so that several threads fill each matrix
    stack = random_weight(kind, (2, 11, 512)).unbind()
    assert (download(upload([stack], kind, CPU), kind, 11).numpy() == [weight.bytes for weight in stack]).all()
