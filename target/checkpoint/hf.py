"""A Hugging Face folder: config.json and safetensors. Opening it reads only the headers."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.weight import Weight
from target.errors import UserError
from target.files import read_json

Shapes = dict[str, tuple[int, ...]]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER = 100_000_000  # the format's own limit
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "BOOL": torch.bool,
}


def read_header(path: Path) -> dict[str, Weight]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Fetch it; only safetensors weights are read.")
    size = path.stat().st_size
    damaged = f"{path} is truncated or is not a safetensors file ({size:,} bytes). Fetch it again."
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, MAX_HEADER):
            raise UserError(damaged)
        try:
            header = json.loads(file.read(start - 8))
            header.pop("__metadata__", None)
            entries: list[Any] = [
                (name, str(e["dtype"]), tuple(e["shape"]), *e["data_offsets"][:2]) for name, e in header.items()
            ]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(damaged) from error
    weights = {}
    for name, dtype, shape, *span in entries:
        if dtype not in DTYPES:
            raise UserError(f"{path}: {name} has type {dtype}, which is not supported. Use BF16, F16 or F32 weights.")
        if len(span) != 2 or any(type(number) is not int or number < 0 for number in (*shape, *span)):
            raise UserError(damaged)
        weight = weights[name] = Weight(path, start + span[0], DTYPES[dtype], shape)
        if weight.size != span[1] - span[0]:
            raise UserError(f"{path}: the size of {name} does not fit its shape. The file is damaged; fetch it again.")
        if start + span[1] > size:
            raise UserError(f"{path} is truncated: it has {size:,} bytes, and {name} lies beyond. Fetch it again.")
    return weights


def some(items: list[str]) -> str:
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")


class Checkpoint(Mapping[str, Tensor]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = Config(read_json(folder / "config.json"), folder / "config.json")
        files = [WEIGHTS]
        if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
            files = sorted(
                set(map(str, Config(read_json(folder / INDEX), folder / INDEX).get("weight_map", dict).values()))
            )
        self.weights = {name: weight for file in files for name, weight in read_header(folder / file).items()}

    def __getitem__(self, name: str) -> Tensor:
        return self.weights[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    def expect(self, shapes: Shapes, spare: Callable[[str], bool] = lambda name: False) -> None:
        """Fails unless the file holds just these tensors, apart from the `spare` ones."""
        found = {name: weight.shape for name, weight in self.weights.items()}
        problems = {
            "missing": [name for name in shapes if name not in found],
            "unused": [name for name in found if name not in shapes and not spare(name)],
            "not floats": [
                name
                for name in shapes
                if "." in name and name in found and not self.weights[name].dtype.is_floating_point
            ],
            "misshapen": [
                f"{name} is {list(found[name])}, not {list(shape)}"
                for name, shape in shapes.items()
                if found.get(name, shape) != shape
            ],
        }
        if lines := [f"  {problem}: {some(names)}" for problem, names in problems.items() if names]:
            remedy = "Take config.json and the weights from the same revision of the model."
            raise UserError("\n".join([f"The tensors in {self.folder} do not match its config.json.", *lines, remedy]))
