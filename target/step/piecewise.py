"""Piecewise capture: records and replays a step that may pass between back ends, with host work in between."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from target.base.progress import do_nothing
from target.step.buffers import Buffer

log = logging.getLogger(__name__)

Outputs = TypeVar("Outputs")


class Recorder(Protocol):
    """Records one back end's part of a step, a piece at a time, without running it."""

    needs_warm_up: bool  # whether the step needs a warm-up run before it is recorded

    @property
    def size(self) -> int:
        """Bytes of working memory."""

    @property
    def held(self) -> int:
        """Bytes that no other recording shares."""

    def begin(self) -> None: ...

    def end(self) -> Callable[[], object]: ...


class BackEnd(Protocol):
    """What piecewise capture needs of a set of kernels."""

    device: torch.device
    uses_graphs: bool
    listing: set[str] | None
    revision: int
    uncaptured: str | None
    unreplayed: int

    def copy(self, out: Tensor, x: Tensor) -> Tensor: ...

    def recorder(self, shared: list[Any]) -> Recorder | None:
        """Returns a recorder, if it has one. That may keep memory in `shared`, for recordings given the same list."""


class Idle:
    """A recorder that records nothing, for a back end that only lists its kernels."""

    needs_warm_up, size, held = False, 0, 0

    def begin(self) -> None:
        pass

    def end(self) -> Callable[[], object]:
        return do_nothing


Shared = dict[BackEnd, list[Any]]


class PiecewiseCapture:
    """Captures a step as pieces: back ends' recordings, and host work. A step starts and ends on the first back end."""

    def __init__(self, *back_ends: BackEnd) -> None:
        self.back_ends, self.device = list(dict.fromkeys(back_ends)), back_ends[0].device
        self.uses_graphs = back_ends[0].uses_graphs
        self.buffers = {back_end.device: Buffer(back_end.device) for back_end in back_ends}  # for host work
        self.recorders: dict[BackEnd, Recorder] = {}  # while recording
        self.pieces: list[Callable[[], object]] = []
        self.current: Recorder | None = None

    @property
    def revision(self) -> int:
        return sum(back_end.revision for back_end in self.back_ends)

    def record(self, step: Callable[[], Outputs], shared: Shared | None = None) -> "Recording[Outputs]":
        """Makes `step` repeatable on new values in the same tensors.

        Its outputs last until the next repeat, or that of any recording with the same `shared`.
        """
        return Recording(self, step, {} if shared is None else shared)

    def pause(self, work: Callable[[], object] | None, then: BackEnd | None) -> None:
        """Ends the current piece, and runs `work` on the host here in every replay. `then` records the next piece."""
        if not self.recorders:
            if work:
                work()
            return
        self.pieces += [piece for piece in (self.current and self.current.end(), work) if piece]
        self.current = self.recorders[then] if then else None
        if self.current:
            self.current.begin()

    def staged(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns GPU tensors copied to a buffer for the next host work, which must not hold graph pool memory."""
        if tensors[0].is_cpu:
            return list(tensors)
        places = self.buffers[tensors[0].device].cut(tensors)
        return [place.copy_(tensor) for place, tensor in zip(places, tensors, strict=True)]

    def unstaged(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies what host work has written out of a GPU's staging buffer, which the next host work reuses."""
        return [tensor if tensor.is_cpu else tensor.clone() for tensor in tensors]

    def send(self, tensors: Sequence[Tensor], to: BackEnd, inputs: bool = False) -> list[Tensor]:
        """Copies the tensors to the back end `to`, whose operations come next. CPU copies last until the next send.

        The tensors belong to the current back end, or are the step's own inputs if `inputs` is set.
        """
        if tensors[0].device == to.device:
            self.pause(None, to)
            return list(tensors)
        leaving, arriving = list(tensors) if inputs else self.staged(tensors), self.buffers[to.device].cut(tensors)
        self.pause(lambda: [copy.copy_(tensor) for copy, tensor in zip(arriving, leaving, strict=True)], to)
        return self.unstaged(arriving)

    def dry_run(self, step: Callable[[], Outputs]) -> Outputs:
        """Goes through the step with no kernel and no host work run. The outputs hold no values."""
        outputs: list[Outputs] = []
        recorders: dict[BackEnd, Any] = {
            back_end: back_end.recorder([]) if back_end.listing is None else Idle() for back_end in self.back_ends
        }
        self.capture(lambda: outputs.append(step()), recorders)
        return outputs[0]

    def capture(self, step: Callable[[], Outputs], recorders: dict[BackEnd, Recorder]) -> Callable[[], Outputs]:
        """Wherever it is stopped, no recorder is left open, whose calls would join the next recording."""
        try:
            self.recorders, self.pieces = recorders, []
            self.pause(None, self.back_ends[0])
            outputs = step()
            self.pause(None, None)
            pieces, self.recorders, self.pieces = self.pieces, {}, []
        except BaseException:
            unfinished, self.current, self.recorders, self.pieces = self.current, None, {}, []
            if unfinished:
                with suppress(Exception):  # it may not have begun, or have ended already
                    unfinished.end()
            raise

        def replay() -> Outputs:
            for piece in pieces:
                piece()
            return outputs

        return replay


class Recording(Generic[Outputs]):
    """A replayable step. Each call does its work exactly once, so ranks need not record at the same time."""

    def __init__(self, piecewise: PiecewiseCapture, step: Callable[[], Outputs], shared: Shared) -> None:
        self.piecewise, self.step, self.shared, self.warmed_up = piecewise, step, shared, False
        self.replay: Callable[[], Outputs] | None = None
        self.size = self.held = 0  # the sums of its recorders' `size` and `held`
        self._record()

    def _record(self) -> None:
        recorders: dict[BackEnd, Any] = {
            back_end: back_end.recorder(self.shared.setdefault(back_end, [])) for back_end in self.piecewise.back_ends
        }
        if not all(recorders.values()):
            self.replay = self.step
        elif self.warmed_up or not any(recorder.needs_warm_up for recorder in recorders.values()):
            try:
                self.replay = self.piecewise.capture(self.step, recorders)
                self.size = sum(recorder.size for recorder in recorders.values())
                self.held = sum(recorder.held for recorder in recorders.values())
            except RuntimeError as error:
                if not self.warmed_up:
                    raise
                cause = str(error).partition("\n")[0].rstrip(".")
                log.warning(note := f"A step could not be recorded, and runs more slowly: {cause}.")
                self.replay, self.piecewise.back_ends[0].uncaptured = self.step, note
                self.shared.clear()  # torch 2.11 leaves the pool of a failed capture recording

    @property
    def replays(self) -> bool:
        """Whether the next call only replays."""
        return self.warmed_up and self.replay not in (None, self.step)

    def __call__(self) -> Outputs:
        if self.piecewise.uses_graphs and not self.replays:
            self.piecewise.back_ends[0].unreplayed += 1
        if self.replay is None and self.warmed_up:
            self._record()
        self.warmed_up = True
        return (self.replay or self.step)()
