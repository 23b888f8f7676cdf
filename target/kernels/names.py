"""The values of `kernels`, which are checked before torch is imported."""

from target.base.errors import check_choice
from target.kernels.cpu.build import INSTRUCTION_SETS
from target.machine.names import TRITON


def check_kernels_name(name: str) -> None:
    check_choice("kernels", name, ["auto", "torch", *TRITON, *INSTRUCTION_SETS])
