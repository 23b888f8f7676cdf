"""A server's context and cache grow into spare memory, and take none from the weights."""

import logging
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from drafter.settings import DrafterSettings
from spec import Engine
from spec.cli.settings import Settings
from spec.engine.options import EngineOptions
from spec.loading.context import enlarged
from spec.loading.device_map import map_devices
from spec.loading.memory import MemoryEstimate
from spec.loading.options import Machine, TargetSettings, presets
from spec.loading.plan import NO_OFFLOAD
from spec.loading.resolve import resolve
from spec.server.settings import ServerSettings
from spec.tasks.serve import load_for_serving
from target.machine.placement import GIB, HOST_RESERVE, Hardware
from tests.ranks import finish, start
from tests.serving import CHAT, await_ready
from tests.spec.test_device_map import gpus  # noqa: F401
from tests.support import PAIR, altered

MILLION = 1 << 20
USUAL = EngineOptions(**ServerSettings().engine_options(), share_prefixes=True)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return altered(PAIR / "target", tmp_path_factory.mktemp("long") / "model", {"max_position_embeddings": MILLION})


@pytest.fixture
def memory(monkeypatch, caplog):
    def install(total, free=None):
        monkeypatch.setattr("target.machine.placement.host_memory", lambda: int(total))
        monkeypatch.setattr("spec.loading.context.free_host_memory", lambda: int(free or total))

    caplog.set_level(logging.INFO, "spec")
    install(64 * GIB)
    return install


def served(path, drafter=None, context=None, adapter=None, **server):
    drafter = DrafterSettings("dspark", str(drafter)) if drafter else DrafterSettings("none")
    target = TargetSettings(path=str(path), adapter=adapter)
    return load_for_serving(Settings("serve", target, drafter, context=context, server=ServerSettings(**server)))


def sizes(engine):
    return engine.context, engine.options.cache_tokens


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


def test_a_server_takes_the_models_own_context_and_little_memory_at_first(long, memory, caplog):
    served(PAIR / "target")
    before, engine = resident(), served(long)
    cache = sum(pool.nbytes for layer in engine.cache.layers for pool in layer)
    assert sizes(engine) == (MILLION, 2 * MILLION) and "the model's own 1,048,576 tokens" in caplog.text
    assert cache > 200e6 and resident() - before < cache / 4


def test_settings_that_are_given_hold(long, memory, caplog):
    assert sizes(served(long, context=20000)) == (20000, 40000) and "as `context` asks" in caplog.text
    assert sizes(served(long, context=500)) == (500, 16384)
    assert sizes(served(long, cache_tokens=30000)) == (30000, 30000) and "cache_tokens allows" in caplog.text
    assert sizes(served(long, cache_tokens=100)) == (8192, 8192)
    assert Engine.load(long, None, cache_tokens=30000).context == 8192


@pytest.mark.slow
def test_it_takes_half_of_what_is_spare_and_counts_the_drafters_cache(long, memory, caplog):
    def held(engine):
        caches = engine.cache, *([engine.drafter.cache] if engine.drafter else [])
        return sum(pool.nbytes for cache in caches for layer in cache.layers for pool in layer)

    usual = MemoryEstimate(resolve(TargetSettings(path=str(long)), None)).plan(USUAL, Hardware()).total
    memory(HOST_RESERVE + usual + 100e6)
    assert 45e6 < held(plain := served(long)) - held(served(long, context=8192, cache_tokens=16384)) <= 50e6
    assert "half of the spare memory of this machine holds no more" in caplog.text
    memory(64 * GIB, free=usual + 100e6)
    assert served(long).context == plain.context
    memory(HOST_RESERVE + usual + GIB // 2)
    assert 16384 < served(long, PAIR).context < served(long).context / 1.5
    memory(HOST_RESERVE + usual + 1)
    assert sizes(served(long)) == (15360, 16384)


@pytest.mark.slow
def test_a_text_goes_on_past_the_drafters_context(long, memory, caplog, tmp_path):
    engine = served(long, altered(PAIR, tmp_path / "short", {"max_position_embeddings": 64}))
    request = engine.generate([*range(40)], max_new_tokens=60, ignore_eos=True)
    assert request.tokens == Engine.load(long, None).generate([*range(40)], max_new_tokens=60, ignore_eos=True).tokens
    assert "The drafter's own context is 64 tokens" in caplog.text


@pytest.mark.slow
def test_a_model_that_transformers_runs_is_held_to_memory_too(long, memory):
    assert served(long, adapter=True).context == MILLION
    memory(64 * GIB, free=200e6)
    assert 16384 < served(long, adapter=True).context < 100_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, gib, count",
    [("qwen3_8_27b", 80, 1), ("qwen3_8_27b", 48, 2), ("qwen3_8_27b", 40, 1), ("deepseek_v4_flash", 140, 8)],
)
def test_a_longer_context_moves_nothing_off_a_gpu(gpus, memory, name, gib, count):  # noqa: F811
    memory(256 * GIB)
    gpus(gib, *[(9, 0)] * count)
    estimate = MemoryEstimate(resolved := resolve(TargetSettings(name, presets()[name]), None, planned=True))
    placed = map_devices(estimate, USUAL, Machine())
    target = SimpleNamespace(architecture=resolved.architecture, piecewise=SimpleNamespace(uses_graphs=True))
    options = replace(enlarged(placed.shrunk or USUAL, target, placed.rooms), prefill_chunk=placed.plan.prefill_chunk)
    anew = estimate.repacked(False).plan(options, placed.plan.hardware, placed.plan.offload)
    assert anew.fits and (placed.plan.offload == NO_OFFLOAD) == (gib != 40)
    if gib == 40:  # the cache has already shrunk to one context, so that fewer layers leave the GPU
        assert placed.shrunk.cache_tokens == 8192 <= options.context
    else:
        assert options.context == 65536 if resolved.architecture.scores_positions else options.context > 16384


@pytest.mark.slow
def test_ranks_take_the_models_context_and_each_copies_its_share_of_a_page(llama, tmp_path):
    def ask(text, **more):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 5, "logprobs": True, **more}
        reply = client(CHAT, body)[1]
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]

    long = altered(llama, tmp_path / "model", {"max_position_embeddings": 20000})
    line = "task=serve", f"target.path={long}", "drafter=none", "server.port=0"
    ranks = start(2, *line, cwd=tmp_path)
    try:
        client = await_ready(ranks[0])
        assert (
            "a context of 20000"
            in client(CHAT, {"messages": [{"role": "user", "content": "a" * 20000}]})[1]["error"]["message"]
        )
        ask("a" * 26)
        assert ask(later := "a" * 26 + "b" * 30) == (27, ask(later, cache_salt="cold")[1])
    finally:
        for rank in ranks:
            rank.send_signal(signal.SIGTERM)
        finish(ranks, seconds=30)
