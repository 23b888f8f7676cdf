"""Compiles and launches a kernel in CUDA C. A CUDA build of torch brings NVRTC, so no toolkit is needed.

On the CPU's tensors the same source is compiled as C, and runs on emulated warps.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from target.kernels.cpu.build import compile_library

EMULATED = "-O1 -x c -DEMULATED"  # the C compiler's flags

Defines = tuple[str, ...]


def checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any value."""
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


@functools.cache
def compile_cubin(source: Path, defines: Defines, architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    program = checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        options = [option.encode() for option in (f"--gpu-architecture={architecture}", "--fmad=false", *defines)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            said = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, said))
            reason = said.decode(errors="replace").strip("\0\n ").partition("\n")[0]
            raise RuntimeError(f"NVRTC cannot compile it for {architecture} ({reason})")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def load_function(cubin: bytes, name: str, shared_bytes: int, device: torch.device) -> Any:
    """Loads a kernel into the current context, which must be that device's. A module is never unloaded."""
    from cuda.bindings import driver

    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, most_shared, shared_bytes))
    return function


def launch_function(
    function: Any, grid: Sequence[int], threads: int, shared_bytes: int, stream: int, overlaps: bool, addresses: Any
) -> None:
    from cuda.bindings import driver

    config, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [early], int(overlaps)
    checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))


def defines_of(options: dict[str, Any]) -> Defines:
    return tuple(f"-D{name}={+value}" for name, value in options.items() if name.isupper())


class CudaKernel:
    """The kernel that its file is named for. It is launched as Triton's are, and options in capitals become macros."""

    def __init__(self, source: Path) -> None:
        self.source, self.__name__ = source, source.stem

    def cubin(self, architecture: str, options: dict[str, Any]) -> bytes:
        return compile_cubin(self.source, defines_of(options), architecture)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._run, grid)

    def _run(self, grid: tuple[int, ...], *arguments: Any, architecture: str, shared: int, **options: Any) -> None:
        values = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else ctypes.c_int(a) for a in arguments]
        addresses, device = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)), arguments[0].device
        if not architecture:
            flags = " ".join([EMULATED, *defines_of(options)])
            compile_library(self.source.name, flags, self.source.parent).launch(*grid, shared, addresses)
            return
        function = load_function(self.cubin(architecture, options), self.__name__, shared, device)
        stream = torch.cuda.current_stream(device).cuda_stream
        launch_function(function, grid, 32 * options["WARPS"], shared, stream, options["launch_pdl"], addresses)
