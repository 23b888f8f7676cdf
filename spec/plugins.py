"""A user's own drafter or policy, named in their config."""

import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any, TypeVar

from drafter.base import Drafter
from target.errors import UserError
from target.footprint import Footprint
from target.kernels.matrix import Packing
from target.models.target import Target

T = TypeVar("T")


def instantiate(group: str, name: str, base: type[T], options: dict[str, Any]) -> T:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{group}._target_={name} cannot be found ({error}). Write module.Class, for a module in the folder "
            "that --config-dir names."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        raise UserError(f"{group}._target_={name} must be a complete subclass of spec.{base.__name__}.")
    try:
        inspect.signature(found).bind(**options)
    except TypeError as error:
        raise UserError(f"{group}.options do not fit {name}: {error}.") from error
    return found(**options)


@dataclass(frozen=True)
class OwnBlueprint:
    """The plan knows nothing of its memory."""

    drafter: Drafter
    borrows_embedding = False

    def __post_init__(self) -> None:
        if not isinstance(getattr(self.drafter, "block", None), int) or self.drafter.block < 1:
            raise UserError(f"{self.label} needs `block`, its most drafts in a round: a whole number from 1 up.")
        if self.drafter.name == Drafter.name:
            self.drafter.name = self.label

    @property
    def label(self) -> str:
        return type(self.drafter).__name__

    @property
    def block(self) -> int:
        return self.drafter.block

    @property
    def confident(self) -> bool:
        return self.drafter.confident

    @property
    def taps(self) -> int:
        return len(self.drafter.taps)

    def footprint(self, target: Packing) -> Footprint:
        return Footprint()

    def load(self, target: Target) -> Drafter:
        return self.drafter
