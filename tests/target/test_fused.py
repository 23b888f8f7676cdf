"""A GPU's fused kernels, in Triton's interpreter and on the emulated warp: their values, their bits and their guard."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from drafter.ends import OwnEnds
from spec import Engine, Run
from spec.engine.precompile import capture_all
from spec.selftest.widths import cases_by_width, first_problem, reference_outputs
from target.kernels.checks import cases, examples, trials
from target.kernels.checks.cases import FUSED, all_cases, disagreement, selected
from target.kernels.checks.compare import difference, exact_reference
from target.kernels.checks.examples import SMALL, matrix_of
from target.kernels.checks.inputs import Inputs
from target.kernels.fusions import Activation, Routed
from target.kernels.loader import Loader
from target.kernels.reference.router import Routing
from target.kernels.select import select_kernels
from target.machine.devices import CPU
from target.models.target import Places, Target
from target.step.batch import Visible, micro_batches
from target.step.piecewise import PiecewiseCapture
from tests.files import tiny
from tests.support import PAIR, fixed_engine, forward, slow
from tests.target.test_gguf import FILES, golden

cuda = pytest.importorskip("target.kernels.cuda.ops")
tiling = pytest.importorskip("target.kernels.cuda.tiles")
TINY = SMALL._replace(heads=2, width=40)
NAMES = [case.name for case in selected(all_cases(TINY), FUSED)]


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    """Programs share rows of a few hundred."""
    monkeypatch.setattr(examples, "LONG", 300)
    monkeypatch.setattr("target.kernels.cuda.fused.ops.LONG_ROW", 200)


def unguarded(**tiles):
    ops = cuda.TritonKernels(CPU, tiling.INTERPRETER._replace(**tiles))
    ops.cache = "bf16"
    return ops


def case_named(name, sizes=TINY):
    return cases.case_named(name, sizes)


@pytest.mark.parametrize("name", NAMES)
def test_each_is_right_and_batch_invariant_with_rounding(name):
    """Between these widths the segments, the tiles and the way of scheduling all change."""
    widths = (1, 4) if name in ("fused index", "fused sample") else (1, 9, 17)
    (own,) = (own for own in cases_by_width(TINY, FUSED, widths) if own[0].name == name)
    assert first_problem(unguarded(least_rows=8, wide_rows=32), own, reference_outputs(own[0])) is None


@pytest.mark.parametrize("name, rows", [("fused project", 130), ("fused scores", 2), ("fused absorb", 2)])
def test_a_gpus_own_tiles(name, rows):
    ops = cuda.TritonKernels(CPU, tiling.GPU)
    ops.exact = True
    assert disagreement(case_named(name, TINY._replace(rows=rows, latent=72)), ops) is None


def test_attention_over_several_rounds_of_keys_and_of_rows(monkeypatch):
    monkeypatch.setattr("target.kernels.cuda.fused.ops.LATENT_ROWS", 2)
    ops, sizes = unguarded(span=64, latent_members=16), TINY._replace(heads=18, context=700, index_top_k=600)
    ops.exact = True
    assert disagreement(case_named("fused latent_attention", sizes), ops) is None


@pytest.mark.parametrize("seed", range(4))
def test_many_programs_select_what_the_reference_does(seed):
    """Few distinct scores make ties cross chunks. One row keeps every key, and one has a NaN among its scores."""
    rng, ops = random.Random(seed), unguarded(chunks=4, block=32)
    torch.manual_seed(seed)
    top_k, spread = rng.choice([1, 40, 130]), rng.choice([0.4, 30])
    q, weights, keys = (
        torch.ones(3, 1, 16),
        torch.tensor([[1.0], [-1], [1]]),
        (spread * torch.randn(400, 1, 16)).round(),
    )
    keys[399], pages = torch.nan, torch.arange(25)[None]
    ranges = torch.tensor([[0, 0, stop] for stop in (rng.choice([top_k, 400]), rng.randint(131, 399), top_k + 1)])
    found, right = (k.fused.index(q, weights, keys, Visible(pages, ranges), top_k) for k in (ops, exact_reference()))
    assert torch.equal(found, right)


@pytest.mark.parametrize("seed", range(3))
def test_many_programs_sample_what_the_reference_does(seed):
    """Logits tie at the cutoff, whole chunks are masked, and a small nucleus rules out the first winners."""
    torch.manual_seed(seed)
    logits, ids = (4 * torch.randn(6, 500)).round() / 2 - 4 * seed, torch.randperm(900)[:500]
    logits[:, 100:300] = logits[5, :490] = -torch.inf
    filters = torch.tensor([[0, 3, 0.5], [5, 0, 1], [5, 7, 1], [5, 0, 0.1], [3, 40, 0.4], [2, 30, 0.9]])
    arguments = logits, filters, torch.randint(1 << 62, (6,)), ids if seed else None
    assert torch.equal(unguarded(chunks=4, block=32).fused.sample(*arguments), exact_reference().sample(*arguments))


def mixture(ops, x, logits, kind="iq2_xxs", first=None):
    experts = Routed(matrix_of(ops, 256, (kind, 512), groups=3), matrix_of(ops, 256, (kind, 16), groups=3), first)
    chosen = ops.fused.dispatch(x, logits, Routing(None, 2, 1.0, True), None, None, Activation(), experts)
    return ops.fused.routed(ops.fused.routed(x, experts, chosen, True), experts, chosen, False)


@pytest.mark.parametrize("rows", [3, 11])
@pytest.mark.parametrize("kind", ["iq2_xxs", "q4_k"])
def test_a_rank_computes_only_its_own_experts(kind, rows):
    make = Inputs(exact_reference())
    x, logits = make.floats(rows, 256), make.floats(rows, 7)
    found, right = (mixture(ops, x, logits, kind, first=2) for ops in (unguarded(), exact_reference()))
    assert torch.equal(found == 0, right == 0) and 0 < right.count_nonzero() < right.numel()
    assert (found - right).norm() < 0.03 * right.norm()


def test_a_bad_input_to_the_experts_stays_in_its_row():
    make = Inputs(ops := unguarded())
    x, logits = make.floats(5, 256), make.floats(5, 3)
    x[4], spoilt = 0, x.clone()
    spoilt[0, 7], spoilt[2, 200], spoilt[4] = torch.nan, -torch.inf, 0
    clean, found = (mixture(ops, rows, logits) for rows in (x, spoilt))
    assert found[[0, 2]].isnan().all() and torch.equal(found[1::2], clean[1::2]) and not found[4].any()


def spoil(monkeypatch, name, when=lambda *arguments: True, factor=1.2):
    """The last row of the fused operation's first result becomes wrong."""
    own = getattr(cuda.TritonFusions, name)

    def spoilt(self, *arguments):
        out = tree_leaves(result := own(self, *arguments))[name == "add_norm"]
        if when(*arguments):
            out[-1] = out[-1] * factor + (factor - 1) if out.is_floating_point() else out[-1] + 1
        return result

    monkeypatch.setattr(cuda.TritonFusions, name, spoilt)


