"""Sample calls of the fused operations. Each has the operations around it that give it its inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from target.checkpoint.kinds import row_bytes
from target.checkpoint.synthetic import random_weight
from target.kernels.case_inputs import LAST, REAL, Case, Inputs, Sizes, index_inputs, sampling_inputs
from target.kernels.fusions import HeadNorms, Routed, Slots, Sum
from target.kernels.matrix import Matrix
from target.kernels.reference import Kernels
from target.kernels.router import Routing

FUSED = "fused", "mixture"  # the first words of these cases' names
LONG = 8300  # positions or tokens, which are enough for programs to share a row
# Pairs of types for the experts' two matrices: those of the CUDA C kernel, and one that it does not take.
MIXTURES = ("iq2_xxs", "iq3_xxs"), ("q2_k", "q2_k"), ("iq3_xxs", "iq2_xxs"), ("q4_k", "q8_0")

Call = Callable[[], Any]


def matrix_of(ops: Kernels, inputs: int, *parts: tuple[str, int], groups: int = 1) -> Matrix:
    hollow = ops.device.type == "meta"
    stacks = [[random_weight(kind, (outputs, inputs), n, hollow) for n in range(groups)] for kind, outputs in parts]
    return ops.join(stacks, "none", repack=True)


def segments(make: Inputs, s: Sizes, width: int) -> Sum:
    return Sum(make.floats(s.rows, 3, width))


def add_norm(ops: Kernels, s: Sizes) -> Call:
    make, dim = Inputs(ops), s.hidden - 16
    terms = make.floats(s.rows, dim), make.floats(s.rows, s.top_k, dim), make.floats(s.rows, s.top_k)
    x, weight, narrow = Sum(make.floats(s.rows, 3, dim), *terms), make.floats(dim), not ops.exact
    return lambda: (*ops.fused.add_norm(x, weight, 1e-5, narrow), ops.fused.total(x))


def activate(ops: Kernels, s: Sizes) -> Call:
    return partial(ops.fused.activate, segments(Inputs(ops), s, 2 * s.hidden + 32), not ops.exact)


def heads(ops: Kernels, s: Sizes) -> Call:
    make, counts, dim = Inputs(ops), (s.heads, s.heads // 2), 2 * s.rope
    x = segments(make, s, 2 * s.heads * dim)._replace(add=make.floats(s.rows, 2 * s.heads * dim))
    norms, angles = HeadNorms(make.floats(dim), make.floats(dim), 1e-6), make.floats(s.rows, 2, s.rope)
    cache = Slots(make.cached(200, counts[1], dim), make.cached(200, counts[1], dim), make.distinct(1, s.rows, 200)[0])
    return lambda: (
        *ops.fused.heads(x, counts, norms, angles, False, cache),
        *(pool[cache.slots] for pool in cache[:2]),
    )


def latents(ops: Kernels, s: Sizes) -> Call:
    make = Inputs(ops)
    x, norms = (
        segments(make, s, 5 * s.latent + s.rope),
        HeadNorms(make.floats(4 * s.latent), make.floats(s.latent), 1e-5),
    )
    angles, pool = make.floats(s.rows, 2, s.rope // 2), make.cached(200, 1, s.latent + s.rope)
    slots = make.distinct(1, s.rows, 200)[0]
    return lambda: (ops.fused.latents(x, norms, angles, True, pool, slots, not ops.exact), pool[slots])


def project(ops: Kernels, s: Sizes) -> Call:
    make, matrix = Inputs(ops), matrix_of(ops, s.hidden, ("q5_k", s.width), ("q8_0", s.latent + s.rope))
    x, weight, fused = make.floats(s.rows, s.hidden), make.floats(s.hidden), ops.fused
    return lambda: fused.total(fused.project(fused.add_norm(x, weight, 1e-5, fused.narrows(matrix))[1], matrix))


def absorb(ops: Kernels, s: Sizes) -> Call:
    make, key = Inputs(ops), matrix_of(ops, 192, ("q8_0", s.latent), groups=s.heads)
    q, angles = Sum(make.floats(s.rows, 2, s.heads * (192 + s.rope))), make.floats(s.rows, 2, s.rope // 2)
    return partial(ops.fused.absorb, q, key, s.heads, angles, True)


def latent_attention(ops: Kernels, s: Sizes) -> Call:
    make, dim = Inputs(ops), s.latent + s.rope
    pages, ranges, slots = make.paged(s.rows, s.context)
    pool, selection = make.cached(slots, 1, dim), make.distinct(s.rows, s.index_top_k, s.context - LAST - 6)
    q = make.cached(s.rows, s.heads, dim, dtype=ops.dtype if ops.exact or not ops.pads else None)
    return partial(ops.fused.latent_attention, q, pool, s.latent, pages, ranges, dim**-0.5, selection, not ops.exact)


def per_head(ops: Kernels, s: Sizes) -> Call:
    x, matrices = Inputs(ops).floats(s.rows, s.heads, 512), matrix_of(ops, 512, ("q8_0", s.latent // 2), groups=s.heads)
    return partial(ops.fused.per_head, x, matrices, not ops.exact)


def scores(ops: Kernels, s: Sizes) -> Call:
    router, shared = matrix_of(ops, s.hidden, ("f32", s.experts)), matrix_of(ops, s.hidden, ("q5_k", 2 * s.width))
    x = Inputs(ops).floats(s.rows, s.hidden)

    def call() -> Any:
        logits, product = ops.fused.scores(x, router, shared)
        return logits, product is not None and ops.fused.total(product)

    return call


def routed_sizes(s: Sizes) -> tuple[int, int, int]:
    """Returns the experts' inputs, their width and their count."""
    hidden, width = (s.hidden, s.width) if s.hidden == REAL.hidden else (512, 256)
    return hidden, width, min(s.experts, 2 * s.top_k)


