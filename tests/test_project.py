"""The layout, the wheel and the notebooks."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter

import nbformat
import pytest
from nbclient import NotebookClient

import spec
from spec import Policy, Rule
from spec.verify import RULES
from target.models.architecture import Architecture
from target.models.registry import FAMILIES
from target.models.target import Target
from tests.support import PAIR, ROOT

ORDER = ["target", "drafter", "spec", "experiments"]
# A room imports only from its own level, and from those before it.
LEVELS = {
    "spec": "reply; verify policy engine; loading prompts results bench; api server selftest; cli tasks; run __init__",
    "target": "__init__; base; machine text step; checkpoint; kernels; offload state; layers; models; parallel",
}


def imports_of(file):
    """The dotted names that a file imports. `from a import b` gives a.b."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]
    return names + [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]


@pytest.mark.parametrize("package", ORDER)
def test_imports_run_one_way(package):
    for file in (ROOT / package).rglob("*.py"):
        forbidden = {"transformers", *ORDER[ORDER.index(package) + 1 :]}
        forbidden |= set() if file == ROOT / "spec" / "run.py" else {"hydra"}
        assert not forbidden & {name.partition(".")[0] for name in imports_of(file)}, file


@pytest.mark.parametrize("package", LEVELS)
def test_imports_run_one_way_between_rooms(package):
    level = {room: number for number, rooms in enumerate(LEVELS[package].split(";")) for room in rooms.split()}
    assert len(list((ROOT / package).glob("*.py"))) <= 8
    for file in (ROOT / package).rglob("*.py"):
        own = file.relative_to(ROOT / package).parts[0].removesuffix(".py")
        for name in (name for name in imports_of(file) if name.startswith(f"{package}.")):
            assert level[name.split(".")[1]] <= level[own], (file, name)


def test_no_modules_import_each_other_in_a_circle():
    """Imports for annotations count, and so do those inside functions."""
    files = (file for package in ORDER for file in (ROOT / package).rglob("*.py"))
    imports = {".".join(file.relative_to(ROOT).with_suffix("").parts): imports_of(file) for file in files}
    graph = {own: {n if n in imports else n.rpartition(".")[0] for n in names} for own, names in imports.items()}
    assert set(TopologicalSorter(graph).static_order()) > imports.keys()


@pytest.mark.parametrize(
    "code, absent",
    [
        ("from spec import Run, Runs; Runs('tests/golden/released/finished').rounds", "torch drafter target.models"),
        ("import spec.bench.metrics, spec.bench.verdict", "torch drafter target"),
        ("import spec.results.journal", "spec.engine.loop"),
    ],
)
def test_results_and_metrics_load_no_model_code(code, absent):
    check = f"{code}; import sys; assert not sys.modules.keys() & {absent.split()}"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_only_its_own_module_asks_which_rule_policy_or_family_it_has():
    assert spec.Engine and spec.Auto  # which import every subclass
    bases = Rule, Policy, Architecture, Target
    classes = [kind for base in bases for kind in subclasses(base) if kind.__module__.partition(".")[0] in ORDER]
    assert {"Ratio", "Auto", "Glm", "Qwen3Moe", "Foreign", "Adapted"} < {kind.__name__ for kind in classes}
    homes = {kind.__name__: kind.__module__ for kind in classes}
    homes |= dict.fromkeys(RULES, "spec.verify") | {"fixed": "spec.policy", "threshold": "spec.cli.settings"}
    homes |= {name: family.architecture.__module__ for name, family in FAMILIES.items()}
    del homes["llama"], homes["block"]  # which also name a tokenizer and a size, as "auto" names much else
    for file in (file for package in ORDER for file in (ROOT / package).rglob("*.py")):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            asks = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass")
            if asks or isinstance(node, ast.Compare):
                words = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
                names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and part.id[0].isupper()]
                assert all(module.startswith(homes.get(name, "")) for name in (*words, *names)), (file, node.lineno)


def subclasses(base):
    return [kind for child in base.__subclasses__() for kind in (child, *subclasses(child))]


