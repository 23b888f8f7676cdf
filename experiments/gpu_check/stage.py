"""The process of one stage, and what every stage is given."""

import faulthandler
import logging
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from experiments.gpu_check.results import Results
from experiments.gpu_check.runner import STARTING

if TYPE_CHECKING:
    from target.kernels.checks.guard import GuardedKernels

SHARE = 4  # stages that run together have a quarter of the cores each, so that their compilers do not swamp the host

Real = TypeVar("Real")
Tiny = TypeVar("Tiny")


class NotRun(Exception):
    """The stage lacks something."""


class Skipped(Exception):
    """The stage does not apply to this machine."""


class Setup:
    """A stage's device, its scratch folder, and its way to report."""

    def __init__(self, name: str, results: Results, scratch: Path) -> None:
        self.name, self.results, self.scratch, self.rehearsal = name, results, scratch, results.rehearsal
        self.device = "cpu" if self.rehearsal else "cuda:0"

    def sized(self, real: Real, tiny: Tiny) -> Real | Tiny:
        return tiny if self.rehearsal else real

    def has_gib(self, gib: float) -> bool:
        """Returns whether the GPU is that large."""
        import torch

        return not self.rehearsal and torch.cuda.get_device_properties(0).total_memory >= gib * (1 << 30)

    def note(self, **values: object) -> None:
        """A `headline` goes into the verdict."""
        self.results.append(self.name, **values)

    def starting(self, name: str) -> None:
        print(f"\n{STARTING}{name}", flush=True)

    def check(self, name: str, problem: Callable[[], object]) -> bool:
        """`problem()` says what is wrong, if anything. A check that raises fails, and the next still runs."""
        self.starting(name)
        try:
            found = problem()
        except (NotRun, Skipped, ModuleNotFoundError):
            raise
        except Exception as error:
            traceback.print_exc()
            found = f"{type(error).__name__}: {(str(error).strip() or '?').splitlines()[-1]}"
        self.note(check=name, problem=found or None)
        return not found

    def kernels(self, number: int = 0) -> "GuardedKernels":
        """As a run gets them: guarded, and on that GPU or in the interpreter."""
        import torch
        import triton  # noqa: F401, as the engine would report its absence in other words

        from target.kernels.select import select_kernels

        device = torch.device("cpu") if self.rehearsal else torch.device("cuda", number)
        return cast("GuardedKernels", select_kernels("triton", device=device, cache="bf16"))


def need_a_gpu() -> None:
    from target.base.errors import UserError
    from target.machine.devices import find_devices

    try:
        find_devices("cuda:0")
    except UserError as error:
        raise NotRun(str(error.__cause__ or error)) from error


def keep_to_a_share(place: int) -> None:
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) >= 2 * SHARE:
        os.sched_setaffinity(0, allowed[place % SHARE :: SHARE])


def main(name: str, function: str, out: str, run: str, scratch: str, rehearsal: str, place: str) -> None:
    """`place` is -1 for a stage that runs alone."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(level=logging.WARNING)
    setup = Setup(name, Results(Path(out), run, rehearsal == "1"), Path(scratch))
    if setup.rehearsal and name != "compile":
        os.environ["TRITON_INTERPRET"] = "1"
    if int(place) >= 0 and sys.platform == "linux":
        keep_to_a_share(int(place))
    try:
        if not setup.rehearsal:
            need_a_gpu()
        pkgutil.resolve_name(function)(setup)
    except ModuleNotFoundError as error:
        setup.note(not_run=f"it needs the package {(error.name or str(error)).partition('.')[0]}")
    except NotRun as error:
        setup.note(not_run=str(error))
    except Skipped as error:
        setup.note(skipped=str(error))
    except Exception as error:
        traceback.print_exc()
        setup.note(check="the stage", problem=f"{type(error).__name__}: {str(error).strip()[:300]}")


if __name__ == "__main__":
    pkgutil.resolve_name(f"{__package__}.stage:main")(*sys.argv[1:])  # so that there is one NotRun
