"""From a user's question to the forecast's figures, with their range and assumptions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from drafter.config import TrainedConfig
from drafter.dspark.published import PUBLISHED
from drafter.formats import read_config, read_json_config
from drafter.registry import DSPARK_KINDS, DrafterChoice
from experiments.forecast.model import (
    BANDWIDTH_SHARE,
    Constants,
    DrafterSizes,
    Forecast,
    length_at,
    model_drafter,
    mtp_drafter,
    usual_drafter,
)
from experiments.forecast.sizes import Sizes, from_config, read_sizes
from spec.cli.settings import Settings
from spec.cli.unused import refusal
from spec.loading.options import choose_drafter, choose_packing, presets, recognise
from target.checkpoint.config import Config
from target.checkpoint.hub import locate_header
from target.checkpoint.kinds import row_bytes
from target.devices import cpu_name
from target.errors import UserError
from target.files import read_json
from target.footprint import TABLES
from target.kernels.cpu.ops import CpuKernels
from target.kernels.matrix import CACHE_BYTES
from target.kernels.select import select_kernels
from target.load import open_checkpoint
from target.placement import Hardware

# The range is a factor either way. The first and last covered 80% of published rows; the middle one is a guess.
BLIND, PARTLY_TIMED, TIMED = 1.33, 1.15, 1.04
USUAL_K, LONGEST_MTP = 7, 7
# Accepted lengths at USUAL_K where the user gives none: low, usual and high. They are assumptions.
LENGTHS = {
    "dspark": (2.2, 3.5, 5.5),
    "mix": (2.2, 3.5, 5.5),
    "mtp": (2, 3, 4),
    "model": (1.8, 2.3, 4),
    "ngram": (1.1, 1.5, 2),
}
CHECKED_K, CHECKED_CONTEXT, CHECKED_TPS = 15, 4096, (8, 101)


def target_sizes(settings: Settings) -> Sizes:
    target, asked = settings.target, settings.predict
    if target.path is None:
        sizes = from_config(Config(dict(target.preset.sizes), Path(f"target={target.name}")))
    else:
        sizes = read_sizes(target.path, "target.path")
    packing = choose_packing(target, settings.cache.dtype)
    packed = bits_of(packing.quant) if sizes.bits >= 16 else None
    if target.quant not in (None, "none") and not packed:
        raise refusal("target.quant", "this model is quantized already, and predict.bits describes another type")
    if asked.expert_bits and not sizes.routed:
        raise refusal("predict.expert_bits", "this model has no routed experts")
    if not target.indexer:
        sizes = replace(sizes, seen=math.inf)
    return replace(sizes.with_bits(asked.bits or packed, asked.expert_bits), cache_bytes=CACHE_BYTES[packing.cache])


def bits_of(quant: str) -> float | None:
    """Returns the bits for each weight, scales included, or None for weights that stay as stored."""
    return None if quant == "none" else 8 * row_bytes(quant, 256) / 256


def trained_config(path: str, target_depth: int) -> TrainedConfig:
    if path in PUBLISHED:
        return PUBLISHED[path]
    file = locate_header(path, "drafter.path")
    if file.suffix == ".json":
        return read_json_config(Config(read_json(file), file), target_depth)
    return read_config(open_checkpoint(file), target_depth)


def sized_drafter(config: TrainedConfig, target: Sizes, bits: float = 16) -> DrafterSizes:
    """A chained drafter's `fc` runs once a round, and is left out of its passes."""
    unread = (*TABLES, *(["fc.weight"] if config.chained else []))
    matrices = [shape for name, shape in config.shapes().items() if len(shape) == 2 and not name.endswith(unread)]
    own, head = sum(map(math.prod, matrices)), config.draft_vocab * config.hidden
    size = (own * bits + head * (bits if config.chained else target.bits)) / 8
    return DrafterSizes(size, own + head, config.depth, config.chained)


def drafter_choice(settings: Settings, target: Sizes) -> DrafterChoice:
    """Returns the drafter that a run with these settings would load."""
    if settings.drafter.name not in LENGTHS or settings.drafter._target_:
        raise UserError(f"task=predict needs a drafter that it can size. Choose from: {', '.join(LENGTHS)}.")
    shape = target.hidden, target.depth, target.vocab
    preset = settings.target.preset if settings.target.path is None else recognise(shape)
    return choose_drafter(settings.target, settings.drafter, preset)


