"""Experts that stay on disk: the same bits as in memory, within the cache's size, whatever goes wrong."""

import errno
import os
import random
import shutil
import threading

import numpy as np
import pytest
import torch

from spec import Auto, Engine, Fixed, Run, Sampling, UserError
from spec.engine.options import EngineOptions
from spec.loading.load import load
from spec.loading.options import Machine, TargetSettings
from spec.loading.resolve import resolve
from spec.policy.costs import Waits
from target.checkpoint.direct import DirectFile, aligned, room_for
from target.machine.placement import GIB
from target.offload.cache import ExpertCache
from tests.files import as_fp8, tiny
from tests.serving import COMPLETIONS, in_process
from tests.spec.test_auto import Guesser, World
from tests.support import GRANITE, QWEN3_MOE, Scripted, forward, save_model

TOKENS = random.Random(0).choices(range(48), k=40)
SLOT = 4096


def opened(path, size=None, drafter=None, policy=None, **target):
    resolved = resolve(TargetSettings(path=str(path), **target), drafter)
    machine = Machine(offload_cache_gib=size and size / GIB)
    return load(Engine, resolved, policy or Fixed(), machine, EngineOptions(context=256, batch_size=3))


def with_room(path, experts, **options):
    """An engine whose cache holds this many experts of each size."""
    sizes = opened(path, GIB, **options).target.expert_cache.pools
    return opened(path, experts * sum(sizes), **options)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    save_model(folder / "granite", "GraniteMoe", **GRANITE)
    save_model(folder / "qwen", "Qwen3Moe", **QWEN3_MOE)
    as_fp8(tiny(), folder / "fp8", folder / "widened")
    files = {"q2k": tiny("glm-tiny-q2k.gguf"), "iq2": tiny("glm-tiny-iq2mix-00001-of-00003.gguf"), "glm": tiny()}
    return {name: folder / name for name in ("granite", "qwen", "fp8")} | files


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, options",
    [
        ("granite", {}),
        ("granite", {"quant": "q8_0"}),
        ("granite", {"repack": False}),
        ("qwen", {"quant": "q4_0"}),
        ("glm", {"dtype": "float32"}),
        ("fp8", {}),
        ("q2k", {}),
        ("q2k", {"repack": False}),
        ("iq2", {}),
    ],
)
def test_the_logits_are_the_same_bits_whatever_the_cache_holds(monkeypatch, models, name, options):
    expected, _ = forward(opened(models[name], **options).target, TOKENS)
    for experts, chunk in ((1, 40), (5, 3), (1000, 1)):
        if experts == 1000:  # a wrong guess that happened to be cancelled halfway would be read twice
            monkeypatch.setattr("concurrent.futures.Future.cancel", lambda read: False)
        target = with_room(models[name], experts, **options).target
        assert torch.equal(forward(target, TOKENS, chunk=chunk)[0], expected)
        cache = target.expert_cache
        assert 0 < sum(pool.memory.nbytes for pool in cache.pools.values()) <= cache.size
        assert 0 < cache.counts.missed <= cache.counts.used
        assert not any(ops.in_place & experts_of(target) for ops in target.piecewise.back_ends)
    assert cache.counts.reads <= len(cache.sizes) and cache.counts.foreseen


def experts_of(target):
    return {weight for name, weight in target.checkpoint.weights.items() if ".experts." in name and "scale" not in name}


@pytest.mark.slow
def test_speculation_and_neighbours_keep_the_text(models):
    plain, sampling = opened(models["granite"]), Sampling(max_new_tokens=30, ignore_eos=True, temperature=0.8, seed=1)
    expected = [plain.generate(TOKENS[:size], **vars(sampling)).tokens for size in (3, 17, 40)]
    engine = with_room(models["granite"], 4, drafter=Scripted(expected[0], 4, 2))
    requests = [engine.add(TOKENS[:size], sampling) for size in (3, 17, 40)]
    while engine.step():
        pass
    assert [request.tokens for request in requests] == expected


def numbered(slots, count=8, layers=1, load=None):
    """A cache whose experts are filled with their numbers, and the list of its reads."""
    cache, reads = ExpertCache(slots * SLOT), []

    def fill(number, memory):
        reads.append(number)
        if load:
            load(number)
        memory[:] = number

    for _ in range(layers):
        cache.add(count, SLOT, [fill])
    cache.allocate()
    return cache, reads


