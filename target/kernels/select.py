"""Chooses the fastest kernels that this machine can build and that agree with the reference kernels."""

import functools
import logging
import os
import sys
from collections.abc import Callable

import gguf
import torch

from target.base.errors import UserError, check_least
from target.checkpoint.kinds import GGML
from target.checkpoint.weight import Weight
from target.kernels.checks.cases import case_named, disagreement
from target.kernels.cpu.build import INSTRUCTION_SETS, BuildError, load_library, runnable
from target.kernels.cpu.ops import CpuKernels
from target.kernels.keeping import KeepingKernels
from target.kernels.names import check_kernels_name
from target.kernels.ops import Kernels
from target.machine.limits import default_threads
from target.machine.names import TRITON

log = logging.getLogger(__name__)


def select_kernels(
    name: str = "auto",
    threads: int | None = None,
    exact: bool = False,
    device: torch.device = Kernels.device,
    cache: str = "f32",
) -> Kernels:
    check_kernels_name(name)
    check_least("threads", threads, 1)
    if name in INSTRUCTION_SETS and device.type != "cpu":
        raise UserError(f"kernels={name} is for a CPU, and the device is {device.type}. Drop one of the two.")
    if name == "torch" or device.type == "mps":
        kernels = Kernels(device=device)
    elif name in TRITON or device.type == "cuda":
        host = functools.cache(lambda: select_kernels("auto", threads, exact))
        kernels = triton_kernels(device, host, fuses=name != "triton_unfused")
    else:
        kernels = cpu_kernels(name, threads)
    kernels.exact, kernels.must_be_tuned = exact, name != "torch"
    # A GPU rounds keys and values to bfloat16 for its products anyway.
    kernels.cache = cache if cache != "auto" else "bf16" if device.type == "cuda" else "f16"
    return kernels


def triton_kernels(device: torch.device, host: Callable[[], Kernels], fuses: bool) -> Kernels:
    """Loads the Triton kernels. Without a GPU they run in Triton's interpreter, which is right but very slow."""
    if device.type == "cpu":
        if "triton.language" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
            raise UserError("Triton is loaded already, so it cannot interpret. Start with TRITON_INTERPRET=1 set.")
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        from target.kernels.checks.guard import GuardedKernels
    except ImportError as error:
        raise UserError(f"The Triton kernels cannot be loaded ({error}). Install triton, or use device=cpu.") from error
    return GuardedKernels(device, host, fuses)


def triton_problem(device: torch.device) -> str | None:
    """Says why Triton cannot run even its simplest kernel on this GPU, or returns None if it can."""
    try:
        return disagreement(case_named("add"), select_kernels(device=device).unguarded())
    except UserError as error:
        return str(error)


def cpu_kernels(name: str, threads: int | None) -> Kernels:
    threads = threads or default_threads()
    if name != "auto":
        if name not in runnable():
            raise UserError(f"kernels={name}: this CPU lacks those instructions. It can run {', '.join(runnable())}.")
        return checked(name, threads)
    try:
        for candidate in runnable():
            try:
                return checked(candidate, threads)
            except BuildError as error:
                log.warning("Passing over the %s kernels. %s", candidate, error)
    except BuildError as error:
        log.warning("%s", error)
    log.warning("Falling back to the reference kernels: they are several times slower, which flatters any speedup.")
    return Kernels()


def checked(name: str, threads: int) -> CpuKernels:
    """Loads the C kernels and checks those that differ most between instruction sets, as each user compiles them."""
    kernels, reference = KeepingKernels(name, load_library(name), threads), Kernels()
    x, weight = torch.randn(2, 19, 64, generator=torch.Generator().manual_seed(0))
    blocks = Weight(gguf.quantize(weight.numpy(), GGML["q4_0"]).reshape(-1), 0, "q4_0", tuple(weight.shape))
    for source, quant, repack in ((weight, "q8_0", False), (blocks, "none", False), (blocks, "none", True)):
        ours, theirs = (ops.linear(x, ops.pack(source, quant, repack)) for ops in (kernels, reference))
        if not torch.allclose(ours, theirs, atol=1e-3):
            raise BuildError(f"The {name} kernels disagree with the reference kernels. Try another compiler with CC.")
    return kernels
