"""Enlarges a server's context and cache into the memory that is left once the models have their places.

The weights are placed and repacked for the usual sizes, so a longer context never moves one, and never changes a text.

In the host's memory it uses at most half of what is spare at the start. On a GPU, a model with an indexer stops at
65,536 tokens, because each step's scores are as wide as the context.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from spec.engine.options import DEFAULT_CONTEXT, EngineOptions
from spec.loading.resolve import ResolvedOptions
from target.machine.devices import describe_gpus
from target.machine.limits import free_host_memory
from target.machine.placement import Hardware, amount
from target.models.adapter import Adapted
from target.models.footprint import FLOAT
from target.models.target import Target
from target.step.batch import PAGE_SIZE

log = logging.getLogger(__name__)

STEP = 1024  # tokens
CONTEXTS = 2  # in a cache: an agent's conversation, and as much again for its side requests
MOST_SCORED = 1 << 16  # a GPU's graphs score this many positions for an indexer in every step, however short the text
NARROW_HEAD = 64  # from which the heads of a model that transformers runs are reckoned


class Room(NamedTuple):
    """One device's memory."""

    name: str
    usable: int
    needs: Callable[[EngineOptions], int]  # the bytes that the models take there at these sizes
    shared: bool = True  # whether it is the host's, so that half of what is spare is left to other programs

    def holds(self, options: EngineOptions, usual: EngineOptions) -> bool:
        least = self.needs(usual)
        return self.needs(options) - least <= max(self.usable - least, 0) // (1 + self.shared)

    @property
    def described(self) -> str:
        return f"{'half of ' * self.shared}the spare memory of {self.name}"


def usable_now() -> int:
    """Returns the bytes of the host's memory that other programs leave, for a process that has read no weights yet."""
    return min(Hardware().usable, free_host_memory())


def host_room(needs: Callable[[EngineOptions], int]) -> Room:
    return Room("this machine", usable_now(), needs)


def adapted_room(target: Adapted, resolved: ResolvedOptions) -> Room:
    """A model that transformers runs has no plan. One with its own cache counts as if each layer kept all keys."""
    model, sizes, ops = target.architecture.model, target.architecture, target.kernels
    values = sum(pool.heads * pool.dim for pools in sizes.layers for pool in pools) or 2 * sizes.depth * sizes.hidden
    drafter = resolved.drafter.footprint(resolved.packing) if resolved.drafter else None

    def needs(options: EngineOptions) -> int:
        """A step also makes two copies of a text's rows, and each head's scores before and after the softmax."""
        context, chunk = (
            min(options.context or DEFAULT_CONTEXT, sizes.context),
            options.prefill_chunk or ops.prefill_chunk,
        )
        slots = options.capacity(context, chunk, 1, 0, 0).pages * PAGE_SIZE
        scores = 2 * FLOAT * chunk * context * max(sizes.hidden // NARROW_HEAD, 1)
        drafting = drafter.weights + drafter.cache * slots if drafter else 0
        return values * model.dtype.itemsize * (slots + 2 * context) + scores + drafting

    if ops.device.type == "cuda":  # which has the weights by now
        gpu = describe_gpus([ops.device])
        return Room(str(ops.device), gpu.usable, needs, gpu.shared)
    room = host_room(needs)
    return room._replace(usable=min(room.usable, Hardware().usable - sum(w.nbytes for w in model.parameters())))


def enlarged(usual: EngineOptions, target: Target, rooms: Sequence[Room]) -> EngineOptions:
    """Returns the sizes that `most_tokens` asks for. The context comes first, and the cache takes what that leaves."""
    if not (usual.most_tokens and usual.cache_tokens and rooms):
        return usual

    def full(options: EngineOptions) -> Room | None:
        return next((room for room in rooms if not room.holds(options, usual)), None)

    def largest(least: int, most: int, sized: Callable[[int], EngineOptions]) -> int:
        sizes = [*range(least // STEP * STEP + STEP, most, STEP), most] if least < most else []
        return [least, *sizes][bisect_left(sizes, True, key=lambda size: bool(full(sized(size))))]

    own = target.architecture.context
    context, reason = min(usual.context or DEFAULT_CONTEXT, own), "as `context` asks"
    if usual.context is None:
        limits = {own: "", usual.most_tokens: "as server.cache_tokens allows no more"}
        if target.architecture.scores_positions and target.piecewise.uses_graphs:
            limits[MOST_SCORED] = "as a longer one would slow its indexer in every step on a GPU"
        context = largest(context, most := min(limits), lambda size: replace(usual, context=size))
        short = full(replace(usual, context=most)) if context < most else None
        reason = f"as {short.described} holds no more" if short else limits[most]
    options, most = replace(usual, context=context), min(CONTEXTS * context, usual.most_tokens)
    cache = largest(max(usual.cache_tokens, context), most, lambda size: replace(options, cache_tokens=size))
    options = replace(options, cache_tokens=cache, most_tokens=None)
    taken = f"{context:,} of the model's {own:,} tokens, {reason}"
    more = sum({room.name: room.needs(options) - room.needs(usual) for room in rooms}.values())
    log.info(
        "Context: %s. The cache holds %s tokens%s.",
        taken if context < own else f"the model's own {own:,} tokens",
        f"{min(cache, context * usual.batch_size):,}",
        f", which may take {amount(more)} more" if more > 0 else "",
    )
    return options
