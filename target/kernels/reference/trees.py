"""The reference kernels that grow a draft tree on the device, and find its rows in the KV cache."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from target.step.batch import RANGES
from target.step.sampling import uniform

NO_CHANCE = -60.0  # the lowest log chance, which also stands for a NaN
PLAIN_SHARE = 0.25  # of a sampled child's chance, the part that ignores the noise
SURE = 1e-7  # no chance is closer to 1


class Node(NamedTuple):
    """A row of a frontier. Its whole numbers are exact in float32."""

    score: float  # the log of the product of the calibrated chances on its path
    chance: float  # the log of the drafter's own chance for its last edge
    token: float
    parent: float  # 0 is the anchor, and n the n-th node that was picked
    depth: float  # 0 once it can no longer be picked


SCORE, CHANCE, TOKEN, PARENT, DEPTH = range(len(Node._fields))


def places_of(ranges: list[int]) -> list[int]:
    """Returns where a row finds each of its positions from the fork on. `Batch.ranges` describes the columns."""
    fork, path = ranges[3:] or (0, 0)
    return [fork + 1 + bit for bit in range(path.bit_length()) if path >> bit & 1]


def placed(positions: Tensor, ranges: list[int]) -> Tensor:
    """Returns the place of each of a row's positions."""
    if not (tail := places_of(ranges)):
        return positions
    moved = positions.new_tensor(tail)[(positions - ranges[3]).clamp(0, len(tail) - 1)]
    return torch.where(positions < ranges[3], positions, moved)


def calibrated(chances: Tensor, calibration: Tensor) -> Tensor:
    """Returns the log chances [lines, n] after each line's slope and bias are applied to their logits."""
    logit = chances - (1 - chances.exp()).clamp(min=SURE).log()
    return F.logsigmoid(calibration[:, :1] * logit + calibration[:, 1:])


class TreeKernels:
    """The part of `Kernels` that only trees use."""

    def move(self, pool: Tensor, moves: Tensor) -> None:
        """Copies a pool's slots, in order. Row 0 of `moves` has their count, and each other a source and a target."""
        (count, _), *pairs = moves.tolist()
        for source, target in pairs[:count]:
            pool[target] = pool[source]

    def children(
        self,
        logits: Tensor,
        count: int,
        filters: Tensor | None = None,
        keys: Tensor | None = None,
        ids: Tensor | None = None,
        sampled: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the log chances and the tokens of each row's `count` best logits, best first. Ties take the lowest.

        At a temperature the target's noise is known, and moves most of the chance to the tokens that it favours. The
        token that was `sampled` under it then takes the last place, unless it has one.
        """
        columns = logits.argsort(dim=-1, descending=True, stable=True)[:, :count].clone()
        ids = torch.arange(logits.shape[1], device=logits.device) if ids is None else ids
        if sampled is not None:
            absent = (ids[columns] != sampled[:, None]).all(1)
            columns[absent, -1] = (ids == sampled[absent, None]).long().argmax(1)
        logs, tokens = logits.log_softmax(-1).gather(1, columns), ids[columns]
        if filters is not None and keys is not None and (temperature := filters[:, :1]).any():
            noise = -np.log(-np.log(uniform(keys.cpu().numpy()[:, None], tokens.cpu().numpy())))
            others = (1 - logs.exp().sum(-1, True)).clamp(min=SURE).log()
            favoured = torch.cat([logs + temperature * torch.from_numpy(noise).to(logs), others], 1).softmax(-1)[:, :-1]
            logs = torch.where(temperature > 0, (PLAIN_SHARE * logs.exp() + (1 - PLAIN_SHARE) * favoured).log(), logs)
        return logs.nan_to_num(NO_CHANCE).clamp(min=NO_CHANCE), tokens

    def pick(
        self, frontier: Tensor, chances: Tensor, tokens: Tensor, keys: Tensor, calibration: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Takes a step of each line's best-first search: adds the newest node's children, and picks the best node.

        A frontier is [lines, nodes, 5]. Its first `Node` is the newest pick, which at first is the anchor, as zeros.
        `keys` [lines, K] has each depth's noise, and `calibration` a slope and a bias for the chances' logits.

        Returns the next frontier, and for the picks [lines, 4]: the token, its children's row in [lines * K], their
        key, and its parent's row in [lines * the nodes picked before, the anchor included].
        """
        (lines, width), k = chances.shape, keys.shape[1]
        newest = frontier[:, :1]
        number = (frontier.shape[1] - 1) // width
        every = torch.arange(lines, device=keys.device)
        scores = newest[..., SCORE] + calibrated(chances, calibration)
        depths = torch.where(newest[..., DEPTH] < k, newest[..., DEPTH] + 1, 0).expand_as(scores)
        added = torch.stack([scores, chances, tokens.to(scores), torch.full_like(scores, number), depths], 2)
        frontier = torch.cat([frontier, added], 1)
        best = 1 + frontier[:, 1:, SCORE].where(frontier[:, 1:, DEPTH] > 0, -torch.inf).argmax(1)
        frontier[:, 0] = frontier[every, best]
        frontier[every, best, DEPTH] = 0
        token, parent, depth = frontier[:, 0, TOKEN:].long().T
        row = every * k + depth.clamp(max=k - 1)
        return frontier, torch.stack([token, row, keys.flatten()[row], every * (number + 1) + parent], 1)

    def beam(
        self, scores: Tensor, above: Tensor, chances: Tensor, tokens: Tensor, ranges: Tensor, calibration: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Chooses the best children of each line's last level, as the rows of its next. Ties take the first.

        The last level has `scores` [lines, parents], attention ranges `above`, and children [lines, parents * width].
        `ranges` [lines, beam, some sets of 5] are the new rows', with each row's place where its fork belongs.

        Returns their scores; their token, their parent's row and which child they are; and their finished ranges.
        """
        (lines, parents), width = scores.shape, chances.shape[1] // scores.shape[1]
        scores = scores.repeat_interleave(width, 1) + calibrated(chances, calibration)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : ranges.shape[1]]
        rows = best // width + parents * torch.arange(lines, device=best.device)[:, None]
        (fork, path), (stop, place) = above.flatten(0, 1)[rows, 3:5].unbind(2), ranges[..., 2:4].unbind(2)
        straight, ranges = place == stop - 1, ranges.clone()
        ranges[..., 3::RANGES] = torch.where(straight, stop, fork)[..., None]
        ranges[..., 4::RANGES] = torch.where(straight, 0, path | 1 << (place - fork - 1).clamp(min=0))[..., None]
        return scores.gather(1, best), torch.stack([tokens.gather(1, best), rows, best], 2), ranges
