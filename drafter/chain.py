"""The loop of the drafters that need one pass for each draft, or for each level of a tree."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drafter.base import Proposal, Text
from drafter.cached import CachedDrafter
from drafter.draws import Drawer, Link, rows_of
from drafter.penalties import is_penalised
from drafter.tree import Tree, tree_of_levels
from target.kernels.reference.trees import NO_CHANCE
from target.state.store import Store
from target.step.batch import MOST_NODES, PAGE_SIZE, Batch, Chunk, lay_out, lay_out_chain, lay_out_levels
from target.step.capture import captured
from target.step.padding import pad_requests, pad_rows

WIDTH = 4  # the most nodes of a level that get children, and how many each gets

Carried = Sequence[Tensor]  # what a row's pass hands to its children's, by row


class ChainDrafter(CachedDrafter):
    """A drafter with one pass for each draft. A chain's passes are one captured step, as are a tree's on a GPU."""

    vocab: int
    ids: Tensor | None = None  # the target's id for each column of a reduced vocabulary
    branches, width = True, WIDTH

    @abstractmethod
    def first_input(self, text: Text) -> int:
        """Returns what the first pass gets as its token."""

    @abstractmethod
    def run_pass(self, batch: Batch, carried: Carried) -> tuple[Tensor, Carried]:
        """Runs some rows, and returns their logits and what they carry on. The first pass gets nothing."""

    def widened(self, ranges: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the attention ranges that `run_pass` needs. `stops` is where each row's first draft's would stop."""
        return ranges

    def drafted_tree(self, text: Text, tokens: list[int], parents: list[int]) -> None:
        """Hears which rows of a tree the cache holds."""

    @property
    def tree_scratch(self) -> int:
        return self.scratch + (self._beam() - 1) * (self.block - 1)

    def _beam(self) -> int:
        return min(self.width, MOST_NODES // max(self.block - 1, 1))

    def attach(self, store: Store) -> None:
        super().attach(store)
        self.draft, self.level = captured(self.kernels, self._draft), captured(self.kernels, self._level)
        self.grow, self.drawer = captured(self.kernels, self._grow), Drawer(self.kernels, self.vocab, self.ids)

    def _first_row(self, text: Text) -> int:
        return len(text.tokens) - 1 - self.lookahead

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        lines = pad_requests(texts) if self.captures else texts
        fields = lay_out_chain([(self._first_row(text), text.pages) for text in lines], k)
        fields[2] = self.widened(fields[2], fields[0][0] + 1)
        firsts = np.array([self.first_input(text) for text in lines], np.int64)
        filters, keys, tables = self.drawer.inputs(lines, k)
        tokens, logits = self.draft(firsts, *fields, np.arange(len(lines)), filters, keys, tables)
        return self.drawer.proposals(texts, [*map(Link, logits, [None] * k, tokens)], filters, keys)

    def _draft(self, firsts: Tensor, *inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        positions, slots, ranges, pages, every_row, filters, keys, tables = inputs
        tokens, logits, choose = [firsts], [], self.drawer.chooser(filters, keys, tables)
        carried: Carried = ()
        for n in range(len(keys)):
            batch = Batch(tokens[-1], positions[n], slots[n], ranges[n], pages, every_row)
            scores, carried = self.run_pass(batch, carried)
            logits.append(scores)
            tokens.append(choose(n, scores))
        return tokens[1:], logits

    def propose_tree(self, texts: Sequence[Text], k: int, nodes: int) -> list[Proposal]:
        """Grows a level with each pass."""
        trees = self._grown_on_device(texts, k) if self.captures else self._grown_on_host(texts, k, nodes)
        return [tree.proposal(nodes) for tree in trees]

    def _grown_on_device(self, texts: Sequence[Text], k: int) -> list[Tree]:
        """Runs all the levels as one step, each with a whole beam, so that the host reads once."""
        lines, beam = pad_requests(texts), self._beam()
        starts = [(self._first_row(text), text.pages) for text in lines]
        filters, keys, tables = self.drawer.inputs(lines, k)
        *root, table = lay_out_chain(starts, 1)
        positions, slots, ranges = lay_out_levels(starts, k - 1, beam)
        stops = root[0][0] + 1
        found = self.grow(
            tables,
            np.array([self.first_input(text) for text in lines], np.int64),
            *(root[0][0], root[1][0], self.widened(root[2][0], stops), table, np.arange(len(lines) * beam)),
            *(filters, keys[0], np.array([text.calibration for text in lines], np.float32), filters.repeat(beam, 0)),
            *(positions, slots, self.widened(ranges, stops.repeat(beam)), keys[1:].repeat(beam, 1)),
        )
        values, trees = self.kernels.read(found), []
        for line, text in enumerate(texts):
            tree, ran = tree_of_levels(text.calibration, [level[line] for level in values])
            self.drafted_tree(text, *self._rows_of(text, tree, ran))
            trees.append(tree)
        return trees

    def _grow(self, tables: Tensor, *inputs: Tensor) -> list[Tensor]:
        """Returns by line each level's children, as chances and tokens, and between two levels which of them ran."""
        firsts, positions, slots, ranges, pages, every_row, filters, keys, calibration, each_filter, *levels = inputs
        ops, lines = self.kernels, len(firsts)
        batch = Batch(firsts, positions, slots, ranges, pages, every_row[:lines])
        scores, found = ops.zeros(lines, 1), []
        carried: Carried = ()
        for depth in range(len(levels[0]) + 1):
            *children, carried = self._level(*batch, filters, keys, tables, *carried)
            chances, tokens = (tensor.view(lines, -1) for tensor in children)
            found += [chances, tokens]
            if depth < len(levels[0]):
                (positions, slots, ranges, keys), filters = (field[depth] for field in levels), each_filter
                above, ranges = (rows.unflatten(0, (lines, -1)) for rows in (batch.ranges, ranges))
                scores, links, ranges = ops.beam(scores, above, chances, tokens, ranges, calibration)
                found.append(links)
                tokens, parents, _ = links.flatten(0, 1).unbind(1)
                batch = Batch(tokens, positions, slots, ranges.flatten(0, 1), pages, every_row)
                carried = [ops.take(tensor, parents) for tensor in carried]
        return found

    def _grown_on_host(self, texts: Sequence[Text], k: int, nodes: int) -> list[Tree]:
        """Reads each level, and so can skip the nodes whose children cannot be among the best `nodes`."""
        filters, keys, tables = self.drawer.inputs(texts, k)
        trees, ran = [Tree(text.calibration) for text in texts], [[-1] for _ in texts]
        rows = [(line, -1) for line in range(len(texts))]  # the nodes to run, with their lines
        carried: Carried = ()
        for depth in range(k):
            lines = [line for line, _ in rows]
            fields = self._lay_out(texts, trees, ran, lines)
            chances, tokens, carried = self.level(*fields, filters[lines], keys[depth, lines], tables[lines], *carried)
            source = {}  # the row of each new node's parent
            for row, ((line, parent), *found) in enumerate(
                zip(rows, *self.kernels.read([tokens, chances]), strict=False)
            ):
                for token, chance in zip(*found, strict=True):
                    if chance > NO_CHANCE:
                        source[line, trees[line].add(parent, token, math.exp(chance))] = row
            rows = []
            for line, tree in enumerate(trees if depth + 1 < k else ()):
                beam = [node for node in tree.best(nodes - 1) if (line, node) in source][: self._beam()]
                rows += [(line, node) for node in beam]
                ran[line] += beam
            if not rows:
                break
            carried = [rows_of(tensor, [source[row] for row in rows]) for tensor in carried]
        return trees

    def _rows_of(self, text: Text, tree: Tree, ran: list[int]) -> tuple[list[int], list[int]]:
        """Returns the tokens of the nodes that ran, the root being the first, and the others' parents among them."""
        tokens = [self.first_input(text), *(tree.tokens[node] for node in ran[1:])]
        return tokens, [ran.index(tree.parents[node]) - 1 for node in ran[1:]]

    def _lay_out(
        self, texts: Sequence[Text], trees: list[Tree], ran: list[list[int]], lines: list[int]
    ) -> list[np.ndarray]:
        """Returns a `Batch` of the last nodes in `ran`, one for each of `lines`. All that ran keep their places."""
        chunks, parents = [], []
        for line, (text, tree, nodes) in enumerate(zip(texts, trees, ran, strict=True)):
            tokens, above = self._rows_of(text, tree, nodes)
            chunks.append(Chunk(tokens, self._first_row(text), text.pages, lines.count(line)))
            parents.append(above)
            self.drafted_tree(text, tokens, above)
        *fields, table, rows = lay_out(chunks, trees=parents)
        *fields, ranges = (field[rows] for field in fields)
        stops = np.array([chunks[line].start + 1 for line in lines])
        return [*fields, self.widened(ranges, stops), table, np.arange(len(rows))]

    def _level(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Carried]:
        """With penalties, each row also carries its path, last."""
        batch, (filters, keys, tables, *carried) = Batch(*inputs[: len(Batch._fields)]), inputs[len(Batch._fields) :]
        above = carried.pop() if carried and is_penalised(tables) else None
        logits, handed = self.run_pass(batch, carried)
        if is_penalised(tables):
            handed = [*handed, self.drawer.penalties.apply(logits, tables, above, batch.tokens)]
        return *self.drawer.children(logits, self.width, filters, keys), handed


class TapChainDrafter(ChainDrafter):
    """A chained drafter whose row j joins the target's taps at j with token j + 1.

    Observing only fills the KV cache. The newest row's input waits in `newest`, by span of pages, for the first draft.
    """

    lookahead, on_device = 1, True
    input_width: int

    @abstractmethod
    def _append(self, taps: Tensor, last_pages: Tensor, *fields: Tensor) -> None:
        """Caches a `Batch` of rows, and stores the input of each chunk's last one."""

    def attach(self, store: Store) -> None:
        super().attach(store)
        self.append, self.span = captured(self.kernels, self._append), store.capacity.span
        self.newest = self.kernels.empty(store.capacity.pages // self.span, self.input_width)

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:
        assert taps is not None
        _, positions, slots, ranges, pages, last = lay_out([chunk._replace(logits=1) for chunk in chunks])
        fields = np.array(next_tokens, np.int64), positions, slots, self.widened(ranges, positions + 1), pages, last
        inputs = [taps, slots[last] // PAGE_SIZE // self.span, *fields]
        self.append(*(pad_rows(inputs) if self.captures else inputs))

    def first_input(self, text: Text) -> int:
        """Returns where the newest row's input waits."""
        return text.pages[self._first_row(text) // PAGE_SIZE] // self.span
