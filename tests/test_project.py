"""The layout, the wheel and the notebooks."""

import ast
import shutil
import subprocess
import sys
import zipfile

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import PAIR, ROOT, command

ORDER = ["target", "drafter", "spec", "experiments"]


@pytest.mark.parametrize("package", ORDER)
def test_imports_run_one_way(package):
    for file in (ROOT / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        forbidden = {"transformers", *ORDER[ORDER.index(package) + 1 :]} | (
            {"hydra"} if file.name != "run.py" else set()
        )
        assert not forbidden & {name.partition(".")[0] for name in names}, file


def test_the_wheel_is_whole_and_runs_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for package in (*ORDER, "conf"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    files = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        wheel.extractall(site)
    paths = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"
    result = command(
        "+experiment=glm_dspark", *paths, "prompt_ids=[1]", "out=o", cwd=tmp_path, env={"PYTHONPATH": str(site)}
    )
    assert result.returncode == 0 and (tmp_path / "o" / "report.html").exists(), result.stderr


@pytest.mark.parametrize("name", [pytest.param("quickstart", marks=pytest.mark.hub), "speedup"])
def test_notebooks_run_on_the_bundled_run(tmp_path, monkeypatch, request, name):
    if name == "quickstart":
        request.getfixturevalue("smollm2")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("SPEC_RUN", raising=False)
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    notebook = nbformat.read(folder / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(folder)}}).execute()
    kinds = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"image/png", "text/html"} <= kinds


@pytest.mark.hub
@pytest.mark.parametrize("name", ["forecast", "drafters", "new_drafter"])
def test_the_other_notebooks_cells_run(monkeypatch, smollm2, name):
    """In this process, as a kernel takes long to start."""
    import matplotlib.pyplot as plt

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    plt.switch_backend("agg")
    cells, names = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4).cells, {}
    for cell in cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    assert plt.gca().has_data()
    plt.close("all")
