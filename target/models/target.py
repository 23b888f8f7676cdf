"""A loaded target: its layers on their devices, and one forward pass through them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor

from target.base.errors import NotFinite, UserError
from target.base.progress import do_nothing
from target.checkpoint.hf import Checkpoint
from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.kernels.ops import Kernels
from target.layers.common import Norm
from target.layers.decoder import Step
from target.layers.deltanet import DeltaNet
from target.layers.moe import ExpertOffload, Experts
from target.models.architecture import EMBEDDING, Architecture
from target.offload.cache import ExpertCache
from target.state.layer_state import Mirror
from target.state.pools import Capacity
from target.state.store import ALONE, Cache, Store
from target.step.batch import GPU_CHUNK, PAGE_SIZE, Batch, Chunk, lay_out, micro_batches
from target.step.piecewise import PiecewiseCapture


class Flow(NamedTuple):
    """What passes from one device's layers to the next one's."""

    x: Tensor
    selection: Tensor | None
    tapped: dict[int, Tensor]
    layer_inputs: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        return [
            tensor
            for tensor in (self.x, self.selection, *self.tapped.values(), self.layer_inputs)
            if tensor is not None
        ]

    def on(self, kernels: Kernels, piecewise: PiecewiseCapture) -> "Flow":
        return self.holding(piecewise.send(self.tensors(), kernels))

    def holding(self, tensors: Sequence[Tensor]) -> "Flow":
        rest = iter(tensors)
        x, selection = next(rest), None if self.selection is None else next(rest)
        return Flow(x, selection, {tap: next(rest) for tap in self.tapped}, next(rest, None))


class Link:
    """Joins this process's share of the target to the other ranks'. The base class is for a single process."""

    leads = True  # whether the head is here
    ranks = 1

    def layers(self, architecture: Architecture) -> range:
        return range(architecture.depth)

    def mirror(self, capacity: Capacity) -> Mirror:
        """Has the other ranks make their shares of a new store."""
        return ALONE

    def begin(self, target: "Target", batch: Batch, cache: Cache, taps: Sequence[int]) -> Flow | None:
        """Starts a step. Returns the input of this rank's first layer, or None if that is the model's first."""
        return None

    def joined(self, target: "Target", part: Callable[[Tensor], Rows], x: Tensor) -> Rows:
        return part(x)

    def end(self, target: "Target", flow: Flow) -> None:
        pass


@dataclass(frozen=True)
class Places:
    """The device map of layers and experts. By default everything is in this process, on the head's kernels."""

    layers: Mapping[int, Kernels] = field(default_factory=dict)  # the embedding goes with layer 0
    experts: Mapping[int, Kernels] = field(default_factory=dict)  # the routed ones, by layer
    link: Link = field(default_factory=Link)
    share: tuple[Architecture, Loader] | None = None  # this rank's slice of each layer
    expert_cache: ExpertCache | None = None  # if given, the layers in `experts` read theirs from disk through it


class Stage(NamedTuple):
    """A run of layers on one back end."""

    kernels: Kernels
    layers: list[int]
    frequencies: Tensor