def drafter_sizes(choice: DrafterChoice, target: Sizes) -> tuple[DrafterSizes, int, str]:
    """Returns the drafter's sizes, its most drafts, and what was assumed of it."""
    bits = bits_of(choice.quant)
    if choice.settings.corrects and (choice.path is None or choice.kind not in DSPARK_KINDS):
        raise UserError("This drafter has no config to correct. Give a DSpark's drafter.path, or drop those settings.")
    if choice.kind == "ngram":
        return DrafterSizes(), USUAL_K, "lookup, which costs nothing"
    if choice.kind == "mtp":
        return mtp_drafter(target), LONGEST_MTP, "MTP: one layer and the head for each draft"
    if choice.kind == "model":
        if choice.path is None:
            raise UserError("drafter=model needs drafter.path, the small model or its config.json.")
        return model_drafter(small_sizes(choice.path).with_bits(bits)), USUAL_K, "a pass for each draft"
    if choice.path is None:
        return usual_drafter(target, bits or 16), USUAL_K, "a usual DSpark, five layers as wide as the target"
    config = choice.settings.apply(trained_config(choice.path, target.depth))
    most, passes = (max(config.block, USUAL_K), ", and a pass for each draft") if config.chained else (config.block, "")
    return sized_drafter(config, target, bits or 16), most, f"{config.name}, {config.depth} layers{passes}"


def small_sizes(path: str) -> Sizes:
    """Returns a small model's sizes, with no download if it has a preset."""
    preset = next((preset for preset in presets().values() if preset.source == path), None)
    return from_config(Config(dict(preset.sizes), Path(path))) if preset else read_sizes(path, "drafter.path")


def with_speeds(hardware: Hardware, threads: int | None, name: str = "auto") -> Hardware:
    """Returns the hardware with its bandwidth and TFLOP/s, which are measured if it is this machine's CPU."""
    if hardware.bandwidth_gbs and hardware.tflops:
        return hardware
    local = hardware.name == "local" and not (hardware.card or hardware.bandwidth_gbs or hardware.tflops)
    if not local or not isinstance(kernels := select_kernels(name, threads), CpuKernels):
        raise UserError("task=predict needs hardware.bandwidth_gbs and hardware.tflops. Give both, or name a preset.")
    x, matrix = torch.ones(8, 4096), kernels.pack(torch.ones(4096, 4096), "q8_0")
    product = kernels.record(lambda: kernels.linear(x, matrix))
    seconds, bandwidth = min(timed(product) for _ in range(9)), max(kernels.bandwidth() for _ in range(3))
    return replace(
        hardware,
        label=f"{cpu_name()}, {kernels.threads} threads (measured)",
        bandwidth_gbs=bandwidth / BANDWIDTH_SHARE / 1e9,
        tflops=2 * x.numel() * 4096 / seconds / Constants().flops_share / 1e12,
    )


