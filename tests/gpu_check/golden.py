"""The stages that read the golden cases."""

import os
from importlib.util import find_spec

from experiments.gpu_check.commands import sweep
from experiments.gpu_check.runner import ROOT

PAIR = ROOT / "tests/golden/drafter/e2e_deepspec"


def pair(setup):
    """The main job on the tiny trained pair, whose drafts are often accepted."""

    def problem():
        summary, found = sweep(
            setup,
            "run",
            f"target.path={PAIR / 'target'}",
            f"drafter.path={PAIR}",
            "prompt_ids=[1,2]",
            "ignore_eos=true",
        )
        setup.note(accepted_length=summary["accepted_length"])
        return found

    setup.check("the main job on the tiny pair", problem)


class Reporter:
    """A pytest plugin."""

    def __init__(self, setup):
        self.setup = setup

    def pytest_runtest_logstart(self, nodeid):
        self.setup.starting(nodeid.partition("::")[2])

    def pytest_runtest_logreport(self, report):
        if report.skipped:  # it needs golden cases that the repository does not hold
            self.setup.note(left_out=report.nodeid.partition("::")[2])
        elif report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            problem = None if report.passed else (crash.message if crash else str(report.longrepr))[:300]
            self.setup.note(check=report.nodeid.partition("::")[2], problem=problem)


def tests(setup):
    import pytest
    import safetensors  # noqa: F401

    import spec  # noqa: F401, so that a missing package is named here, and not inside pytest

    os.environ["SPEC_GPU"] = setup.sized("1", "rehearse")
    os.environ.pop("SPEC_NO_SKIPS", None)
    options = setup.sized(["--numprocesses=4"] * bool(find_spec("xdist")), ["-k", "not offloading"])
    code = pytest.main(["tests/test_gpu.py", "-q", "-p", "no:cacheprovider", *options], [Reporter(setup)])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {code!r}")
