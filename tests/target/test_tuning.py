"""What a GPU's name and kind decide: its tuning table and its default tiles."""

import json
from types import SimpleNamespace

import pytest
import torch

from target.kernels.checks.cases import case_named
from target.kernels.checks.examples import REAL
from target.kernels.select import select_kernels
from target.machine.devices import find_devices

cuda = pytest.importorskip("target.kernels.cuda.ops")
tuning = pytest.importorskip("target.kernels.cuda.tuning")

GATE_UP, DOWN = "iq2_xxs 16x4096x6144", "q5_k 1x2048x6144 + q8_0 1x576x6144"


def table(*entries, gpu="GPU", version=1):
    listed = [{"name": name, "best": {"tiles": tiles, "seconds": {"1": 1e-5}}} for name, tiles in entries]
    return json.dumps({"format_version": version, "gpu": gpu, "defaults": {}, "entries": listed})


@pytest.fixture
def tables(monkeypatch, tmp_path):
    monkeypatch.setenv("SPEC_CACHE", str(tmp_path))
    (tmp_path / "tuning").mkdir()
    return tmp_path / "tuning"


@pytest.fixture
def gpu(monkeypatch):
    """Returns the kernels that a run gets on a GPU, moved to tensors that hold no values."""

    def kernels(name="auto", amd=None):
        facts = dict(major=9, minor=0, shared_memory_per_multiprocessor=65536 if amd else 233472, gcnArchName=amd)
        monkeypatch.setattr(torch.version, "hip", amd and "7.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**facts))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "zeros", lambda *_, **__: None)
            ops = select_kernels(name, device=find_devices("auto", name)[0], cache="auto")
        return ops.twin(torch.device("meta"))

    return kernels


def launches(ops, name):
    ops.launches = []
    case_named(name, REAL._replace(rows=1)).prepare(ops)()
    return {launch.kernel.__name__: launch for launch in reversed(ops.launches)}


def test_a_table_sets_the_tiles_of_its_own_gpu_and_matrices(tables, gpu, caplog):
    entries = (GATE_UP, {"warps": 16}), (DOWN, {"outputs": 32}), (DOWN, {"tall_rows": 64}), ("sample", {"chunks": 64})
    (tables / "ours.json").write_text("\ufeff" + table(*entries), encoding="utf-8")
    (tables / "theirs.json").write_text(table((GATE_UP, {"ahead": 4}), gpu="another"))
    ops = gpu()
    experts = launches(ops, "mixture iq2_xxs iq3_xxs")["experts"]
    assert (experts.options["WARPS"], experts.options["AHEAD"], experts.grid) == (16, 2, (16, 8))
    assert [launches(ops, name)["project"].options["OUTPUTS"] for name in ("fused project", "fused scores")] == [32, 64]
    assert launches(ops, "fused sample")["race_chunks"].grid == (64, 1) and ops.tuning[DOWN]["tall_rows"] == 64
    assert not gpu("triton_unfused").tuning and not caplog.text


@pytest.mark.parametrize(
    "text, cause",
    [
        (table(("sample", {"chunks": 64}))[:-9], "not valid JSON"),
        ("", "not valid JSON"),
        ("[]", "JSON object"),
        (table(version=2), "format_version"),
        (table(("sample", {"chunks": 48})), "entries.0.best.tiles.chunks"),
        (table(("sample", {"least_rows": 16})), "least_rows"),
        (table(("sample", None)), "entries.0.best.tiles"),
    ],
)
def test_a_damaged_table_is_ignored_with_a_warning(tables, caplog, text, cause):
    (tables / "damaged.json").write_text(text)
    (tables / "whole.json").write_text(table(("index", {"chunks": 16})))
    assert tuning.read_tuning("GPU") == {"index": {"chunks": 16}}
    (warning,) = caplog.messages
    assert "damaged.json is ignored" in warning and cause in warning


def test_a_rocm_build_gets_triton_with_nothing_of_nvidias(tables, gpu, caplog):
    ops = gpu(amd="gfx942:sramecc+:xnack-")
    found = launches(ops, "mixture iq2_xxs iq3_xxs")
    assert ops.architecture == "gfx942" and "experts" not in found and found["multiply"].options["ROWS"] == 16
    assert not {"launch_pdl", "maxnreg"} & set(found["multiply"].options) and not caplog.text
