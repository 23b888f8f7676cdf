"""Packed weights that are kept between starts must be the bytes that packing would give, whatever befalls the file."""

import errno
import os
import random
import shutil
import time
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file

from spec import Engine, UserError
from target.base.files import locked
from target.checkpoint import kept
from target.kernels.cpu.ops import CpuKernels
from tests.support import TUNED, forward

TOKENS = [3, 1, 4, 1, 5]


@pytest.fixture
def model(llama, tmp_path, monkeypatch):
    """A tiny model that is kept as a large one would be."""
    monkeypatch.setenv(kept.LIMIT, "1")
    monkeypatch.setattr(kept, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(kept, "LEAST_BYTES", 1)
    monkeypatch.setattr("target.kernels.keeping.SETTLED_SECONDS", 0)
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def load(model, monkeypatch):
    """Returns the logits of a fresh load, and whether it packed any of the model's matrices."""

    def call(drafter=None, **options):
        packed, copy = [], CpuKernels._tiles
        with monkeypatch.context() as patch:
            patch.setattr(CpuKernels, "_tiles", lambda ops, *given: packed.append(ops.load) or copy(ops, *given))
            call.engine = Engine.load(model, drafter, **{"quant": "q8_0", "context": 32} | options)
        return forward(call.engine.target, TOKENS)[0], any(packed)

    return call


def files():
    return sorted(kept.folder().glob("*"))


def unkept(load, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setenv(kept.LIMIT, "0")
        return load(**options)[0]


@pytest.mark.parametrize("share", [0, 2], ids=["mapped", "copied"])
@pytest.mark.parametrize("quant", ["q8_0", "none"])
def test_the_second_load_packs_nothing_and_gives_the_same_bits(load, monkeypatch, quant, share):
    monkeypatch.setattr(kept, "HUGE_SHARE", share)
    expected, (fresh,) = unkept(load, monkeypatch, quant=quant), load.engine.target.head
    assert not files() and load(quant=quant)[1]
    logits, packed = load(quant=quant)
    assert torch.equal(logits, expected) and not packed and files()[0].stat().st_mode & 0o077 == 0
    (taken,) = load.engine.target.head
    assert torch.equal(taken.copy, fresh.copy) and torch.equal(taken.stored[:, 1:], fresh.stored[:, 1:])
    assert all(getattr(taken, f.name) == getattr(fresh, f.name) for f in fields(fresh) if f.name not in "copy stored")


def test_a_drafter_is_kept_apart_from_its_target(load, model):
    options = {"drafter_path": model, "drafter_quant": "q4_0"}
    assert load("model", **options)[1] and len(files()) == 2 and not load("model", **options)[1] and not load()[1]


@pytest.mark.parametrize("options", [{"quant": "q4_0"}, {"quant": "none", "dtype": "float32"}, {"kernels": "portable"}])
def test_other_settings_take_nothing_from_the_file(load, monkeypatch, options):
    load(kernels=TUNED[0])
    logits, packed = load(**options)
    assert torch.equal(logits, unkept(load, monkeypatch, **options))
    assert packed or options == {"kernels": TUNED[0]}


def test_new_kernels_replace_the_file(load, monkeypatch):
    load()
    monkeypatch.setattr("target.kernels.keeping.source_digest", lambda: "another release")
    assert load()[1] and not load()[1] and len(files()) == 1


def test_new_weights_of_the_same_size_and_time_are_noticed(load, model, monkeypatch):
    before, file = load()[0], model / "model.safetensors"
    status, tensors = file.stat(), load_file(file)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2
    save_file(tensors, other := model.with_name("other"), {"format": "pt"})
    file.write_bytes(other.read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    logits = load()[0]
    assert file.stat().st_size == status.st_size and len(files()) == 1
    assert torch.equal(logits, unkept(load, monkeypatch)) and not torch.equal(logits, before)


def test_a_file_that_was_just_written_is_not_kept(load, monkeypatch):
    monkeypatch.setattr("target.kernels.keeping.SETTLED_SECONDS", 3600)
    assert load()[1] and not files()


def test_a_damaged_file_is_packed_and_written_again(load, caplog):
    expected, (file,) = load()[0], files()
    whole, page = file.read_bytes(), kept.PAGE
    for data in (whole[:-1], whole[:page], b"", bytes(page) + whole[page:], bytes([whole[0] ^ 1]) + whole[1:]):
        file.unlink()  # as an earlier engine still has it mapped
        file.write_bytes(data)
        logits, packed = load()
        assert packed and torch.equal(logits, expected) and file.read_bytes() == whole
    assert "is damaged" in caplog.text


@pytest.mark.parametrize("share", [0, 2], ids=["mapped", "copied"])
def test_no_change_to_a_file_gives_other_bytes(tmp_path, monkeypatch, share):
    monkeypatch.setattr(kept, "HUGE_SHARE", share)
    monkeypatch.setattr(kept, "HUGE_PAGE", 2 * kept.PAGE)
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    shapes = {"a": (1, 3, 4112), "b": (2, 1, 16), "c": (1, 8, 4096)}
    matrices = {key: torch.randint(256, shape, generator=generator, dtype=torch.uint8) for key, shape in shapes.items()}
    kept.write(tmp_path / "whole", matrices)
    whole, page = (tmp_path / "whole").read_bytes(), kept.PAGE
    versions = [whole, whole[page : 2 * page] + whole[:page] + whole[2 * page :]]
    for at in [*chance.sample(range(len(whole)), 50), *range(len(whole) // page * page, len(whole))]:
        versions += [whole[:at], whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]]
    for number, data in enumerate(versions):
        (path := tmp_path / str(number)).write_bytes(data)
        file = kept.KeptFile(path, lambda size: torch.empty(size, dtype=torch.uint8))
        for key, matrix in matrices.items():
            assert number if (taken := file.take(key)) is None else torch.equal(taken, matrix)


def test_only_idle_files_give_way_and_the_oldest_first(model, monkeypatch):
    monkeypatch.setenv(kept.LIMIT, str(3.5 / 1024))

    def keep(name, days, size=1 << 20):
        kept.keep(path := kept.folder() / name, {"key": torch.zeros(size, dtype=torch.uint8)})
        if path.exists():
            os.utime(path, (used := time.time() - days * 24 * 3600, used))
        return "".join(file.name for file in files())

    assert [keep("a", 2), keep("b", 3), keep("c", 0)] == ["a", "ab", "abc"]
    assert [keep("d", 0, 3 << 20), keep("e", 0), keep("f", 0), keep("g", 0)] == ["abc", "ace", "cef", "cef"]


def test_a_disk_that_is_nearly_full_is_left_alone(load, monkeypatch):
    load()
    size, usage = files()[0].stat().st_size, shutil.disk_usage(kept.folder())
    files()[0].unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4 * size))
    assert load()[1] and not files()


def test_a_failed_write_or_another_writer_leaves_nothing(load, monkeypatch):
    with locked(kept.folder()):
        assert load()[1] and not files()

    def fill(path, matrices):
        path.write_bytes(b"half")
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(kept, "write", fill)
    assert load()[1] and not [*kept.folder().iterdir()]


@pytest.mark.parametrize("value", ["lots", "-1", "nan"])
def test_a_bad_limit_is_named(load, monkeypatch, value):
    monkeypatch.setenv(kept.LIMIT, value)
    with pytest.raises(UserError, match=f"SPEC_KEEP_GIB={value}"):
        load()