SPOILT = [(name, name.split()[1], " ".join(name.split()[:2])) for name in NAMES if name.startswith("fused")]
SPOILT += [("mixture q4_k q8_0", "dispatch", "fused dispatch")]
SPOILT += [("mixture q4_k q8_0", "routed", "fused routed"), ("mixture q2_k q2_k", "_integer_product", "CUDA C experts")]


@pytest.mark.slow
@pytest.mark.parametrize("name, operation, kernel", SPOILT)
def test_a_wrong_kernel_gives_way_to_a_right_one(monkeypatch, caplog, name, operation, kernel):
    monkeypatch.setattr(trials, "BRIEF", trials.Extent(3, 300))
    assert disagreement(case_named(name), ops := select_kernels("triton", cache="bf16")) is None and not ops.without
    spoil(monkeypatch, operation)
    assert disagreement(case_named(name), ops := select_kernels("triton", cache="bf16")) is None
    assert ops.without == {kernel} and caplog.text.count("is not used") == 1 and ops.tuned and ops.recorder([])


@pytest.mark.parametrize("part", ["schedule", "rounded"])
def test_the_trial_reads_what_is_made_ready_for_the_experts(monkeypatch, part):
    def spoilt(self, *arguments, own=cuda.TritonFusions.dispatch):
        getattr(found := own(self, *arguments), part)[0].view(-1)[1] += 9
        return found

    monkeypatch.setattr(cuda.TritonFusions, "dispatch", spoilt)
    assert disagreement(case_named("mixture q2_k q2_k"), ops := select_kernels("triton")) is None
    assert ops.without == {"fused dispatch"}


def test_a_tall_tile_must_give_the_bits_of_a_short_one(monkeypatch, caplog):
    def project(self, x, matrix, *rest, own=cuda.TritonFusions._project):
        return own(self, x, matrix, *rest).mul_(1 + 1e-6 * self.is_tall(matrix, len(x)))

    monkeypatch.setattr(cuda.TritonFusions, "_project", project)
    ops = select_kernels("triton")
    x, matrix = Inputs(ops).floats(70, 256), matrix_of(ops, 256, ("q8_0", 16))
    many, few = (ops.fused.total(ops.fused.project(rows, matrix)) for rows in (x, x[:3]))
    assert ops.without == {"tall product"} and "bits differ" in caplog.text and torch.equal(many[:3], few)


