"""Tensor and pipeline parallelism. Rank 0 leads: it has the head, and announces every step."""

import weakref
from collections.abc import Callable, Sequence
from itertools import count
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from target.batch import Batch
from target.cache import Cache, Change
from target.capture import Captured, captured
from target.kernels.fusions import Rows
from target.kernels.reference import compiling
from target.models.decoder import Architecture
from target.models.target import Flow, Link, Target
from target.parallel.group import ProcessGroup

NUMBERS = count()  # the ids that the leader gives its KV caches


class GroupLink(Link):
    """A link over a process group, in which the leader broadcasts each KV cache allocation and each batch."""

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self.group, self.leads, self.tensor_group = group, group.rank == 0, group.group_for(device)
        self.ranks = group.size
        self.dropped: list[int] = []

    def allocated(self, cache: Cache, pages: int) -> None:
        if self.leads:
            cache.number = next(NUMBERS)
            dropped, self.dropped[:] = list(self.dropped), []
            sizes = {"pages": pages, "recent": [*cache.recent.counts.items()]}
            self.group.broadcast({"do": "allocate", "cache": cache.number, "dropped": dropped} | sizes)
            weakref.finalize(cache, self.dropped.append, cache.number)

    def moving(self, cache: Cache, moves: Sequence[Sequence[int]], room: int) -> None:
        self.group.broadcast({"do": "move", "cache": cache.number, "moves": moves, "room": room})

    def remapping(self, cache: Cache, changes: Sequence[Change]) -> None:
        self.group.broadcast({"do": "remap", "cache": cache.number, "changes": changes})

    def begin(self, target: Target, batch: Batch, cache: Cache, taps: Sequence[int]) -> Flow | None:
        if self.leads:
            shapes = [list(field.shape) for field in batch]
            message = {"do": "forward", "cache": cache.number, "taps": list(taps), "shapes": shapes}

            def announce() -> None:
                self.group.broadcast(message)
                dist.broadcast(torch.cat([field.flatten() for field in batch]), 0, self.tensor_group)

            target.piecewise.pause(announce, target.kernels)
        return None


class HeadsLink(GroupLink):
    """Tensor parallelism (split=heads): every rank has a slice of every layer."""

    def joined(self, target: Target, part: Callable[[Tensor], Rows], x: Tensor) -> Tensor:
        """Each rank adds up all the parts itself, in order, as an all-reduce's order can depend on the batch."""
        ops = target.kernels
        mine = ops.fused.total(part(x if self.leads else ops.zeros(*x.shape)))
        mine, gathered = target.piecewise.staged([mine, ops.empty(self.group.size, *x.shape)])
        parts = list(gathered)
        target.piecewise.pause(lambda: dist.all_gather(parts, mine, self.tensor_group), ops)
        total = parts[0]
        for other in parts[1:]:
            total = ops.add(total, other)
        return total


class LayersLink(GroupLink):
    """Pipeline parallelism (split=layers): ranks run their layers in the order 1, 2, ..., 0, so the leader is last."""

    def __init__(self, group: ProcessGroup, device: torch.device, layers: range) -> None:
        super().__init__(group, device)
        self.held = layers

    def layers(self, architecture: Architecture) -> range:
        return self.held

    def begin(self, target: Target, batch: Batch, cache: Cache, taps: Sequence[int]) -> Flow | None:
        super().begin(target, batch, cache, taps)
        if not (start := self.held.start):
            return None
        ops, rows, hidden = target.kernels, len(batch.tokens), target.architecture.hidden
        width = target.architecture.selection_into(start)
        shapes = Flow(
            ops.empty(rows, hidden * target.architecture.streams),
            ops.empty(rows, width, dtype=torch.int64) if width else None,
            {tap: ops.empty(rows, hidden) for tap in sorted(set(taps)) if tap <= start},
        )
        tensors, source = target.piecewise.staged(shapes.tensors()), (self.group.rank - 1) % self.group.size
        target.piecewise.pause(lambda: [dist.recv(tensor, source, self.tensor_group) for tensor in tensors], ops)
        return shapes.holding(target.piecewise.unstaged(tensors))

    def end(self, target: Target, flow: Flow) -> None:
        if not self.leads:
            needed = target.architecture.selection_into(self.held.stop)
            tensors = target.piecewise.staged((flow if needed else flow._replace(selection=None)).tensors())
            to = (self.group.rank + 1) % self.group.size
            target.piecewise.pause(
                lambda: [dist.send(tensor, to, self.tensor_group) for tensor in tensors], target.kernels
            )


class Follower:
    """A rank other than the leader, which repeats the announced allocations and steps on its share of the target."""

    def __init__(self, target: Target, link: GroupLink) -> None:
        self.target, self.link = target, link
        self.caches: dict[int, tuple[Cache, dict[tuple[int, ...], Captured[object]]]] = {}

    def allocate(self, message: dict[str, Any]) -> None:
        for number in message["dropped"]:
            self.caches.pop(number, None)
        self.caches[message["cache"]] = self.target.allocate(message["pages"], dict(message["recent"])), {}

    def move(self, message: dict[str, Any]) -> None:
        self.caches[message["cache"]][0].commit(message["moves"], message["room"])

    def remap(self, message: dict[str, Any]) -> None:
        self.caches[message["cache"]][0].recent.change(message["changes"])

    def forward(self, message: dict[str, Any]) -> None:
        (cache, steps), taps, sizes = (
            self.caches[message["cache"]],
            tuple(message["taps"]),
            [*map(prod, message["shapes"])],
        )
        together = self.target.kernels.empty(sum(sizes), dtype=torch.int64)
        dist.broadcast(together, 0, self.link.tensor_group)
        if taps not in steps:
            steps[taps] = captured(
                self.target.piecewise, lambda *fields: self.target.forward(Batch(*fields), cache, taps)
            )
        fields = [field.view(shape) for field, shape in zip(together.split(sizes), message["shapes"], strict=True)]
        if tuple(field.shape for field in fields) not in steps[taps].recordings:
            with compiling([self.target.kernels]) as lists:
                if lists:
                    steps[taps](*fields)
        steps[taps](*fields)
