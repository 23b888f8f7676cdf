"""Choosing devices and placing layers on them, with GPUs that are only described."""

import re
from types import SimpleNamespace

import pytest
import torch

from drafter.ends import OwnEnds
from drafter.settings import DrafterSettings
from spec import Engine, UserError
from spec.cli.settings import Settings
from spec.engine.options import EngineOptions
from spec.loading.device_map import map_devices
from spec.loading.memory import MemoryEstimate
from spec.loading.options import Machine, TargetSettings, presets
from spec.loading.plan import Offload
from spec.loading.resolve import resolve
from spec.prompts.records import Prompt
from spec.tasks.common import load_engine
from target.kernels.loader import Loader
from target.kernels.select import select_kernels
from target.machine.devices import find_devices
from target.machine.placement import GIB
from target.models.target import Places, Target
from tests import rehearsal
from tests.files import tiny
from tests.gpu_check.entry_points import ENTRY_POINTS
from tests.support import PAIR, fixed_engine


@pytest.fixture
def gpus(monkeypatch):
    def install(gib, *capabilities, shared=False, total=None):
        """`gib` is free on each, or a list of what is. One with None does not answer."""

        def free(device):
            if (size := gib[device.index] if isinstance(gib, list) else gib) is None:
                raise RuntimeError("CUDA error: out of memory\nSearch for the cause.")
            return size * GIB, (total or size + 1) * GIB

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: capabilities[number])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=shared))
        monkeypatch.setattr(torch.cuda, "mem_get_info", free)
        monkeypatch.setattr("spec.loading.device_map.triton_problem", lambda _: None)

    return install


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """2-bit GLM-5.2's headers."""
    shard = rehearsal.unsloth(tmp_path_factory.mktemp("unsloth"))[0]
    return MemoryEstimate(resolve(TargetSettings(path=str(shard)), DrafterSettings("mtp")))


def test_finding_gpus(gpus, caplog):
    gpus(24, (7, 5), (8, 6), (9, 0))
    assert [device.index for device in find_devices()] == [1, 2]
    assert find_devices("cuda:2,1", local_rank=1) == [torch.device("cuda", 1)]
    assert find_devices("cuda:0", "torch") == [torch.device("cuda", 0)]
    assert find_devices(kernels="portable") == find_devices("cpu") == [torch.device("cpu")]
    for arguments, message in (
        (["cuda:0"], r"sm_75\) is too old"),
        (["cuda:3"], "no GPU 3"),
        (["cuda", "auto", 3], "fewer"),
    ):
        with pytest.raises(UserError, match=message):
            find_devices(*arguments)
    gpus(24, (6, 1))
    assert find_devices() == [torch.device("cpu")] and "times slower: GPU (sm_61)" in caplog.text


def test_a_gpu_that_triton_cannot_use_is_passed_over(gpus, monkeypatch, caplog):
    gpus(24, (8, 0))
    monkeypatch.setattr("spec.loading.device_map.triton_problem", lambda _: "Python.h is missing")
    assert Engine.load(PAIR / "target", None).generate([1], max_new_tokens=2) and "Python.h" in caplog.text


@pytest.mark.slow
def test_a_device_that_is_not_here_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    model = f"target.path={PAIR / 'target'}", "drafter=none", "prompt_ids=[1]"
    for device, message in (
        ("cuda", "finds no"),
        ("cuda:0,1", "device=cuda:0,1: "),
        ("mps", "Apple"),
        ("tpu", "Choose"),
    ):
        assert message in cli(*model, f"device={device}")
    assert "this run uses none" in cli(*model, "offload.experts=1") and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_two_bit_glm_on_machines_of_many_sizes(gpus, monkeypatch, large, caplog):
    needs, usage = large, EngineOptions(batch_size=1)
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: 256 * GIB)

    def placed(gib, count, **options):
        gpus(gib, *[(9, 0)] * count)
        device_map = map_devices(needs, usage, Machine(**options))
        if plan := device_map.plan:
            assert [n for device in plan.devices for n in device.layers] == list(range(plan.offload.layers, 78))
            assert all(device.total <= (gib - max(min(4, gib / 12), 1, gib / 20)) * GIB for device in plan.devices)
            assert plan.host + plan.total >= MemoryEstimate(needs.resolved.repacked(False)).weights[-1]
        return len(device_map.devices), plan and plan.offload

    assert placed(140, 8) == (2, Offload(0, 0))
    count, (experts, layers, *_) = placed(96, 2)
    assert (count, layers) == (2, 0) and 15 < experts < 25 and f"the experts of {experts} layers" in caplog.text
    with pytest.raises(UserError, match="short"):
        placed(96, 2, offload_experts=experts - 1)
    assert placed(16, 1)[1].layers > 0
    assert placed(4, 1) == (1, None) and "Running on the CPU" in caplog.text
    with pytest.raises(UserError, match="does not fit GPU"):
        placed(4, 1, device="cuda")
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: 64 * GIB)
    with pytest.raises(UserError, match="does not fit the CPU's memory either"):
        placed(96, 1)


