"""What is copied into tiles, as memory gets short."""

import pytest

from drafter.settings import DrafterSettings
from spec import Engine, Run, UserError
from spec.engine.options import EngineOptions
from spec.loading.memory import MemoryEstimate
from spec.loading.options import TargetSettings
from spec.loading.resolve import resolve
from target.machine.placement import HOST_RESERVE, Hardware
from tests.files import tiny
from tests.support import fixed_engine

pytestmark = pytest.mark.slow

MIXED = "glm-tiny-iq2mix-00001-of-00003.gguf"
OPTIONS = {"context": 64, "batch_size": 1}


def needed(repack):
    resolved = resolve(TargetSettings(path=str(tiny(MIXED))), DrafterSettings("mtp"))
    return MemoryEstimate(resolved.repacked(repack)).plan(EngineOptions(**OPTIONS), Hardware()).total


def mapped_kinds(engine):
    return {weight.kind for weight in engine.target.kernels.in_place if weight.shape[0] != 320}  # but the embedding


def test_what_does_not_fit_stays_mapped_and_is_named(monkeypatch, caplog):
    def load(room, **options):
        monkeypatch.setattr("target.machine.placement.host_memory", lambda: room + HOST_RESERVE)
        engine = fixed_engine(tiny(MIXED), "mtp", **OPTIONS, **options)
        assert engine.bench([[1, 2, 3]], repeats=1, max_new_tokens=8, ignore_eos=True)["identical"]
        return mapped_kinds(engine)

    assert needed(True) > needed("compact")
    assert not load(needed(True)) and "mapped file" not in caplog.text
    codebooks = load(needed(True) - 1)
    assert "iq2_xxs" in codebooks and all(kind.startswith(("iq2", "iq3")) for kind in codebooks)
    assert "Repacking the IQ1, IQ2 and IQ3 matrices would need" in caplog.text
    assert load(needed("compact") // 2, overcommit=True) > codebooks
    assert "Repacking the matrices would need" in caplog.text


def test_free_memory_never_chooses_the_layout(monkeypatch, cli, caplog):
    monkeypatch.setattr("spec.loading.repacking.free_host_memory", lambda: needed("compact") // 2)
    line = f"target.path={tiny(MIXED)}", "drafter=mtp", "prompt_ids=[1]", "max_new_tokens=2", "context=64"
    assert "is free. Close other programs, or set target.repack=false" in cli(*line, "out=refused")
    assert cli(*line, "target.repack=false", "out=mapped") is None
    assert cli(*line, "overcommit=true", "out=anyway") is None and "is free" in caplog.text
    assert Run("anyway").summary["target"]["repack"] is True


def test_asking_for_it_binds(monkeypatch):
    size = needed(False) + HOST_RESERVE
    monkeypatch.setattr("target.machine.placement.host_memory", lambda: size)
    with pytest.raises(UserError, match=r"(?s)does not fit.*target\.repack=false"):
        fixed_engine(tiny(MIXED), "mtp", repack=True, **OPTIONS)
    assert not mapped_kinds(fixed_engine(tiny(MIXED), "mtp", repack=True, overcommit=True, **OPTIONS))


def test_it_can_be_turned_off(cli, caplog):
    line = f"target.path={tiny(MIXED)}", "drafter=none", "prompt_ids=[1]", "max_new_tokens=2"
    assert cli(*line, "out=on") is None and cli(*line, "target.repack=false", "out=off") is None
    assert [Run(name).summary["target"]["repack"] for name in ("on", "off")] == [True, False]
    assert "mapped file" not in caplog.text


def test_the_torch_kernels_do_not_expand_a_large_model(monkeypatch):
    assert not mapped_kinds(Engine.load(tiny(MIXED), None, kernels="torch"))
    monkeypatch.setattr("spec.loading.repacking.MOST_EXPANDED", 1000)
    with pytest.raises(UserError, match=r"target\.repack=true would copy"):
        Engine.load(tiny(MIXED), None, kernels="torch", repack=True)
    assert mapped_kinds(Engine.load(tiny(MIXED), None, kernels="torch"))
