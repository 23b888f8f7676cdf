"""The table of kernel operations. The selftest, the compilation for GPUs and the guard at first use all read it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from target.kernels.checks import examples, values
from target.kernels.checks.compare import CUTOFF, FLOAT, ROUNDED
from target.kernels.checks.examples import STREAMS, Sizes
from target.kernels.checks.inputs import Inputs
from target.kernels.checks.values import Call, by_row
from target.kernels.fusions import Activation, Sum
from target.kernels.reference.router import SCORES
from target.kernels.reference.rows import GATES
from target.step.batch import RANGES, Pooling

Example = Callable[[Inputs, Sizes], Call]


class Operation(NamedTuple):
    """How to check a method of `Kernels`, or of `Fusions` if its name begins with "fused"."""

    vary: Callable[..., Call]  # gives any call of it random values
    examples: Example | Mapping[str, Example]  # one call, or several by name
    tolerance: float = FLOAT  # on a back end that is not exact
    writes: Callable[..., Any] = lambda *call: ()  # the cache rows that a call has written
    whole_vocabulary: bool = False  # if so, a trial has few rows
    weighted: bool = False  # if so, its trial is the method of `ProductTrial` that has its name
    walks: bool = False  # whether a wide step takes another path through it, which a trial must force


def each(example: Callable[..., Call], *variants: object) -> dict[str, Example]:
    return {str(variant): partial(example, variant) for variant in variants}


def cached_latents(*call: Any) -> Any:
    return [pool[slots] for pool, slots in filter(None, (call[4:6], *call[7:]))]


def pooled_by_line(*call: Any) -> Any:
    """Each line has written one row, into zeros."""
    lines, first, pool = len(call[2].ranges), call[5].first, call[6].pool
    return [part.unflatten(0, (lines, -1)).sum((1, 2)) for part in (pool[:first], pool[first:])]


OPERATIONS = {
    "zeros": Operation(values.zeros, lambda m, s: (s.rows, s.width)),
    "take": Operation(values.take, lambda m, s: (m.blank(s.hidden), m.blank_ids())),
    "store": Operation(
        values.store,
        lambda m, s: (m.blank_pool(2, s.rope), m.blank_ids(), m.blank(2, s.rope)),
        writes=lambda pool, *_: pool,
    ),
    "copy": Operation(by_row(), lambda m, s: (m.blank(s.hidden), m.blank(s.hidden))),
    "concat": Operation(by_row(), lambda m, s: ([m.blank(s.heads, s.latent), m.blank(s.heads, s.rope)],)),
    "add": Operation(by_row(), lambda m, s: (m.blank(s.hidden), m.blank(s.hidden))),
    "scale": Operation(by_row(), lambda m, s: (m.blank(s.hidden), 0.22)),
    "swiglu": Operation(
        by_row(),
        {"": lambda m, s: (m.blank(s.top_k, 2 * s.width),), "clamped": lambda m, s: (m.blank(2, 2 * s.width), 0.7)},
    ),
    "blend": Operation(by_row(), lambda m, s: [m.blank(s.latent)] * 3),
    "gate": Operation(by_row(), each(examples.gate, *GATES)),
    "tanh": Operation(by_row(), lambda m, s: (m.blank(s.latent), 1.5)),
    "rms_norm": Operation(by_row(0), lambda m, s: (m.blank(s.hidden - 8), m.floats(s.hidden - 8), 1e-5)),
    "layer_norm": Operation(by_row(0), lambda m, s: (m.blank(s.latent), m.floats(s.latent), m.floats(s.latent), 1e-6)),
    "angles": Operation(values.angles, lambda m, s: (m.blank_ids(), m.floats(s.rope // 2).abs() / 4, 1.0)),
    "rope": Operation(by_row(), lambda m, s: (m.blank(s.heads, 2 * s.rope), m.blank(2, s.rope // 2), True)),
    "convolve": Operation(values.convolve, examples.convolve),
    # Experts
    "route": Operation(values.route, each(examples.route, *SCORES, "grouped", "hashed")),
    # Attention
    "index": Operation(
        values.index,
        {
            "": examples.index,
            "pooled": lambda m, s: (*examples.index(m, s)[:-1], s.index_top_k // 4, Pooling(4, 0, 130)),
        },
    ),
    "extend": Operation(values.extend, lambda m, s: (m.blank_ids(s.index_top_k), m.blank_ids())),
    "attention": Operation(
        values.attention, {"latent": examples.latent, "grouped": examples.grouped}, ROUNDED, walks=True
    ),
    "slide": Operation(values.slide, lambda m, s: (m.blank_keys(s.context), m.blank_ids(), examples.WINDOW)),
    "unpool": Operation(values.unpool, lambda m, s: (m.blank_ids(s.index_top_k // 4), m.blank_ids(RANGES), 4)),
    # Recurrent layers
    "short_convolution": Operation(values.short_convolution, examples.short_convolution),
    "delta_rule": Operation(values.delta_rule, each(examples.delta_rule, "heads", "channels")),
    # Hyper-connections and compressed attention
    "sinkhorn": Operation(by_row(0, 1), each(examples.sinkhorn, STREAMS * (2 + STREAMS), STREAMS)),
    "combine": Operation(
        by_row(),
        {
            "": examples.combine,
            "experts": lambda m, s: (m.blank(s.top_k, s.hidden), m.blank(s.top_k, 1), m.blank(s.hidden)),
            "input": lambda m, s: (m.blank(STREAMS, s.hidden), m.blank(24)[:, :STREAMS, None]),
        },
    ),
    "remap": Operation(values.remap, lambda m, s: (m.blank_ids(2)[:, 0], m.blank_ids())),
    "compress": Operation(values.compress, each(examples.compress, 4, 128)),
    "visible": Operation(values.visible, each(examples.visible, 0, 4, 128)),
    "attend": Operation(values.attend, examples.attend, ROUNDED, walks=True),
    # Sampling and trees
    "distribution": Operation(
        values.distribution, lambda m, s: examples.sample(m, s)[:2], CUTOFF, whole_vocabulary=True
    ),
    "sample": Operation(values.sample, examples.sample, whole_vocabulary=True),
    "finite": Operation(values.finite, lambda m, s: (m.blank(s.vocab), m.blank_ids()), whole_vocabulary=True),
    "penalise": Operation(values.penalise, examples.penalise, writes=lambda logits, *_: logits, whole_vocabulary=True),
    "rescore": Operation(values.rescore, examples.rescore),
    "children": Operation(values.children, examples.children, whole_vocabulary=True),
    "pick": Operation(values.pick, examples.pick),
    "beam": Operation(values.beam, examples.beam),
    "move": Operation(values.move, lambda m, s: (m.blank_pool(2, s.rope), m.blank_ids(2)), writes=lambda pool, _: pool),
    # A GPU's fused operations. The experts' two are run together, for each pair of types, by `cases.mixture`.
    "fused total": Operation(by_row(), lambda m, s: (examples.terms(m, s),)),
    "fused add_norm": Operation(
        by_row(0), lambda m, s: (examples.terms(m, s), m.floats(s.hidden - 16), 1e-5, not m.ops.exact)
    ),
    "fused activate": Operation(
        by_row(), lambda m, s: (Sum(m.blank(3, 2 * s.hidden + 32)), Activation(not m.ops.exact))
    ),
    "fused heads": Operation(
        values.heads, examples.heads, writes=lambda *call: [pool[call[-1].slots] for pool in call[-1][:2]]
    ),
    "fused latents": Operation(
        values.latents, {"": examples.latents, "states": examples.latents_with_states}, writes=cached_latents
    ),
    "fused rotate": Operation(by_row(0, 3), examples.rotate),
    "fused compress": Operation(values.fused_compress, examples.fused_compress, writes=pooled_by_line),
    "fused read_streams": Operation(by_row(0, 1), examples.read_streams),
    "fused write_streams": Operation(by_row(), examples.write_streams),
    "fused latent_attention": Operation(values.latent_attention, examples.fused_latent, ROUNDED),
    "fused index": Operation(values.index, lambda m, s: examples.index(m, s, max(examples.LONG, 2 * s.context))),
    "fused sample": Operation(values.sample, lambda m, s: examples.sample(m, s, examples.LONG), whole_vocabulary=True),
    "fused project": Operation(by_row(0), examples.project, ROUNDED, weighted=True),
    "fused absorb": Operation(by_row(0, 3), examples.absorb, ROUNDED, weighted=True),
    "fused per_head": Operation(by_row(0), examples.per_head, ROUNDED, weighted=True),
    "fused scores": Operation(by_row(0), examples.scores, ROUNDED, weighted=True),
    "fused dispatch": Operation(values.dispatch, {}, weighted=True),
    "fused routed": Operation(by_row(0), {}, weighted=True),
}
PLAIN = [name for name in OPERATIONS if not name.startswith("fused")]


def method_of(ops: Any, name: str) -> Callable[..., Any]:
    return getattr(ops if name in PLAIN else ops.fused, name.split()[-1])
