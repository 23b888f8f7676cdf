"""The reference kernels of recurrent layers: a short causal convolution, and the gated delta rule.

Both take one token at a time, so a row has the same bits in a prompt, in a round, and when a commit runs it again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from target.kernels.reference.rows import nan_unless_finite
from target.kernels.reference.trees import placed
from target.step.batch import Runs

UNIT_EPS = 1e-6  # under the root, where a query or a key is scaled to unit length


class DeltaRule(NamedTuple):
    """A layer's constants. Its value head j has the key head (first + j) // repeat % keys."""

    decay: Tensor  # [heads, 2, 1 or dim]: the rate and the bias, of each head or of each of its key channels
    keys: int
    dim: int  # of a key
    repeat: int = 1
    first: int = 0
    floor: float = 0  # of the log of a decay, which is then a sigmoid and not a softplus


class Run(NamedTuple):
    """One text's rows."""

    lineages: dict[int, list[int]]  # for each row, the rows from the run's first down to itself
    before: Tensor  # the state
    target: int


def each_run(runs: Runs, states: Tensor) -> Iterator[Run]:
    ranges = runs.ranges.tolist()
    for first, stop, source, target in runs.table.tolist():
        if rows := range(first, min(stop, len(ranges))):
            start = ranges[first][2] - 1
            lineages = {
                r: (placed(torch.arange(start, ranges[r][2]), ranges[r]) + first - start).tolist() for r in rows
            }
            yield Run(lineages, states[source].clone() if start else torch.zeros_like(states[source]), target)


def unit(x: Tensor) -> Tensor:
    squares = x.square().sum(-1, keepdim=True)
    return x * nan_unless_finite(torch.rsqrt(squares + UNIT_EPS), squares)


class RecurrentKernels:
    """The part of `Kernels` that carries a state from token to token."""

    def short_convolution(self, x: Tensor, weight: Tensor, history: Tensor, runs: Runs) -> Tensor:
        """Returns silu of each channel's convolution with weight [taps, channels], whose last tap is the row's own.

        `history` [slots, taps - 1, channels] has the inputs before a run.
        """
        out, taps = torch.zeros_like(x), len(weight)
        for lineages, before, target in each_run(runs, history):
            for row, lineage in lineages.items():
                inputs = torch.cat([before.to(x.dtype), x[lineage[-taps:]]])[-taps:]
                out[row] = F.silu((inputs * weight).sum(0))
            if target >= 0:
                history[target] = inputs[1:]
        return out

    def delta_rule(self, x: Tensor, gates: Tensor, states: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
        """Decays each head's matrix, moves its answer to the row's key toward the value, and asks it the query.

        x has the queries, keys and values, and `gates` the write strengths and then the decays. `states` is
        [slots, heads, dim * value dim], and the result [rows, heads, value dim].
        """
        heads, width = len(rule.decay), rule.keys * rule.dim
        own = (rule.first + torch.arange(heads, device=x.device)) // rule.repeat % rule.keys
        q, k = (unit(x[:, at : at + width].unflatten(1, (rule.keys, -1)))[:, own] for at in (0, width))
        v, gates = x[:, 2 * width :].unflatten(1, (heads, -1)), nan_unless_finite(gates, gates)
        strengths, drive = (
            gates[:, :heads, None].sigmoid(),
            gates[:, heads:].unflatten(1, (heads, -1)) + rule.decay[:, 1],
        )
        rates = rule.decay[:, 0]
        decays = (rule.floor * (rates * drive).sigmoid() if rule.floor else -rates * F.softplus(drive)).exp()
        out = torch.zeros_like(v)
        for lineages, before, target in each_run(runs, states):
            done: list[int] = []
            for row, lineage in lineages.items():
                if not done or lineage[: len(done)] != done:
                    state, done = before.unflatten(1, (rule.dim, -1)).to(x.dtype), []
                for at in lineage[len(done) :]:
                    state = state * decays[at, :, :, None]
                    change = strengths[at] * (v[at] - (k[at, :, None] @ state)[:, 0])
                    state = state + k[at, :, :, None] * change[:, None]
                out[row], done = (q[row, :, None] @ state)[:, 0] * rule.dim**-0.5, lineage
            if target >= 0:
                states[target] = state.flatten(1)
        return out
