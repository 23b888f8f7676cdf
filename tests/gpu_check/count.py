"""--count: launches in a layer and instructions for a weight, from the real code and with no GPU."""

import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)  # before Triton is imported

import torch
import triton

from spec.selftest.slice import Slice
from target.batch import Batch, Chunk, lay_out
from target.checkpoint.loader import Loader
from target.kernels.cases import REAL, matrix_case
from target.kernels.cuda.compile import absent_kernels
from target.kernels.cuda.workers import compile_launch
from target.models.target import Target

ARCHITECTURE = "sm_90"
KINDS = "iq2_xxs", "iq3_xxs", "q2_k", "q4_k", "q5_k", "q6_k", "q8_0"
THREADS = 32


def step_launches(depth):
    """Of a step of one row, by kernel. Only the first of the layers has an indexer."""
    ops, checkpoint = absent_kernels(ARCHITECTURE), Slice(256, depth, hollow=True)
    target = Target(checkpoint.architecture, checkpoint, Loader(checkpoint.weights, ops, repack=False))
    fields = [ops.put(torch.from_numpy(field.copy())) for field in lay_out([Chunk([0], 2560, range(161), 1)])]
    ops.launches = []
    target.forward(Batch(*fields), target.allocate(161))
    return Counter(launch.kernel.__name__ for launch in ops.launches)


def machine_code(compiled):
    """Each instruction by its address."""
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}  # for nvdisasm
        listing = subprocess.check_output([tool, "--dump-sass", file.name], env=environment, text=True)
    return {int(at, 16): text for at, text in re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", listing, re.MULTILINE)}


def inner_loop(code):
    """The shortest stretch that a branch repeats and that multiplies matrices."""
    branches = {at: re.search(r"\bBRA\b.*0x([0-9a-f]+)", text) for at, text in code.items()}
    spans = [(int(found[1], 16), at) for at, found in branches.items() if found]
    loops = [[text for at, text in code.items() if first <= at <= last] for first, last in spans]
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len)


def instructions_per_weight(kind):
    """In one row's product with its experts. A warp's mma of shape m16n8kK takes 16 x K weights."""
    ops = absent_kernels(ARCHITECTURE)
    (case,) = (case for case in matrix_case(kind, REAL._replace(rows=1)) if case.name.endswith("experts"))
    ops.launches = []
    case.prepare(ops)()
    (launch,) = (launch for launch in ops.launches if launch.kernel.__name__ == "multiply")
    loop = inner_loop(machine_code(compile_launch(launch, ARCHITECTURE)))
    weights = sum(16 * int(found[1]) for text in loop if (found := re.search(r"MMA\.168(\d+)", text)))
    return round(len(loop) * THREADS / weights, 2)


def count():
    layer = step_launches(2) - step_launches(1)
    print(f"An expert layer of GLM-5.2 with no indexer, for one row: {dict(layer.most_common())}")
    instructions = {kind: instructions_per_weight(kind) for kind in KINDS}
    figures = {"launches_per_layer": layer.total(), "instructions_per_weight": instructions}
    print(json.dumps(figures | {"architecture": ARCHITECTURE, "triton": triton.__version__}))
