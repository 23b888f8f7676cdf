"""The least time that a machine needs for a pass of the target, with each tier's bytes at that tier's speed.

llama.cpp on a CPU is our own kernels' model with three constants fitted on two Zen 5 cores, which probably underrates
it on many cores and past eight rows. On a GPU it follows llama.cpp's CUDA source, where up to eight rows of a quantized
product run on the vector units, and each row reads its experts again.
"""

from dataclasses import dataclass
from typing import NamedTuple

from experiments.forecast.drafters import Weights
from experiments.forecast.routing import Routing
from experiments.forecast.sizes import Sizes
from target.machine.placement import LLAMA_CPP, Hardware

BANDWIDTH_SHARE = 0.8  # the share of the nominal bandwidth that a good kernel reaches
KNEE = 3  # how sharply a kernel turns from waiting for memory to waiting for arithmetic
LINK_BYTES = 2  # for each value that crosses between GPUs, as most engines send them
HOST_FLOPS = 44  # for each byte of the host's bandwidth, as in the cpu_desktop preset


class EngineKind(NamedTuple):
    """What is assumed of the program that runs the models."""

    described: str
    layer: float  # seconds of a layer's launches and small kernels, however few its rows
    mixture: float  # and of routing, sorting and combining, in a layer with experts
    groups: bool  # whether rows that choose the same expert share one read of it
    unpacking: float  # the share of the vector units' peak that integer work gets
    host: float | None = None  # a round's seconds on the host, where they are known
    attention: float = 1  # the cost of its multiply-add, in those of a matrix product
    bandwidth: float = 1  # the share that it reaches of a good kernel's bytes a second
    arithmetic: float = 1  # and of its arithmetic
    vector_rows: int = 0  # the most rows that it multiplies by a quantized matrix without the matrix units


ENGINES = {
    "gpu": EngineKind(
        "a GPU engine that captures its steps, such as this one, vLLM or SGLang", 60e-6, 60e-6, True, 0.5
    ),
    "metal": EngineKind("a Metal engine, such as MLX or ds4 (this project has none)", 20e-6, 60e-6, False, 1),
    "cpu": EngineKind("this project's CPU kernels", 20e-6, 20e-6, True, 1, 2e-4, 2),  # floats against 8-bit integers
}
LLAMA_CPP_ENGINES = {
    "gpu": ENGINES["gpu"]._replace(
        described="llama.cpp on a GPU, modelled from its CUDA source and not measured", groups=False, vector_rows=8
    ),
    "metal": ENGINES["metal"]._replace(described="llama.cpp on Metal, modelled as other Metal engines are"),
    "cpu": ENGINES["cpu"]._replace(
        described="llama.cpp on a CPU, modelled from its timings beside ours on a Zen 5",
        unpacking=2,  # these three are fitted to the timings in tests/experiments/test_forecast.py
        bandwidth=0.6,
        arithmetic=0.16,
    ),
}


def engine_of(hardware: Hardware) -> EngineKind:
    return (LLAMA_CPP_ENGINES if hardware.engine == LLAMA_CPP else ENGINES)[hardware.processor_kind]


class Tiers(NamedTuple):
    """The shares of the target that are not in the devices' own memory."""

    layers: float = 0  # of the layers, which the host runs
    experts: float = 0  # of the routed experts, which the host runs
    cached: float = 1  # of the CPU's experts, the share in memory. The rest are on disk


class Speeds(NamedTuple):
    """What one device does in a second."""

    bytes: float
    multiply_adds: float
    instructions: float
    vector_rows: int  # this many rows of a product go at the next speed
    vector_multiply_adds: float

    @classmethod
    def of(cls, hardware: Hardware, flops_share: float) -> "Speeds":
        assert hardware.bandwidth_gbs and hardware.tflops
        engine = engine_of(hardware)
        vector = hardware.vector_tflops or hardware.tflops / (4 if hardware.processor_kind == "gpu" else 1)
        peak, vector_peak = (engine.arithmetic * tflops * 1e12 / 2 for tflops in (hardware.tflops, vector))
        read = engine.bandwidth * BANDWIDTH_SHARE * hardware.bandwidth_gbs * 1e9
        return cls(
            read, flops_share * peak, engine.unpacking * vector_peak, engine.vector_rows, flops_share * vector_peak
        )

    def kernel(self, size: float, multiply_adds: float, instructions: float = 0) -> float:
        arithmetic = multiply_adds / self.multiply_adds + instructions / self.instructions
        return float(((size / self.bytes) ** KNEE + arithmetic**KNEE) ** (1 / KNEE))

    def product(self, weights: Weights, rows: float) -> float:
        """Each weight is read and unpacked once, and multiplied by that many rows."""
        if weights.bits < 16:
            rows = max(rows, min(rows, self.vector_rows) * self.multiply_adds / self.vector_multiply_adds)
        return self.kernel(weights.bytes, rows * weights.parameters, weights.parameters * unpacking(weights.bits))


