"""Gives a call's arguments random values that suit its operation, and leaves their sizes, types and strides."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from target.kernels.checks.inputs import Inputs
from target.kernels.fusions import Rows, Slots
from target.kernels.reference.recurrent import DeltaRule
from target.kernels.reference.router import Routing
from target.kernels.reference.trees import Node
from target.step.batch import PAGE_SIZE, RANGES, SCRATCH_ROWS, Pooling, Runs, Visible, branches
from target.step.penalties import FACTOR, FIELDS, GAP, LEVEL, NUMBER, OFFSET

SLOTS = 200  # of a pool or table whose rows are named one by one
FILTERS = (1, 0, 0.9), (0, 0, 1), (0.7, 20, 1)  # top-p, greedy and top-k
MOVES = (3, 0), (3, 1), (5, 3), (9, 5), (2, 7)  # the last lies past the count
WINDOW_PAGES = 20
PARENTS = -1, -1, 1, 0, 2, 4

Call = Sequence[Any]


def by_row(*places: int) -> Callable[..., Call]:
    """Varies the arguments at these places, or else all. The others are a model's constants."""

    def vary(make: Inputs, *call: Any) -> Call:
        return [tree_map(make.varied, each) if not places or n in places else each for n, each in enumerate(call)]

    return vary


def zeros(make: Inputs, rows: int, *shape: int) -> Call:
    return make.count, *shape


def take(make: Inputs, table: Tensor, ids: Tensor) -> Call:
    return make.cached(table, SLOTS), make.ids(ids, SLOTS)


def store(make: Inputs, pool: Tensor, slots: Tensor, x: Tensor) -> Call:
    return *take(make, pool, slots), make.cached(x, make.count)


def move(make: Inputs, pool: Tensor, moves: Tensor) -> Call:
    return make.cached(pool, SLOTS), make.like(moves, torch.tensor(MOVES))


def angles(make: Inputs, positions: Tensor, *rest: Any) -> Call:
    return make.ids(positions, 100_000), *rest


def heads(make: Inputs, qkv: Rows, counts: Any, norms: Any, angles: Tensor, paired: bool, cache: Slots | None) -> Call:
    cache = cache and Slots(make.cached(cache.keys, SLOTS), *take(make, cache.values, cache.slots))
    return *by_row(0, 3)(make, qkv, counts, norms, angles), paired, cache


def latents(make: Inputs, *call: Any) -> Call:
    call = (*call, None)[:8]
    return *by_row(0, 2)(make, *call[:4]), *take(make, *call[4:6]), call[6], call[7] and take(make, *call[7])


def route(make: Inputs, logits: Tensor, routing: Routing, tokens: Tensor | None = None) -> Call:
    """The experts' ranks are evenly spaced, and each group's are shifted apart, so no rounding can reorder them."""
    experts = logits.shape[1]
    shifts = torch.arange(experts) * routing.groups // experts / (4 * routing.groups)
    scores = 0.3 + 0.65 * (make.order(make.count, experts) + shifts) / experts
    if routing.bias is not None:
        offsets = make.order(experts) / (4 * experts)
        scores, routing = scores - offsets, routing._replace(bias=make.like(routing.bias, offsets))
    inverses = {"softmax": 8 * scores, "sigmoid": scores.logit(), "sqrtsoftplus": scores.square().expm1().log()}
    tokens = None if tokens is None or routing.table is None else make.ids(tokens, len(routing.table))
    return make.like(logits, inverses[routing.score]), routing, tokens


def dispatch(make: Inputs, x: Tensor, *call: Any) -> Call:
    return make.varied(x), *route(make, *call[:3]), *by_row(0)(make, *call[3:])


def index(make: Inputs, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int, *pooling: Pooling) -> Call:
    seen, slots = make.paged(seen)
    keys = make.whole(keys, slots + sum(each.first + SCRATCH_ROWS for each in pooling))
    return make.whole(q, make.count), make.whole(weights, make.count), keys, seen, top_k, *pooling


def extend(make: Inputs, selection: Tensor, positions: Tensor) -> Call:
    stops = make.stops(most := 2 * selection.shape[1])
    return make.selection(selection, stops, most), make.like(positions, stops)


def queries(make: Inputs, q: Tensor, scale: float) -> Tensor:
    """They are large enough for attention's weights to be far from even."""
    return make.varied(q, spread=1.5 / (scale * q.shape[2] ** 0.5))


def attention(make: Inputs, q: Tensor, keys: Tensor, values: Tensor, seen: Visible, scale: float) -> Call:
    seen, slots = make.paged(seen, windows=True)
    shared, keys = keys.data_ptr() == values.data_ptr(), make.cached(keys, slots)
    values = keys[..., : values.shape[2]] if shared else make.cached(values, slots)
    return queries(make, q, scale), keys, values, seen, scale


