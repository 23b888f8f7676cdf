"""The memory of a machine's devices, and which layers go on each."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from target.errors import UserError, check_least, check_range

GIB = 1 << 30
RESERVE_SHARE = 0.05
CARD_RESERVE, HOST_RESERVE = 4 * GIB, GIB // 2
MOST_CARDS = 1024
LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"  # a container's


def host_memory() -> int:
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def free_host_memory() -> int:
    """What the system could give now without swapping. Only Linux says."""
    if sys.platform != "linux":
        return host_memory()
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(sizes["MemAvailable:"]) << 10


@dataclass
class Hardware:
    """`count` like cards, or a computer's own memory. With no size, this computer's."""

    name: str = "local"
    label: str = "this machine"
    card: bool = False
    memory_gib: float | None = None
    count: int = 1
    bandwidth_gbs: float | None = None  # these four serve forecasts; they are each card's nominal figures
    tflops: float | None = None
    link_gbs: float = 32
    link_us: float = 10

    def __post_init__(self) -> None:
        check_least("hardware.count", self.count, 1)
        check_least("hardware.memory_gib", self.memory_gib, 0.001)
        for name in ("bandwidth_gbs", "tflops", "link_gbs", "link_us"):
            check_range(f"hardware.{name}", getattr(self, name), 0 if name == "link_us" else 0.001, 1e9)
        if self.count > MOST_CARDS or self.memory_gib == float("inf"):
            raise UserError(f"Describe at most {MOST_CARDS} cards (hardware.count), each of a finite size.")
        if self.count > 1 and not self.card:
            raise UserError("hardware.count counts cards. Name one too, as in hardware=h200 hardware.count=2.")

    @property
    def memory(self) -> int:
        """Bytes of each device."""
        return host_memory() if self.memory_gib is None else int(self.memory_gib * GIB)

    @property
    def reserve(self) -> int:
        """Kept back on each device for the driver, the system and Python itself."""
        return max(int(RESERVE_SHARE * self.memory), CARD_RESERVE if self.card else HOST_RESERVE)

    @property
    def usable(self) -> int:
        return max(self.memory - self.reserve, 0)


def split(pieces: int, devices: int, load: Callable[[range], int]) -> list[range]:
    """Cuts the pieces into at most one run for each device, so that the largest load is as small as can be."""

    def runs(limit: int) -> list[range]:
        found = [range(pieces - 1, pieces)]
        for piece in reversed(range(pieces - 1)):
            wider = range(piece, found[0].stop)
            found = [wider, *found[1:]] if load(wider) <= limit else [range(piece, piece + 1), *found]
        return found

    low, high = max(load(range(piece, piece + 1)) for piece in range(pieces)), load(range(pieces))
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(runs(middle)) <= devices else (middle + 1, high)
    return runs(high)
