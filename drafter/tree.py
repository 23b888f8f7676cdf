"""Draft trees. A node's score is the product of the chances on its path, so the best N nodes are the best tree.

Nodes are listed best first. Parents then precede their children, and each tree is a prefix of the next larger one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from drafter.base import Proposal, Text
from target.kernels.ops import Kernels
from target.kernels.reference.trees import NO_CHANCE, SURE, Node

WIDTH = 8  # the most children of a node, in a best-first search


class Pick(NamedTuple):
    """For each line, the node whose children are wanted next."""

    tokens: Tensor
    rows: Tensor  # its children's position, as a row of [lines * K]
    keys: Tensor  # their noise
    parents: Tensor  # its parent's row in [lines * nodes so far]

    def parents_of(self, ops: Kernels, by_node: Sequence[Tensor]) -> Tensor:
        """Returns its parent's row, from a tensor [lines, width] for each node so far."""
        return ops.take(ops.concat(by_node).view(-1, by_node[0].shape[1]), self.parents)


def search_inputs(texts: Sequence[Text], keys: np.ndarray) -> list[np.ndarray]:
    """Returns the inputs of `best_first` on the host, from the noise keys [K, texts]."""
    k, lines = keys.shape
    roots = np.array([(text.tokens[-1], line * k, keys[0, line], 0) for line, text in enumerate(texts)], np.int64)
    frontier = np.zeros((lines, 1, len(Node._fields)), np.float32)
    return [frontier, roots, keys.T, np.array([text.calibration for text in texts], np.float32)]


def best_first(
    ops: Kernels, expand: Callable[[Pick], tuple[Tensor, Tensor]], nodes: int, inputs: Sequence[Tensor]
) -> Tensor:
    """Grows each line's tree on the device, and returns its nodes end to end. `expand` gives a node's `children`."""
    (frontier, links, keys, calibration), picked = inputs, []
    for _ in range(nodes):
        frontier, links = ops.pick(frontier, *expand(Pick(*links.unbind(1))), keys, calibration)
        picked.append(frontier[:, 0])
    return ops.concat(picked)


def grown(values: list[float]) -> Proposal:
    """Reads one line of what `best_first` returns. The tree ends where nothing with a chance was left."""
    _, chances, tokens, parents, depths = (values[field :: len(Node._fields)] for field in range(len(Node._fields)))
    count = next((n for n, depth in enumerate(depths) if not depth or chances[n] <= NO_CHANCE), len(depths))
    return Proposal(
        [*map(int, tokens[:count])],
        [*map(math.exp, chances[:count])],
        parents=[int(parent) - 1 for parent in parents[:count]],
    )


class Tree:
    """A tree that grows on the host, in any order."""

    def __init__(self, calibration: tuple[float, float]) -> None:
        self.slope, self.bias = calibration
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.chances: list[float] = []
        self.scores: list[float] = []

    def add(self, parent: int, token: int, chance: float) -> int:
        bounded = min(max(chance, 1e-30), 1 - SURE)
        edge = 0.5 + 0.5 * math.tanh((self.slope * math.log(bounded / (1 - bounded)) + self.bias) / 2)
        self.tokens.append(token)
        self.parents.append(parent)
        self.chances.append(chance)
        self.scores.append(edge if parent < 0 else edge * self.scores[parent])
        return len(self.tokens) - 1

    def best(self, count: int) -> list[int]:
        return sorted(range(len(self.scores)), key=self.scores.__getitem__, reverse=True)[:count]

    def proposal(self, count: int) -> Proposal:
        return Proposal(self.tokens, self.chances, parents=self.parents).subtree(self.best(count))


def tree_of_levels(calibration: tuple[float, float], found: list[list[Any]]) -> tuple[Tree, list[int]]:
    """Builds a line's tree from each level's log chances and tokens, and the `Kernels.beam` links between levels.

    Also returns the nodes that ran, in order, as far as each had a chance. The root is -1.
    """
    tree = Tree(calibration)
    level: list[int | None] = [-1]
    ran = level.copy()
    for chances, tokens, links in zip(found[0::3], found[1::3], [*found[2::3], []], strict=True):
        parents = [parent for parent in level for _ in range(len(tokens) // len(level))]
        children = [
            tree.add(parent, token, math.exp(chance)) if parent is not None and chance > NO_CHANCE else None
            for parent, token, chance in zip(parents, tokens, chances, strict=True)
        ]
        level = [children[child] for _, _, child in links]
        ran += level
    return tree, cast(list[int], ran[: [*ran, None].index(None)])


def with_branch(proposal: Proposal, branch: Proposal, text: Text, nodes: int) -> Proposal:
    """Adds a chain from another source to a tree. Along it, each of its chances is taken from all the tree's own."""
    if proposal.confidences is None or not branch.confidences:
        return proposal
    tokens, parents, chances, parent = [*proposal.tokens], [*proposal.edges], [*proposal.confidences], -1
    for token, chance in zip(branch.tokens, branch.confidences, strict=True):
        siblings = {tokens[node]: node for node, above in enumerate(parents) if above == parent}
        for node in siblings.values():
            chances[node] *= 1 - chance
        if token not in siblings:
            siblings[token], tokens, parents, chances = len(tokens), [*tokens, token], [*parents, parent], [*chances, 0]
        chances[parent := siblings[token]] += chance
    tree = Tree(text.calibration)
    for edge in zip(parents, tokens, chances, strict=True):
        tree.add(*edge)
    return tree.proposal(nodes)
