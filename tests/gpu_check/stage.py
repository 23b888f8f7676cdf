"""The process of one stage, and what every stage is given."""

import faulthandler
import importlib
import logging
import os
import signal
import sys
import traceback
from pathlib import Path

from tests.gpu_check.results import Results
from tests.gpu_check.runner import STARTING
from tests.gpu_check.stages import PACK, ROOT, STAGES


class NotRun(Exception):
    """The stage lacks something."""


class Setup:
    def __init__(self, name, results, scratch):
        self.name, self.results, self.scratch, self.rehearsal = name, results, scratch, results.rehearsal
        self.device = "cpu" if self.rehearsal else "cuda:0"

    def sized(self, real, tiny):
        return tiny if self.rehearsal else real

    def note(self, **values):
        """A `headline` goes into the verdict."""
        self.results.append(self.name, **values)

    def starting(self, name):
        print(f"\n{STARTING}{name}", flush=True)

    def check(self, name, problem):
        """`problem()` says what is wrong, if anything. A check that raises fails, and the next still runs."""
        self.starting(name)
        try:
            found = problem()
        except (NotRun, ModuleNotFoundError):
            raise
        except Exception as error:
            traceback.print_exc()
            found = f"{type(error).__name__}: {(str(error).strip() or '?').splitlines()[-1]}"
        self.note(check=name, problem=found or None)
        return not found

    def kernels(self, number=0):
        """As a run gets them: guarded, and on that GPU or in the interpreter."""
        import torch
        import triton  # noqa: F401, as the engine would report its absence in other words

        from target.kernels.select import select_kernels

        device = torch.device("cpu") if self.rehearsal else torch.device("cuda", number)
        return select_kernels("triton", device=device, cache="bf16")

    def packed(self, name):
        if not (PACK / name).exists():
            raise NotRun(f"it needs {name} from the pack. Run --pack on a machine with a network")
        return PACK / name

    def golden(self):
        """The tiny GLM."""
        folder = Path(os.environ.get("SPEC_SHARED") or ROOT.parent / "shared") / "golden/glm-tiny"
        return folder if folder.exists() else self.packed("shared/golden/glm-tiny")


def need_a_gpu():
    from target.base.errors import UserError
    from target.machine.devices import find_devices

    try:
        find_devices("cuda:0")
    except UserError as error:
        raise NotRun(str(error.__cause__ or error)) from error


def main(name, out, run, scratch, rehearsal):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(level=logging.WARNING)
    setup = Setup(name, Results(Path(out), run, rehearsal == "1"), Path(scratch))
    if setup.rehearsal and name != "compile":
        os.environ["TRITON_INTERPRET"] = "1"
    module, _, function = STAGES[name].function.partition(":")
    try:
        if not setup.rehearsal:
            need_a_gpu()
        getattr(importlib.import_module(f"tests.gpu_check.{module}"), function)(setup)
    except ModuleNotFoundError as error:
        setup.note(not_run=f"it needs the package {(error.name or str(error)).partition('.')[0]}")
    except NotRun as error:
        setup.note(not_run=str(error))
    except Exception as error:
        traceback.print_exc()
        setup.note(check="the stage", problem=f"{type(error).__name__}: {str(error).strip()[:300]}")


if __name__ == "__main__":
    importlib.import_module("tests.gpu_check.stage").main(*sys.argv[1:])  # so that there is one NotRun