def timed(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def measured_into(forecast: Forecast, settings: Settings, k: int) -> tuple[Forecast, float]:
    """Returns the forecast with the user's timings, and the factor of uncertainty that they leave."""
    asked = settings.predict
    step = forecast.requests / asked.baseline_tps if asked.baseline_tps else None
    verify, draft = (None if ms is None else ms / 1e3 for ms in (asked.verify_ms, asked.draft_ms))
    timed_k = asked.timed_k or k
    forecast = replace(forecast, measured_step=step, measured_k=timed_k, measured_verify=verify, measured_draft=draft)
    if asked.timed_speedup and asked.timed_length:
        check_length("predict.timed_length", asked.timed_length, timed_k)
        forecast = replace(forecast, measured_round=asked.timed_length / asked.timed_speedup)
    elif asked.round_ms:
        forecast = replace(forecast, measured_round=asked.round_ms / 1e3 / forecast.step)
    if forecast.measured_round and timed_k == k:
        return forecast, TIMED
    return forecast, PARTLY_TIMED if forecast.measured_round or verify else BLIND


def check_length(setting: str, length: float, k: int) -> None:
    if length > k + 1:
        raise UserError(f"{setting}={length:g} is above K + 1 = {k + 1}, the most that a round gives. Set predict.k.")


def outside(forecast: Forecast, k: int, block: int) -> list[str]:
    hardware, target, speed = forecast.hardware, forecast.target, forecast.requests / forecast.step
    checked = {
        f"K above {CHECKED_K}": k > CHECKED_K,
        "several requests at once": forecast.requests > 1,
        f"a context above {CHECKED_CONTEXT:,} tokens": forecast.context > CHECKED_CONTEXT,
        "a CPU": hardware.name.startswith(("cpu", "local")) and not hardware.card,
        "a plain speed outside {} to {} t/s".format(*CHECKED_TPS): not CHECKED_TPS[0] <= speed <= CHECKED_TPS[1],
        "a target of under a billion weights": target.fixed + target.routed < 1e9,
    }
    notes = [f"This is outside the checked range: {what}." for what, applies in checked.items() if applies]
    if target.fixed_bytes + target.routed_bytes > hardware.count * hardware.usable:
        notes.append("The weights do not fit this hardware's memory. The forecast assumes that they do.")
    if k > block:
        notes.append(f"K={k} is past this drafter's block of {block}.")
    return notes


def by_k(forecast: Forecast, ks: Sequence[int], length: float, known_k: int) -> list[dict[str, float]]:
    return [
        {
            "k": k,
            "accepted_length": length_at(k, length, known_k),
            "experts": forecast.experts(k + 1),
            "verify_bytes": forecast.bytes(k + 1),
            "verify_steps": forecast.verify(k) / forecast.step,
            "draft_steps": forecast.draft(k) / forecast.step,
            "round_steps": forecast.round(k),
            "speedup": length_at(k, length, known_k) / forecast.round(k),
        }
        for k in ks
    ]


def answer(settings: Settings) -> dict[str, Any]:
    asked, target = settings.predict, target_sizes(settings)
    drafter, block, described = drafter_sizes(choice := drafter_choice(settings, target), target)
    k = asked.k or settings.policy.k or block
    if asked.accepted_length:
        check_length("predict.accepted_length", asked.accepted_length, k)
        lengths = [asked.accepted_length] * 3
    elif asked.timed_length:
        lengths = [length_at(k, asked.timed_length, asked.timed_k or k)] * 3
    else:
        kind = "mtp" if drafter.chained and choice.kind in DSPARK_KINDS else choice.kind  # EAGLE-3 is its like
        lengths = [length_at(k, length, USUAL_K) for length in LENGTHS[kind]]
    hardware = with_speeds(settings.hardware, settings.threads, settings.kernels)
    forecast = Forecast(target, drafter, hardware, settings.split, asked.requests, asked.context)
    forecast, spread = measured_into(forecast, settings, k)
    low, speedup, high = (length / forecast.round(k) for length in lengths)
    table = by_k(forecast, range(1, max(k, block) + 1), lengths[1], k)
    best, (break_even, reason) = max(table, key=lambda row: row["speedup"]), forecast.break_even(k, lengths[1])
    return {
        "kind": "modelled",
        "k": k,
        "accepted_length": lengths[1],
        "speedup": speedup,
        "speedup_low": low / spread,
        "speedup_high": high * spread,
        "best_k": best["k"],
        "best_speedup": best["speedup"],
        "break_even_tps": break_even,
        "break_even_reason": reason,
        "baseline_tps": asked.requests / forecast.step,
        "step_bytes": forecast.bytes(1),
        "by_k": table,
        "assumptions": assumptions(forecast, described, lengths),
        "warnings": outside(forecast, k, block),
    }


def assumptions(forecast: Forecast, drafter: str, lengths: Sequence[float]) -> list[str]:
    target, hardware = forecast.target, forecast.hardware
    experts = f", and {target.top_k} of {target.experts} experts at {target.expert_bits:.3g}" if target.routed else ""
    gpus = f"{hardware.count} x {hardware.label}, split by {forecast.split}" if hardware.count > 1 else hardware.label
    timings = {"step": "plain speed", "verify": "verify pass", "draft": "draft", "round": "whole round"}
    given = [name for key, name in timings.items() if getattr(forecast, f"measured_{key}") is not None]
    length = f"The accepted length is assumed, from {lengths[0]:.1f} to {lengths[2]:.1f}; give predict.accepted_length."
    return [
        f"A plain step reads {forecast.bytes(1) / 1e9:.3g} GB: weights at {target.bits:.3g} bits{experts}, "
        f"and the cache of {forecast.requests} x {forecast.context:,} tokens.",
        f"Hardware: {gpus}; {hardware.bandwidth_gbs:,.0f} GB/s and {hardware.tflops:.3g} TFLOP/s nominal.",
        f"Drafter: {drafter}; {forecast.drafter.bytes / 1e9:.3g} GB a pass.",
        f"Your timings give the {', '.join(given)}. The rest is estimated." if given else "Every time is estimated.",
        *([length] if lengths[0] != lengths[2] else []),
        "At other K, each draft is taken to have the same chance. The engine reads each weight once for all rows.",
    ]
