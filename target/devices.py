"""Finds the devices that `device` names."""

import logging
import platform
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import torch

from target.errors import UserError
from target.placement import GIB, Hardware

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
OLDEST = 8, 0  # the first cards whose tensor cores take bfloat16
# Those that the kernels are compiled for without a card, and the most shared memory that a program may take there.
ARCHITECTURES = {"sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_120": 101_376}
NAMES = re.compile(r"auto|cpu|mps|cuda(:\d+(,\d+)*)?")


def check_device(device: str) -> None:
    if not NAMES.fullmatch(device):
        raise UserError(f"device={device} is not available. Choose from: auto, cpu, cuda, cuda:0, cuda:0,1, mps.")


def find_devices(device: str = "auto", kernels: str = "auto", local_rank: int | None = None) -> list[torch.device]:
    """The cards, or else the one other device. Under torchrun, each process takes one card."""
    check_device(device)
    if device == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("device=mps needs an Apple GPU, and torch finds none. Use device=cpu.")
        return [torch.device("mps")]
    if device == "cpu" or (device == "auto" and kernels not in ("auto", "triton")):
        return [CPU]
    try:
        return cards(device, kernels, local_rank)
    except UserError as error:
        if device != "auto":
            raise UserError(f"device={device}: {error} Or use device=cpu.") from error
        if torch.cuda.is_available() or shutil.which("nvidia-smi"):
            log.warning("Running on the CPU: %s", error)
        return [CPU]


def cards(device: str, kernels: str, local_rank: int | None) -> list[torch.device]:
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            raise UserError("this torch is built without CUDA, so it finds no card. Install a CUDA build of torch.")
        raise UserError("torch finds no NVIDIA card. Check the driver and CUDA_VISIBLE_DEVICES.")
    present = torch.cuda.device_count()
    numbers = list(dict.fromkeys(map(int, re.findall(r"\d+", device)))) or list(range(present))
    if max(numbers) >= present:
        raise UserError(f"there is no card {max(numbers)}. Name cards from 0 to {present - 1}.")
    if local_rank is not None:
        if local_rank >= len(numbers):
            raise UserError(f"each process needs a card, and this machine has {len(numbers)}. Start fewer processes.")
        numbers = [numbers[local_rank]]
    if kernels != "torch":
        if find_spec("triton") is None:
            raise UserError("the kernels need Triton, which is not installed. Install the one that torch asks for.")
        old = [number for number in numbers if torch.cuda.get_device_capability(number) < OLDEST]
        if old == numbers or (old and ":" in device):
            major, minor = torch.cuda.get_device_capability(old[0])
            raise UserError(
                f"{torch.cuda.get_device_name(old[0])} (sm_{major}{minor}) is too old for bfloat16 products, which "
                "need sm_80. kernels=torch runs small models on it slowly."
            )
        numbers = [number for number in numbers if number not in old]
    return [torch.device("cuda", number) for number in numbers]


def describe_cards(devices: list[torch.device]) -> Hardware:
    """As like cards, each with the memory that the fullest has left. What this process has cached counts as free."""
    torch.cuda.empty_cache()
    free = min(torch.cuda.mem_get_info(device)[0] for device in devices)
    return Hardware("cuda", torch.cuda.get_device_name(devices[0]), True, max(free / GIB, 0.001), len(devices))


def name_of(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
