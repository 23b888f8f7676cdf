"""Rotary frequencies, from a config."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from target.checkpoint.config import Config

WIDEST = 1 << 16


@dataclass(frozen=True)
class Rotary:
    """RoPE's frequency for each pair, and the gain on its cosines and sines."""

    frequencies: Tensor  # [pairs]
    gain: float = 1.0

    @classmethod
    def plain(cls, theta: float, dim: int) -> "Rotary":
        return cls(1.0 / theta ** (torch.arange(0, dim, 2).float() / dim))


def rope_settings(config: Config) -> Config:
    """Returns the RoPE settings. Old configs keep the base at the top level and call the rest `rope_scaling`."""
    values = config.section("rope_parameters" if "rope_parameters" in config else "rope_scaling").values
    older = {"rope_theta": config.values.get("rope_theta"), "rope_type": values.get("type", "default")}
    return Config(older | values, config.path)


def read_rotary(config: Config, dim: int) -> Rotary:
    if dim > WIDEST:
        raise config.error(
            f"rotary heads of width {dim!r:.20} are past the limit of {WIDEST:,}. Correct the head size."
        )
    if not (rotary := scaled_rotary(config, dim)).frequencies.isfinite().all():
        raise config.error("its rotary settings give no finite frequencies. Correct 'rope_theta' or the factors.")
    return rotary


def scaled_rotary(config: Config, dim: int) -> Rotary:
    rope = rope_settings(config)
    rope.require("rope_type", "default", "linear", "llama3", "longrope")
    for section in (config, rope):
        section.require("partial_rotary_factor", 1)
    if dim % 2:
        raise config.error(f"rotary heads of width {dim} cannot be paired. Correct the head size.")
    frequencies = Rotary.plain(rope.get("rope_theta", float, 10000.0), dim).frequencies
    match rope.get("rope_type", str):
        case "linear":
            return Rotary(frequencies / rope.get("factor", float))
        case "llama3":
            low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
            turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return Rotary((1 - kept) * frequencies / rope.get("factor", float) + kept * frequencies)
        case "longrope":
            factors = rope.items("short_factor", float, count=dim // 2)
            if factors != rope.items("long_factor", float):
                raise config.error("longrope factors that change with the length are not supported.")
            return Rotary(frequencies / torch.tensor(factors), rope.get("attention_factor", float))
    return Rotary(frequencies)
