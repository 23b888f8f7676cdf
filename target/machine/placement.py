"""The memory of a machine's devices, and which layers go on each."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from target.base.errors import UserError, check_choice, check_least, check_range
from target.machine.limits import host_memory

GIB = 1 << 30
RESERVE_SHARE = 0.05
LEAST_GPU_RESERVE, GPU_RESERVE, HOST_RESERVE = GIB, 4 * GIB, GIB // 2
MOST_GPUS = 1024
PROCESSORS, LLAMA_CPP = ("gpu", "metal", "cpu"), "llama.cpp"


def amount(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / (1 << 20):.1f} MiB"


@dataclass
class Hardware:
    """Describes `count` identical GPUs, or a computer's own memory. With no `memory_gib`, it is this computer's."""

    name: str = "local"
    """The preset's name. `local` is this computer's CPU and memory."""
    label: str = "this machine"
    """What plans and forecasts call the machine."""
    card: bool = False
    """Whether the devices are GPUs with memory of their own."""
    memory_gib: float | None = None
    """The memory of each device, in GiB. By default it is this computer's."""
    count: int = 1
    """The number of identical GPUs."""
    bandwidth_gbs: float | None = None
    """The nominal speed of each device's memory, in GB/s. A forecast measures it for this computer."""
    tflops: float | None = None
    """Each device's dense 16-bit peak, in TFLOP/s. A forecast measures it for this computer."""
    link_gbs: float = 32
    """The speed of the link between GPUs, and to the host, in GB/s."""
    link_us: float = 10
    """The latency of that link, in microseconds."""
    host_gib: float | None = None
    """The memory beside the GPUs, in GiB, which takes what they cannot. With no GPU, it is the machine's memory."""
    host_bandwidth_gbs: float | None = None
    """The speed of the host's memory, in GB/s. A forecast that needs it assumes 90."""
    disk_gbs: float | None = None
    """The speed of a disk, in GB/s. With it, experts that fit nowhere else stay there. A forecast may assume 5."""
    vector_tflops: float | None = None
    """Each device's float32 peak without its matrix units. By default it is a quarter of hardware.tflops on a GPU."""
    processor: str | None = None
    """What does the arithmetic: gpu, metal (Apple's GPUs) or cpu. By default it is gpu for a card, and else cpu."""
    engine: str | None = None
    """The program that a forecast assumes: llama.cpp, gpu (this engine, vLLM or SGLang), metal (as MLX) or cpu (this
    engine). By default it is the one that hardware.processor names."""

    def __post_init__(self) -> None:
        check_least("hardware.count", self.count, 1)
        check_least("hardware.memory_gib", self.memory_gib, 0.001)
        check_choice("hardware.processor", self.processor or "cpu", PROCESSORS)
        check_choice("hardware.engine", self.engine_kind, [*PROCESSORS, LLAMA_CPP])
        for name in "bandwidth_gbs tflops vector_tflops link_gbs link_us host_gib host_bandwidth_gbs disk_gbs".split():
            check_range(f"hardware.{name}", getattr(self, name), 0 if name == "link_us" else 0.001, 1e9)
        if self.count > MOST_GPUS or self.memory_gib == float("inf"):
            raise UserError(f"Describe at most {MOST_GPUS} GPUs (hardware.count), each of a finite size.")
        if self.count > 1 and not self.card:
            raise UserError("hardware.count counts GPUs. Name one too, as in hardware=h200 hardware.count=2.")

    @property
    def described(self) -> str:
        return f"{self.count} x {self.label}" if self.count > 1 else self.label

    @property
    def processor_kind(self) -> str:
        """An engine that is named for a processor runs on no other."""
        return self.engine if self.engine in PROCESSORS else self.processor or ("gpu" if self.card else "cpu")

    @property
    def engine_kind(self) -> str:
        return self.engine or self.processor_kind

    @property
    def memory(self) -> int:
        """The bytes of memory on each device."""
        gib = self.memory_gib if self.card else self.host_gib or self.memory_gib
        return host_memory() if gib is None else int(gib * GIB)

    @property
    def host(self) -> "Hardware | None":
        """The computer that holds the GPUs, if its memory is known."""
        return Hardware(memory_gib=self.host_gib) if self.card and self.host_gib else None

    @property
    def offloads(self) -> bool:
        """Whether what the GPUs cannot hold goes to the host unasked."""
        return self.host is not None

    @property
    def reserve(self) -> int:
        """The bytes kept back on each device for the driver, the system and Python itself."""
        least = max(LEAST_GPU_RESERVE, min(GPU_RESERVE, self.memory // 12)) if self.card else HOST_RESERVE
        return max(int(RESERVE_SHARE * self.memory), least)

    @property
    def usable(self) -> int:
        return max(self.memory - self.reserve, 0)

    @property
    def rooms(self) -> list[int]:
        """The usable bytes of each device."""
        return [self.usable] * self.count


def split(pieces: int, rooms: Sequence[int], load: Callable[[range], int]) -> list[range]:
    """Cuts the pieces into runs for the last devices, at most one each, so that the fullest has the most left."""
    handicaps = [max(rooms) - room for room in reversed(rooms)]

    def runs(limit: int) -> list[range] | None:
        found: list[range] = []
        stop = pieces
        for handicap in handicaps:
            start = stop
            while start and load(range(start - 1, stop)) + handicap <= limit:
                start -= 1
            if start == stop:
                return None
            found, stop = [range(start, stop), *found], start
            if not stop:
                return found
        return None

    most = max(load(range(start, pieces)) for start in range(pieces))  # a later start may need a copy of the embedding
    limits = range(most + handicaps[0] + 1)
    return runs(bisect_left(limits, True, key=lambda limit: bool(runs(limit)))) or []
