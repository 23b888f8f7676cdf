"""The CUDA C kernel: its sums on the emulated warp, its launch through NVIDIA's bindings, and its fallback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from target.checkpoint.synthetic import random_weight
from target.kernels.checks.cases import MIXTURES, all_cases, disagreement
from target.kernels.checks.examples import SMALL
from target.kernels.checks.inputs import Inputs
from target.kernels.fusions import Activation, Routed
from target.kernels.reference.products import round_inputs
from target.kernels.reference.router import Routing
from target.kernels.select import select_kernels
from target.machine.devices import CPU
from tests.support import ROOT

triton = pytest.importorskip("triton")
cuda = pytest.importorskip("target.kernels.cuda.ops")
tiling = pytest.importorskip("target.kernels.cuda.tiles")
CASES = [case for case in all_cases(SMALL) if case.name.startswith("mixture")][: len(MIXTURES) - 2]


@pytest.mark.parametrize("rows, warps, ahead, limit", [(1, 8, 2, 0), (12, 4, 1, 0.75), (40, 16, 4, 0)])
@pytest.mark.parametrize("kind", ["iq2_xxs", "iq3_xxs", "q2_k"])
def test_its_sums_are_exact_for_the_weights_that_gguf_decodes(kind, rows, warps, ahead, limit):
    """With each size of tile, and a last block of threads that is not full."""
    ops, stack = (
        cuda.TritonKernels(CPU, tiling.GPU._replace(warps=warps, ahead=ahead)),
        random_weight(kind, (3, 80, 768)),
    )
    make, experts = Inputs(ops), Routed(*[ops.pack(stack, "none")] * 2, None, Activation(limit=limit))
    x, inner, logits = make.floats(rows, 768), make.floats(rows, 2, 768), make.floats(rows, 3)
    chosen = ops.fused.dispatch(x, logits, Routing(None, 2, 1.0, True), None, None, Activation(), experts)
    assert chosen.schedule.size == {1: 8, 12: 16, 40: 32}[rows]
    weights = stack.read().double()[chosen.ids]
    gate, up = torch.einsum("rkoi,ri->rko", weights, round_inputs(x, 256).double()).chunk(2, 2)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    down = torch.einsum("rkoi,rki->rko", weights, round_inputs(inner, 256).double())
    for found, right in (
        (ops.fused.routed(x, experts, chosen, True), torch.nn.functional.silu(gate) * up),
        (ops.fused.routed(inner, experts, chosen, False), down),
    ):
        torch.testing.assert_close(found, right.float(), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("fault, said", [("NVRTC", "cuda.bindings"), ("GPU", "sm_999"), ("source", "planted")])
def test_what_cannot_be_built_gives_one_warning_and_tritons_kernel(monkeypatch, caplog, tmp_path, fault, said):
    ops = select_kernels("triton")
    ops.architecture = "sm_999" if fault == "GPU" else "sm_89"
    if fault == "NVRTC":
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    if fault == "source":
        (tmp_path / "experts.cu").write_text("#error planted")
        monkeypatch.setattr("target.kernels.cuda.fused.experts.EXPERTS.source", tmp_path / "experts.cu")
    assert [disagreement(case, ops) for case in CASES] == [None] * 5
    (warning,) = caplog.messages
    assert "CUDA C experts kernel is not used" in warning and said in warning and ops.without == {"CUDA C experts"}


LAUNCH = """
import ctypes, json, torch, types
from target.kernels.checks.examples import SMALL
from target.kernels.checks.cases import case_named, disagreement
from target.kernels.cpu.build import compile_library
from target.kernels.cuda import nvrtc
from target.kernels.select import select_kernels
driver, ops, found = ctypes.CDLL("libcuda.so.1"), select_kernels("triton").unguarded(), []

def compile_both(source, defines, architecture, own=nvrtc.compile_cubin):
    library = compile_library(source.name, " ".join([nvrtc.EMULATED, *defines]), source.parent)
    ctypes.c_void_p.in_dll(driver, "emulated").value = ctypes.cast(library.launch, ctypes.c_void_p).value
    return own(source, defines, architecture)

nvrtc.compile_cubin, torch.cuda.current_stream = compile_both, lambda device: types.SimpleNamespace(cuda_stream=1 << 40)
for ops.architecture, ops.overlaps in (("sm_80", False), ("sm_90", True)):
    problem = disagreement(case_named("mixture iq2_xxs iq3_xxs", SMALL), ops)
    found.append([problem, *(ctypes.c_longlong * 6).in_dll(driver, "seen")])
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_launch_reaches_the_driver_whole(tmp_path):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    build = ["cc", "-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*build, Path(__file__).with_name("driver.c")], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", LAUNCH], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert json.loads(result.stdout) == [[None, 65536, 64, 1 << 40, 0, 0, 0], [None, 65536, 64, 1 << 40, 1, 1, 1]]
