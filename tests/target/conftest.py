import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from target.kernels.cpu import build
from target.kernels.cpu.ops import CpuKernels
from target.kernels.select import select_kernels
from tests.support import BEST_FIRST, ROOT, TUNED, llama_cpp_prefix, slow
from tests.target import qemu

EMULATED = [f"emulated {name}" for name in ("avx512_vnni", "avx512", "avx2_vnni") if name not in TUNED]
EMULATED += ["qemu neon"] * ("neon" not in TUNED)


def pytest_generate_tests(metafunc):
    if "ops" in metafunc.fixturenames:
        names = [*BEST_FIRST, *map(slow, EMULATED)] + ["triton"] * getattr(metafunc.module, "WITH_TRITON", False)
        metafunc.parametrize("ops", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def ops(request):
    if request.param != "qemu neon":
        yield in_this_process(request)
        return
    yield (kernels := qemu.Emulated())
    kernels.close()


def in_this_process(request):
    """Sets that the CPU lacks run through SIMDe, which checks their logic though not their machine code."""
    if request.param == "triton":
        pytest.importorskip("triton")
        return select_kernels("triton").unguarded()
    if request.param in TUNED:
        return select_kernels(request.param, threads=3)
    if not Path("/usr/include/simde").exists():
        pytest.skip("needs SIMDe's headers (libsimde-dev)")
    flags = [flag for flag in build.INSTRUCTION_SETS[request.param.split()[1]][1].split() if flag.startswith("-D")]
    flags += build.AVX2.split() if "avx2" in TUNED else []  # what the CPU has need not be emulated
    header = Path(__file__).with_name("emulate.h")
    return CpuKernels(
        request.param, build.compile_library("program.c", f"{' '.join(flags)} -O1 -w -include '{header}'"), 3
    )


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    """Gives a file's tokens and logits for a text. Widened to float32 first, llama.cpp rounds no activations."""
    prefix, folder = llama_cpp_prefix(), tmp_path_factory.mktemp("peer")
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-lggml"
    subprocess.run(["cc", ROOT / "tests" / "logits.c", "-o", folder / "logits", *flags], check=True)

    def run(path, text, widen):
        if widen:
            line = [
                prefix / "bin" / "llama-quantize",
                "--allow-requantize",
                "--pure",
                path,
                folder / "wide.gguf",
                "F32",
            ]
            subprocess.run(line, check=True, capture_output=True)
        line = [folder / "logits", folder / "wide.gguf" if widen else path, folder / "out", text]
        result = subprocess.run(line, capture_output=True, text=True, cwd=prefix / "bin")
        assert result.returncode == 0, result.stderr[-2000:]
        count, *words = np.fromfile(folder / "out", np.int32)
        return np.array(words[:count]).tolist(), torch.tensor(np.array(words[count:]).view(np.float32)).view(count, -1)

    return run
