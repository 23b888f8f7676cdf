"""Rotary frequencies, from a config."""

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from target.checkpoint.config import Config

log = logging.getLogger(__name__)

WIDEST = 1 << 16
LAYER_TYPES = "sliding_attention", "full_attention"
DISPUTED = "attn_factor", "extrapolation_factor"  # YaRN keys that only some readers apply


@dataclass(frozen=True)
class Rotary:
    """RoPE's frequency for each pair, and the gain on its cosines and sines."""

    frequencies: Tensor  # [pairs]
    gain: float = 1.0

    @classmethod
    def plain(cls, theta: float, dim: int) -> "Rotary":
        return cls(1.0 / theta ** (torch.arange(0, dim, 2).float() / dim))


def rope_settings(config: Config) -> Config:
    """Returns the RoPE settings. As in transformers, the older `rope_scaling` overrules `rope_parameters`."""
    newer, older = (config.section(key).values for key in ("rope_parameters", "rope_scaling"))
    values = {key: value for key, value in (older or newer).items() if value is not None}
    theta = newer.get("rope_theta") or config.values.get("rope_theta")
    values = {"rope_theta": theta, "rope_type": values.pop("type", "default")} | values
    if values["rope_type"] in ("llama3", "yarn"):
        key, longest = "original_max_position_embeddings", config.size("max_position_embeddings")
        if (original := config.values.get(key) or values.get(key)) and values["rope_type"] == "yarn":
            values.setdefault(
                "factor",
                config.get("max_position_embeddings", float) / Config({key: original}, config.path).get(key, float),
            )
        values[key] = original or longest
    return Config(values, config.path)


def context_of(config: Config) -> int:
    """Returns the longest text. Configs that turn YaRN on often keep the length from before it."""
    rope, context = rope_settings(config), config.size("max_position_embeddings")
    if rope.values["rope_type"] != "yarn":
        return context
    return max(context, int(rope.get("factor", float) * rope.get("original_max_position_embeddings", float)))


def read_rotary(config: Config, dim: int) -> Rotary:
    config.require("partial_rotary_factor", 1)
    rope = rope_settings(config)
    for key in DISPUTED:
        if rope.values["rope_type"] == "yarn" and rope.get(key, float, 1.0) != 1:
            log.warning("%s: programs differ on YaRN's '%s'. It is left out, as in llama.cpp.", config.path, key)
    return rotary_of(rope, dim)


def partial_rotary(config: Config, dim: int, usual: float) -> Rotary:
    """Returns the frequencies of heads of which only a leading share is rotated."""
    rope = rope_settings(config)
    share = rope.get("partial_rotary_factor", float, config.get("partial_rotary_factor", float, usual))
    if not 2 <= (rotated := int(dim * share)) <= dim:
        raise config.error(f"'partial_rotary_factor' is {share}, which does not suit heads of width {dim}. Correct it.")
    return rotary_of(Config(rope.values | {"partial_rotary_factor": 1}, config.path), rotated)


def proportional_rotary(rope: Config, dim: int) -> Rotary:
    """Returns the frequencies of a whole head, of which the slow pairs may not turn at all."""
    if rope.get("rope_type", str, "default") != "proportional":
        return rotary_of(Config({"rope_type": "default"} | rope.values, rope.path), dim)
    whole = {"rope_type": "linear", "partial_rotary_factor": 1, "factor": rope.get("factor", float, 1.0)}
    frequencies = rotary_of(Config(rope.values | whole, rope.path), dim).frequencies
    return Rotary(frequencies * (torch.arange(dim // 2) < rope.get("partial_rotary_factor", float, 1.0) * dim // 2))


def rotary_of(rope: Config, dim: int) -> Rotary:
    """Returns the frequencies that `rope_settings` describe, for heads of this width."""
    if dim > WIDEST:
        raise rope.error(f"rotary heads of width {dim!r:.20} are past the limit of {WIDEST:,}. Correct the head size.")
    if dim % 2:
        raise rope.error(f"rotary heads of width {dim} cannot be paired. Correct the head size.")
    rope.require("rope_type", "default", "linear", "llama3", "longrope", "yarn")
    rope.require("partial_rotary_factor", 1)
    for layer_type in LAYER_TYPES:
        rope.require(layer_type)
    if not (rotary := scaled_rotary(rope, dim)).frequencies.isfinite().all():
        raise rope.error("its rotary settings give no finite frequencies. Correct 'rope_theta' or the factors.")
    return Rotary(rotary.frequencies, rotary.gain * rope.get("gguf_gain", float, 1.0))


def scaled_rotary(rope: Config, dim: int) -> Rotary:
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
                raise rope.error("longrope factors that change with the length are not supported.")
            return Rotary(frequencies / torch.tensor(factors), rope.get("attention_factor", float))
        case "yarn":
            return yarn(rope, frequencies)
    return Rotary(frequencies)


def yarn(rope: Config, frequencies: Tensor) -> Rotary:
    """Slows the pairs that turn seldom in the original context by `factor`, keeps the fast ones, and blends between."""
    pairs, theta, factor = len(frequencies), rope.get("rope_theta", float, 10000.0), rope.get("factor", float)
    turns = rope.get("beta_fast", float, 0.0) or 32, rope.get("beta_slow", float, 0.0) or 1
    if theta <= 1 or min(factor, *turns) <= 0:
        raise rope.error("YaRN needs 'rope_theta' above 1, and 'factor' and the betas above 0. Correct them.")
    original = math.log(rope.size("original_max_position_embeddings"))
    first, last = (pairs * (original - math.log(2 * math.pi * count)) / math.log(theta) for count in turns)
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    gain = yarn_gain(rope, above) / yarn_gain(rope, below) if above and below else yarn_gain(rope, 1)
    return Rotary(slowed * frequencies / factor + (1 - slowed) * frequencies, rope.get("attention_factor", float, gain))


def yarn_gain(rope: Config, weight: float) -> float:
    if weight < 0:
        raise rope.error(f"YaRN's 'mscale' or 'mscale_all_dim' is {weight}, and should be 0 or more. Correct it.")
    return 1 + 0.1 * weight * math.log(max(rope.get("factor", float, 1.0), 1))


def score_gain(config: Config) -> float:
    """Returns what scaled RoPE multiplies latent attention's scores by."""
    rope = rope_settings(config)
    return (
        1.0 if rope.values["rope_type"] == "default" else yarn_gain(rope, rope.get("mscale_all_dim", float, 0.0)) ** 2
    )
