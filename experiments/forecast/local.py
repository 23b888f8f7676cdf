"""This CPU's speeds, measured with our own kernels."""

from dataclasses import replace
from statistics import median

import torch

from experiments.forecast.model import Constants
from experiments.forecast.passes import BANDWIDTH_SHARE
from spec.engine.stopwatch import timed
from target.base.errors import UserError
from target.kernels.cpu.ops import CpuKernels
from target.kernels.select import select_kernels
from target.machine.names import cpu_name
from target.machine.placement import Hardware

PROBES, PRODUCTS = 40, 20  # about two seconds in all, as a shared machine's speed wanders


def with_speeds(hardware: Hardware, threads: int | None, name: str) -> Hardware:
    """Returns the hardware with its bandwidth and TFLOP/s, which are measured if it is this machine's CPU."""
    if hardware.host_bandwidth_gbs and not hardware.card:
        hardware = replace(hardware, bandwidth_gbs=hardware.host_bandwidth_gbs)
    if hardware.bandwidth_gbs and hardware.tflops:
        return hardware
    given = hardware.card or hardware.tflops or (hardware.bandwidth_gbs and not hardware.host_bandwidth_gbs)
    if hardware.name != "local" or given or not isinstance(kernels := select_kernels(name, threads), CpuKernels):
        raise UserError("task=predict needs hardware.bandwidth_gbs and hardware.tflops. Give both, or name a preset.")
    x, matrix = torch.ones(8, 4096), kernels.pack(torch.ones(4096, 4096), "q8_0")
    product = kernels.record(lambda: kernels.linear(x, matrix))
    probes = [(median(timed(product)[1] for _ in range(PRODUCTS)), kernels.bandwidth()) for _ in range(PROBES)]
    seconds, bandwidth = map(median, zip(*probes, strict=True))
    return replace(
        hardware,
        label=f"{cpu_name()}, {kernels.threads} threads (measured)",
        bandwidth_gbs=hardware.bandwidth_gbs or bandwidth / BANDWIDTH_SHARE / 1e9,
        tflops=2 * x.numel() * 4096 / seconds / Constants().flops_share / 1e12,
    )
