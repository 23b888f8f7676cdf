"""Example calls, at small ragged sizes or at GLM-5.2's. Most of their tensors are blank until `values` fills them."""

from typing import Any, NamedTuple

import torch

from target.checkpoint.synthetic import random_weight
from target.kernels.checks.inputs import Inputs
from target.kernels.checks.values import Call
from target.kernels.fusions import HeadNorms, Norming, Pooled, Slots, Sum
from target.kernels.matrix import Matrix
from target.kernels.ops import Kernels
from target.kernels.reference.deepseek import Mixing
from target.kernels.reference.recurrent import DeltaRule
from target.kernels.reference.router import Routing
from target.step.batch import RANGES, Pooling, Runs
from target.step.penalties import FIELDS, LEAST_SIZE, PATH

STREAMS, WINDOW = 4, 20
LONG = 8300  # positions or tokens, which are enough for programs to share a row


class Sizes(NamedTuple):
    """The dimensions of a model and a batch."""

    rows: int
    hidden: int
    outputs: int
    width: int  # of an expert
    experts: int
    top_k: int
    heads: int
    latent: int
    rope: int
    context: int
    index_top_k: int
    vocab: int

    @property
    def real(self) -> bool:
        return self.hidden == REAL.hidden


SMALL = Sizes(3, 1024, 21, 19, 5, 2, 18, 40, 8, 150, 70, 1001)
REAL = Sizes(8, 6144, 16384, 2048, 256, 8, 64, 512, 64, 8192, 2048, 154880)
PREFILL = REAL._replace(rows=128)


def matrix_of(ops: Kernels, inputs: int, *parts: tuple[str, int], groups: int = 1) -> Matrix:
    header_only = ops.device.type == "meta"
    stacks = [
        [random_weight(kind, (outputs, inputs), n, header_only) for n in range(groups)] for kind, outputs in parts
    ]
    return ops.join(stacks, "none", repack=True)


def routing(m: Inputs, experts: int, top_k: int, kind: str) -> tuple[Routing, Any]:
    """Returns one family's way of routing, and the tokens if it needs them. Its table may name an expert twice."""
    if kind == "hashed":
        table = m.distinct(200, top_k, 2 * experts) // 2
        return Routing(None, top_k, 1.5, True, "sqrtsoftplus", table=table), m.blank_ids(2)[:, 1]
    if kind == "softmax":
        return Routing(None, top_k, 0.5, False), None
    score = ("sigmoid", 8, 4) if kind == "grouped" else (kind,)
    return Routing(m.floats(experts), top_k, 2.5, True, *score), None


