"""The product on the lowest release of each dependency that pyproject.toml admits."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pandas as pd
import pytest
from packaging.version import Version

from spec import Engine, Run
from tests.serving import CHAT, started
from tests.support import ROOT, command

pytestmark = pytest.mark.slow

LOWEST = ROOT / ".venv" / "lowest"


@pytest.fixture(scope="module")
def lowest():
    if not LOWEST.exists():
        pytest.skip("needs `make slow-tools`")
    return {"PYTHONPATH": f"{ROOT}{os.pathsep}{LOWEST}"}


def test_those_releases_are_the_ones_that_load(lowest):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounds = {found[1]: Version(found[2]) for line in listed if (found := re.match(r"([\w-]+)>=([\d.]+)", line))}
    del bounds["torch"]
    code = f"from importlib.metadata import version; print(*map(version, {[*bounds]}))"
    versions = subprocess.check_output([sys.executable, "-c", code], env=lowest, text=True).split()
    assert len(bounds) == len(listed) - 2 and [*map(Version, versions)] == [*bounds.values()]


@pytest.mark.hub
def test_the_main_job(lowest, smollm2, tmp_path):
    pd.DataFrame({"prompt": ["Name three fruits."]}).to_parquet(tmp_path / "p.parquet")
    line = "+experiment=glm_dspark", "prompts=p.parquet", "max_new_tokens=8", "repeats=1", "out=o"
    result = command(*line, cwd=tmp_path, env=lowest)
    assert result.returncode == 0, result.stderr
    assert [curve["identical"] for curve in Run(tmp_path / "o").summary["curves"]] == [True, True]
    assert (tmp_path / "o" / "report.html").exists()


def test_tables_of_prompts(lowest, tmp_path):
    (table := pd.DataFrame({"prompt": ["Café?"]})).to_csv(tmp_path / "p.csv")
    table.to_excel(tmp_path / "p.xlsx")
    code = "from pathlib import Path; from spec.prompts.files import read_prompts as read; "
    code += "assert [read(Path(name))[0].content for name in ('p.csv', 'p.xlsx')] == ['Café?'] * 2"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=lowest, check=True)


def test_the_server(lowest, llama, tmp_path):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    text = Engine.load(llama, None).generate("Hi", max_new_tokens=8).text
    with started(f"target.path={llama}", "drafter=ngram", "server.name=m", cwd=tmp_path, env=lowest) as (_, client):
        assert client(CHAT, body)[1]["choices"][0]["message"]["content"] == text
        events = client(CHAT, body | {"stream": True})[1]
        assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == text
        reply = client(CHAT, body | {"json_schema": {"type": "boolean"}})[1]
        assert isinstance(json.loads(reply["choices"][0]["message"]["content"]), bool)
        assert client(CHAT, body, headers={"Origin": "http://example.com"})[0] == 403
        assert client(CHAT, body, headers={"Host": "[::1]:8000"})[0] == 200
