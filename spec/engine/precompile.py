"""Before a GPU's first request: compiles every kernel that a loop can need, tries it, and captures every graph."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import numpy as np

from drafter.base import Drafter, Text
from spec.engine.loop import Loop
from spec.verify import ratio_test
from target.base.progress import progress
from target.kernels.ops import Kernels, compiling
from target.state.pages import pages_for
from target.step.batch import Chunk, lay_out
from target.step.padding import bucket, pad_rows
from target.step.sampling import Sampling

log = logging.getLogger(__name__)

WATCHED = 8  # the position whose logits are compared between widths
FEW_ROWS = 32  # with offloading, a wider step is too slow to run in advance
TURNS = 0, 1, 0  # a plain run, a capture on other tokens, which overwrite all that it wrote, and a replay
SAMPLED = Sampling(temperature=1, seed=0)

Step = Callable[[], object]


def buckets(most: int) -> list[int]:
    """Returns the padded widths, the largest first, so that the other graphs fit in the memory that it leaves."""
    return sorted({bucket(rows) for rows in range(1, most + 1)}, reverse=True)


class Shapes:
    """Steps of every shape that the loop can make. They write to its first pages, so it must have no request yet."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.ops = loop, loop.target.kernels
        self.pages = list(range(pages_for(loop.context + (loop.drafter.tree_scratch if loop.drafter else 0))))
        others = loop.verifier.rows - loop.verifier.rows // loop.batch_size  # the rounds beside a chunk of a prompt
        self.most_rows = min(max(loop.prefill_chunk + others, loop.verifier.rows), loop.batch_size * loop.context)
        self.logits: dict[int, list[np.ndarray]] = {}  # the watched position's, by width and turn
        self.turn = 0
        if recurrent := loop.store.recurrent:
            recurrent.log.widen(loop.verifier.rows)

    def verify(self, rows: int) -> None:
        loop, count = self.loop, min(rows, self.loop.context)
        watched = min(WATCHED, self.most_rows - 1, loop.context - 1)
        start = max(watched + 1 - count, 0)
        if start and loop.store.recurrent:  # whose state has to be that of the positions before
            self._logits(range(start), start, 0)
        self.logits.setdefault(rows, []).append(self._logits(range(start, start + count), rows, watched - start))

    def _logits(self, positions: range, rows: int, row: int) -> np.ndarray:
        loop, sampling_inputs = self.loop, (np.array([Sampling().filters], np.float32), np.zeros(1, np.int64))
        tokens = [(position + self.turn) % loop.target.architecture.vocab for position in positions]
        *fields, _ = lay_out([Chunk(tokens, positions.start, self.pages)], loop.batch_size)
        logits, _, _ = loop.verifier([*pad_rows(fields, rows), np.array([row])], sampling_inputs)
        assert logits is not None
        found = np.array(self.ops.read([logits[0]])[0], np.float32)
        logits.fill_(np.nan)  # or a graph that does nothing would pass
        return found

    def ratio(self, row: int) -> None:
        """The rule runs outside the graphs. Its logits may start at any row, and so be aligned or not."""
        logits = self.ops.zeros(2, self.loop.target.architecture.vocab)
        ratio_test([0], logits[row:], None, SAMPLED, 0, self.ops)

    def observe(self, drafter: Drafter, rows: int) -> None:
        lines = min(self.loop.batch_size, rows)
        chunks = [Chunk([0] * len(range(line, rows, lines)), 0, self.pages) for line in range(lines)]
        taps = self.ops.zeros(rows, len(drafter.taps) * self.loop.target.architecture.hidden) if drafter.taps else None
        drafter.observe(chunks, taps, [0] * rows)

    def propose(self, drafter: Drafter, requests: int, k: int, nodes: int = 0) -> None:
        texts = [Text([0, 0], self.pages, SAMPLED, needs_probabilities=line < 2) for line in range(requests)]
        if nodes:
            drafter.propose_tree(texts, min(k, nodes), nodes)
        else:
            drafter.propose(texts, k)

    def steps(self, limit: int) -> Iterator[Step]:
        """Yields every step in which the target has at most `limit` rows."""
        loop, drafter = self.loop, self.loop.drafter
        yield from (partial(self.verify, rows) for rows in buckets(min(self.most_rows, limit)))
        if drafter:
            yield from (partial(self.ratio, row) for row in range(2))
        if recurrent := loop.store.recurrent:
            yield partial(recurrent.log.fold, [])
        if loop.applied.nodes:
            yield partial(loop.store.commit, [], loop.batch_size * loop.k)
        if drafter and drafter.captures and drafter.context > drafter.scratch:
            most = self.most_rows
            yield from (partial(self.observe, drafter, min(rows, most)) for rows in buckets(most))
            counts = {min(1 << power, loop.batch_size) for power in range(loop.batch_size.bit_length() + 1)}
            for requests in sorted(counts, reverse=True):
                yield from (partial(self.propose, drafter, requests, k) for k in range(drafter.block, 0, -1))
                sizes = loop.policy.tree_sizes(requests // 2 + 1, loop.k) if loop.applied.nodes else ()
                yield from (partial(self.propose, drafter, requests, loop.k, nodes) for nodes in sizes)
            yield partial(self.observe, drafter, 1)  # after which it remembers no draft

    def unrepeated(self) -> str | None:
        widths = [rows for rows, (plain, *_, last) in self.logits.items() if not np.array_equal(plain, last, True)]
        return f"On this GPU the graph of a step of {min(widths)} rows differs from its plain run." if widths else None

    def varying(self) -> str | None:
        if not np.isfinite(alone := self.logits[1][0]).all():
            return "On this GPU a first step's logits are not numbers, so the kernels could not be checked."
        widths = [rows for rows, (plain, *_) in self.logits.items() if not np.array_equal(plain, alone)]
        if not widths:
            return None
        return (
            f"On this GPU a row's logits in a step of {min(widths)} rows differ from its logits alone, so at a "
            "near-tie speculation may change the text. task=selftest names the kernel."
        )


def precompile(loop: Loop) -> None:
    """Readies a GPU and checks batch invariance. It skips the interpreter, where that would take minutes."""
    if loop.target.piecewise.uses_graphs and not loop.target.kernels.interpreted:
        capture_all(loop)


def compile_all(loop: Loop) -> None:
    shapes = Shapes(loop)
    with compiling(cast(list[Kernels], loop.target.piecewise.back_ends)) as lists:
        if lists:
            with progress("Listing the kernels", len(steps := list(shapes.steps(shapes.most_rows)))) as advance:
                for step in steps:
                    step()
                    advance()


def capture_all(loop: Loop) -> None:
    compile_all(loop)
    target, shapes, revision = loop.target, Shapes(loop), None
    back_ends = cast(list[Kernels], target.piecewise.back_ends)
    while revision != target.piecewise.revision:  # a fused kernel that gives way outdates the graphs so far
        revision, quick = target.piecewise.revision, all(ops.uses_graphs and ops.tuned for ops in back_ends)
        steps = list(shapes.steps(shapes.most_rows if quick else FEW_ROWS))
        shapes.logits.clear()
        with progress("Checking the kernels and capturing graphs", len(steps)) as advance:
            for step in steps:
                for shapes.turn in TURNS:
                    step()
                advance()
        if revision == target.piecewise.revision and (problem := shapes.unrepeated()):
            for ops in (ops for ops in back_ends if ops.tuned and not ops.uncaptured):
                ops.distrust_replays(problem)
    if all(ops.tuned for ops in back_ends) and not target.varying and (varying := shapes.varying()):
        log.warning(varying)
        target.varying = varying
