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


def amount(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / (1 << 20):.1f} MiB"


@dataclass
class Hardware:
    """Describes `count` identical GPUs, or a computer's own memory. With no `memory_gib`, it is this computer's."""

    name: str = "local"
    label: str = "this machine"
    card: bool = False  # whether the devices are GPUs
    memory_gib: float | None = None
    count: int = 1
    bandwidth_gbs: float | None = None  # these four serve forecasts; they are each GPU's nominal figures
    tflops: float | None = None
    link_gbs: float = 32
    link_us: float = 10
    host_gib: float | None = None  # the memory beside the GPUs. With no GPU, it replaces `memory_gib`
    host_bandwidth_gbs: float | None = None
    disk_gbs: float | None = None
    vector_tflops: float | None = None  # in float32, without the matrix units
    engine: str | None = None  # the kind of program that a forecast assumes

    def __post_init__(self) -> None:
        check_least("hardware.count", self.count, 1)
        check_least("hardware.memory_gib", self.memory_gib, 0.001)
        check_choice("hardware.engine", self.engine_kind, ["gpu", "metal", "cpu"])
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
    def engine_kind(self) -> str:
        return self.engine or ("gpu" if self.card else "cpu")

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
        least = max(LEAST_GPU_RESERVE, min(GPU_RESERVE, self.memory // 4)) if self.card else HOST_RESERVE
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

    limits = range(load(range(pieces)) + handicaps[0] + 1)
    return runs(bisect_left(limits, True, key=lambda limit: bool(runs(limit)))) or []
