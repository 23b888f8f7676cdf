"""The built-in drafters that have a KV cache, which lies in the engine's store beside the target's."""

from collections.abc import Sequence

from torch import Tensor

from drafter.base import Drafter
from target.kernels.ops import Kernels
from target.state.pools import Capacity, Pool
from target.state.store import Cache, Store
from target.step.batch import PAGE_SIZE


class CachedDrafter(Drafter):
    """It only says what each of its layers keeps."""

    kernels: Kernels
    pools: Sequence[Sequence[Pool]]
    cache: Cache

    def attach(self, store: Store) -> None:
        self.cache = Cache(store, [store.allocate(layer, self.kernels) for layer in self.pools])

    def allocate(self, pages: int) -> None:
        """Outside an engine it has a store of its own, in which no window loses a row."""
        self.attach(Store(Capacity(pages, chunk=pages * PAGE_SIZE)))

    def cache_pools(self) -> Sequence[Tensor] | None:
        return [pool for layer in self.cache.layers for pool in layer]


def attach(drafter: Drafter, store: Store) -> None:
    """A user's drafter allocates a cache of its own, by slot."""
    if isinstance(drafter, CachedDrafter):
        drafter.attach(store)
    else:
        drafter.allocate(store.capacity.pages)
        store.adopt(drafter.cache_pools())