@pytest.mark.slow
def planned(preset, paired=False):
    return MemoryEstimate(resolve(TargetSettings(preset, presets()[preset]), DrafterSettings(), planned=True), paired)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("gib", [22.5, 23.6])
def test_qwen3_in_bf16_with_its_drafter_keeps_every_layer_on_24_gb(gpus, entry, gib):
    gpus(gib - 0.4, (8, 9), total=gib)
    options, paired = ENTRY_POINTS[entry]
    found = map_devices(estimate := planned("qwen3_8b", paired), options, Machine())
    assert (
        found.plan.fits
        and not found.plan.offload.computes
        and found.plan.context == (4096 if paired and gib < 23 else 8192)
    )
    assert estimate.drafter.weights > GIB and found.devices == [torch.device("cuda", 0)]


def test_an_unsized_cache_shrinks_first_then_the_embedding_leaves_and_then_layers(gpus):
    found = []
    for gib in (40, 30, 25, 22.5, 19):
        gpus(gib - 1, (8, 9))
        device_map = map_devices(planned("qwen3_8b"), EngineOptions(), Machine())
        offload, sizes = device_map.plan.offload, device_map.shrunk
        found.append((sizes and sizes.cache_tokens, offload.embedding, offload.layers > 0))
    assert found == sorted(found, key=lambda each: (-(each[0] or 1 << 20), each[2], each[1]))
    assert {(None, False, False), (8192, True, False), (8192, False, True)} < set(found)
    gpus(25, (8, 9))
    sized = map_devices(planned("qwen3_8b"), EngineOptions(cache_tokens=65536), Machine())
    assert sized.shrunk is None and sized.plan.offload.layers


@pytest.mark.slow
@pytest.mark.parametrize("gib", [12, 24, 80])
@pytest.mark.parametrize(
    "preset", [name for name in presets() if name.startswith(("qwen", "gemma", "smol", "granite"))]
)
def test_no_preset_has_weights_on_the_cpu_that_one_request_leaves_room_for(gpus, monkeypatch, preset, gib):
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: 256 * GIB)
    gpus(gib - 1, (8, 9))
    one, *others = (
        map_devices(planned(preset), options, Machine()).plan
        for options in (EngineOptions(batch_size=1), EngineOptions(), ENTRY_POINTS["serve"][0])
    )
    if not all((one, *others)):  # a wide model's head, drafter and workspace alone fill a small GPU
        assert gib == 12 and presets()[preset].shape[0] > 5000
        return
    assert all(plan.fits for plan in (one, *others))
    if one.total < 0.75 * sum(one.hardware.rooms):  # as more requests have more logits and recurrent states
        assert not any(plan.offload.computes for plan in others)


@pytest.mark.slow
def test_free_memory_never_decides_what_the_cpu_computes(gpus, monkeypatch, large):
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: 256 * GIB)

    def placed(free, **options):
        gpus(free, (9, 0), (9, 0), total=96)
        return map_devices(large, EngineOptions(batch_size=1), Machine(**options)).plan.offload

    assert placed(95.7) == placed(95.1) != Offload(0, 0)
    with pytest.raises(UserError, match="Other programs hold") as refusal:
        placed(60)
    experts, layers = map(int, re.search(r"experts=(\d+) offload.layers=(\d+)", str(refusal.value)).groups())
    assert placed(60, offload_experts=experts, offload_layers=layers).experts == experts > placed(95.7).experts
    with pytest.raises(UserError, match="device=cpu"):
        placed(2)


