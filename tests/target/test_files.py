"""What a power cut would leave: each save's system calls, in their order."""

import errno
import os
from pathlib import Path

import pytest
import torch

from target.base.files import append_line, atomic, write_text
from target.base.tensor_files import save_tensors
from tests.files import tiny


@pytest.fixture
def disk(monkeypatch):
    """Lists the inode and size of each file or folder that is synced, and the new name of each that is renamed."""
    events, fsync, replace = [], os.fsync, Path.replace

    def synced(descriptor):
        found = os.fstat(descriptor)
        events.append((found.st_ino, found.st_size))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(Path, "replace", lambda source, path: events.append(path.resolve()) or replace(source, path))
    return events


def whole(path):
    return path.stat().st_ino, path.stat().st_size


def inodes(events):
    return {event[0] for event in events if isinstance(event, tuple)}


def assert_lasts(events, path):
    """All its bytes are on the disk before it has its name, and that name is there afterwards."""
    at = events.index(path)
    assert {whole(part) for part in (path, *path.rglob("*"))} <= set(events[:at])
    assert path.parent.stat().st_ino in inodes(events[at:])


def test_a_file_lasts_and_so_do_the_folders_made_for_it(disk, tmp_path):
    write_text(text := tmp_path / "runs" / "one" / "summary.json", "{}")
    assert_lasts(disk, text)
    assert {folder.stat().st_ino for folder in (tmp_path, tmp_path / "runs")} <= inodes(disk)
    save_tensors(state := tmp_path / "state.safetensors", {"x": torch.ones(9)}, {})
    assert_lasts(disk, state)


def test_every_file_of_a_folder_lasts(disk, tmp_path):
    with atomic(folder := tmp_path / "drafter") as partial:
        (partial / "inner").mkdir(parents=True)
        (partial / "inner" / "weights").write_text("abc")
    assert_lasts(disk, folder)


def test_an_appended_line_lasts(disk, tmp_path):
    for value in range(2):
        append_line(path := tmp_path / "unfinished.jsonl", value)
        assert whole(path) in disk and tmp_path.stat().st_ino in inodes(disk)


@pytest.mark.slow
def test_a_converted_file_lasts(disk, cli, tmp_path):
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    assert_lasts(disk, tmp_path / "m.gguf")


def test_a_disk_that_fails_keeps_the_old_state_and_one_that_cannot_sync_is_still_used(tmp_path, monkeypatch):
    def answer(code):
        def fsync(descriptor):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, "fsync", fsync)

    answer(errno.EINVAL)
    write_text(path := tmp_path / "file", "1\n")
    answer(errno.ENOSPC)
    for save in (write_text, append_line):
        with pytest.raises(OSError, match="No space"):
            save(path, "2")
    assert path.read_text() == "1\n" and [*tmp_path.iterdir()] == [path]
