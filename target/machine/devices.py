"""Finds the devices that `device` names."""

import logging
import re
import shutil
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import torch

from target.base.errors import UserError
from target.machine.limits import free_host_memory, host_memory
from target.machine.names import TRITON, check_device
from target.machine.placement import GIB, Hardware

log = logging.getLogger(__name__)

DRIVER_BYTES = GIB  # of a GPU, which no plan counts on, so that small changes in its free memory change no plan
CPU = torch.device("cpu")
OLDEST = 8, 0  # the first GPUs whose tensor cores take bfloat16
ON_CPU = "Running on the CPU, whose memory is typically 10 to 50 times slower"


def find_devices(device: str = "auto", kernels: str = "auto", local_rank: int | None = None) -> list[torch.device]:
    """Returns the GPUs, or else the one other device. Under torchrun, each process takes one GPU."""
    check_device(device)
    if device == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("device=mps needs an Apple GPU, and torch finds none. Use device=cpu.")
        return [torch.device("mps")]
    if device == "cpu" or (device == "auto" and kernels not in ("auto", *TRITON)):
        return [CPU]
    try:
        return gpus(device, kernels, local_rank)
    except (UserError, RuntimeError) as error:
        if device != "auto":
            raise UserError(f"device={device}: {error} Or use device=cpu.") from error
        if torch.cuda.is_available() or shutil.which("nvidia-smi"):
            log.warning("%s: %s", ON_CPU, error)
        return [CPU]


def gpus(device: str, kernels: str, local_rank: int | None) -> list[torch.device]:
    if not torch.cuda.is_available():
        if torch.version.hip:
            raise UserError("torch finds no AMD GPU. Check the driver and HIP_VISIBLE_DEVICES.")
        if torch.version.cuda is None:
            raise UserError("this torch is built without CUDA, so it finds no GPU. Install a CUDA build of torch.")
        raise UserError("torch finds no NVIDIA GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    present = torch.cuda.device_count()
    numbers = list(dict.fromkeys(map(int, re.findall(r"\d+", device)))) or list(range(present))
    if max(numbers) >= present:
        raise UserError(f"there is no GPU {max(numbers)}. Name GPUs from 0 to {present - 1}.")
    if local_rank is not None:
        if local_rank >= len(numbers):
            raise UserError(f"each process needs a GPU, and this machine has {len(numbers)}. Start fewer processes.")
        numbers = [numbers[local_rank]]
    if kernels != "torch":
        if find_spec("triton") is None:
            raise UserError("the kernels need Triton, which is not installed. Install the one that torch asks for.")
        old = [
            number for number in numbers if not torch.version.hip and torch.cuda.get_device_capability(number) < OLDEST
        ]
        if old == numbers or (old and ":" in device):
            major, minor = torch.cuda.get_device_capability(old[0])
            raise UserError(
                f"{torch.cuda.get_device_name(old[0])} (sm_{major}{minor}) is too old for bfloat16 products, which "
                "need sm_80. kernels=torch runs small models on it slowly."
            )
        numbers = [number for number in numbers if number not in old]
    return [torch.device("cuda", number) for number in numbers]


@dataclass
class Gpus(Hardware):
    """This machine's GPUs, each with its free memory. The `count` with the most free memory are used."""

    free: dict[torch.device, Hardware] = field(default_factory=dict)
    idle: dict[torch.device, Hardware] = field(default_factory=dict)  # what is free with no other program on them
    shared: bool = False  # whether their memory is the host's

    @property
    def when_idle(self) -> "Gpus":
        return replace(self, free=self.idle or self.free)

    @property
    def devices(self) -> list[torch.device]:
        """The GPUs by rising free memory in whole GiB, as the last gets the head and the drafter. Ties keep order."""
        roomiest = sorted(self.free, key=lambda device: -(self.free[device].memory // GIB))[: self.count]
        return sorted(roomiest, key=lambda device: self.free[device].memory // GIB)

    @property
    def offloads(self) -> bool:
        return not self.shared

    @property
    def rooms(self) -> list[int]:
        """The usable bytes of each GPU. Any that `count` adds to this machine's are like its largest."""
        own = [self.free[device].usable for device in self.devices]
        return own + [self.usable] * (self.count - len(own))


def describe_gpus(devices: list[torch.device]) -> Gpus:
    """Measures each GPU's free memory, counting torch's cache as free. A GPU that does not answer is left out."""
    torch.cuda.empty_cache()
    free, idle, shared, problems = {}, {}, False, []
    for device in devices:
        try:
            shared = bool(torch.cuda.get_device_properties(device).is_integrated)
            # Where memory is shared, CUDA counts the page cache as used.
            size, total = (free_host_memory(), host_memory()) if shared else torch.cuda.mem_get_info(device)
            name, most = torch.cuda.get_device_name(device), total - DRIVER_BYTES
            free[device], idle[device] = (
                Hardware("cuda", name, True, max(n / GIB, 0.001)) for n in (min(size, most), most)
            )
        except RuntimeError as error:
            problems.append(f"{device} is full or does not answer ({str(error).strip().splitlines()[0]}).")
    if not free:
        raise UserError(f"{' '.join(problems)} nvidia-smi shows what is using it.")
    for problem in problems:
        log.warning("%s It is left out.", problem)
    roomiest = max(free.values(), key=lambda gpu: gpu.memory)
    host = Hardware().memory / GIB
    return Gpus(
        "cuda", roomiest.label, True, roomiest.memory_gib, len(free), host_gib=host, free=free, idle=idle, shared=shared
    )


def architecture_of(device: torch.device) -> str:
    """A ROCm build of torch calls its GPUs cuda too."""
    gpu = torch.cuda.get_device_properties(device)
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def name_of(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