@pytest.mark.slow
def test_each_gpu_is_judged_by_its_own_free_memory(gpus, monkeypatch, large, caplog):
    def placed(needs, gib, device="auto", **options):
        gpus(gib, *[(9, 0)] * len(gib), **options)
        device_map = map_devices(needs, EngineOptions(batch_size=1), Machine(device=device))
        for where, held in zip(device_map.devices, device_map.plan.devices if device_map.plan else (), strict=False):
            assert options or held.total < (gib[where.index] - 1) * GIB
        return [device.index for device in device_map.devices], device_map.plan and device_map.plan.offload

    small = MemoryEstimate(resolve(TargetSettings(path=str(tiny())), DrafterSettings("mtp")))
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: 256 * GIB)
    assert placed(small, [0.5, 139]) == ([1], Offload(0, 0)) == placed(small, [None, 8])
    assert "cuda:0 is full or does not answer (CUDA error: out of memory). It is left out" in caplog.text
    assert placed(large, [139, 3, 70, 40]) == ([3, 2, 0], Offload(0, 0))
    devices, offload = placed(large, [139, 0.5, 40])
    assert devices == [2, 0] and offload.experts > 0 == offload.layers
    assert placed(small, [None]) == ([None], None) and "Running on the CPU" in caplog.text
    with pytest.raises(UserError, match=r"cuda:0 is full.*nvidia-smi"):
        placed(small, [None], "cuda")
    monkeypatch.setattr("target.machine.devices.free_host_memory", lambda: 100 * GIB)
    assert placed(small, [0.5], shared=True) == ([0], Offload(0, 0))  # the page cache fills the rest


@pytest.mark.slow
def test_on_a_gpu_a_benchmarks_context_follows_its_prompts(monkeypatch):
    def context(task, *prompts, **options):
        settings = Settings(
            task, TargetSettings(path=str(tiny())), DrafterSettings("none"), kernels="portable", **options
        )
        return load_engine(settings, None, prompts, batch_size=1).context

    short, long = Prompt([1] * 9), Prompt([1] * 3000)
    assert context("sweep", short) == 8192
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (context("sweep", short), context("bench", short, long, max_new_tokens=1200)) == (2048, 5120)
    assert context("sweep", short, context=9000) == 9000
    assert context("sweep", Prompt("Hi", later=("And?",))) == context("generate", short) == 8192


@pytest.mark.slow
def test_a_step_that_crosses_back_ends_gives_the_same_rounds():
    """Layer 3 shares layer 2's indexer, so the selection crosses too."""
    whole = fixed_engine(tiny("glm-tiny-q2k.gguf"), "mtp")
    first, second, host = (select_kernels(cache="f16") for _ in range(3))
    source, places = whole.target, Places({0: host, 1: first, 2: first, 3: second}, {2: host, 3: host})
    target = Target(source.architecture, source.checkpoint, Loader(source.checkpoint.weights, second), places=places)
    ends = OwnEnds.read(source.checkpoint, "model.layers.4", source.checkpoint, source.architecture)
    parted = Engine(target, whole.tokenizer, type(whole.drafter)(target, 3, ends))
    ours, theirs = (
        e.generate(range(40), max_new_tokens=20, temperature=9, seed=1, ignore_eos=True) for e in (parted, whole)
    )
    assert ours.tokens == theirs.tokens and [r.draft for r in ours.rounds] == [r.draft for r in theirs.rounds]


@pytest.mark.slow
def test_the_reference_kernels_make_every_tensor_on_their_own_device():
    """As they must on Apple's GPU. Here a tensor made on the default device would hold no values."""
    engine = fixed_engine(tiny(), "mtp", kernels="torch")
    expected = engine.generate(range(40), max_new_tokens=3, temperature=1, seed=1).tokens
    for captured in (engine.verifier.forward, engine.drafter.draft, engine.drafter.append):

        def step(*inputs, own=captured.step):
            with torch.device("meta"):
                return own(*inputs)

        captured.step = step
    assert engine.generate(range(40), max_new_tokens=3, temperature=1, seed=1).tokens == expected
