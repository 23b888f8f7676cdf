"""The machine's limits: how fast its threads read memory, and how many multiply-adds they can do."""

import ctypes
import functools
import math
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from experiments.peers import dense_up_to, step_bytes
from target.checkpoint.kinds import DTYPES
from target.kernels.cpu.build import build
from target.kernels.matrix import Packing
from target.layers.common import under
from target.models.footprint import weigh_target
from tests.speed.rows import estimate

ROUNDS, TRIES = 8_000_000, 3  # a probe takes about 20 ms, and the best counts, as noise only lowers it


@functools.cache
def probes():
    """It is built for this very CPU, so it is not kept in a cache that another might share."""
    source, flags = Path(__file__).with_name("peak.c"), "-march=native -ffp-contract=fast"
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(build(os.environ.get("CC") or "cc", source, flags))
        file.flush()
        return ctypes.CDLL(file.name)


def peak(threads, kind):
    """Returns the multiply-adds a second in int8 or bfloat16, or in float32 if the CPU has nothing for that type."""
    probe = getattr(probes(), kind, probes().float32)
    probe.restype, probe.argtypes = ctypes.c_double, [ctypes.c_int64]

    def once():
        began = time.perf_counter()
        return sum(pool.map(probe, [ROUNDS] * threads)) / (time.perf_counter() - began)

    with ThreadPoolExecutor(threads) as pool:
        return max(once() for _ in range(TRIES))


class Limits:
    """What one target's passes cannot beat. Attention's arithmetic is not counted, nor a sparse cache's bytes."""

    def __init__(self, target, context=0):
        architecture, weights = target.architecture, target.checkpoint.weights
        idle = 1 - architecture.experts.top_k / architecture.experts.routed if architecture.experts else 0
        layers = (under(f"model.layers.{n}", architecture.layer_shapes(n)) for n in range(architecture.depth))
        matrices = {name: weights[name] for layer in layers for name in layer if len(weights[name].shape) > 1}
        self.row = sum(
            math.prod(weight.shape) * (1 - idle * (".experts." in name)) for name, weight in matrices.items()
        )
        self.head = architecture.vocab * architecture.hidden
        largest = max(matrices.values(), key=lambda weight: weight.size).kind
        floats = largest in DTYPES and target.quant in (None, "none")
        self.kind = "int8" if not floats else "bfloat16" if largest == "bf16" else "float32"
        pieces = weigh_target(
            architecture,
            weights,
            Packing(target.quant, target.weights.repack, target.kernels.exact, target.kernels.cache),
        )
        cache = context * sum(piece.cache for piece in pieces) if context <= dense_up_to(target) else 0
        self.bytes, self.kernels = step_bytes(target) + cache, target.kernels
        self.probes = []

    def probe(self):
        """Measures both limits, beside a turn."""
        self.probes.append((max(self.kernels.bandwidth() for _ in range(TRIES)), peak(self.kernels.threads, self.kind)))

    def share(self, work):
        """Takes each turn's passes, rows, rows with logits and seconds. Returns the share of the limit that binds."""
        floors = [
            (passes * self.bytes / bandwidth, (rows * self.row + scored * self.head) / most, seconds)
            for (passes, rows, scored, seconds), (bandwidth, most) in zip(work, self.probes, strict=True)
        ]
        reading, multiplying, _ = map(sum, zip(*floors, strict=True))
        at = int(multiplying > reading)
        name = f"{fmean(probe[at] for probe in self.probes) / 1e9:,.0f} {('GB/s', 'G multiply-adds/s')[at]}"
        return estimate([(floor[at], floor[2]) for floor in floors]), name
