"""The file from which training resumes: the parameters, their optimizer state and how far the run has come."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from target.base.errors import UserError
from target.base.tensor_files import load_tensors, save_tensors

VERSIONS = "1", "2"  # version 1 has no seconds


@dataclass
class Position:
    """How far training has come."""

    done: int = 0  # steps
    seconds: float = 0.0  # spent on them
    losses: list[float] = field(default_factory=list)  # of the steps that the log has yet to report


def write_state(
    path: Path, position: Position, parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]
) -> None:
    state = {"done": torch.tensor(position.done), "losses": torch.tensor(position.losses, dtype=torch.float64)}
    for name, parameter in parameters.items():
        state[f"{name}/value"] = parameter.detach()
        for optimizer in optimizers:
            state |= {f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    save_tensors(path, state, {"format_version": VERSIONS[-1], "seconds": str(position.seconds)})


def read_state(path: Path, parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> Position:
    """Restores the parameters and the optimizers in place."""
    remedy = "Remove it to train again from the same corpus."
    state, metadata = load_tensors(path, VERSIONS, remedy)
    owners = {id(p): optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in parameters.items():
        own = {key.removeprefix(f"{name}/"): value for key, value in state.items() if key.startswith(f"{name}/")}
        saved = {key: value.to(parameter.device, copy=True) for key, value in own.items()}
        if "value" not in saved or saved["value"].shape != parameter.shape:
            raise UserError(f"{path} is not this run's, as it lacks a {name} of its shape. {remedy}")
        parameter.data = saved.pop("value")
        owners[id(parameter)].state[parameter] = saved
    losses = state.get("losses", torch.empty(0)).tolist()
    return Position(int(state["done"]), float(metadata.get("seconds", 0)), losses)