def route(kind: str, m: Inputs, s: Sizes) -> Call:
    experts = 8 * max(s.experts // 8, 3) if kind == "grouped" else s.experts
    return m.blank(experts), *routing(m, experts, s.top_k, kind)


def index(m: Inputs, s: Sizes, context: int = 0) -> Call:
    q, weights, keys = m.blank(s.heads // 2, 2 * s.rope), m.blank(s.heads // 2), m.blank_pool(1, 2 * s.rope)
    return q, weights, keys, m.blank_keys(context or s.context), s.index_top_k


def latent(m: Inputs, s: Sizes) -> Call:
    q, pool = m.blank(s.heads, s.latent + s.rope), m.blank_pool(1, s.latent + s.rope)
    return q, pool, pool[..., : s.latent], m.blank_keys(s.context, s.index_top_k), s.latent**-0.5


def fused_latent(m: Inputs, s: Sizes) -> Call:
    q, pool, _, *seen = latent(m, s)
    return q.to(pool.dtype) if m.ops.uses_graphs and not m.ops.exact else q, pool, s.latent, *seen, not m.ops.exact


def grouped(m: Inputs, s: Sizes) -> Call:
    keys, values = (m.blank_pool(s.heads // 2, s.rope) for _ in "kv")
    return m.blank(s.heads, s.rope), keys, values, m.blank_keys(s.index_top_k), s.rope**-0.5


def gate(function: str, m: Inputs, s: Sizes) -> Call:
    return function, m.blank(s.heads, 1 if function == "sigmoid" else 2 * s.rope + 3), m.blank(s.heads, 2 * s.rope + 3)


def short_convolution(m: Inputs, s: Sizes) -> Call:
    channels, runs = s.hidden + 40, Runs(m.blank_ids(4), m.blank_ids(RANGES))
    return m.blank(channels + 24)[:, :channels], m.floats(4, channels), m.blank(3, channels), runs


def delta_rule(decays: str, m: Inputs, s: Sizes) -> Call:
    """Qwen3.5 has a decay for each head, and GLM-5.3 one for each key channel."""
    (keys, heads, dim, value), runs = (
        (16, 48, 128, 128) if s.real else (2, 6, 20, 72),
        Runs(m.blank_ids(4), m.blank_ids(RANGES)),
    )
    decay = m.floats(heads, 2, 1 if decays == "heads" else dim).abs()
    rule = DeltaRule(decay, keys, dim, 3) if decays == "heads" else DeltaRule(decay, keys, dim, 1, 1, -5.0)
    return (
        m.blank(2 * keys * dim + heads * value),
        m.blank(heads * (1 + decay.shape[2])),
        m.blank(heads, dim * value),
        runs,
        rule,
    )


def sinkhorn(width: int, m: Inputs, s: Sizes) -> Call:
    return m.blank(width), m.blank(STREAMS, s.hidden - 8), Mixing(m.floats(3), m.floats(width), 20, 1e-6, 1e-6)


def read_streams(m: Inputs, s: Sizes) -> Call:
    _, *rest = sinkhorn(width := STREAMS * (2 + STREAMS), m, s)
    return Sum(m.blank(3, width)), *rest, Norming(m.floats(s.hidden - 8), 1e-6)


def write_streams(m: Inputs, s: Sizes) -> Call:
    weights = m.blank(6, STREAMS)
    return m.blank(STREAMS, s.hidden - 16), weights[:, 2:], terms(m, s), weights[:, 1]


def rotate(m: Inputs, s: Sizes) -> Call:
    return Sum(m.blank(2, s.heads * s.latent)), s.heads, Norming(m.floats(s.latent), 1e-6), m.blank(2, s.rope // 2)


def combine(m: Inputs, s: Sizes) -> Call:
    weights = m.blank(6, STREAMS)
    return m.blank(STREAMS, s.hidden - 8), weights[:, 2:], m.blank(s.hidden - 8), weights[:, 1]


def compress(ratio: int, m: Inputs, s: Sizes) -> Call:
    width = s.latent * (1 + (ratio == 4))
    states, bias = m.blank(1, 2 * width + 16)[..., 16:], m.floats(ratio, width)
    return states, bias, m.blank_keys(s.context), m.blank_ids(), ratio == 4, Pooling(ratio, 200, 330)


def fused_compress(m: Inputs, s: Sizes) -> Call:
    norm, frequencies = Norming(m.floats(s.latent), 1e-6), m.floats(s.rope // 2).abs() / 4
    return *compress(4, m, s), Pooled(norm, frequencies, m.blank_pool(1, s.latent))


def visible(ratio: int, m: Inputs, s: Sizes) -> Call:
    return m.blank_keys(s.context, 5 * (ratio == 4)), m.blank_ids(), WINDOW, Pooling(ratio, 200, 330)


def attend(m: Inputs, s: Sizes) -> Call:
    seen = m.blank_ids(min(s.index_top_k, 640)), m.blank_ids(3)
    return m.blank(s.heads, s.latent), m.blank_pool(1, s.latent), *seen, m.floats(s.heads), s.latent**-0.5


def sample(m: Inputs, s: Sizes, least: int = 0) -> Call:
    return m.blank(max(least, s.vocab)), m.blank(3), m.blank_ids(4)[:, 2]


def penalise(m: Inputs, s: Sizes) -> Call:
    return m.blank(s.vocab), m.blank(FIELDS, LEAST_SIZE), m.blank(PATH)


def convolve(m: Inputs, s: Sizes) -> Call:
    return m.blank(s.hidden), m.floats(2, s.hidden), m.blank(2, s.hidden // 16), 8, m.blank(s.hidden)


def rescore(m: Inputs, s: Sizes) -> Call:
    return m.blank_ids(16), m.blank(16), m.blank(16, s.latent), m.blank(s.latent), m.blank(s.latent), s.vocab


def children(m: Inputs, s: Sizes) -> Call:
    return m.blank(s.vocab), 8, m.blank(3), m.blank_ids(), m.distinct(1, s.vocab, s.vocab)[0], m.blank_ids()


def pick(m: Inputs, s: Sizes) -> Call:
    return m.blank(9, 5), m.blank(8), m.blank_ids(8), m.blank_ids(3), m.blank(2)


def beam(m: Inputs, s: Sizes) -> Call:
    return m.blank(4), m.blank_ids(4, 10), m.blank(16), m.blank_ids(16), m.blank_ids(4, 10), m.blank(2)


def terms(m: Inputs, s: Sizes) -> Sum:
    return Sum(m.blank(3, s.hidden - 16), m.blank(s.hidden - 16), m.blank(s.top_k, s.hidden - 16), m.blank(s.top_k))


def heads(m: Inputs, s: Sizes) -> Call:
    counts, dim = (s.heads, s.heads // 2), 2 * s.rope
    x, norms = Sum(m.blank(3, 2 * s.heads * dim), m.blank(2 * s.heads * dim)), (m.floats(dim), m.floats(dim))
    cache = Slots(m.blank_pool(counts[1], dim), m.blank_pool(counts[1], dim), m.blank_ids())
    return x, counts, HeadNorms(*norms, 1e-6), m.blank(2, s.rope), False, cache


def latents(m: Inputs, s: Sizes) -> Call:
    x, norms = Sum(m.blank(3, 5 * s.latent + s.rope)), HeadNorms(m.floats(4 * s.latent), m.floats(s.latent), 1e-5)
    return x, norms, m.blank(2, s.rope // 2), True, m.blank_pool(1, s.latent + s.rope), m.blank_ids(), not m.ops.exact


def latents_with_states(m: Inputs, s: Sizes) -> Call:
    x, norms = Sum(m.blank(3, 8 * s.latent)), HeadNorms(m.floats(2 * s.latent), m.floats(s.latent), 1e-6)
    states = m.blank(1, 5 * s.latent), m.blank_ids()
    return x, norms, m.blank(2, s.rope // 2), True, m.blank_pool(1, s.latent), m.blank_ids(), False, states


def project(m: Inputs, s: Sizes) -> Call:
    matrix = matrix_of(m.ops, s.hidden, ("q5_k", s.width), ("q8_0", s.latent + s.rope))
    return m.blank(s.hidden, dtype=torch.bfloat16 if m.ops.fused.takes_bf16(matrix) else None), matrix


def absorb(m: Inputs, s: Sizes) -> Call:
    key = matrix_of(m.ops, 192, ("q8_0", s.latent), groups=s.heads)
    return Sum(m.blank(2, s.heads * (192 + s.rope))), key, s.heads, m.blank(2, s.rope // 2), True


def per_head(m: Inputs, s: Sizes) -> Call:
    return m.blank(s.heads, 512), matrix_of(m.ops, 512, ("q8_0", s.latent // 2), groups=s.heads), not m.ops.exact


def scores(m: Inputs, s: Sizes) -> Call:
    return m.blank(s.hidden), *(
        matrix_of(m.ops, s.hidden, part) for part in (("f32", s.experts), ("q5_k", 2 * s.width))
    )
