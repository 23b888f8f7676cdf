"""The KV cache's types, and attention and the indexer over many spans, on every instruction set."""

import random

import pytest
import torch

from target.kernels.checks.cases import disagreement, operation_cases, selected
from target.kernels.checks.examples import SMALL
from target.kernels.checks.operations import PLAIN
from target.kernels.ops import Kernels
from target.kernels.select import select_kernels
from target.step.batch import Chunk, Visible, lay_out

WITH_TRITON = True
REFERENCE = Kernels()
TYPES = torch.float32, torch.float16, torch.bfloat16


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_storing_rounds_as_torch_does(ops, dtype):
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(5, 3, 37, generator=rng) * torch.logspace(-9, 4, 37)
    x[0, 0, :7] = torch.tensor([0, -0.0, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 2**-25, -65504])
    pool, slots = torch.zeros(3, 9, 37, dtype=dtype).transpose(0, 1), torch.tensor([8, 0, 3, 2, 5])
    ops.store(pool, slots, x)
    assert torch.equal(pool[slots].view(torch.int16), x.to(dtype).view(torch.int16))
    assert not pool[[1, 4, 6, 7]].any()


@pytest.mark.parametrize(
    "dtype, largest, large",
    [(torch.float16, 65519, 65520), (torch.float16, -65519, -1e30), (torch.bfloat16, -3.396e38, -3.3962e38)],
)
def test_a_value_too_large_becomes_nan(ops, dtype, largest, large):
    for kernels in (ops, REFERENCE):
        pool, x = torch.zeros(1, 1, 19, dtype=dtype), torch.ones(1, 1, 19)
        x[0, 0, 16:] = torch.tensor([largest, torch.nan, large])
        kernels.store(pool, torch.tensor([0]), x)
        assert pool[0, 0].isnan().tolist() == [False] * 17 + [True] * 2
        assert abs(float(pool[0, 0, 16])) == torch.finfo(dtype).max


