"""What a drafter's headers say before it is loaded, which is all that the memory plan and a policy need."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from drafter.base import Drafter
from target.kernels.matrix import Packing
from target.models.footprint import Footprint
from target.models.target import Target


@dataclass(frozen=True, kw_only=True)
class DrafterSpec(ABC):
    """A drafter's sizes and how to load it. Each kind of drafter has a subclass."""

    label: str
    block: int
    confident: bool = False
    branches: bool = True
    taps: int = 0
    fetch: "Callable[[], DrafterSpec] | None" = None  # set if it is planned from published sizes, and not downloaded

    @property
    def borrows_embedding(self) -> bool:
        return False

    @property
    def embedding_bytes(self) -> int:
        """Of an embedding of its own that can stay in the host's memory, as the target's can."""
        return 0

    def footprint(self, target: Packing) -> Footprint:
        return Footprint()

    def lighter(self, quants: Sequence[str]) -> "dict[str, DrafterSpec]":
        """Returns the settings that would make it take less memory, each with the spec that results."""
        return {}

    @abstractmethod
    def load(self, target: Target) -> Drafter: ...
