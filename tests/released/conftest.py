import shutil

import pytest

from tests.released.cases import STORED, prepare


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working folder, with a copy of every stored file."""
    prepare(tmp_path)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
