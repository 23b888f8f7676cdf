"""The CPU kernels' own tests, again under AddressSanitizer."""

import subprocess
import sys

import pytest

from tests import sanitizer
from tests.support import ROOT, TUNED

pytestmark = pytest.mark.slow


def sanitized(*arguments):
    line, environment = [sys.executable, *arguments], sanitizer.environment()
    return subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")


@pytest.mark.parametrize("name", sorted({TUNED[0], "avx2"} & set(TUNED)))
def test_no_kernel_strays_outside_its_operands(name):
    files = [f"tests/target/test_{part}.py" for part in ("kernels", "packed", "attention", "finite")]
    result = sanitized("-m", "pytest", "--capture=sys", "-k", f"[{name}- or [{name}]", *files)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-2000:] + result.stderr[-3000:]


@pytest.mark.parametrize(
    "call",
    [
        "ops.take(torch.ones(4, 16), torch.tensor([4]))",
        "ops.store(ops.pool(16, 1, 16), torch.tensor([16]), torch.ones(1, 1, 16))",
        "ops.linear(torch.ones(1, 64), ops.pack(torch.ones(16, 32), 'q8_0'))",
    ],
)
def test_the_sanitizer_sees_an_access_past_the_end(call):
    setup = "import torch; from target.kernels.select import *; from tests import sanitizer; sanitizer.allocate_apart()"
    assert "heap-buffer-overflow" in sanitized("-c", f"{setup}; ops = select_kernels(cache='f16'); {call}").stderr
