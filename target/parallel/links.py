"""Tensor and pipeline parallelism. Rank 0 leads: it has the head, and announces every step."""

import weakref
from collections.abc import Callable, Sequence
from itertools import count
from math import prod
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from target.kernels.fusions import Rows
from target.kernels.ops import compiling
from target.models.architecture import Architecture
from target.models.target import Flow, Link, Target
from target.parallel.group import ProcessGroup
from target.state.layer_state import Mirror, Move
from target.state.log import Log, Run
from target.state.pools import Capacity
from target.state.recurrent import Recurrent
from target.state.store import ALONE, Cache
from target.step.batch import Batch
from target.step.capture import Captured, captured

NUMBERS = count()  # the ids that the leader gives its stores


class GroupMirror(Mirror):
    """Broadcasts the leader's changes to one store."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.number = group, next(NUMBERS)

    def tell(self, do: str, **message: object) -> None:
        self.group.broadcast({"do": do, "store": self.number, **message})


class GroupLink(Link):
    """A link over a process group, in which the leader broadcasts each change to a store, and each batch."""

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self.group, self.leads, self.tensor_group = group, group.rank == 0, group.group_for(device)
        self.ranks = group.size
        self.dropped: list[int] = []

    def mirror(self, capacity: Capacity) -> Mirror:
        if not self.leads:
            return ALONE
        dropped, self.dropped[:] = list(self.dropped), []
        (mirror := GroupMirror(self.group)).tell("allocate", capacity=capacity, dropped=dropped)
        weakref.finalize(mirror, self.dropped.append, mirror.number)
        return mirror

    def begin(self, target: Target, batch: Batch, cache: Cache, taps: Sequence[int]) -> Flow | None:
        if self.leads:
            shapes = [list(field.shape) for field in batch]

            def announce() -> None:
                cache.store.mirror.tell("forward", taps=list(taps), shapes=shapes)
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
            ops.empty(rows, hidden * target.architecture.residual.streams),
            ops.empty(rows, width, dtype=torch.int64) if width else None,
            {tap: ops.empty(rows, hidden) for tap in sorted(set(taps)) if tap <= start},
            ops.empty(rows, inputs) if (inputs := target.architecture.layer_inputs_width) else None,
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
        self.caches[message["store"]] = self.target.allocate(Capacity(*message["capacity"])), {}

    def commit(self, message: dict[str, Any]) -> None:
        self.caches[message["store"]][0].store.commit([Move(*move) for move in message["moves"]], message["room"])

    def copy(self, message: dict[str, Any]) -> None:
        self.caches[message["store"]][0].store.paged.copy(message["source"], message["target"], message["rows"])

    def remap(self, message: dict[str, Any]) -> None:
        self.caches[message["store"]][0].store.windows[message["window"]].remap(message["changes"])

    def _log(self, message: dict[str, Any]) -> Log:
        return cast(Recurrent, self.caches[message["store"]][0].store.recurrent).log

    def widen(self, message: dict[str, Any]) -> None:
        self._log(message).widen(message["rows"])
        self.caches[message["store"]][1].clear()

    def plan(self, message: dict[str, Any]) -> None:
        self._log(message).plan([Run(*run) for run in message["runs"]])

    def fold(self, message: dict[str, Any]) -> None:
        self._log(message).fold([Run(*run) for run in message["runs"]])

    def forward(self, message: dict[str, Any]) -> None:
        cache, steps = self.caches[message["store"]]
        taps, sizes = tuple(message["taps"]), [*map(prod, message["shapes"])]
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
