"""Where a target's adapted drafter is kept, so that later runs find it."""

import shutil
from contextlib import suppress
from pathlib import Path

from drafter.target_view import SIZE_KEYS
from target.base.errors import UserError
from target.base.files import atomic, cache_folder, locked, remove
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.models.load import fingerprint

FORMAT_VERSION = 1


def store_folder() -> Path:
    return cache_folder() / f"adapted-v{FORMAT_VERSION}"


def shape_name(target: Config) -> str:
    return "x".join(str(value if isinstance(value := target.values.get(key), int) else 0) for key in SIZE_KEYS)


def folder_for(target: Checkpoint) -> Path:
    return store_folder() / f"{shape_name(target.config)}-{fingerprint(target)}"


def any_adapted(target: Config) -> bool:
    """Returns whether any target of this shape has one, which can be told before its weights are fetched."""
    return any(store_folder().glob(f"{shape_name(target)}-*"))


def adapted_for(target: Checkpoint) -> Path | None:
    with suppress(UserError, OSError):  # a target that is only planned has no bytes to know it by
        if any_adapted(target.config) and (folder := folder_for(target)).is_dir():
            return folder
    return None


def keep(drafter: Path, target: Checkpoint) -> Path:
    """Copies a drafter's folder to the store. The target's earlier one goes only once the copy is whole."""
    with locked(store_folder()), atomic(folder := folder_for(target)) as partial:
        shutil.copytree(drafter, partial)
        remove(folder)
    return folder
