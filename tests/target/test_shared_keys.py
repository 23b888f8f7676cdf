"""A GPU's attention, whose rows share their keys: in the interpreter, each must keep the bits that it has alone."""

import random

import pytest
import torch

from target.kernels.checks.compare import exact_reference
from target.machine.devices import CPU
from target.step.batch import Chunk, Visible, lay_out, slot_at

cuda = pytest.importorskip("target.kernels.cuda.ops")
tiling = pytest.importorskip("target.kernels.cuda.tiles")

PAGES, DIM, RANK, TOP_K = 9, 24, 16, 70  # PAGES is for each of three texts


@pytest.fixture(autouse=True)
def short_hands(monkeypatch):
    """A hundred keys then go round the splits more than once."""
    monkeypatch.setattr("target.kernels.cuda.attention_ops.HAND", 32)
    monkeypatch.setattr("target.kernels.cuda.attention_ops.SPAN", 16)


def kernels(walks=False):
    sizes = dict(keys=16, span=16, members=16, latent_members=16, filling=0 if walks else 1 << 30)
    ops = cuda.TritonKernels(CPU, tiling.INTERPRETER._replace(**sizes))
    ops.exact = True
    return ops


class Step:
    """A chain, a tree and a piece of a prompt, each in a text of its own."""

    def __init__(self, seed, form):
        rng, self.form = random.Random(seed), form
        torch.manual_seed(seed)
        order = rng.sample(range(3 * PAGES), 3 * PAGES)
        tree = [rng.randint(-1, node - 1) for node in range(5)]
        starts = rng.randint(60, 135), rng.choice([29, 62, 94]), rng.randint(0, 30)
        self.chunks = [Chunk([0] * rows, starts[n], order[n::3]) for n, rows in enumerate((3, 6, 4))]
        self.ranges, self.pages = map(torch.from_numpy, lay_out(self.chunks, trees=[None, tree, None])[3:5])
        heads, kv = (rng.choice([3, 5]), 1) if "latent" in form else rng.choice([(6, 2), (1, 1), (20, 1)])
        self.q, self.selection = torch.randn(len(self.ranges), heads, DIM), None
        self.keys, self.values = torch.randn(2, 3 * PAGES * 16, kv, DIM)
        if form == "window":
            self.ranges[:, 1] = (self.ranges[:, 2] - 40).clamp(min=0)
        if "selected" in form:
            rows = (sorted(rng.sample(range(stop), min(stop, TOP_K))) for stop in self.ranges[:, 2].tolist())
            self.selection = torch.tensor([row + [-1] * (TOP_K - len(row)) for row in rows])

    def attend(self, ops, rows=slice(None), ranges=None, keys=None, values=None):
        keys, values = (self.keys, self.values) if keys is None else (keys, values)
        selection = None if self.selection is None else self.selection[rows]
        seen = Visible(self.pages, self.ranges[rows] if ranges is None else ranges, selection)
        if "latent" in self.form:
            return ops.fused.latent_attention(self.q[rows], keys, RANK, seen, 0.3, False)
        return ops.attention(self.q[rows], keys, values, seen, 0.3)

    def alone(self, ops, row):
        """As in plain decoding, where its ancestors lie at their positions."""
        line, start, stop, fork, path = self.ranges[row].tolist()
        pools, pages = [self.keys.clone(), self.values.clone()], self.chunks[line].pages
        for position, place in enumerate((fork + 1 + bit for bit in range(63) if path >> bit & 1), fork):
            for pool, source in zip(pools, (self.keys, self.values), strict=True):
                pool[slot_at(pages, position)] = source[slot_at(pages, place)]
        return self.attend(ops, slice(row, row + 1), torch.tensor([[line, start, stop, stop, 0]]), *pools)


FORMS = "grouped", "window", "selected", "latent", "latent selected"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
@pytest.mark.parametrize("form", FORMS)
def test_a_row_has_the_bits_that_it_has_alone(form, seed):
    step = Step(seed, form)
    together = step.attend(ops := kernels())
    torch.testing.assert_close(together, step.attend(exact_reference()), atol=2e-5, rtol=0)
    assert "latent" in form or torch.equal(together, step.attend(kernels(walks=True)))
    rows = range(len(together)) if seed else (2, 7, 8)
    assert all(torch.equal(step.alone(ops, row)[0], together[row]) for row in rows)


@pytest.mark.parametrize("form", ["grouped", "latent"])
def test_a_drafts_nan_stays_out_of_the_rows_before_it(form):
    step = Step(4, form)
    clean = step.attend(kernels(), slice(3))
    (step.keys if form == "latent" else step.values)[step.chunks[0].slots[2], :, 1] = torch.nan
    found = step.attend(kernels(), slice(3))
    assert torch.equal(found[:2], clean[:2]) and found[2].isnan().all()
