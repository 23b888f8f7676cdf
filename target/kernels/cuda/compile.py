"""Compiles every kernel at GLM-5.2's sizes for a card that need not be here, and reports what each takes.

    python -m target.kernels.cuda.compile sm_90 [OPERATION ...]

It prints a JSON line for each. Triton cannot compile in a process that interprets, so callers start one for this.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from target.devices import ARCHITECTURES
from target.kernels.cases import PREFILL, REAL, all_cases, selected
from target.kernels.cuda.graphs import Launch
from target.kernels.cuda.ops import TritonKernels

POINTERS = {torch.float32: "*fp32", torch.int64: "*i64", torch.int32: "*i32", torch.uint8: "*u8"}


def specialise(launch: Launch) -> tuple[dict[str, str], dict[str, Any], dict[tuple[int], list[Any]], dict[str, Any]]:
    """Signature, constants, attributes and options, as Triton's launcher would find them."""
    signature, constants, attributes, options = {}, {}, {}, dict(launch.options)
    for n, parameter in enumerate(launch.kernel.params):
        value = launch.arguments[n] if n < len(launch.arguments) else options.pop(parameter.name)
        special = not parameter.do_not_specialize and not isinstance(value, float)
        if parameter.is_constexpr or value is None or (special and isinstance(value, int) and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        if isinstance(value, Tensor):
            signature[parameter.name], value = POINTERS[value.dtype], value.storage_offset() * value.element_size()
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
        if special and value % 16 == 0:
            attributes[n,] = [["tt.divisibility", 16]]
    return signature, constants, attributes, options


def resources(launch: Launch, architecture: str) -> dict[str, Any]:
    signature, constants, attributes, options = specialise(launch)
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    compiled = triton.compile(ASTSource(launch.kernel, signature, constants, attributes), target, options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        line = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(
            re.findall(r"(REG|STACK):(\d+)", subprocess.run(line, capture_output=True, text=True, check=True).stdout)
        )
    return {"registers": int(usage["REG"]), "spilled": int(usage["STACK"]), "shared": compiled.metadata.shared}


def compile_all(architecture: str, only: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    ops, seen = TritonKernels(torch.device("meta")), set()
    for case in (case for sizes in (REAL._replace(rows=1), REAL, PREFILL) for case in selected(all_cases(sizes), only)):
        ops.launches = []
        case.prepare(ops)()
        for launch in ops.launches:
            if (key := repr((launch.kernel.__name__, specialise(launch)))) in seen:
                continue
            seen.add(key)
            report: dict[str, Any] = {"case": case.name, "kernel": launch.kernel.__name__, "rows": case.rows}
            try:
                report |= resources(launch, architecture)
            except Exception as error:  # the compiler's stages share no narrower type
                yield report | {"problem": f"does not compile: {str(error).strip()[-300:]}"}
                continue
            problems = {
                "needs too much shared memory": report["shared"] > ARCHITECTURES[architecture],
                "spills registers": report["spilled"] and case.rows < PREFILL.rows,
            }
            yield report | {"problem": next((problem for problem, found in problems.items() if found), None)}


if __name__ == "__main__":
    for line in compile_all(sys.argv[1], sys.argv[2:]):
        print(json.dumps(line), flush=True)