def used(cache, chosen, prefetch=()):
    cache.begin(len(chosen))
    found = []
    for wave in cache.waves(np.array(chosen), prefetch):
        assert all((cache.pools[SLOT].memory[cache.slots[number]] == number).all() for number in wave)
        found += wave
    return found


@pytest.mark.parametrize("slots", [1, 3, 9, 16])
def test_each_expert_is_read_once_for_all_rows_and_is_whole_when_used(slots):
    rng, (cache, reads) = random.Random(slots), numbered(slots, layers=2)
    for step in range(200):
        own, other = (range(1, 9), range(9, 17))[:: 1 if step % 2 else -1]
        chosen, before = [rng.sample(own, 3) for _ in range(rng.randint(1, 4))], len(reads)
        assert sorted(used(cache, chosen, rng.sample(other, 3))) == sorted({n for row in chosen for n in row})
        mine = [number for number in reads[before:] if number in own]
        assert len(mine) == len(set(mine)) and len(cache.slots) <= slots


def test_reads_run_together_while_the_cached_experts_compute():
    together, computed = threading.Barrier(3, timeout=10), threading.Event()

    def load(number):
        if number > 1:
            together.wait()
            assert computed.wait(10)

    cache, _ = numbered(4, load=load)
    used(cache, [[1]])
    waves = cache.waves(np.array([[1, 2, 3, 4]]), ())
    assert next(waves) == [1]
    computed.set()
    assert sorted(number for wave in waves for number in wave) == [2, 3, 4]


def test_a_cycle_of_layers_keeps_its_common_experts():
    """Evicting the least recently used would miss every time."""
    rng, (cache, _) = random.Random(0), numbered(14, layers=12)
    for _ in range(100):
        for first in range(1, 97, 8):
            used(cache, [[first, first + rng.randint(1, 7)]])
    assert cache.counts.missed < 0.6 * cache.counts.used


def test_a_failed_prefetch_harms_no_one_and_an_interruption_leaves_no_wrong_expert():
    def load(number):
        if number == 9:
            raise UserError("unreadable")

    cache, _ = numbered(4, layers=2, load=load)
    assert used(cache, [[1]], [9]) == [1] and used(cache, [[10]]) == [10]
    with pytest.raises(UserError, match="unreadable"):
        used(cache, [[9, 11]])
    next(cache.waves(np.array([[2, 3, 4, 5, 6]]), ()))
    assert sorted(used(cache, [[1, 3, 5, 7]])) == [1, 3, 5, 7]


