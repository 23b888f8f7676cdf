"""A launch, reduced to what decides the program that Triton compiles for it. It is JSON, for other processes."""

import importlib
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from target.kernels.cuda.graphs import Launch


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor in order to compile."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def reduced(value: Any, parameter: Any) -> Any:
    """Returns the simplest argument for which Triton compiles the same program."""
    if isinstance(value, Tensor):
        return [str(value.dtype).removeprefix("torch."), 17 if value.data_ptr() % 16 else 16]
    if value is None or parameter.is_constexpr:
        return value
    if isinstance(value, float):
        return 1.0
    wide = 1 << 32 if value >= 1 << 31 else 0
    return wide + (17 if parameter.do_not_specialize else 1 if value == 1 else 17 if value % 16 else 16)


def specialization_of(launch: Launch) -> str:
    kernel = launch.kernel
    arguments = [*map(reduced, launch.arguments, kernel.params)]
    return json.dumps([kernel.fn.__module__, kernel.fn.__name__, arguments, launch.options])


def launch_of(specialization: str) -> Launch:
    """Rebuilds a launch from its specialization. The launch can be compiled, but not run."""
    module, name, arguments, options = json.loads(specialization)
    values = [Pointer(getattr(torch, value[0]), value[1]) if isinstance(value, list) else value for value in arguments]
    return Launch(getattr(importlib.import_module(module), name), (1,), tuple(values), options)
