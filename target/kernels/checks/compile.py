"""Compiles every kernel at GLM-5.2's sizes for a GPU that need not be here, and reports what each takes.

    python -m target.kernels.checks.compile sm_90 [OPERATION ...]

It prints a JSON line for each. Triton cannot compile in a process that interprets, so callers start one for this.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from target.kernels.checks.cases import Case, all_cases, selected
from target.kernels.checks.examples import PREFILL, REAL
from target.kernels.cuda.graphs import Launch
from target.kernels.cuda.nvrtc import CudaKernel
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.tiles import default_tiles
from target.kernels.cuda.workers import compile_launch
from target.machine.names import ARCHITECTURES

SPILLING = ("gfx1151",)  # its matrix instructions hold each factor twice, so a run of weights outgrows its registers


def absent_kernels(architecture: str, fuses: bool = True) -> TritonKernels:
    """Returns kernels that make the launches that a GPU of that architecture would, on tensors with no values."""
    ops = TritonKernels(torch.device("meta"), default_tiles(architecture), fuses)
    ops.architecture, ops.cache = architecture, "bf16"
    ops.overlaps = not ops.amd and int(architecture.removeprefix("sm_")) >= 90
    return ops


def list_cases(ops: TritonKernels, cases: Iterable[Case]) -> set[str]:
    """Returns the kernels that the cases launch on the GPU of `ops`, found on tensors that hold no values."""
    absent = ops.twin(torch.device("meta"))
    absent.listing = set()
    for case in cases:
        case.prepare(absent)()
    return absent.listing


class Binary(NamedTuple):
    """A compiled kernel: a cubin or, for AMD, its assembly."""

    code: bytes | str
    shared: int  # bytes of shared memory


def binary_of(launch: Launch, architecture: str) -> Binary:
    if isinstance(launch.kernel, CudaKernel):
        return Binary(launch.kernel.cubin(architecture, launch.options), launch.options["shared"])
    compiled = compile_launch(launch, architecture)
    return Binary(compiled.asm["amdgcn" if architecture.startswith("gfx") else "cubin"], compiled.metadata.shared)


def dump(cubin: bytes, what: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}  # for nvdisasm
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool, f"--dump-{what}", file.name], env=environment, text=True)


def resources(binary: Binary) -> dict[str, int]:
    if isinstance(binary.code, str):
        usage = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s*(\d+)", binary.code))
        registers, spilled = usage["vgpr_count"], usage["private_segment_fixed_size"]
    else:
        usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(binary.code, "resource-usage")))
        registers, spilled = usage["REG"], usage["STACK"]
    return {"registers": int(registers), "spilled": int(spilled), "shared": binary.shared}


def compile_all(architecture: str, only: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    ops, seen = absent_kernels(architecture), set()
    for case in (case for sizes in (REAL._replace(rows=1), REAL, PREFILL) for case in selected(all_cases(sizes), only)):
        ops.launches = []
        case.prepare(ops)()
        for launch in ops.launches:
            report: dict[str, Any] = {"case": case.name, "kernel": launch.kernel.__name__, "rows": case.rows}
            try:
                binary = binary_of(launch, architecture)
            except Exception as error:  # the compiler's stages share no narrower type
                yield report | {"problem": f"does not compile: {str(error).strip()[-300:]}"}
                continue
            if binary in seen:
                continue
            seen.add(binary)
            report |= resources(binary)
            crowded = report["shared"] > ARCHITECTURES[architecture]
            spills = report["spilled"] and case.rows < PREFILL.rows and architecture not in SPILLING
            remark = f"spills {report['spilled']} bytes of registers, which costs speed" if spills else None
            yield report | {"problem": "needs too much shared memory" if crowded else None, "remark": remark}


if __name__ == "__main__":
    for line in compile_all(sys.argv[1], sys.argv[2:]):
        print(json.dumps(line), flush=True)