@pytest.mark.slow
def test_a_failed_read_fails_its_requests_and_the_server_goes_on(models, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    engine, body = with_room(models["granite"], 1), {"prompt": TOKENS, "max_tokens": 5, "temperature": 0}
    with in_process(engine) as client:
        _, before = client(COMPLETIONS, body)
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", fail)
            status, reply = client(COMPLETIONS, body)
        assert status == 500 and "could not be read" in reply["error"]["message"]
        assert client(COMPLETIONS, body)[1]["choices"] == before["choices"]


@pytest.mark.slow
def test_a_file_that_shrinks_is_named(models, tmp_path):
    engine = with_room(shutil.copytree(models["granite"], tmp_path / "model"), 1)
    os.truncate(file := tmp_path / "model" / "model.safetensors", 4096)
    with pytest.raises(UserError, match=f"could not be read from {file}: the file ends too soon"):
        used(engine.target.expert_cache, [[1]])


@pytest.mark.parametrize("direct", [True, False])
def test_direct_reads_at_any_offset(tmp_path, monkeypatch, direct):
    def refusing(path, flags, plain=os.open):
        if flags != os.O_RDONLY:
            raise OSError(errno.EINVAL, "Invalid argument")
        return plain(path, flags)

    rng = random.Random(0)
    (tmp_path / "data").write_bytes(data := rng.randbytes(30_001))
    if not direct:
        monkeypatch.setattr(os, "open", refusing)
    file = DirectFile(tmp_path / "data")
    for start, stop in [(0, len(data)), (4096, 8192), *(sorted(rng.sample(range(len(data)), 2)) for _ in range(50))]:
        assert file.read(start, stop - start, aligned(room_for(stop - start))).tobytes() == data[start:stop]


def test_waits_are_divided_among_the_rows_that_first_missed():
    cache, _ = numbered(8)
    used(cache, [[1, 2]])
    used(cache, [[1, 3], [3, 2], [4, 5]])
    cache.counts.waited = cache.waited_before + 6
    assert cache.waits() == pytest.approx([2, 0, 4])
    (waits := Waits()).add([2, 0, 4])
    waits.add([4])
    assert [waits.of(rows) for rows in (1, 2, 3, 4)] == [3, 3, 7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("seconds, drafts", [(0, range(4, 8)), (8, range(2))])
def test_auto_prices_misses_that_most_steps_do_not_have(models, monkeypatch, tmp_path, seconds, drafts):
    """A step takes about 1, and one row in ten waits `seconds` for the disk."""
    monkeypatch.setattr("spec.policy.costs.cache_folder", lambda: tmp_path)
    truth = opened(models["granite"]).generate([1, 2], max_new_tokens=240, ignore_eos=True).tokens
    engine, rng = with_room(models["granite"], 99, drafter=Guesser(truth, 0.75), policy=Auto()), random.Random(0)

    def verify(rows, _):
        waits = [seconds * (rng.random() < 0.1) for _ in range(rows)]
        engine.target.expert_cache.waits = lambda: waits
        return 1 + 0.02 * rows + sum(waits)

    _, request = World(monkeypatch, engine, verify).run([1, 2], 240)
    assert request.tokens == truth and int(np.median([len(round.draft) for round in request.rounds[20:]])) in drafts


@pytest.mark.slow
def test_the_setting(cli, models, llama, caplog):
    line = "task=generate", "drafter=ngram", f"prompt_ids={TOKENS}".replace(" ", ""), "max_new_tokens=20"
    granite = *line, f"target.path={models['granite']}"
    assert cli(*granite, "out=a") is cli(*granite, "out=b", "offload.cache_gib=0.0002") is None
    assert Run("a").generations.token_ids[0] == Run("b").generations.token_ids[0]
    assert Run("b").summary["target"]["expert_cache"]["missed"] > 0
    assert "cannot hold an expert" in cli(*granite, "offload.cache_gib=1e-6")
    assert "needs the compiled CPU kernels" in cli(*granite, "offload.cache_gib=1", "kernels=torch")
    assert "offload.cache_gib" in cli(*granite, "offload.cache_gib=0")
    assert cli(*line, f"target.path={llama}", "offload.cache_gib=1") is None and "has no effect" in caplog.text


@pytest.mark.slow
def test_restored_contents_give_the_same_misses_and_logits(models):
    target = with_room(models["granite"], 12).target
    cache, expected = target.expert_cache, forward(opened(models["granite"]).target, TOKENS[:2])[0]

    def misses():
        before = cache.counts.missed
        assert torch.equal(forward(target, TOKENS[:2])[0], expected)
        return cache.counts.missed - before

    cold = misses()
    forward(target, TOKENS[20:], chunk=1)
    contents, first = cache.contents(), misses()
    assert misses() < first
    reads = cache.counts.reads
    cache.restore(contents)
    assert set(cache.slots) == contents.experts and cache.counts.reads == reads and misses() == first
    cache.restore(None)
    assert not cache.slots and misses() == cold


def test_an_expert_whose_early_read_was_half_cancelled_is_read_again(monkeypatch):
    monkeypatch.setattr("target.offload.cache.READERS", 1)
    begun, go, cache, read = threading.Event(), threading.Event(), ExpertCache(9 * SLOT), []

    def load(number, memory):
        if number == 3:
            begun.set()
            go.wait()
        read.append(number)

    cache.add(3, SLOT, [load, load])
    cache.allocate()
    cache.begin(1)
    assert [*cache.waves(np.array([[1]]), [3])] == [[1]] and begun.wait(10)
    assert [*cache.waves(np.array([[1]]), [])] == [[1]]  # which cancels the second matrix of expert 3
    threading.Timer(0.05, go.set).start()
    assert [*cache.waves(np.array([[3]]), [])] == [[3]] and read.count(3) == 3