def test_every_export_resolves_and_every_public_class_says_what_it_is():
    assert all(getattr(spec, name).__name__ == name for name in spec.__all__)
    for file in (file for package in ORDER for file in (ROOT / package).rglob("*.py")):
        classes = [node for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef)]
        assert [node.name for node in classes if not ast.get_docstring(node)] == [], file


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs Python in a folder outside the checkout, where the packages come from the wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    source, site = folder / "source", folder / "site"
    for package in (*ORDER, "conf"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    files = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        wheel.extractall(site)

    def python(*arguments, cwd):
        environment = os.environ | {"PYTHONPATH": str(site)}
        result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert python("-c", "import spec; print(spec.__file__)", cwd=folder).startswith(str(site))
    return python


@pytest.mark.slow
def test_the_wheel_runs_the_main_job(installed, tmp_path):
    paths = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"
    installed(
        "-m", "spec.run", "+experiment=glm_dspark", *paths, "prompt_ids=[1]", "max_new_tokens=8", "out=o", cwd=tmp_path
    )
    assert (tmp_path / "o" / "report.html").exists()


@pytest.mark.slow
def test_the_wheel_has_the_gpu_check(installed, tmp_path):
    assert "2 passed" in installed("-m", "experiments.gpu_check", "--rehearse", "versions,download", cwd=tmp_path)
    assert (tmp_path / "runs/gpu-check/report.json").exists()


@pytest.mark.slow
def test_the_wheel_describes_its_settings(installed, tmp_path):
    assert "The port to listen on" in installed("-m", "spec.run", "task=serve", "--help", cwd=tmp_path)


@pytest.mark.slow
def test_the_examples_run_against_the_wheel(installed, tmp_path):
    for file in shutil.copytree(ROOT / "examples", tmp_path / "examples").glob("*.py"):
        assert len(file.read_text().splitlines()) <= 40
        assert all(
            name.removeprefix("spec.") in spec.__all__ for name in imports_of(file) if name.split(".")[0] in ORDER
        )
    installed("examples/fit_linear_drafter.py", PAIR / "target", "linear.safetensors", cwd=tmp_path)
    line = f"--multirun --config-dir examples task=bench target.path={PAIR / 'target'} prompt_ids=[1,2] repeats=1 out=o"
    own = "drafter=linear drafter.options.block=6 policy=fixed,likely verify=match,top_k"
    installed("-m", "spec.run", *line.split(), *own.split(), cwd=tmp_path)
    runs = {(run.summary["policy"], run.summary["rule"]): run for run in spec.Runs(tmp_path / "o").runs.values()}
    fixed, learning, lossy = runs["fixed", "match"], runs["likely", "match"], runs["fixed", "topk"]
    assert fixed.summary["identical"] and fixed.summary["accepted_by_position"][0] > 0.2  # chance gives 1 in 48
    drafted = learning.rounds["drafted"]
    assert learning.summary["identical"] and drafted[0] == 6 and drafted[-20:].mean() < 5
    assert lossy.summary["lossy"] and lossy.summary["accepted_length"] > fixed.summary["accepted_length"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("quickstart", marks=pytest.mark.hub), "speedup", "speeds"])
def test_notebooks_run_on_the_bundled_run(cli, tmp_path, monkeypatch, request, name):
    if name == "quickstart":
        request.getfixturevalue("smollm2")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("SPEC_RUN", raising=False)
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    pair = f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"
    assert cli("task=replay", *pair, "prompt_ids=[1]", "max_new_tokens=20", "out=runs/replay") is None  # is passed over
    notebook = nbformat.read(folder / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(folder)}}).execute()
    kinds = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"image/png", "text/html"} <= kinds


@pytest.mark.slow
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


@pytest.mark.slow
def test_ci_fails_a_test_that_skips(tmp_path):
    (file := tmp_path / "test_tool.py").write_text("import pytest\ndef test_tool(): pytest.skip('needs a tool')\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", file]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"SPEC_NO_SKIPS": "1"}, capture_output=True, text=True)
    assert done.returncode == 1 and "SPEC_NO_SKIPS forbids this skip" in done.stdout
