"""An H100 that holds no values. It notes what Triton would compile, what is tried, and what the graph pools hold.

    python -m tests.modelled_gpu server
    python -m tests.modelled_gpu SETTING ...

Either prints JSON. Triton cannot bind arguments in a process that interprets, so tests start one for this.
"""

import json
import random
import sys
import weakref
from dataclasses import replace

import torch
import triton
from torch import Tensor

from spec import Auto, Sampling, run
from spec.engine import precompile
from spec.loading import device_map as device_map
from spec.selftest.slice import DRAFTER, Slice
from target.kernels.checks.guard import GuardedKernels
from target.kernels.cuda.graphs import Launch
from target.kernels.cuda.nvrtc import CudaKernel, defines_of
from target.kernels.cuda.specialization import launch_of
from target.kernels.cuda.workers import compile_launch
from target.step import capture

ARCHITECTURE = "sm_90"
RNG = random.Random(0)


class Seen:
    """`late` is all that happened once an engine was ready."""

    ready, compiled, late, keys, pools, trials, hits = False, set(), [], {}, [], 0, 0


def key_of(launch):
    """Triton's own, from its binder."""
    plain = [(a.dtype, a.data_ptr() % 16) if isinstance(a, Tensor) else a for a in launch.arguments]
    if (exact := (launch.kernel, *plain, *launch.options.items())) not in Seen.keys:
        triton.knobs.runtime.jit_cache_hook = lambda key, **_: Seen.keys.update({exact: key}) or True
        compile_launch(launch, ARCHITECTURE)
    return launch.kernel.__name__, Seen.keys[exact]


class Pool:
    """It never shrinks: it holds the most that was ever alive in it. Fragmentation is not modelled."""

    def __init__(self):
        self.alive = self.reserved = self.largest = 0
        Seen.pools.append(self)

    def add(self, size):
        self.alive += size
        self.reserved = max(self.reserved, self.alive)


class Graph:
    needs_warm_up, size = True, 0
    held = property(lambda self: self.size)

    def __init__(self, gpu, shared):
        shared += [] if shared else [Pool()]
        self.gpu, self.pool = gpu, shared[0]

    def begin(self):
        Seen.late += ["a capture"] * Seen.ready
        self.gpu.filling, self.size = self.pool, self.size - self.pool.reserved

    def end(self):
        self.gpu.filling, self.size = None, self.size + self.pool.reserved
        self.pool.largest = max(self.pool.largest, self.size)
        return lambda: setattr(Seen, "hits", Seen.hits + Seen.ready)


class ModelledGpu(GuardedKernels):
    filling = None  # the pool of the graph that is being captured

    def __init__(self):
        super().__init__(torch.device("meta"), None)
        self.cache, self.overlaps, self.architecture = "bf16", True, ARCHITECTURE

    def recorder(self, shared):
        return Graph(self, shared)

    def empty(self, *shape, dtype=None):
        tensor = super().empty(*shape, dtype=dtype)
        if self.filling:
            self.filling.add(tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), self.filling.add, -tensor.nbytes)
        return tensor

    def _trial(self, trial):
        Seen.trials += 1
        Seen.late += ["a trial"] * (Seen.ready or bool(self.filling))

    def compile(self, listed):
        Seen.compiled |= {key_of(launch_of(one)) for one in listed}

    def launch(self, kernel, grid, *arguments, **options):
        if self.listing is not None:
            return super().launch(kernel, grid, *arguments, **options)
        if isinstance(kernel, CudaKernel):  # which is compiled at its first launch
            key = kernel.__name__, defines_of(options)
            Seen.late += ["compiling experts"] * (key not in Seen.compiled and (Seen.ready or bool(self.filling)))
            return Seen.compiled.add(key)
        self.launches = []
        super().launch(kernel, grid, *arguments, **options)
        if (key := key_of(Launch(*self.launches.pop()))) not in Seen.compiled:
            Seen.compiled.add(key)
            Seen.late.append(f"compiling {key[0]}")

    def read(self, tensors):
        """The target always samples token 1. A drafter, which reads several tensors, is right more often than not."""
        drafts = len(tensors) > 1 and tensors[0].shape == tensors[1].shape
        return [
            torch.full(t.shape, (RNG.choice([1, 1, 2]) if drafts else 1) * (t.dtype == torch.int64)).tolist()
            for t in tensors
        ]


def capture_all(loop, own=precompile.capture_all):
    Seen.ready = False
    own(loop)
    Seen.ready = True


def server():
    """GLM-5.2's widths and its published drafter, with the server's defaults and prompts of up to 6,000 tokens."""
    checkpoint, ops = Slice(256, header_only=True), ModelledGpu()
    loop = checkpoint.loop(checkpoint.load(ops), DRAFTER, batch_size=32, cache_tokens=16384, share_prefixes=True)
    loop.policy = Auto()
    precompile.precompile(loop)
    samplings = Sampling(), Sampling(temperature=1, seed=0), Sampling(temperature=1, seed=0, rule="ratio")
    for clients in (1, 8, 32):
        for _ in range(3 * clients):
            while len(loop.running) + len(loop.waiting) >= clients:
                loop.step()
            sampling = replace(RNG.choice(samplings[: 2 + (clients < 32)]), max_new_tokens=RNG.randint(1, 60))
            loop.add(RNG.choices(range(1000), k=int(6000 ** RNG.random())), sampling)
        while loop.step():
            pass


if __name__ == "__main__":
    precompile.capture_all = capture_all
    if sys.argv[1] == "server":
        server()
    else:
        device_map.select_kernels = lambda *_: ModelledGpu()
        sys.argv += ["device=cpu", "kernels=triton"]
        run.main()
    spare = max(pool.reserved - pool.largest for pool in Seen.pools)
    found = {"kernels": len(Seen.compiled), "trials": Seen.trials, "replays": Seen.hits, "late": Seen.late}
    print(json.dumps(found | {"spare_bytes": spare, "cap": capture.GRAPH_SPARE_BYTES, "pools": len(Seen.pools)}))
