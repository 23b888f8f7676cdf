"""What a forecast needs to know of a model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from target.checkpoint.config import Config
from target.models.footprint import FLOAT
from target.state.pools import Pool


class Cached(NamedTuple):
    """A kind of row in the KV cache, summed over the layers that keep one."""

    values: float
    multiply_adds: float  # of a query with it
    window: float = math.inf  # the most that are kept
    seen: float = math.inf  # the most that a query attends to
    stride: int = 1  # tokens for each
    shared: bool = False  # whether these layers read rows that earlier ones keep

    @property
    def pool(self) -> Pool:
        return Pool(1, int(self.values), *((self.stride, 0) if self.window == math.inf else (0, int(self.window))))

    def kept(self, context: int) -> float:
        return min(context / self.stride, self.window)


class Recurrence(NamedTuple):
    """The floats that recurrent layers keep."""

    matrices: int = 0  # for a request
    history: int = 0  # the convolutions' last inputs, for a request
    log: int = 0  # the inputs of a verified row, from which the commit runs it again

    @classmethod
    def of(cls, layers: Iterable["Recurrence"]) -> "Recurrence":
        return cls(*map(sum, zip(*layers, strict=True)))

    @property
    def state(self) -> int:
        return self.matrices + self.history

    def moved(self, width: int, replays: bool) -> int:
        """Returns a request's bytes in a round. The pass reads the state.

        If the commit `replays` logged rows, it reads and writes the state. Otherwise each row writes one.
        """
        return FLOAT * (3 * self.state + 2 * width * self.log if replays else (1 + width) * self.state)

    def instructions(self, width: int) -> int:
        """A row decays, reads, updates and queries each matrix. The commit is taken to replay every row."""
        return 2 * width * 4 * self.matrices


def merged(rows: Iterable[Cached]) -> tuple[Cached, ...]:
    kinds: dict[tuple[float, ...], Cached] = {}
    for row in rows:
        values, multiply_adds, *_ = kinds.get(row[2:], Cached(0, 0))
        kinds[row[2:]] = row._replace(values=values + row.values, multiply_adds=multiply_adds + row.multiply_adds)
    return tuple(kinds.values())


def last_cut(layers: Sequence[Sequence[Cached]]) -> int | None:
    """Returns the first layer whose cache a later one reads. Each reads the last that keeps rows of its window."""
    owners = {row.window: layer for layer, rows in enumerate(layers) for row in rows if not row.shared}
    return min((owners.get(row.window, 0) for rows in layers for row in rows if row.shared), default=None)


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
    recurrence: Recurrence = Recurrence()  # noqa: RUF009
    layer_tables: int = 0  # parameters in the layers' own embeddings, of which a step reads a few rows
    layer_table_bits: float = 16
    last_cut: int | None = None  # the last layer that can be a device's first, if later ones share its cache
    drafter: str | None = None  # the kind that is built in
    drafter_depth: int = 1
    block: int = 7  # its most drafts
    config: Config | None = field(default=None, compare=False)  # what tells which model it is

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
        return self.fixed + self.routed + self.layer_tables + (self.head if self.table_bits else 0)

    @property
    def table_bytes(self) -> float:
        return (self.head * self.table_bits + self.layer_tables * self.layer_table_bits) / 8

    @property
    def bytes(self) -> float:
        return self.fixed_bytes + self.routed_bytes + self.table_bytes

    @property
    def mean_bits(self) -> float:
        return 8 * self.bytes / self.parameters

    @property
    def pools(self) -> list[tuple[Pool, float]]:
        """What the store would keep for all the layers together, with the bytes of a row."""
        pools = [(row.pool, self.cache_bytes * row.values) for row in self.cached if not row.shared]
        for part, floats in (("state", self.recurrence.state), ("log", self.recurrence.log)):
            pools += [(Pool.recurring(1, floats, part), FLOAT * floats)] if floats else []  # type: ignore[arg-type]
        return pools

    def cache_read(self, context: int, width: int) -> float:
        """Returns the bytes that one request's rows attend to."""
        return self.cache_bytes * sum(row.values * min(row.kept(context), row.seen * width) for row in self.cached)

    def attending(self, context: int) -> float:
        """Returns one row's multiply-adds with the cache."""
        return sum(row.multiply_adds * min(row.kept(context), row.seen) for row in self.cached)

    def with_bits(self, bits: float | None, expert_bits: float | None = None) -> "Sizes":
        sizes = replace(self, bits=bits, head_bits=bits, table_bits=self.table_bits and bits) if bits else self
        expert_bits = expert_bits or bits or self.expert_bits
        return replace(sizes, expert_bits=expert_bits, layer_table_bits=bits or self.layer_table_bits)

    def without_indexer(self) -> "Sizes":
        return replace(self, cached=tuple(row._replace(seen=math.inf) for row in self.cached))
