"""Counts the launches, programs and offloaded layers of whole models, on tensors that hold no values."""

from math import prod

import torch

from drafter.settings import DrafterSettings
from experiments.gpu_check.layers import QWEN3
from spec.engine.precompile import buckets
from spec.loading.device_map import with_cache_that_fits
from spec.loading.memory import MemoryEstimate
from spec.loading.options import Machine, TargetSettings, presets
from spec.loading.resolve import resolve
from spec.selftest.random_model import RandomCheckpoint
from spec.selftest.slice import Slice
from spec.selftest.v4_slice import SLICE, V4Slice
from target.machine.devices import DRIVER_BYTES
from target.machine.placement import GIB, Hardware
from target.step.batch import GPU_CHUNK, Batch, Chunk, lay_out
from tests.gpu_check.entry_points import ENTRY_POINTS

LARGE = 1 << 22  # weights, from which a product must fill the GPU
Q4_K_M = dict.fromkeys(["v_proj", "down_proj", "lm_head"], "q6_k") | {"": "q4_k"}
GIB_OF_24_GB = 22.5  # the least that such a GPU reports


def launches_of(target, rows, after=2560):
    ops, pages = target.kernels, range((after + rows) // 128 * 8 + 8)
    fields = [ops.put(torch.from_numpy(field.copy())) for field in lay_out([Chunk([0] * rows, after, pages, 1)])]
    cache, ops.launches = target.allocate(len(pages)), []
    target.forward(Batch(*fields), cache)
    return ops.launches


def arguments_of(launch):
    return dict(zip(getattr(launch.kernel, "arg_names", ()), launch.arguments, strict=False)) | launch.options


def weights_of(launch):
    """The weights that a launch multiplies one row by."""
    given = arguments_of(launch)
    return {
        "project": lambda: (given["outputs"] + given["next_outputs"]) * given["INPUTS"],
        "multiply": lambda: given["heads"] * given["outputs"] * given["inputs"],
        "absorb": lambda: given["HEADS"] * given["RANK"] * given["INPUTS"],
        "experts": lambda: LARGE,
    }.get(launch.kernel.__name__, int)()


def least_programs(target):
    launches = [launch for rows in buckets(64) for launch in launches_of(target, rows)]
    return min(prod(launch.grid) for launch in launches if weights_of(launch) >= LARGE)


def v4_launches(ops, ratio):
    """Of a layer that routes by its scores, beyond what a step does once for all such layers."""
    changes = ({"num_hidden_layers": n, "compress_ratios": [ratio] * n, "num_hash_layers": 0} for n in (1, 2))
    one, two = (V4Slice(SLICE | change, header_only=True).load(ops) for change in changes)
    return len(launches_of(two, 1)) - len(launches_of(one, 1))


def offloaded(preset, gib):
    """By entry point, where the weights of a preset and its drafter go on a GPU that reports this much memory."""
    resolved = resolve(TargetSettings(preset, presets()[preset]), DrafterSettings(), planned=True)
    gpu, found = Hardware(card=True, memory_gib=gib - DRIVER_BYTES / GIB, host_gib=64), {}
    for name, (options, paired) in ENTRY_POINTS.items():
        estimate = MemoryEstimate(resolved.repacked(False), paired)
        found[name] = estimate.place(with_cache_that_fits(estimate, options, gpu), gpu, Machine())
    return found


def budget(ops):
    kinds = {"Qwen3-8B bf16": {"": "bf16"}, "Qwen3-8B Q4_K_M": Q4_K_M}
    models = {name: RandomCheckpoint(QWEN3 | {"num_hidden_layers": 1}, own, True) for name, own in kinds.items()}
    targets = {name: model.load(ops) for name, model in (models | {"GLM-5.2": Slice(256, 1, header_only=True)}).items()}
    chunks = {name: launches_of(target, GPU_CHUNK) for name, target in targets.items()}
    attention = "attend", "attend_latents", "merge"
    plans = offloaded("qwen3_8b", GIB_OF_24_GB)
    return {
        "least_programs": {name: least_programs(target) for name, target in targets.items()},
        "attention_launches_in_a_chunk": {
            name: sum(launch.kernel.__name__ in attention for launch in launches) for name, launches in chunks.items()
        },
        "reads_of_a_bf16_weight": max(launch.grid[0] for launch in chunks["Qwen3-8B bf16"] if weights_of(launch)),
        "launches_in_a_v4_layer": {f"ratio {ratio}": v4_launches(ops, ratio) for ratio in (0, 4, 128)},
        "qwen3_layers_on_the_cpu": {name: plan.offload.layers if plan.fits else None for name, plan in plans.items()},
    }