def unpacking(bits: float) -> float:
    """Returns the instructions for a weight: under 0.5 at 8 bits, and at 2.4 bits about the 2.8 of our GPU kernels."""
    return max(8 / bits - 0.5, 0)


@dataclass(frozen=True)
class Passes:
    """A target on a machine. Its matrices, mixers and experts are separate kernels, so their times add."""

    target: Sizes
    hardware: Hardware
    routing: Routing
    split: str = "layers"
    requests: int = 1
    context: int = 1024
    tiers: Tiers = Tiers()  # noqa: RUF009
    flops_share: float = 1
    replays: bool = False  # whether it rewinds a recurrent state as our engine does, or keeps one for each row

    @property
    def engine(self) -> EngineKind:
        return engine_of(self.hardware)

    @property
    def device(self) -> Speeds:
        return Speeds.of(self.hardware, self.flops_share)

    @property
    def host(self) -> Speeds:
        gbs = self.hardware.host_bandwidth_gbs
        assert gbs
        engine = LLAMA_CPP if self.hardware.engine == LLAMA_CPP else None
        return Speeds.of(Hardware(bandwidth_gbs=gbs, tflops=gbs * HOST_FLOPS / 1e3, engine=engine), self.flops_share)

    @property
    def sharing(self) -> int:
        """How many GPUs share a matrix. Pipeline-parallel ones take turns, so they add no speed."""
        return self.hardware.count if self.split == "heads" else 1

    @property
    def requests_each(self) -> int:
        """The requests whose attention one GPU runs."""
        return -(-self.requests // self.hardware.count) if self.split == "experts" else self.requests

    @property
    def routed_requests(self) -> int:
        """Data-parallel GPUs step together, each padded to the fullest. Their padding is alike, so it routes as one."""
        return self.requests + (self.split == "experts" and self.requests % self.hardware.count > 0)

    def experts(self, width: int) -> float:
        return self.routing.distinct(width, self.routed_requests)

    def state_bytes(self, width: int) -> int:
        return self.target.recurrence.moved(width, self.replays)

    def bytes(self, width: int) -> float:
        target = self.target
        cache = self.requests * (target.cache_read(self.context, width) + self.state_bytes(width))
        return target.fixed_bytes + target.routed_bytes * self.experts(width) / target.experts + cache

    def _fixed(self, speeds: Speeds, width: int) -> float:
        target, requests = self.target, self.requests_each
        cache, attending = target.cache_read(self.context, width), width * target.attending(self.context)
        matrices = speeds.product(Weights(target.fixed, target.bits), requests * width)
        cost = requests * self.engine.attention
        steps = target.recurrence.instructions(width) if self.replays else 0  # a state for each row hides them
        recurring = speeds.kernel(requests * self.state_bytes(width), 0, cost * steps)
        return matrices + speeds.kernel(requests * cache, cost * attending) + recurring

    def _routed(self, speeds: Speeds, width: int, read: float) -> float:
        """Returns the time for reading this many experts in each layer, and multiplying each by its rows."""
        target = self.target
        weights = Weights(target.routed * read / target.experts, target.expert_bits)
        return speeds.product(weights, self.routed_requests * width * target.top_k / read)

    def routed(self, width: int) -> float:
        """Returns the time of all the routed experts, were they on the devices."""
        read = self.experts(width) if self.engine.groups else self.routed_requests * width * self.target.top_k
        busiest = self.routing.busiest(read, self.hardware.count) / read if self.split == "experts" else 1
        return self._routed(self.device, width, read) * busiest / self.sharing

    def by_tier(self, width: int) -> dict[str, float]:
        target, (layers, experts, cached) = self.target, self.tiers
        here = (1 - layers) * self._fixed(self.device, width) / self.sharing + (1 - experts) * self.routed(width)
        seconds = {"devices": here, "host": 0.0, "disk": 0.0}
        if layers or experts:
            routed = self._routed(self.host, width, self.experts(width))
            seconds["host"] = layers * self._fixed(self.host, width) + experts * routed
        if cached < 1 and self.hardware.disk_gbs:
            missed = self.routing.missed(width, self.requests, cached) / target.experts
            seconds["disk"] = (experts or 1) * target.routed_bytes * missed / (self.hardware.disk_gbs * 1e9)
        return seconds

    def ideal(self, width: int) -> float:
        return sum(self.by_tier(width).values())

    def links(self, width: int) -> float:
        hardware, target, mixtures = self.hardware, self.target, sum(self.target.mixtures)
        between = {"layers": hardware.count - 1, "heads": 2 * target.depth, "experts": 2 * mixtures}[self.split]
        crossings = between * (hardware.count > 1) + 2 * mixtures * max(self.tiers.experts - self.tiers.layers, 0)
        size = self.requests * width * target.hidden * LINK_BYTES
        return crossings * (hardware.link_us * 1e-6 + size / (hardware.link_gbs * 1e9))

    def latency(self, layers: float, mixtures: float) -> float:
        return layers * self.engine.layer + mixtures * self.engine.mixture