def routed(kinds: tuple[str, str], ops: Kernels, s: Sizes) -> Call:
    make, fused, (hidden, width, count) = Inputs(ops), ops.fused, routed_sizes(s)
    gate_up, down = (kinds[0], 2 * width), (kinds[1], hidden if hidden == REAL.hidden else 48)
    experts = Routed(matrix_of(ops, hidden, gate_up, groups=count), matrix_of(ops, width, down, groups=count))
    x, logits, shared = make.floats(s.rows, hidden), make.floats(s.rows, count), segments(make, s, 2 * s.width)
    routing, inner = Routing(make.floats(count) / 4, s.top_k, 2.5, True), make.floats(s.rows, s.top_k, width)

    def call() -> Any:
        chosen = fused.dispatch(x, logits, routing, shared, False, experts)
        return *chosen[:3], fused.routed(x, experts, chosen, True), fused.routed(inner, experts, chosen, False)

    return call


def index(ops: Kernels, s: Sizes) -> Call:
    return partial(ops.fused.index, *index_inputs(Inputs(ops), s._replace(context=max(LONG, 2 * s.context))))


def sample(ops: Kernels, s: Sizes) -> Call:
    make = Inputs(ops)
    logits, filters = sampling_inputs(make, s._replace(vocab=max(LONG, s.vocab)))
    return partial(ops.fused.sample, logits, filters, (make.distinct(s.rows, 4, 500) - 250)[:, 2])


def fused_cases(s: Sizes) -> Iterator[Case]:
    for prepare in (
        add_norm,
        activate,
        heads,
        latents,
        project,
        absorb,
        latent_attention,
        per_head,
        scores,
        index,
        sample,
    ):
        yield Case(f"fused {prepare.__name__}", s.rows, partial(prepare, s=s), rounds=True)
    hidden, width, count = routed_sizes(s)
    for kinds in MIXTURES:
        size = min(count, s.rows * s.top_k) * (
            2 * width * row_bytes(kinds[0], hidden) + hidden * row_bytes(kinds[1], width)
        )
        yield Case(f"mixture {' '.join(kinds)}", s.rows, partial(routed, kinds, s=s), size, rounds=True)
