"""What a forecast needs to know of a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple


class Cached(NamedTuple):
    """A kind of row in the KV cache, summed over the layers that keep one."""

    values: float
    multiply_adds: float  # of a query with it
    window: float = math.inf  # the most that are kept
    seen: float = math.inf  # the most that a query attends to
    stride: int = 1  # tokens for each

    def kept(self, context: int) -> float:
        return min(context / self.stride, self.window)


def merged(rows: Iterable[Cached]) -> tuple[Cached, ...]:
    kinds: dict[tuple[float, ...], Cached] = {}
    for row in rows:
        values, multiply_adds, *_ = kinds.get(row[2:], Cached(0, 0))
        kinds[row[2:]] = row._replace(values=values + row.values, multiply_adds=multiply_adds + row.multiply_adds)
    return tuple(kinds.values())


@dataclass(frozen=True)
class Sizes:
    """A model's sizes. Weights are counted in parameters, and `bits` are means that include the scales."""

    hidden: int
    vocab: int
    mixtures: tuple[bool, ...]  # whether each layer has routed experts
    fixed: float  # parameters that every step reads, the head included
    bits: float
    head_bits: float
    table_bits: float  # of the embedding, or 0 if it is the head
    routed: float = 0  # parameters in all routed experts
    expert_bits: float = 16
    experts: int = 1
    top_k: int = 1
    cached: tuple[Cached, ...] = ()
    cache_bytes: int = 2  # for each cached value
    state: float = 0  # bytes that the recurrent layers keep for a request
    drafter: str | None = None  # the kind that is built in
    drafter_depth: int = 1
    block: int = 7  # its most drafts

    @property
    def depth(self) -> int:
        return len(self.mixtures)

    @property
    def fixed_bytes(self) -> float:
        return self.fixed * self.bits / 8

    @property
    def routed_bytes(self) -> float:
        return self.routed * self.expert_bits / 8

    @property
    def head(self) -> int:
        return self.hidden * self.vocab

    @property
    def parameters(self) -> float:
        return self.fixed + self.routed + (self.head if self.table_bits else 0)

    @property
    def bytes(self) -> float:
        return self.fixed_bytes + self.routed_bytes + self.head * self.table_bits / 8

    def cache_kept(self, context: int) -> float:
        """Returns the bytes of one request's cache."""
        return self.state + self.cache_bytes * sum(row.values * row.kept(context) for row in self.cached)

    def cache_read(self, context: int, width: int) -> float:
        """Returns the bytes that one request's rows move. Any row may be the last accepted, so each writes a state."""
        rows = sum(row.values * min(row.kept(context), row.seen * width) for row in self.cached)
        return self.state * (1 + width) + self.cache_bytes * rows

    def attending(self, context: int) -> float:
        """Returns one row's multiply-adds with the cache."""
        return sum(row.multiply_adds * min(row.kept(context), row.seen) for row in self.cached)

    def with_bits(self, bits: float | None, expert_bits: float | None = None) -> "Sizes":
        sizes = replace(self, bits=bits, head_bits=bits, table_bits=self.table_bits and bits) if bits else self
        return replace(sizes, expert_bits=expert_bits or bits or self.expert_bits)

    def without_indexer(self) -> "Sizes":
        return replace(self, cached=tuple(row._replace(seen=math.inf) for row in self.cached))
