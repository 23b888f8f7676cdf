"""A kernel launch, and the CUDA graphs that record them."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch


class Launch(NamedTuple):
    """A Triton kernel with its grid and arguments, to run now or later."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def __call__(self, device: torch.device) -> None:
        # Triton launches on the current GPU. Its interpreter computes masked lanes too, which may overflow.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), np.errstate(all="ignore"):
            self.kernel[self.grid](*self.arguments, **self.options)


class Graphs:
    """The graphs of one step on one GPU. Steps that share memory have one pool, whose blocks belong to one stream."""

    needs_warm_up = True  # compiling and checking kernels cannot happen inside a capture

    def __init__(self, device: torch.device, shared: list[Any]) -> None:
        self.device, self.size, self.shared = device, 0, shared
        shared += [] if shared else [torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)]
        self.pool, self.stream = shared[:2]
        self.graph: Any = None

    held = property(lambda self: self.size)

    def begin(self) -> None:
        torch.cuda.synchronize(self.device)
        if self.graph is None:  # the pool cannot use what the warm-up run of this step has left in the allocator
            torch.cuda.empty_cache()
        self.size -= torch.cuda.memory_reserved(self.device)
        with ExitStack() as stack:
            stack.enter_context(torch.cuda.device(self.device))
            stack.enter_context(torch.cuda.stream(self.stream))
            if gc.isenabled():  # freeing an old graph would spoil the capture
                gc.disable()
                stack.callback(gc.enable)
            self.graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's, go on calling CUDA meanwhile.
            self.graph.capture_begin(pool=self.pool, capture_error_mode="thread_local")
            self.capturing = stack.pop_all()

    def end(self) -> Callable[[], object]:
        with self.capturing, warnings.catch_warnings(action="ignore"):  # an empty graph is harmless
            self.graph.capture_end()
        self.size += torch.cuda.memory_reserved(self.device)
        self.shared[2:] = [self.graph]  # a pool cannot be used again once its last graph has gone
        return self.graph.replay
