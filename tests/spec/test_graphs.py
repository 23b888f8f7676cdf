"""CUDA graphs that fail or go wrong, on a mock of torch.cuda and in the interpreter."""

from contextlib import nullcontext
from itertools import count

import numpy as np
import pytest
import torch

from spec import Engine, Fixed, UserError
from spec.engine.precompile import capture_all
from target.machine.devices import CPU
from target.step.capture import captured
from tests.support import PAIR, fixed_engine

cuda = pytest.importorskip("target.kernels.cuda.ops")
graphs = pytest.importorskip("target.kernels.cuda.graphs")
launcher = pytest.importorskip("target.kernels.cuda.launcher")


@pytest.fixture
def gpu(monkeypatch):
    """Interpreted kernels, recorded by `Graphs`. As in torch 2.11, a failed capture spoils its pool."""
    ops = cuda.TritonKernels(CPU)
    ops.failing, spoilt = False, set()

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            if pool in spoilt:
                raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
            self.pool, ops.launches = pool, []

        def capture_end(self):
            self.launches, ops.launches = ops.launches, None
            if ops.failing:
                spoilt.add(self.pool)
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture\nMore.")

        def replay(self):
            for launch in self.launches:
                launch(CPU)

    mocks = dict(CUDAGraph=Graph, graph_pool_handle=count().__next__, memory_reserved=lambda _: 0)
    mocks |= dict.fromkeys(["Stream", "synchronize", "empty_cache", "device", "stream"], lambda *_: nullcontext())
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    ops.recorder = lambda shared: graphs.Graphs(CPU, shared)
    return ops


def test_a_failed_capture_is_no_hit_and_spoils_no_other(gpu, caplog):
    step = captured(gpu, lambda x: gpu.add(x, x))
    for gpu.failing, rows, hits in ((True, 1, 0), (False, 2, 2)):
        assert [step(np.full((rows, 4), n, np.float32)).sum() for n in range(4)] == [8 * rows * n for n in range(4)]
        assert step.hits == hits
    assert "previous error during capture." in gpu.uncaptured and caplog.text.count("could not be recorded") == 1


def one_layer(**options):
    engine = Engine.load(PAIR / "target", None, kernels="triton", device="cpu", batch_size=1, **options)
    engine.target.stages[0].layers[1:] = []
    return engine


@pytest.mark.parametrize("fault", ["empty", "stale"])
def test_a_wrong_replay_is_found_on_loading_and_graphs_are_given_up(monkeypatch, caplog, fault):
    """The stale graph does not write its cache rows, and so reads those of the text before."""

    def end(self, own=launcher.Launches.end):
        kept = [] if fault == "empty" else self.kernels.launches
        self.kernels.launches = [launch for launch in kept if launch.kernel.__name__ != "heads"]
        return own(self)

    monkeypatch.setattr(launcher.Launches, "end", end)
    engine = one_layer(prefill_chunk=1, context=2)
    engine.target.kernels.overlaps = True
    capture_all(engine)
    assert "no longer overlap" in caplog.text and "differs from its plain run" in engine.target.caveats()[-1]
    assert not any(replay.replays for _, replay in engine.verifier.forward.recordings.values())
    with pytest.raises(UserError, match=r"No step is a graph now\. So nothing is timed"):
        engine.bench([[1]], max_new_tokens=2)


def test_logits_of_nan_do_not_pass_for_batch_invariant(monkeypatch):
    monkeypatch.setattr("spec.engine.precompile.Shapes._logits", lambda *_: np.array([1, np.nan]))
    engine = one_layer(prefill_chunk=1, context=2)
    capture_all(engine)
    assert "not numbers" in engine.target.varying


def test_a_result_names_a_kernel_that_gave_way(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("target.kernels.ops.Kernels.without", frozenset(["fused heads"]))
    assert cli(f"target.path={PAIR / 'target'}", "drafter=none", "prompt_ids=[1]", "max_new_tokens=1", "out=o") is None
    assert "slower ones ran instead: fused heads." in (tmp_path / "o/summary.json").read_text()


@pytest.mark.parametrize("slow_jobs", [2, 99])
def test_a_job_that_met_a_step_with_no_graph_is_timed_again(monkeypatch, slow_jobs):
    from spec.bench import timing

    engine, timed = fixed_engine(PAIR / "target", PAIR, policy=Fixed(2)), []

    def take_turns(arms, job, number, own=timing.take_turns):
        own(arms, job, number)
        timed.append(arms[0].trials[-1])
        engine.target.kernels.unreplayed += len(timed) <= slow_jobs

    monkeypatch.setattr(timing, "take_turns", take_turns)
    with pytest.raises(UserError, match="had no graph") if slow_jobs > timing.ATTEMPTS else nullcontext():
        found = engine.bench([[1, 2]], repeats=1, max_new_tokens=4, ignore_eos=True)
        assert len(timed) == 3 and found["baseline_tps"] == pytest.approx(3 / timed[-1].seconds)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_strided_vector_can_be_read(rows):
    x = torch.arange(5.0 * rows).view(rows, 5)
    tensors = [x.topk(2).values[:, 1], x.T, x[0, 0].expand(2), x.long()[:, 2]]
    assert cuda.TritonKernels(CPU).read(tensors) == [tensor.tolist() for tensor in tensors]
