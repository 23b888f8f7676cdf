"""The plan against the memory that loading really takes."""

import itertools
import random

import numpy as np
import pytest
import torch

from drafter.settings import DrafterSettings
from spec import Run, UserError
from spec.engine.options import EngineOptions
from spec.loading.memory import MemoryEstimate
from spec.loading.options import TargetSettings
from spec.loading.resolve import resolve
from target.checkpoint.weight import Weight
from target.kernels.matrix import Part
from target.kernels.select import select_kernels
from target.machine import placement
from target.machine.placement import GIB, Hardware, split
from target.step import capture
from tests.files import as_fp8, tiny
from tests.support import PAIR, fixed_engine

NOT_WEIGHTS = "kernels ops piecewise stages link share checkpoint weights architecture family config target".split()
NOT_WEIGHTS += "cache pools newest append draft".split()


def held(thing, seen):
    """Bytes of the weights that an object holds, whether copied or mapped."""
    if id(thing) in seen:
        return 0
    seen[id(thing)] = thing
    if isinstance(thing, Part):
        mapped = [w for weight in thing.weights for w in (weight, weight.scales) if w]
        return thing.copy.nbytes if thing.copy is not None else sum(held(weight, seen) for weight in mapped)
    if isinstance(thing, Weight):
        return thing.size
    if isinstance(thing, torch.Tensor):
        return thing.nbytes
    if isinstance(thing, list | tuple):
        return sum(held(item, seen) for item in thing)
    return sum(held(value, seen) for name, value in getattr(thing, "__dict__", {}).items() if name not in NOT_WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, quant",
    [("hf", None), ("hf", "q4_0"), ("fp8", None), ("fp8", "q8_0"), ("glm-tiny-q2k.gguf", None), ("pair", "q8_0")],
)
def test_the_plan_is_what_a_run_takes(tmp_path, name, quant):
    if name == "fp8":
        as_fp8(tiny(), tmp_path / "fp8", tmp_path / "wide")
    path = {"fp8": tmp_path / "fp8", "pair": PAIR / "target"}.get(name) or tiny(name)
    drafter = DrafterSettings("dspark", str(PAIR), quant) if name == "pair" else DrafterSettings("mtp")
    resolved = resolve(TargetSettings(path=str(path), quant=quant), drafter)
    options = {"context": 120, "batch_size": 2, "prefill_chunk": 48}
    (device,) = MemoryEstimate(resolved).plan(EngineOptions(**options), Hardware()).devices
    engine = fixed_engine(path, drafter.path or "mtp", quant=quant, drafter_quant=drafter.quant, **options)
    engine.generate(list(range(48)), max_new_tokens=20, ignore_eos=True)

    seen = {}
    assert 1 <= device.needs["target weights"] / held(engine.target, seen) < 1.05
    assert held(engine.drafter, seen) == pytest.approx(device.needs["drafter weights"], rel=0.05)
    assert held(engine.cache.layers, {}) == device.needs["target cache"]
    own = [engine.drafter.cache.layers, getattr(engine.drafter, "newest", None)]
    assert held(own, {}) == device.needs["drafter cache"]
    assert held(engine.tap_buffer.pool, {}) == device.needs["tap buffer"]
    largest = max(replay.size for _, replay in engine.verifier.forward.recordings.values())
    rows = 48 + 2 * (1 + engine.k)
    assert largest <= 4 * rows * MemoryEstimate(resolved).target[1].floats + device.needs["taps"] <= 3 * largest


def test_recordings_stay_within_their_budget(monkeypatch):
    monkeypatch.setattr(capture, "SPARE_BYTES", 100_000)
    ops = select_kernels()
    step = capture.captured(ops, lambda x: ops.add(x, x))
    for rows in range(1, 30):
        assert step(np.ones((rows, 256), np.float32)).sum() == 512 * rows
    assert list(step.recordings) == [((rows, 256),) for rows in (26, 27, 28, 29)]
    assert len({replay().data_ptr() for _, replay in step.recordings.values()}) == 1  # they share their working memory


def test_a_split_is_the_best_there_is():
    rng = random.Random(0)
    for _ in range(50):
        sizes, devices = [rng.randint(1, 30) for _ in range(rng.randint(1, 8))], rng.randint(1, 4)
        runs = split(len(sizes), [0] * devices, lambda run, sizes=sizes: sum(sizes[run.start : run.stop]))
        assert len(runs) <= devices and [piece for run in runs for piece in run] == list(range(len(sizes)))
        cuts = itertools.combinations_with_replacement(range(len(sizes) + 1), devices - 1)
        best = min(max(sum(sizes[a:b]) for a, b in itertools.pairwise([0, *cut, len(sizes)])) for cut in cuts)
        assert max(sum(sizes[run.start : run.stop]) for run in runs) == best


@pytest.mark.parametrize("memory, reserve", [(2, 1), (8, 1), (24, 2), (48, 4), (80, 4), (140, 7)])
def test_what_a_gpu_keeps_back(memory, reserve):
    assert Hardware(card=True, memory_gib=memory).reserve == reserve * GIB


@pytest.mark.slow
def test_a_gpus_plan_counts_the_indexers_scores():
    needs = MemoryEstimate(resolve(TargetSettings(path=str(tiny())), DrafterSettings("none")))
    short, long = (
        needs.plan(EngineOptions(context, 1), Hardware(card=True)).devices[0].needs for context in (1 << 17, 1 << 18)
    )
    assert long["workspace"] - short["workspace"] == 4 * 1280 * (1 << 17)  # a chunk and a round, padded


@pytest.mark.slow
def test_pitfall_26_a_shortfall_comes_before_loading(monkeypatch, caplog):
    monkeypatch.setattr(placement, "host_memory", lambda: GIB + GIB // 2)
    options = {"context": 1 << 20, "batch_size": 1}
    with pytest.raises(UserError, match=r"(?s)does not fit this machine.* GiB short.*context=(\d+)") as refusal:
        fixed_engine(tiny(), "mtp", **options)
    fitting = int(str(refusal.value).partition("context=")[2].partition(";")[0].partition(".")[0])
    assert fixed_engine(tiny(), "mtp", context=fitting, batch_size=1) and "short" not in caplog.text
    with pytest.raises(UserError, match="short"):
        fixed_engine(tiny(), "mtp", context=fitting + 256, batch_size=1)
    assert fixed_engine(tiny(), "mtp", context=fitting, batch_size=2) and "If every request fills" in caplog.text
    assert fixed_engine(tiny(), "mtp", overcommit=True, **options).generate([1], max_new_tokens=2).finish_reason


@pytest.mark.slow
def test_the_command_line(cli, tmp_path, capsys):
    pair = "task=plan", f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"
    assert cli(*pair, "out=o") is None
    assert "It fits this machine" in capsys.readouterr().out and Run(tmp_path / "o").summary["fits"]
    assert cli(*pair, "hardware=h200", "hardware.memory_gib=1") is None
    assert "a machine with more memory" in capsys.readouterr().out
    assert "h200" in cli(*pair, "hardware=h300")
    assert "hardware.count" in cli(*pair, "hardware.count=2") + cli(*pair, "hardware=h200", "hardware.count=0")
    assert "task=plan" in cli(*pair[1:], "hardware=h200")
