"""The file from which training resumes: the parameters, their optimizer state and the step."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer

from target.files import atomic


def write_state(
    path: Path, done: int, losses: Sequence[float], parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]
) -> None:
    state = {"done": torch.tensor(done), "losses": torch.tensor(losses, dtype=torch.float64)}
    for name, parameter in parameters.items():
        state[f"{name}/value"] = parameter.detach()
        for optimizer in optimizers:
            state |= {f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    with atomic(path) as partial:
        save_file(state, partial, {"format_version": "1"})


def read_state(
    path: Path, parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]
) -> tuple[int, list[float]]:
    """Restores the parameters and the optimizers in place, and returns the steps done and the latest losses."""
    state = {key: value.clone() for key, value in load_file(path).items()}
    owners = {id(p): optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in parameters.items():
        saved = {key.removeprefix(f"{name}/"): value for key, value in state.items() if key.startswith(f"{name}/")}
        parameter.data = saved.pop("value")
        owners[id(parameter)].state[parameter] = saved
    return int(state["done"]), state.get("losses", torch.empty(0)).tolist()
