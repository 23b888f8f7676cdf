"""Which quantization a forecast is for: the one that was asked for, a file's own, or the best usual one that fits."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from experiments.forecast.configs import from_config
from experiments.forecast.drafters import DrafterSizes, bits_of
from experiments.forecast.formats import USUAL_TYPES, bits_named
from experiments.forecast.headers import read_sizes
from experiments.forecast.placing import fits_in, memory_unknown
from experiments.forecast.sizes import Sizes
from spec.cli.settings import Settings
from spec.cli.unused import refusal
from spec.loading.choices import choose_packing
from target.base.constants import CACHE_BYTES
from target.checkpoint.config import Config

BEST_OFFLOADED = "Q4_K_M"  # the host's memory is slow, so a larger type is not put there unasked


class Quantized(NamedTuple):
    """The target in one quantization."""

    sizes: Sizes
    name: str | None  # None for a number of bits, or for the types that its files have
    loads: bool = True  # whether a run with these settings loads it so, or else needs another file
    open: bool = False  # whether the forecast may choose another
    floats: bool = False  # whether its files hold floats, which a run can pack


def as_asked(settings: Settings) -> Quantized:
    target, asked = settings.target, settings.predict
    bits = bits_named("predict.bits", asked.bits)
    expert_bits = bits_named("predict.expert_bits", asked.expert_bits, whole_file=False)
    if target.path is None:
        sizes = from_config(Config(target.preset.config, Path(f"target={target.name}")))
    else:
        sizes = read_sizes(target.path, "target.path", stored=not bits)
    packing, floats = choose_packing(target, settings.cache.dtype), min(sizes.bits, sizes.expert_bits) >= 16
    packed = bits_of(packing.quant) if floats else None
    if target.quant not in (None, "none") and not packed:
        raise refusal("target.quant", "this model is quantized already, and predict.bits describes another type")
    for setting in ("expert_bits", "distinct_experts"):
        if getattr(asked, setting) and not sizes.routed:
            raise refusal(f"predict.{setting}", "this model has no routed experts")
    is_gguf = bool(target.path and sizes.config and sizes.config.path.suffix.lower() != ".json")
    fixed = bits or target.quant or packing.exact or is_gguf or (target.path and not floats)
    name = packing.quant.upper() if packed else "BF16" if floats and not is_gguf else None
    loads = not expert_bits and bits in (None, packed or sizes.bits)
    sizes = sizes if target.indexer else sizes.without_indexer()
    sizes = replace(sizes.with_bits(bits or packed, expert_bits), cache_bytes=CACHE_BYTES[packing.cache])
    if bits:
        name = text.upper() if (text := str(asked.bits))[0].isalpha() else None
    return Quantized(sizes, name, loads, not fixed and not memory_unknown(settings.hardware), floats)


def best_that_fits(settings: Settings, asked: Quantized, drafter_for: Callable[[Sizes], DrafterSizes]) -> Quantized:
    """Tries the devices' own memory, and then the host's too. If nothing fits either, it takes the smallest type."""
    if not asked.open:
        return asked
    expert_bits = asked.sizes.expert_bits if settings.predict.expert_bits else None
    usual = {name: asked.sizes.with_bits(bits_named("predict.bits", name), expert_bits) for name in USUAL_TYPES}
    others = (asked._replace(sizes=sizes, name=name, loads=False) for name, sizes in usual.items())
    options, hardware = [asked, *(each for each in others if each.sizes.bytes < asked.sizes.bytes)], settings.hardware
    trials = [(option, replace(hardware, host_gib=None) if hardware.card else hardware) for option in options]
    if hardware.offloads:
        trials += [(option, hardware) for option in options if option.sizes.bytes <= usual[BEST_OFFLOADED].bytes]
    fitting = (option for option, room in trials if fits_in(settings, room, option.sizes, drafter_for))
    return next(fitting, options[-1])