def test_graphs_are_captured_again_once_a_kernel_has_given_way(monkeypatch):
    """The fused kernel rounds otherwise, and fails only at the width that is captured last."""
    spoil(monkeypatch, "project", factor=1 + 1e-6)
    spoil(monkeypatch, "project", lambda x, *_: len(x) == 1)
    monkeypatch.setattr(trials, "THOROUGH", trials.BRIEF)
    engine = Engine.load(PAIR / "target", None, kernels="triton", device="cpu", batch_size=1, prefill_chunk=2)
    engine.target.stages[0].layers[1:], engine.target.kernels.thorough = [], True
    capture_all(engine)
    assert engine.target.kernels.without == {"fused project"} and not engine.target.varying
    assert all(replay.size for _, replay in engine.verifier.forward.recordings.values())


@pytest.mark.slow
def test_a_setting_turns_them_off(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda.TritonFusions, "__init__", lambda self, ops: None)  # so that any use fails
    for kernels in ("triton_unfused", "auto"):
        options = (
            f"target.path={tiny()}",
            "drafter=none",
            "prompt_ids=[5,6]",
            "max_new_tokens=1",
            "target.dtype=float32",
        )
        assert cli(*options, f"kernels={kernels}", "device=cpu", f"out={kernels}") is None
    ours, theirs = (Run(tmp_path / kernels).generations["token_ids"][0] for kernels in ("triton_unfused", "auto"))
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["iq2mix", slow("q2k")])
def test_the_tiny_glm_with_rounding_and_the_cuda_c_kernel(weights):
    """Rounding leaves the logits near the golden ones, and no chunk size changes a bit."""
    prompt, expected = min(golden(weights, "sparse"), key=lambda case: len(case[0]["ids"]))
    target = Engine.load(tiny(FILES[weights]), None, kernels="triton", device="cpu").target
    logits, _ = forward(target, prompt["ids"])
    assert difference(logits[-1], torch.tensor(expected["last_prompt_logits"]), 0.03) is None
    assert torch.equal(forward(target, prompt["ids"][:2], chunk=1)[0], logits[:2])
    assert not target.kernels.without and any("CUDA C experts" in key for key in target.kernels.tried)


def test_micro_batches_cover_a_step():
    for rows in range(1, 6000, 7):
        runs = [range(rows)[some] for some in micro_batches(rows)]
        assert [row for run in runs for row in run] == list(range(rows)) and max(map(len, runs)) <= 1536
        assert all(run.start % 16 == 0 for run in runs)


@pytest.mark.slow
def test_a_wide_step_overlaps_across_gpus_and_keeps_its_bits(monkeypatch):
    """The CPU's kernels stand in for three GPUs. A tensor must leave while its own device is being recorded."""
    monkeypatch.setattr("target.step.batch.GPU_CHUNK", 16)
    whole, gpus, sent = fixed_engine(tiny("glm-tiny-q2k.gguf"), "mtp"), [select_kernels(cache="f16") for _ in "abc"], []
    for ops in gpus:
        ops.uses_graphs = True

    def send(self, tensors, to, inputs=False, own=PiecewiseCapture.send):
        sent.extend([] if inputs else [([self.recorders[ops] for ops in gpus].index(self.current), gpus.index(to))])
        return own(self, tensors, to, inputs)

    source, places = whole.target, Places({0: gpus[0], 1: gpus[1], 2: gpus[1], 3: gpus[2]})
    target = Target(source.architecture, source.checkpoint, Loader(source.checkpoint.weights, gpus[2]), places=places)
    target.piecewise.uses_graphs = gpus[2].uses_graphs = False
    monkeypatch.setattr(PiecewiseCapture, "send", send)
    ends = OwnEnds.read(target.checkpoint, "model.layers.4", target.checkpoint, target.architecture)
    parted = Engine(target, whole.tokenizer, type(whole.drafter)(target, 3, ends))
    ours, theirs = (e.generate(range(45), max_new_tokens=8, logprobs=0, ignore_eos=True) for e in (parted, whole))
    assert ours.logprobs == theirs.logprobs and [r.draft for r in ours.rounds] == [r.draft for r in theirs.rounds]
    assert sent == [(0, 1), (1, 2)] * 4  # three micro-batches, and the rounds' step
