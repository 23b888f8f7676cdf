"""A placement: what lives on each GPU, in the host's memory and on disk, and whether it fits.

Borrowed weights count once on a device. The workspace is the largest step, and 128 MiB of other recorded steps for each
kind. A GPU keeps back a twelfth of its memory, from 1 to 4 GiB, and a host 0.5 GiB, or 5% if that is more. A CPU's
caches take memory as they fill, so full ones that would not fit get only a warning.
"""

from typing import NamedTuple

from target.machine.placement import GIB, Hardware, amount


class Offload(NamedTuple):
    """What stays on the CPU: the routed experts of this many layers, and this many whole ones, from the first."""

    experts: int
    layers: int
    cache: int = 0  # if not 0, those experts stay on disk, and are read through a cache of this many bytes
    embedding: bool = False  # whether only the embedding is in the host's memory, where the GPU reads a token's row

    @property
    def computes(self) -> bool:
        """Whether the CPU does any of the work."""
        return bool(self.experts or self.layers or self.cache)

    def describe(self) -> str:
        parts = [f"{self.layers} whole layers"] if self.layers else ["the embedding"] * self.embedding
        if self.experts > self.layers:
            parts.append(f"the experts of {self.experts} layers")
        return " and ".join(parts)

    def cached(self, size: int) -> "Offload":
        return Offload(max(self.experts, self.layers), self.layers, size)

    @property
    def setting(self) -> str:
        return f"offload.cache_gib={self.cache / GIB:.3g}"


NO_OFFLOAD, EMBEDDING_ONLY = Offload(0, 0), Offload(0, 0, embedding=True)


class Device(NamedTuple):
    """The layers that one device holds, and the memory that it needs."""

    layers: range
    needs: dict[str, int]  # bytes, by purpose
    pieces: range  # of the embedding, the layers and the head

    @property
    def total(self) -> int:
        return sum(self.needs.values())


class Plan(NamedTuple):
    """A division of the models among a machine's devices, which may or may not fit."""

    hardware: Hardware
    context: int
    devices: list[Device]  # those that hold something
    offload: Offload = NO_OFFLOAD
    host: int = 0  # the bytes in the memory beside the GPUs
    prefill_chunk: int | None = None  # the one that the plan allows for, if not the CPU's usual one
    disk: int = 0  # the bytes of the experts that stay on disk

    @property
    def total(self) -> int:
        return sum(device.total for device in self.devices)

    @property
    def shortfall(self) -> int:
        """The bytes that the devices lack."""
        rooms = self.hardware.rooms[-len(self.devices) :]
        return sum(max(device.total - room, 0) for device, room in zip(self.devices, rooms, strict=True))

    @property
    def host_shortfall(self) -> int:
        """The bytes that the memory beside the GPUs lacks, if its size is known."""
        return max(self.host - host.usable, 0) if (host := self.hardware.host) else 0

    @property
    def fits(self) -> bool:
        return not (self.shortfall or self.host_shortfall)

    def verdict(self) -> str:
        hardware, place = self.hardware, self.hardware.described
        amounts = f"{amount(self.total)} is needed, and {amount(sum(hardware.rooms))} is usable"
        if self.shortfall:
            return f"It does not fit {place}: {amounts}, so it is {amount(self.shortfall)} short."
        if self.host_shortfall and hardware.host:
            return (
                f"It does not fit {place}, which takes {amount(self.total)}. The rest does not fit the CPU's memory "
                f"either: {amount(self.host)} is needed, and {amount(hardware.host.usable)} is usable, so it is "
                f"{amount(self.host_shortfall)} short."
            )
        return f"It fits {place}{', with ' if self.other_tiers else ''}{self.other_tiers}: {amounts}."

    @property
    def other_tiers(self) -> str:
        """Names what it uses beside the devices' own memory, if anything."""
        return " and ".join(name for name, size in (("the host's memory", self.host), ("a disk", self.disk)) if size)

    def elsewhere(self) -> list[str]:
        """Says what is not in the devices' own memory."""
        lines = []
        if self.host:
            host = self.hardware.host
            room = f", of which {amount(host.usable)} is usable" if host else ""
            lines.append(f"The CPU keeps {self.offload.describe()}, in {amount(self.host)} of its own memory{room}.")
        if self.disk:
            held = f"{min(self.offload.cache / self.disk, 1):.0%}"
            lines.append(
                f"{amount(self.disk)} of experts stay on disk, and {self.offload.setting} holds {held} of them."
            )
        return lines
