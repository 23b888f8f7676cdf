"""Stages on the kernels alone."""

from collections.abc import Sequence

import torch

from experiments.gpu_check.stage import Setup
from spec.results import folder as results
from spec.selftest.kernels import Clock
from spec.selftest.widths import check_widths
from target.kernels.checks.cases import FUSED, WIDTHS, case_named, disagreement
from target.kernels.checks.examples import REAL, SMALL, Sizes
from target.kernels.checks.operations import PLAIN
from target.machine.devices import name_of

# Those of GLM-5.2's releases and of its usual GGUF files.
GLM_KINDS = "iq2_xxs iq3_xxs q2_k q4_k q5_k q6_k q8_0 fp8 bf16 f32".split()
TINY = SMALL._replace(hidden=512, width=40, heads=2)


def extent(setup: Setup) -> tuple[list[str], Sizes, Sequence[int]]:
    """The operations and types, the sizes, and the widths."""
    return setup.sized(([*GLM_KINDS, *PLAIN, *FUSED], REAL, WIDTHS), (["iq2_xxs", *PLAIN, "mixture"], TINY, (1, 17)))


def versions(setup: Setup) -> None:
    ops = setup.kernels().unguarded()
    gpus = [name_of(torch.device("cuda", number)) for number in range(torch.cuda.device_count())]
    setup.starting("the bandwidth")
    found, bandwidth = results.versions() | {"cuda": torch.version.cuda}, Clock(ops).bandwidth()
    listed = ", ".join(f"{name} {found[name]}" for name in ("python", "torch", "triton"))
    setup.note(
        versions=found,
        hardware=results.hardware(gpus or ["cpu"]),
        free_bytes=None if setup.rehearsal else torch.cuda.mem_get_info(ops.device)[0],
        bandwidth=bandwidth,
        headline=f"{', '.join(gpus) or 'no GPU'}, reading {bandwidth / 1e9:,.0f} GB/s; {listed}",
    )
    setup.check("the simplest kernel", lambda: disagreement(case_named("add"), ops))


def references(setup: Setup) -> None:
    for name, problem in check_widths(setup.kernels().unguarded(), *extent(setup)):
        setup.check(name, problem)
