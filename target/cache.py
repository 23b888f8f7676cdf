"""The paged KV cache: for each layer, pools of slots in the kernels' cache type."""

from torch import Tensor

from target.batch import PAGE_SIZE
from target.kernels.reference import Kernels

Pools = list[tuple[int, int]]  # the heads and head size of each pool that a layer caches in


class Cache(list[list[Tensor]]):
    """The KV cache pools of each layer that this process holds."""

    number = 0  # identifies this cache to the other ranks, which each hold a share of it


def allocate(pools: Pools, pages: int, kernels: Kernels) -> list[Tensor]:
    """Returns one layer's pools, each [slots, heads, dim]."""
    made = [kernels.pool(pages * PAGE_SIZE, *pool) for pool in pools]
    return [pool.zero_() for pool in made] if kernels.claims else made