def latent_attention(make: Inputs, q: Tensor, pool: Tensor, width: int, *rest: Any) -> Call:
    q, pool, _, *seen = attention(make, q, pool, pool, *rest[:-1])
    return q, pool, width, *seen, rest[-1]


def slide(make: Inputs, seen: Visible, recent: Tensor, window: int) -> Call:
    seen, slots = make.paged(seen)
    return seen, make.like(recent, make.order(slots // PAGE_SIZE)), window


def unpool(make: Inputs, selection: Tensor, ranges: Tensor, ratio: int) -> Call:
    pages = make.blank_ids(selection.shape[1] * ratio // 8 + 1)
    seen, _ = make.paged(Visible(pages, ranges))
    return make.selection(selection, seen.ranges[:, 2] // ratio, pages.shape[1] * PAGE_SIZE), seen.ranges, ratio


def runs_of(make: Inputs, real: Runs) -> Runs:
    """Returns a tree, then a text's first tokens, and then a chunk of a prompt. The last two keep their states."""
    lines = [branches(30, PARENTS), branches(0, [-1]), [(stop, stop, 0) for stop in range(8, 8 + make.count)]]
    ranges = [(line, 0, *branch) for line, rows in enumerate(lines) for branch in rows][: make.count]
    table = [(0, second := len(lines[0]), 2, -1), (second, second + 2, 1, 1), (second + 2, 1 << 30, 0, 3), (0, 0, 0, 0)]
    return Runs(make.like(real.table, torch.tensor(table)), make.like(real.ranges, torch.tensor(ranges)))


def short_convolution(make: Inputs, x: Tensor, weight: Tensor, history: Tensor, runs: Runs) -> Call:
    return make.varied(x), weight, make.cached(history, 4), runs_of(make, runs)


def delta_rule(make: Inputs, x: Tensor, gates: Tensor, states: Tensor, runs: Runs, rule: DeltaRule) -> Call:
    return make.varied(x), make.varied(gates), make.cached(states, 4), runs_of(make, runs), rule


def remap(make: Inputs, slots: Tensor, recent: Tensor) -> Call:
    return make.ids(slots, 40 * PAGE_SIZE), make.like(recent, make.order(40))


def compress(make: Inputs, states: Tensor, bias: Tensor, seen: Visible, recent: Tensor, *rest: Any) -> Call:
    seen, slots = make.paged(seen, ratio=len(bias))
    recent = make.like(recent, make.order(slots // PAGE_SIZE) % WINDOW_PAGES)
    return make.cached(states, WINDOW_PAGES * PAGE_SIZE), bias, seen, recent, *rest


def fused_compress(make: Inputs, *call: Any) -> Call:
    """Each row has a line of its own, so that no two write to one place."""
    states, bias, (pages, ranges, _), recent, overlaps, pooling = compress(make, *call[:-1])
    used, to = len(recent), call[-1]
    own = -(-used // pooling.ratio) * pooling.ratio  # pages of a line
    ranges[:, 0], pooling = torch.arange(make.count), pooling._replace(scratch=0, first=make.count * SCRATCH_ROWS)
    table = F.pad(make.order(used) + own * torch.arange(make.count)[:, None], (0, pages.shape[1] - used))
    pool = torch.zeros(pooling.first + make.count * own * PAGE_SIZE // pooling.ratio, *to.pool.shape[1:])
    seen, recent = Visible(make.like(pages, table), ranges), F.pad(recent[:used], (0, own - used)).repeat(make.count)
    return states, bias, seen, recent, overlaps, pooling, to._replace(pool=make.like(to.pool, pool))


def visible(make: Inputs, seen: Visible, recent: Tensor, window: int, pooling: Pooling) -> Call:
    seen, slots = make.paged(seen, ratio=pooling.ratio or 1)
    return seen, make.like(recent, make.order(slots // PAGE_SIZE)), window, pooling


def attend(make: Inputs, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float) -> Call:
    counts, rows = make.stops(most := min(lists.shape[1], make.context)), make.order(2 * most)
    seen = make.selection(lists, counts, most).cpu()
    lists = make.like(lists, rows[seen].where(seen >= 0, -1))
    ranges, sinks = make.like(ranges, counts[:, None] * torch.tensor([0, 0, 1])), 2 + make.floats(len(sinks))
    return queries(make, q, scale), make.cached(pool, 2 * most), lists, ranges, sinks, scale


def distribution(make: Inputs, logits: Tensor, filters: Tensor) -> Call:
    drawn, each = 3 * make.normal(make.count, logits.shape[1]), torch.tensor(FILTERS).repeat(make.count, 1)
    return make.like(logits, drawn), make.like(filters, each[: make.count])


def sample(make: Inputs, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Call:
    return *distribution(make, logits, filters), make.ids(keys, 500, -250), ids


def finite(make: Inputs, logits: Tensor, sampled: Tensor) -> Call:
    """Puts a NaN in the second row of every three, and an infinity in the third."""
    drawn = make.normal(make.count, logits.shape[1])
    drawn[1::3, -1], drawn[2::3, 0] = torch.nan, -torch.inf
    return make.like(logits, drawn), make.ids(sampled, 500)


def penalise(make: Inputs, logits: Tensor, tables: Tensor, paths: Tensor) -> Call:
    """Each path has a listed token twice, an unlisted one twice, a third, and one past the logits' columns."""
    n, size = logits.shape[1], tables.shape[2]
    drawn, listed = make.normal(make.count, FIELDS, size), min(n, size) // 2
    order = 1 + make.order(make.count, n)
    drawn[:, NUMBER], drawn[:, LEVEL] = F.pad(order[:, :listed], (0, size - listed)), torch.arange(size) % 4
    drawn[:, FACTOR], drawn[:, FACTOR, 0], drawn[:, OFFSET, 0] = 0.5 + drawn[:, FACTOR].abs(), 1, 0
    drawn[:, GAP], drawn[1::3, GAP] = -torch.inf, -3
    drafts = F.pad(F.pad(order[:, [0, -1, 0, -1, 1 % n]], (0, 1), value=n + 1), (0, paths.shape[1] - 6))
    return make.varied(logits), make.like(tables, drawn), make.like(paths, drafts)


def convolve(make: Inputs, x: Tensor, base: Tensor, *rest: Any) -> Call:
    return make.varied(x), make.cached(base, len(base)), *map(make.varied, rest)


def rescore(make: Inputs, tokens: Tensor, *rest: Any) -> Call:
    return make.like(tokens, make.order(make.count, rest[-1])[:, : tokens.shape[1]]), *map(make.varied, rest)


def children(make: Inputs, logits: Tensor, count: int, *drawn: Any) -> Call:
    if not drawn:
        return make.like(logits, 3 * make.normal(make.count, logits.shape[1])), count
    filters, keys, ids, sampled = drawn
    logits, *rest = sample(make, logits, filters, keys, ids)
    columns = make.order(logits.shape[1])[: make.count]
    return logits, count, *rest, make.like(sampled, columns if ids is None else ids.cpu()[columns])


def frontier_of(lines: int, width: int, expanded: int) -> Tensor:
    """Returns a frontier whose nodes are ever less likely, and of which the first has been picked."""
    nodes = [Node(-0.4 - 0.1 * n, -0.4, n % 20, n // width, 1) for n in range(width * expanded)]
    rows = [nodes[0], nodes[0]._replace(depth=0), *nodes[1:]] if nodes else [Node(0, 0, 0, 0, 0)]
    return torch.tensor([rows] * lines, dtype=torch.float32)


def levels_of(lines: int, parents: int, beam: int, columns: int) -> tuple[Tensor, Tensor]:
    """Returns the attention ranges of a tree's first level, or of its root alone, and those that `beam` finishes."""
    first = 0 if parents == 1 else 1
    above = [(0, 0, *branch) for branch in branches(30, [-1] * parents)][first : first + parents]
    ranges = [(0, 0, above[0][2] + 1, 31 + first * parents + n, 0) for n in range(beam)]
    sets = lines, 1, columns // RANGES
    return torch.tensor(above).repeat(sets), torch.tensor(ranges).repeat(sets)


def edges(make: Inputs, chances: Tensor, tokens: Tensor) -> Call:
    width = chances.shape[1]
    return make.like(chances, -make.normal(make.count, width).abs()), make.like(tokens, make.order(make.count, width))


def calibrations(make: Inputs, real: Tensor) -> Tensor:
    return make.like(real, 0.5 + make.normal(make.count, 2).abs())


def pick(make: Inputs, frontier: Tensor, chances: Tensor, tokens: Tensor, keys: Tensor, calibration: Tensor) -> Call:
    width = chances.shape[1]
    frontier = make.like(frontier, frontier_of(make.count, width, (frontier.shape[1] - 1) // width))
    keys = make.like(keys, make.order(make.count, 500)[:, : keys.shape[1]])
    return frontier, *edges(make, chances, tokens), keys, calibrations(make, calibration)


def beam(
    make: Inputs, scores: Tensor, above: Tensor, chances: Tensor, tokens: Tensor, ranges: Tensor, calibration: Tensor
) -> Call:
    above, ranges = map(make.like, (above, ranges), levels_of(make.count, scores.shape[1], *ranges.shape[1:]))
    return make.varied(scores), above, *edges(make, chances, tokens), ranges, calibrations(make, calibration)
