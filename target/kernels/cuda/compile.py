"""Compiles every kernel at GLM-5.2's sizes for a GPU that need not be here, and reports what each takes.

    python -m target.kernels.cuda.compile sm_90 [OPERATION ...]

It prints a JSON line for each. Triton cannot compile in a process that interprets, so callers start one for this.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import triton

from target.devices import ARCHITECTURES
from target.kernels.cases import PREFILL, REAL, Case, all_cases, selected
from target.kernels.cuda.ops import TritonKernels, tiles_for
from target.kernels.cuda.workers import compile_launch


def absent_kernels(architecture: str) -> TritonKernels:
    """Returns kernels that make the launches that a GPU of that architecture would, on tensors with no values."""
    ops = TritonKernels(torch.device("meta"), tiles_for(ARCHITECTURES[architecture]))
    ops.architecture, ops.overlaps, ops.cache = architecture, int(architecture.removeprefix("sm_")) >= 90, "bf16"
    return ops


def list_cases(ops: TritonKernels, cases: Iterable[Case]) -> set[str]:
    """Returns the kernels that the cases launch on the GPU of `ops`, found on tensors that hold no values."""
    hollow = TritonKernels(torch.device("meta"), ops.tiles)
    hollow.exact, hollow.cache, hollow.overlaps, hollow.listing = ops.exact, ops.cache, ops.overlaps, set()
    for case in cases:
        case.prepare(hollow)()
    return hollow.listing


def resources(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        line = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        listing = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    usage = dict(re.findall(r"(REG|STACK):(\d+)", listing))
    return {"registers": int(usage["REG"]), "spilled": int(usage["STACK"]), "shared": compiled.metadata.shared}


def compile_all(architecture: str, only: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    ops, seen = absent_kernels(architecture), set()
    for case in (case for sizes in (REAL._replace(rows=1), REAL, PREFILL) for case in selected(all_cases(sizes), only)):
        ops.launches = []
        case.prepare(ops)()
        for launch in ops.launches:
            report: dict[str, Any] = {"case": case.name, "kernel": launch.kernel.__name__, "rows": case.rows}
            try:
                compiled = compile_launch(launch, architecture)
            except Exception as error:  # the compiler's stages share no narrower type
                yield report | {"problem": f"does not compile: {str(error).strip()[-300:]}"}
                continue
            if compiled.hash in seen:
                continue
            seen.add(compiled.hash)
            report |= resources(compiled)
            problems = {
                "needs too much shared memory": report["shared"] > ARCHITECTURES[architecture],
                "spills registers": report["spilled"] and case.rows < PREFILL.rows,
            }
            yield report | {"problem": next((problem for problem, found in problems.items() if found), None)}


if __name__ == "__main__":
    for line in compile_all(sys.argv[1], sys.argv[2:]):
        print(json.dumps(line), flush=True)
