"""Our own safetensors files, written whole or not at all, and read with their version."""

from collections.abc import Collection, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from target.base.errors import UserError
from target.base.files import atomic


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with atomic(path) as partial:
        try:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:  # which is how the library reports a full disk
            raise OSError(f"Cannot write {path}: {error}") from error


def load_tensors(path: Path, versions: Collection[str], remedy: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors, mapped from disk rather than read, and the metadata."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        tensors = load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from error
    if metadata.get("format_version") not in versions:
        raise UserError(f"{path} is from a later release, or from another program. {remedy}")
    return tensors, metadata
