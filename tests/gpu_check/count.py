"""--count: proxies for a GPU's speed, counted from the real code and with no GPU."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

os.environ.pop("TRITON_INTERPRET", None)  # before Triton is imported

import triton

from experiments.gpu_check.runner import ROOT
from spec.selftest.slice import Slice
from target.base.errors import last_line
from target.kernels.checks.cases import Mixture, mixture
from target.kernels.checks.compile import absent_kernels, binary_of, dump, resources
from target.kernels.checks.examples import REAL
from target.kernels.cuda.fused.mixture_ops import CUDA_C
from tests.gpu_check.budget import budget, launches_of

ARCHITECTURE = "sm_90"
KINDS = "iq2_xxs", "iq3_xxs", "q2_k", "q4_k", "q5_k", "q6_k", "q8_0"
THREADS = 32
TWICE = ("q2_k",)  # the CUDA C kernel multiplies these weights, and then their minimums


def step_launches(ops, depth, rows):
    """By kernel. Only the first of the layers has an indexer."""
    target = Slice(256, depth, header_only=True).load(ops)
    return Counter(launch.kernel.__name__ for launch in launches_of(target, rows))


def layer_launches(ops, rows):
    return step_launches(ops, 2, rows) - step_launches(ops, 1, rows)


def machine_code(cubin):
    """Each instruction by its address."""
    lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", dump(cubin, "sass"), re.MULTILINE)
    return {int(at, 16): text for at, text in lines}


def inner_loop(code):
    """The shortest stretch that a branch repeats and that multiplies matrices."""
    branches = {at: re.search(r"\bBRA\b.*0x([0-9a-f]+)", text) for at, text in code.items()}
    spans = [(int(found[1], 16), at) for at, found in branches.items() if found]
    loops = [[text for at, text in code.items() if first <= at <= last] for first, last in spans]
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len)


def expert_kernel(ops, kind):
    """The instructions for a weight in one row's first product with its experts, and the bytes that it spills.

    A warp's mma of shape m16n8kK takes 16 x K weights.
    """
    ops.launches = []
    mixture(Mixture(kind, kind), REAL._replace(rows=1)).prepare(ops)()
    launch = next(launch for launch in ops.launches if launch.kernel.__name__ in ("experts", "multiply"))
    loop = inner_loop(machine_code((binary := binary_of(launch, ARCHITECTURE)).code))
    weights = sum(16 * int(found[1]) for text in loop if (found := re.search(r"MMA\.168(\d+)", text)))
    weights //= 2 if launch.kernel.__name__ == "experts" and kind in TWICE else 1
    return round(len(loop) * THREADS / weights, 2), resources(binary)["spilled"]


def count():
    line = [sys.executable, "-m", "tests.gpu_check.traffic"]
    ops = absent_kernels(ARCHITECTURE)
    with subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE) as traffic:
        try:
            expert_kernel(ops, KINDS[0])
        except (ImportError, RuntimeError) as error:
            print(f"The CUDA C kernel is not counted, but Triton's in its place: {last_line(error)}", file=sys.stderr)
            ops.without = frozenset([CUDA_C])
        layer, kernels = layer_launches(ops, 1), {kind: expert_kernel(ops, kind) for kind in KINDS}
        print(f"An expert layer of GLM-5.2 with no indexer, for one row: {dict(layer.most_common())}")
        figures = {
            "launches_per_layer": layer.total(),
            "launches_for_four_rows": layer_launches(ops, 4).total(),
            "instructions_per_weight": {kind: found[0] for kind, found in kernels.items()},
            "spilled_bytes": {kind: found[1] for kind, found in kernels.items()},
        }
        figures |= budget(ops) | json.load(traffic.stdout)
    print(json.dumps(figures | {"kind": "counted", "architecture": ARCHITECTURE, "triton": triton.__version__}))
