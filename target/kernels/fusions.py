"""Runs of operations that a GPU does in fewer launches, or over more programs.

Here each is made of the plain operations. That is its reference, what a CPU runs, and what a GPU falls back on.
Where `bf16` is set, only products that round to bfloat16 read the result, so a back end may round it at once.
"""

from typing import NamedTuple

from torch import Tensor

from target.kernels.matrix import Matrix
from target.kernels.reference.deepseek import Mixing
from target.kernels.reference.operations import Operations
from target.kernels.reference.router import Routing
from target.step.batch import Pooling, Visible


class Sum(NamedTuple):
    """Rows whose terms are not yet added. Whatever reads them adds the terms, in this order."""

    segments: Tensor  # [rows, segments, dim]: a product's sums over runs of its inputs
    add: Tensor | None = None  # [rows, dim]
    experts: Tensor | None = None  # [rows, top_k, dim]
    weights: Tensor | None = None  # [rows, top_k], of the experts


Rows = Tensor | Sum


def as_sum(x: Rows) -> Sum:
    return x if isinstance(x, Sum) else Sum(x[:, None])


class Norming(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float


class Pooled(NamedTuple):
    """How a compressor's rows are normed and rotated, and where they are cached."""

    norm: Norming
    frequencies: Tensor
    pool: Tensor


class HeadNorms(NamedTuple):
    """The RMS norms of each query head and each key head."""

    query: Tensor
    key: Tensor
    eps: float


class Slots(NamedTuple):
    """Where a step's keys and values are cached."""

    keys: Tensor
    values: Tensor
    slots: Tensor


class Activation(NamedTuple):
    """The settings of a SwiGLU, or of its like with a GELU."""

    bf16: bool = False
    limit: float = 0  # of its inputs, as in `Kernels.swiglu`
    gelu: bool = False


class Routed(NamedTuple):
    """A layer's routed experts. Under tensor parallelism they are only those from the id `first` on."""

    gate_up: Matrix
    down: Matrix
    first: int | None = None
    activation: Activation = Activation()


class Schedule(NamedTuple):
    """The (row, choice) pairs, gathered by expert into tiles."""

    tiles: Tensor  # their count, then for each its expert and its pairs plus one, with zeros for none
    size: int  # pairs in a tile

    @staticmethod
    def length(pairs: int, groups: int, size: int) -> int:
        """Returns how many numbers `tiles` needs. An expert fills all its tiles but one."""
        return 1 + min(pairs, groups + pairs // size) * (1 + size)

    @property
    def room(self) -> int:
        """The most tiles that there can be."""
        return self.tiles.numel() // (1 + self.size)


class Rounded(NamedTuple):
    """Inputs in 8 bits, in the order of the kernel that reads them."""

    levels: Tensor  # [rows, runs, 256]
    scales: Tensor  # [rows, runs]


class Dispatch(NamedTuple):
    """A router's choices, and what was made ready beside them."""

    ids: Tensor
    weights: Tensor
    shared: Tensor | None = None  # the shared expert's activations
    schedule: Schedule | None = None
    rounded: Rounded | None = None


class Fusions:
    """The fused operations, each as a run of a back end's plain ones."""

    def __init__(self, ops: Operations) -> None:
        self.ops = ops

    def takes_bf16(self, *readers: Matrix) -> bool:
        """Returns whether products with all these matrices round their inputs to bfloat16."""
        return False

    def total(self, x: Rows) -> Tensor:
        if isinstance(x, Tensor):
            return x
        total, *others = x.segments.unbind(1)
        for term in others if x.add is None else (*others, x.add):
            total = self.ops.add(total, term)
        if x.experts is None or x.weights is None:
            return total
        return self.ops.combine(x.experts, x.weights[..., None], total)[:, 0]

    def project(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Rows:
        return self.ops.linear(x, matrix, add)

    def add_norm(self, x: Rows, weight: Tensor, eps: float, bf16: bool) -> tuple[Tensor, Tensor]:
        """Returns the rows, and their RMS norm."""
        total = self.total(x)
        return total, self.ops.rms_norm(total, weight, eps)

    def activate(self, x: Rows, activation: Activation) -> Tensor:
        both = self.total(x)
        return self.ops.gate("gelu", *both.chunk(2, -1)) if activation.gelu else self.ops.swiglu(both, activation.limit)

    def heads(
        self,
        qkv: Rows,
        counts: tuple[int, int],
        norms: HeadNorms | None,
        angles: Tensor,
        interleaved: bool,
        cache: Slots | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns GQA's rotated queries and keys, and its values. `counts` has the query heads and the key heads."""
        ops, sizes = self.ops, [*counts, counts[1]]
        q, k, v = self.total(qkv).unflatten(1, (sum(sizes), -1)).split(sizes, 1)
        if norms:
            q, k = ops.rms_norm(q, norms.query, norms.eps), ops.rms_norm(k, norms.key, norms.eps)
        q, k = ops.rope(q, angles, interleaved), ops.rope(k, angles, interleaved)
        if cache:
            ops.store(cache.keys, cache.slots, k)
            ops.store(cache.values, cache.slots, v)
        return q, k, v

    def latents(
        self,
        x: Rows,
        norms: HeadNorms,
        angles: Tensor,
        interleaved: bool,
        pool: Tensor,
        slots: Tensor,
        bf16: bool,
        states: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Caches MLA's normed latent and rotated key, and returns the normed query latent. x has all three.

        A norm as wide as the pool covers the key too. Any further outputs go as they are to the `states`' slots.
        """
        ops, x, rank, width = self.ops, self.total(x), len(norms.query), pool.shape[2]
        sizes, row = [width - 2 * angles.shape[2], 2 * angles.shape[2]], x[:, None, rank : rank + width]
        normed = ops.rms_norm(row[..., : len(norms.key)], norms.key, norms.eps)
        latents, keys = pool.split(sizes, 2)
        if sizes[0]:
            ops.store(latents, slots, normed[..., : sizes[0]])
        ops.store(
            keys, slots, ops.rope((normed if len(norms.key) == width else row)[..., sizes[0] :], angles, interleaved)
        )
        if states:
            ops.store(*states, x[:, None, rank + width :])
        return ops.rms_norm(x[:, :rank], norms.query, norms.eps)

    def rotate(self, x: Rows, heads: int, norm: Norming | None, angles: Tensor) -> Tensor:
        """Norms each head, and rotates its last pairs, which are neighbours."""
        ops, whole = self.ops, self.total(x).unflatten(1, (heads, -1))
        whole = ops.rms_norm(whole, *norm) if norm else whole
        plain, last = whole.split([whole.shape[2] - 2 * angles.shape[2], 2 * angles.shape[2]], 2)
        return ops.concat([plain, ops.rope(last, angles, True)]) if plain.shape[2] else ops.rope(last, angles, True)

    def compress(
        self, states: Tensor, bias: Tensor, seen: Visible, recent: Tensor, overlaps: bool, pooling: Pooling, to: Pooled
    ) -> None:
        """Caches the blocks that these rows finish, each rotated by its first position."""
        rows, places = self.ops.compress(states, bias, seen, recent, overlaps, pooling)
        angles = self.ops.angles(places[:, 1], to.frequencies)
        self.ops.store(to.pool, places[:, 0], Fusions.rotate(self, rows, 1, to.norm, angles))

    def read_streams(self, mixes: Rows, x: Tensor, mixing: Mixing, norm: Norming) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a hyper-connection's weights, the streams x [rows, streams, dim] merged by them, and that normed."""
        weights = self.ops.sinkhorn(self.total(mixes), x, mixing)
        merged = self.ops.combine(x, weights[:, : x.shape[1], None])[:, 0]
        return weights, merged, self.ops.rms_norm(merged, *norm)

    def write_streams(self, x: Tensor, weights: Tensor, y: Rows, post: Tensor) -> Tensor:
        return self.ops.combine(x, weights, self.total(y), post)

    def absorb(self, q: Rows, key: Matrix | None, heads: int, angles: Tensor, interleaved: bool) -> Tensor:
        """Returns MLA's queries for the cache's rows: each head times its key matrix, and then its rotated end."""
        ops, rope = self.ops, 2 * angles.shape[2]
        whole = self.total(q).unflatten(1, (heads, -1))
        plain, rotated = whole.split([whole.shape[2] - rope, rope], 2)
        return ops.concat([ops.grouped(plain, key) if key else plain, ops.rope(rotated, angles, interleaved)])

    def latent_attention(self, q: Tensor, pool: Tensor, width: int, seen: Visible, scale: float, bf16: bool) -> Tensor:
        """Attends to a pool whose keys' first `width` numbers are also its values."""
        return self.ops.attention(q, pool, pool[..., :width], seen, scale)

    def per_head(self, x: Tensor, matrices: Matrix, bf16: bool) -> Tensor:
        return self.ops.grouped(x, matrices)

    def scores(self, x: Tensor, router: Matrix, beside: Matrix | None) -> tuple[Tensor, Rows | None]:
        """Returns the router's logits, and the product with the shared expert's first matrix."""
        return self.ops.linear(x, router), self.project(x, beside) if beside else None

    def dispatch(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        tokens: Tensor | None,
        shared: Rows | None,
        activation: Activation,
        experts: Routed | None,
    ) -> Dispatch:
        """Routes, and activates the shared expert. A back end may also prepare for `experts` to read x."""
        inner = None if shared is None else self.activate(shared, activation)
        return Dispatch(*self.ops.route(logits, routing, tokens), inner)

    def routed(self, x: Tensor, experts: Routed, dispatch: Dispatch, gated: bool) -> Tensor:
        """Returns the chosen experts' activations for x if `gated`, or else their outputs for those activations."""
        if gated:
            both = self.ops.grouped(x[:, None], experts.gate_up, dispatch.ids, experts.first)
            return Fusions.activate(self, both, experts.activation)
        return self.ops.grouped(x, experts.down, dispatch.ids, experts.first)

    def outputs(self, x: Tensor, experts: Routed, dispatch: Dispatch) -> Tensor:
        """Returns the chosen experts' outputs for x, as [rows, top_k, hidden]."""
        return self.routed(self.routed(x, experts, dispatch, True), experts, dispatch, False)

    def mixed(self, experts: Tensor, weights: Tensor, onto: Rows) -> Rows:
        return as_sum(onto)._replace(experts=experts, weights=weights)

    def index(self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int) -> Tensor:
        return self.ops.index(q, weights, keys, seen, top_k)

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        return self.ops.sample(logits, filters, keys, ids)