class Target:
    """The model that verifies drafts, or this rank's share of it, with its weights loaded."""

    pipelined = False  # whether its layers are on several GPUs of this process, which then overlap in a wide step
    varying: str | None = None  # a note on how the kernels were found not to be batch-invariant
    expert_cache: ExpertCache | None = None
    placement: Sequence[tuple[str, str]] = ()  # the devices of each layer here, and of its routed experts

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        weights: Loader,
        advance: Callable[[], object] = do_nothing,
        places: Places | None = None,
    ) -> None:
        """The kernels of `weights` get the head, and take the batch. `advance` is called after each layer."""
        self.architecture, self.checkpoint, self.weights = architecture, checkpoint, weights
        self.kernels, self.quant = weights.kernels, weights.quant
        self.label = checkpoint.label
        self.standin = "standin" in checkpoint.config
        places = places or Places()
        self.link = places.link
        self.piecewise = PiecewiseCapture(self.kernels, *places.layers.values(), *places.experts.values())
        self.share, share = places.share or (architecture, weights)
        self.held = self.link.layers(architecture)
        runs = groupby(self.held, lambda layer: places.layers.get(layer, self.kernels))
        self.stages = [Stage(ops, list(run), ops.put(architecture.rotary.frequencies)) for ops, run in runs]
        on_gpus = all(ops.uses_graphs for ops in self.piecewise.back_ends)
        self.pipelined = on_gpus and len(self.stages) > 1 and self.link.ranks == 1 and not architecture.recurrent
        if architecture.last_cut is not None and (cut := self.stages[-1].layers[0]) > architecture.last_cut:
            raise UserError(
                f"The layers from {architecture.last_cut} on share caches, so layer {cut} cannot begin another device. "
                f"Use offload.layers={architecture.last_cut} or less."
            )
        self.layers, self.placement = [], []
        for ops, run, _ in self.stages:
            for layer in run:
                there, cached = places.experts.get(layer, ops), places.expert_cache if layer in places.experts else None
                offload = ExpertOffload(there, self.piecewise, cached) if cached or there is not ops else None
                self.layers.append(
                    self.share.layer(replace(share, kernels=ops) / "model.layers" / layer, layer, offload)
                )
                self.placement.append((str(ops.device), str(there.device)))
                advance()
        if places.expert_cache:
            self._stream(places.expert_cache)
        if self.held.start == 0:
            first = replace(weights, kernels=self.stages[0].kernels)
            self.entrance, self.layer_inputs = first.table(EMBEDDING), architecture.layer_inputs(first / "model")
        if self.link.leads:
            self.norm, self.head = Norm(weights / "model.norm", architecture.eps), weights.matrix(architecture.head)
            self.readout = architecture.residual.readout(weights / "model")
            self.norm.weight = self.norm.weight * architecture.logit_scale

    def _stream(self, cache: ExpertCache) -> None:
        cache.allocate()
        mixtures = [(layer.mlp_norm, layer.mlp) for layer in self.layers if isinstance(layer.mlp, Experts)]
        for (_, mixture), following in pairwise(mixtures):
            mixture.precede(*following)
        self.expert_cache = cache

    @property
    def runs_on(self) -> str:
        return f"{self.kernels.name} kernels"

    def final_norm(self, states: Tensor) -> Tensor:
        """Turns the last tap into what the head reads, on the head's device."""
        return self.norm(states)

    def logits_of(self, normed: Tensor) -> Tensor:
        logits, cap = self.kernels.linear(normed, self.head), self.architecture.logit_cap
        return self.kernels.tanh(logits, cap) if cap else logits

    @cached_property
    def embedding(self) -> Matrix:
        """The embedding table on the head's device, for a drafter."""
        return self.weights.table(EMBEDDING)

    def allocate(self, capacity: Capacity | int, lookahead: int = 0) -> Cache:
        """Makes a store that holds this model's rows. A count of pages is for one text."""
        capacity = Capacity(capacity) if isinstance(capacity, int) else capacity
        store = Store(capacity, self.architecture.all_pools, lookahead, self.link.mirror(capacity))
        return Cache(store, self._pools_in(store))

    def _pools_in(self, store: Store) -> list[list[Tensor]]:
        pools: dict[int, list[Tensor]] = {}
        for layer, ops in ((layer, stage.kernels) for stage in self.stages for layer in stage.layers):
            owner = self.share.cache_owner(layer)
            pools[layer] = pools.get(owner) or store.allocate(self.share.pools(layer), ops, verifies=True)
            if store.recurrent and isinstance(mixer := self.layers[layer - self.held.start].attention, DeltaNet):
                store.recurrent.log.attach(ops, mixer.fold, pools[layer])
        return [*pools.values()]

    def caveats(self) -> list[str]:
        return self.architecture.caveats() + ([self.varying] if self.varying else []) + self.fallbacks()

    @property
    def back_ends(self) -> list[Kernels]:
        """The head's kernels, and all others that this process's layers use."""
        return [*dict.fromkeys([self.kernels, *cast(list[Kernels], self.piecewise.back_ends)])]

    def fallbacks(self) -> list[str]:
        """Says what runs more slowly than it should, as a check or a capture has failed."""
        failed = sorted({name for ops in self.back_ends for name in ops.without})
        notes = [f"These kernels failed their checks, and slower ones ran instead: {', '.join(failed)}."] * bool(failed)
        return [*notes, *dict.fromkeys(ops.uncaptured for ops in self.back_ends if ops.uncaptured)]

    def check_devices(self) -> None:
        """Raises `DeviceLost` if any of the target's devices has stopped working."""
        for ops in self.back_ends:
            ops.check_device()

    @contextmanager
    def routing(self) -> Iterator[list[list[Tensor]]]:
        """Yields a list for each expert layer here, which gains the ids [rows, top_k] of each unrecorded pass."""
        mixtures = [layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)]
        chosen: list[list[Tensor]] = [[] for _ in mixtures]
        try:
            for mixture, ids in zip(mixtures, chosen, strict=True):
                mixture.chosen = ids
            yield chosen
        finally:
            for mixture in mixtures:
                mixture.chosen = None

    def forward(self, batch: Batch, cache: Cache, taps: Sequence[int] = ()) -> tuple[Tensor | None, Tensor | None]:
        """Returns logits [batch.logit_rows, vocab] and taps [rows, len(taps) * hidden], or None if not asked for.

        Tap t is the residual stream after t layers, with no norm. A `Residual` may add taps past the last layer's.
        """
        flow, ops = self.link.begin(self, batch, cache, taps), self.kernels
        batches, runs, depth = {ops: batch}, micro_batches(len(batch.tokens)), self.architecture.depth
        if self.pipelined and len(runs) > 1:
            flow = self._overlapped(batches, runs, cache, [tap for tap in taps if tap <= depth])
        else:
            flow = self._through_stages(flow, batches, slice(None), cache, taps)
        self.link.end(self, flow)
        if not self.link.leads:
            return None, None
        wanted = len(batch.logit_rows)
        logits = self.logits_of(self.norm(self.readout(ops.take(flow.x, batch.logit_rows)))) if wanted else None
        tapped = [flow.tapped[tap] if tap <= depth else self._last_tap(flow.x, tap) for tap in taps]
        return logits, ops.concat(tapped) if taps else None

    def _last_tap(self, x: Tensor, tap: int) -> Tensor:
        sizes = self.architecture
        return self.readout(x) if tap == sizes.last_tap else x.split(sizes.hidden, 1)[tap - sizes.depth - 1]

    def normed(self, states: Tensor) -> Tensor:
        """Turns the last tap into what the head reads, on the CPU."""
        return Kernels().rms_norm(states, self.norm.weight.cpu(), self.norm.eps)

    def logits(self, chunk: Chunk, cache: Cache) -> Tensor | None:
        """Runs a text's next chunk without capturing the pass, and returns its logits. A long one goes in pieces."""
        while (count := min(len(chunk.tokens) - max(chunk.logits, 1), cache.store.capacity.chunk)) and len(
            chunk.tokens
        ) > cache.store.capacity.chunk:
            self.forward(self._batch_of(Chunk(chunk.tokens[:count], chunk.start, chunk.pages)), cache)
            chunk = chunk._replace(tokens=chunk.tokens[count:], start=chunk.start + count)
        return self.forward(self._batch_of(chunk), cache)[0]

    def hidden_states(self, tokens: Sequence[int], taps: Sequence[int], chunk: int) -> Tensor:
        """Runs a text in a cache of its own, and returns its taps [tokens, taps, hidden] on the CPU."""
        pages, chunk = range(-(-len(tokens) // PAGE_SIZE)), min(chunk, GPU_CHUNK)
        cache, states = self.allocate(len(pages)), torch.empty(len(tokens), len(taps) * self.architecture.hidden)
        for start in range(0, len(tokens), chunk):
            _, tapped = self.forward(self._batch_of(Chunk(tokens[start : start + chunk], start, pages)), cache, taps)
            assert tapped is not None
            states[start : start + chunk] = tapped
        if not states.isfinite().all():
            raise NotFinite.after(len(tokens), self.kernels.cache, "hidden states")
        return states.unflatten(1, (len(taps), -1))

    def _batch_of(self, chunk: Chunk) -> Batch:
        return Batch(*(self.kernels.put(torch.from_numpy(field.copy())) for field in lay_out([chunk])))

    def _overlapped(self, batches: dict[Kernels, Batch], runs: list[slice], cache: Cache, taps: Sequence[int]) -> Flow:
        """Runs micro-batches one after another. Nothing waits on the host, so each GPU works on a different one."""
        ops, shape = self.kernels, (len(batches[self.kernels].tokens), self.architecture.hidden)
        x = ops.empty(shape[0], shape[1] * self.architecture.residual.streams)
        whole = Flow(x, None, {tap: ops.empty(*shape) for tap in taps})
        for some in runs:
            flow = self._through_stages(None, batches, some, cache, taps)
            ops.copy(whole.x[some], flow.x)
            for tap, tapped in whole.tapped.items():
                ops.copy(tapped[some], flow.tapped[tap])
        return whole

    def _through_stages(
        self, flow: Flow | None, batches: dict[Kernels, Batch], some: slice, cache: Cache, taps: Sequence[int]
    ) -> Flow:
        """Takes some rows through every stage, and back to the head. `batches` gains each stage's copy of the batch."""
        ops = self.kernels
        for stage in self.stages:
            if flow is not None and stage.kernels is not ops:  # first, while the stage that made it is being recorded
                flow = flow.on(stage.kernels, self.piecewise)
            if stage.kernels not in batches:
                batches[stage.kernels] = Batch(*self.piecewise.send(batches[self.kernels], stage.kernels, inputs=True))
            elif flow is None and stage.kernels is not ops:
                self.piecewise.pause(None, stage.kernels)
            here, ops = batches[stage.kernels].rows(some), stage.kernels
            if flow is None:
                x = ops.take(self.entrance, here.tokens)
                if self.architecture.embedding_scale != 1:
                    x = ops.scale(x, self.architecture.embedding_scale)
                own = self.layer_inputs(here.tokens, x) if self.layer_inputs else None
                flow = Flow(self.architecture.residual.enter(ops, x), None, {0: x} if 0 in taps else {}, own)
            flow = self._run(stage, flow, here, cache, taps)
        assert flow is not None
        return flow if ops is self.kernels else flow.on(self.kernels, self.piecewise)

    def _run(self, stage: Stage, flow: Flow, batch: Batch, cache: Cache, taps: Sequence[int]) -> Flow:
        angles = stage.kernels.angles(batch.positions, stage.frequencies, self.architecture.rotary.gain)
        step = Step(batch, angles, flow.selection, view=cache.store.view(stage.kernels), layer_inputs=flow.layer_inputs)
        tap, tapped = self.architecture.residual.tap, dict(flow.tapped)
        rows: Rows = flow.x
        for layer in stage.layers:
            at = layer - self.held.start
            x, rows = self.layers[at](rows, step, cache.layers[at], partial(self.link.joined, self))
            if layer in taps:
                tapped[layer] = tap(stage.kernels, x)
        x, last = stage.kernels.fused.total(rows), stage.layers[-1] + 1
        if last in taps:
            tapped[last] = tap(stage.kernels, x)
        return Flow(x, step.selection, tapped, flow.layer_inputs if last < self.architecture.depth else None)
