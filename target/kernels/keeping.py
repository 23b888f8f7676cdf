"""The C kernels, with their packed weights kept from one start to the next."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from target.checkpoint import kept
from target.checkpoint.digests import SETTLED_SECONDS, digest_of
from target.checkpoint.weight import File, Weight
from target.kernels.cpu.ops import CpuKernels
from target.kernels.matrix import Stack
from target.kernels.ops import Kernels
from target.kernels.source import source_digest


@dataclass
class Load:
    """The copies of one model."""

    file: kept.KeptFile | None = None  # which is named after the first of them
    matrices: dict[str, Tensor] = field(default_factory=dict)
    sources: set[File] = field(default_factory=set)
    packed: int = 0  # the bytes that the file did not have


def source_of(weight: Weight | Tensor) -> File | None:
    """Returns the file of a weight that is no more than its bytes there."""
    plain = type(weight) is Weight and not weight.scales
    return source if plain and isinstance(source := Weight.of(weight).source, File) else None


class KeepingKernels(CpuKernels):
    """Inside `keeping`, it takes each copy from the user's cache if it can."""

    load: Load | None = None

    def _tiles(self, stacks: Sequence[Stack], kind: str) -> Tensor:
        weights = [weight for stack in stacks for weight in stack]
        if not (load := self.load) or None in (sources := [*map(source_of, weights)]):
            return super()._tiles(stacks, kind)
        files, rounding = [*filter(None, sources)], self.rounding(kind, copied=True)
        form = self.name, kind, rounding, len(stacks)
        places = [(weight.offset, weight.kind, weight.shape) for weight in map(Weight.of, weights)]
        if not load.file:  # a name that outlasts new weights and new kernels, so that the outdated file is replaced
            name = digest_of((files[0].path.resolve(), places[0], form))
            load.file = kept.KeptFile(kept.folder() / name[:32], self._weight_memory)
        # A file this new could be written again, and keep its identity.
        if any(time.time() - file.identity.changed / 1e9 < SETTLED_SECONDS for file in files):
            return super()._tiles(stacks, kind)
        key = digest_of((source_digest(), form, places, [file.identity for file in files]))
        if (tiles := load.file.take(key)) is None:
            tiles = super()._tiles(stacks, kind)
            load.packed += tiles.nbytes
        load.matrices[key] = tiles
        load.sources.update(files)
        return tiles


@contextmanager
def keeping(kernels: Kernels) -> Iterator[None]:
    """Surrounds the loading of one model. If much had to be packed, all of its copies are then kept."""
    if not (isinstance(kernels, KeepingKernels) and kept.limit()):
        yield
        return
    load = kernels.load = Load()
    try:
        yield
    finally:
        kernels.load = None
    worthwhile = load.packed >= kept.LEAST_BYTES
    if load.file and (worthwhile or load.file.damaged) and all(source.unchanged for source in load.sources):
        kept.keep(load.file.path, load.matrices)