def requests(rng, longest, windows):
    """Blocks of consecutive rows, as verifying has them, that end around the edges of spans and parts."""
    ranges = []
    for request in range(2):
        stop = rng.choice([1, 62, 255, longest - 7, rng.randrange(1, longest - 7)])
        window = rng.choice([longest, 3, 70, 300]) if windows else longest
        ranges += [[request, max(stop + n - window, 0), stop + n] for n in range(rng.randint(1, 7))]
    return torch.randperm(2 * longest // 16).view(2, -1), torch.tensor(ranges)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("heads, kv, dim, value", [(2, 2, 64, 64), (9, 3, 22, 22), (20, 1, 136, 128)])
def test_a_row_has_the_same_bits_beside_any_others(ops, dtype, heads, kv, dim, value):
    for seed in range(1 if ops.interpreted else 4):
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        (pages, ranges), (keys, values) = requests(rng, 592, seed % 2), torch.randn(2, 1184, kv, dim).to(dtype)
        q, values = torch.randn(len(ranges), heads, dim), values[..., :value]
        selection = (
            REFERENCE.index(q, torch.randn(len(q), heads), keys, Visible(pages, ranges), 259) if seed == 2 else None
        )
        whole = ops.attention(q, keys, values, Visible(pages, ranges, selection), 0.2)
        torch.testing.assert_close(whole, REFERENCE.attention(q, keys, values, Visible(pages, ranges, selection), 0.2))
        for row in (slice(n, n + 1) for n in rng.sample(range(len(q)), 2)):
            chosen = None if selection is None else selection[row]
            assert torch.equal(
                ops.attention(q[row], keys, values, Visible(pages, ranges[row], chosen), 0.2), whole[row]
            )


@pytest.mark.parametrize("heads, kv", [(9, 3), (10, 5), (70, 1)])
@pytest.mark.parametrize("context", [40, 255, 600, 1022])
def test_the_threads_cut_a_block_anywhere_with_the_same_bits(heads, kv, context):
    """The counts decide whether a task merges its own part, and whether it crosses from one head to another."""
    torch.manual_seed(context)
    q, (keys, values) = torch.randn(7, heads, 24), torch.randn(2, 1040, kv, 24).half()
    pages, ranges = torch.randperm(65)[None], torch.tensor([[0, 0, context + row] for row in range(7)])
    for rows in (1, 3, 7):
        arguments = q[:rows], keys, values, Visible(pages, ranges[:rows]), 0.2
        first, *others = (select_kernels(threads=threads).attention(*arguments) for threads in (1, 2, 3, 4, 7))
        torch.testing.assert_close(first, REFERENCE.attention(*arguments))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("start", [5, 124, 127, 380])
def test_a_wide_latents_shorter_parts_keep_a_trees_bits(start):
    torch.manual_seed(start)
    parents, pages = [-1, 0, -1, 1, 2, 3], torch.randperm(25).tolist()
    _, _, slots, ranges, table, _ = map(torch.tensor, lay_out([Chunk([0] * 7, start, pages)], trees=[parents]))
    q, pool = torch.randn(7, 9, 576), torch.randn(400, 1, 576).half()

    def attend(kernels, q, pool, ranges):
        return kernels.attention(q, pool, pool[..., :512], Visible(table, ranges), 0.05)

    whole = attend(select_kernels(threads=3), q, pool, ranges)
    torch.testing.assert_close(whole, attend(REFERENCE, q, pool, ranges))
    pool[slots[:5]] = pool[slots[[0, 1, 2, 4, 6]]]
    assert torch.equal(attend(select_kernels(threads=1), q[6:], pool, torch.tensor([[0, 0, start + 5]]))[0], whole[6])


@pytest.mark.parametrize("heads", [2, 20])
def test_a_later_rows_key_and_value_cannot_reach_an_earlier_row(ops, heads):
    q, (keys, values) = torch.randn(3, heads, 32), torch.randn(2, 80, 1, 32).half()
    pages, ranges = torch.arange(5)[None], torch.tensor([[0, 0, stop] for stop in (69, 70, 71)])
    before = ops.attention(q, keys, values, Visible(pages, ranges), 0.2)
    keys[70:] = values[70:] = torch.nan
    assert torch.equal(ops.attention(q, keys, values, Visible(pages, ranges), 0.2)[:2], before[:2])


@pytest.mark.parametrize("dtype", TYPES)
def test_the_indexer_on_blocks_of_rows(ops, dtype):
    """Small whole numbers make every sum exact. With 24 heads, a row's heads fall into two blocks of queries."""
    torch.manual_seed(0)
    pages = torch.randperm(74).view(2, 37)
    ranges = torch.tensor([[0, 0, stop] for stop in range(254, 259)] + [[1, 0, stop] for stop in (100, 591, 592)])
    q, weights, keys = (torch.randint(-2, 3, shape).float() for shape in ((8, 24, 72), (8, 24), (1184, 1, 72)))
    arguments = q, weights, keys.to(dtype), Visible(pages, ranges), 255
    assert torch.equal(ops.index(*arguments), REFERENCE.index(*arguments))


@pytest.mark.parametrize("seed", range(8))
def test_a_trees_row_has_the_bits_of_plain_decoding(ops, seed):
    """The trees lie across the ends of spans and parts. Each row is compared with a chain that holds only its path."""
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    start, dim = rng.choice([0, 61, 250, 254, 300]), rng.choice([24, 64, 72])
    parents = [
        rng.randrange(max(-1, n - rng.choice([1, 3, 64])), n)
        for n in range(rng.choice([3, 12, 12 if ops.uses_graphs else 64]))
    ]
    pages = torch.randperm(24).tolist()
    fields = lay_out([Chunk([0] * (1 + len(parents)), start, pages)], trees=[parents])
    _, _, slots, ranges, table, _ = (torch.tensor(field) for field in fields)
    q, weights = torch.randn(len(slots), 6, dim), torch.randn(len(slots), 6)
    pools = torch.randn(3, 384, 2, dim).to(rng.choice([torch.float32, torch.float16]))
    top_k = rng.choice([5, 258, 400]) if seed % 2 else 0

    def attend(kernels, rows, pools, ranges):
        chosen = (
            kernels.index(q[rows], weights[rows], pools[2][:, :1], Visible(table, ranges), top_k) if top_k else None
        )
        return kernels.attention(q[rows], pools[0], pools[1], Visible(table, ranges, chosen), 0.2)

    whole = attend(ops, slice(None), pools, ranges)
    torch.testing.assert_close(whole, attend(REFERENCE, slice(None), pools, ranges))
    for row in rng.sample(range(len(slots)), min(len(slots), 3 if ops.uses_graphs else 6)):
        path, plain = [row], pools.clone()
        while path[0]:
            path.insert(0, parents[path[0] - 1] + 1)
        plain[:, slots[: len(path)]] = pools[:, slots[path]]
        assert torch.equal(attend(ops, [row], plain, torch.tensor([[0, 0, start + len(path)]]))[0], whole[row])


@pytest.mark.parametrize("case", selected(operation_cases(SMALL), PLAIN), ids=lambda case: case.name)
def test_every_operation_matches_its_reference(ops, case):
    assert disagreement(case, ops) is None
