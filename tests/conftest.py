import logging
import os
import sys
import uuid

import pytest
import torch

from drafter.adapt import store
from spec import UserError, run
from target.checkpoint.hub import locate
from target.models.standin import SOURCE
from tests import sanitizer
from tests.support import save_model

if not os.environ.get("SPEC_GPU"):
    collect_ignore = ["test_gpu.py"]
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers can import Triton
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, and spinning threads would fight over it
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ["SPEC_KEEP_GIB"] = "0"  # so that the tests' models stay out of the user's cache
if sanitizer.ACTIVE:
    sanitizer.allocate_apart()

SLOWEST = ["test_conformance", "test_triton", "test_rehearsal", "test_kernels", "test_standin", "test_ranks"]
DRAWING = [f"test_{name}" for name in "charts report sweep text train replay files gpu project".split()]


def pytest_collection_modifyitems(items):
    """A test that downloads is slow. Workers take whole files, so the long ones start first."""
    for item in items:
        if item.get_closest_marker("hub"):
            item.add_marker("slow")
    items.sort(key=lambda item: [*SLOWEST, item.path.stem].index(item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI sets SPEC_NO_SKIPS, so that a missing tool or input cannot hide a test."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("SPEC_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"SPEC_NO_SKIPS forbids this skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return (yield from pytest_runtest_makereport())


@pytest.fixture(autouse=True)
def no_adapted_drafters(tmp_path_factory, monkeypatch):
    """Each test has a store of its own, so none finds the drafters of another, or of whoever runs it."""
    folder = tmp_path_factory.getbasetemp() / "stores" / uuid.uuid4().hex
    monkeypatch.setattr(store, "cache_folder", lambda: folder)


@pytest.fixture(autouse=True)
def charts_are_drawn_only_where_they_are_tested(request, monkeypatch):
    """Elsewhere they are laid out, and their files are stubs. Drawing would take a tenth of the whole run."""
    if request.path.stem not in DRAWING:
        monkeypatch.setattr("experiments.report.figures.rendered", lambda figure, format: format.encode())


@pytest.fixture(autouse=True)
def a_gpus_new_tensors_hold_nan(monkeypatch):
    """So a kernel that reads what no other has written fails in the interpreter too."""
    if launcher := sys.modules.get("target.kernels.cuda.launcher"):

        def empty(ops, *shape, dtype=None, own=launcher.Launcher.empty):
            tensor = own(ops, *shape, dtype=dtype)
            fresh = ops.interpreted and tensor.is_floating_point() and tensor.numel() < 1 << 22
            return tensor.fill_(torch.nan) if fresh else tensor

        monkeypatch.setattr(launcher.Launcher, "empty", empty)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("llama"), "Llama")
    return folder


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("glm"), "GlmMoeDsa")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    try:
        return locate(SOURCE, "target.path")
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in this process, from an empty folder. Returns its error, or None."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["spec.run", *map(str, arguments)])
        level, handlers = logging.root.level, [*logging.root.handlers]
        try:
            run.main()
        except SystemExit as stop:
            return stop.code
        finally:
            logging.root.setLevel(level)  # Hydra's own flags change these
            logging.root.handlers = handlers
            for package in run.PACKAGES:
                logging.getLogger(package).handlers.clear()

    return call
