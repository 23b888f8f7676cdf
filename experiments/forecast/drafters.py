"""What a drafter reads and computes, from its files, its published sizes or the target's."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from drafter.config import TrainedConfig
from drafter.deepseek_v4.files import DrafterFile, holds_v4_layers
from drafter.dspark.published import PUBLISHED
from drafter.formats import read_config, read_json_config
from drafter.registry import DSPARK_KINDS, DrafterChoice
from experiments.forecast.configs import from_config
from experiments.forecast.headers import read_sizes
from experiments.forecast.sizes import Sizes
from spec.loading.options import presets
from target.base.errors import UserError
from target.base.files import read_json
from target.checkpoint.config import Config
from target.checkpoint.hub import locate_header
from target.checkpoint.kinds import row_bytes
from target.checkpoint.remote import locate_headers
from target.checkpoint.shards import read_shards
from target.models.footprint import TABLES
from target.models.load import open_checkpoint

USUAL_K, MARKOV_RANK = 7, 256
MARKOV = "markov_head.markov_w2.weight"


class Weights(NamedTuple):
    """Matrices that a pass reads."""

    parameters: float = 0
    bits: float = 16

    @property
    def bytes(self) -> float:
        return self.parameters * self.bits / 8


class DrafterSizes(NamedTuple):
    """A drafter's weights, by when they are read."""

    described: str = "lookup, which costs nothing"
    layers: Weights = Weights()  # each pass reads these and the head
    head: Weights = Weights()
    depth: int = 0
    chained: bool = False  # whether each draft takes a pass, rather than one pass for the block
    markov: Weights = Weights()  # read for each draft of a block
    mixtures: float = 0  # its layers of routed experts, as a share of the target's
    held: float = 0  # bytes in memory
    block: int = USUAL_K
    taps: int = 0

    @property
    def bytes(self) -> float:
        return self.layers.bytes + self.head.bytes


def bits_of(quant: str) -> float | None:
    """Returns the bits for each weight, scales included, or None for weights that stay as stored."""
    return None if quant == "none" else 8 * row_bytes(quant, 256) / 256


def head_of(target: Sizes) -> Weights:
    return Weights(target.head, target.head_bits)


def usual_drafter(target: Sizes, bits: float, markov: bool = True) -> DrafterSizes:
    """Returns the sizes of a DSpark with five taps and layers as wide as the target, which reads the target's head."""
    depth = 5
    layers = Weights((12 * depth + 5) * target.hidden**2, bits)
    bias = Weights(markov * MARKOV_RANK * target.vocab, bits)
    described, held = "a usual DSpark, five layers as wide as the target", layers.bytes + 2 * bias.bytes
    return DrafterSizes(described, layers, head_of(target), depth, markov=bias, held=held, taps=5)


def own_layers(target: Sizes, described: str, depth: int, taps: int) -> DrafterSizes:
    """Returns the sizes of a drafter that is made of layers like the target's."""
    bits = (8 * target.fixed_bytes - target.head * target.head_bits) / (target.fixed - target.head)
    layers = Weights((target.fixed - target.head) * depth / target.depth + max(taps, 2) * target.hidden**2, bits)
    mixtures = depth / sum(target.mixtures) if target.routed else 0
    held = layers.bytes + mixtures * target.routed_bytes
    return DrafterSizes(described, layers, head_of(target), depth, mixtures=mixtures, held=held, taps=taps)


def mtp_drafter(target: Sizes) -> DrafterSizes:
    return own_layers(target, "MTP: one layer and the head for each draft", 1, 1)._replace(chained=True)


def built_in_dspark(target: Sizes) -> DrafterSizes:
    depth = target.drafter_depth
    sizes = own_layers(target, f"the target's own DSpark, {depth} layers with experts", depth, depth)
    return sizes._replace(markov=Weights(MARKOV_RANK * target.vocab), block=target.block)


def model_drafter(sizes: Sizes) -> DrafterSizes:
    share = sizes.top_k / sizes.experts
    count = sizes.fixed + share * sizes.routed
    layers = Weights(count, 8 * (sizes.fixed_bytes + share * sizes.routed_bytes) / count)
    return DrafterSizes("a pass for each draft", layers, depth=sizes.depth, chained=True, held=sizes.bytes)


def trained_drafter(config: TrainedConfig, target: Sizes, bits: float = 16) -> DrafterSizes:
    """A chained drafter's `fc` runs once a round, and is left out of its passes."""
    counts = {name: math.prod(shape) for name, shape in config.shapes().items() if len(shape) == 2}
    unread = (*TABLES, MARKOV, *(["fc.weight"] if config.chained else []))
    return DrafterSizes(
        f"{config.name}, {config.depth} layers{', and a pass for each draft' if config.chained else ''}",
        Weights(sum(count for name, count in counts.items() if not name.endswith(unread)), bits),
        Weights(config.draft_vocab * config.hidden, bits if config.chained else target.head_bits),
        config.depth,
        config.chained,
        Weights(counts.get(MARKOV, 0), bits),
        held=sum(counts.values()) * bits / 8,
        block=max(config.block, USUAL_K) if config.chained else config.block,
        taps=len(config.taps),
    )


def trained_config(path: str, target_depth: int) -> TrainedConfig:
    if path in PUBLISHED:
        return PUBLISHED[path]
    file = locate_header(path, "drafter.path")
    if file.suffix == ".json":
        return read_json_config(Config(read_json(file), file), target_depth)
    return read_config(open_checkpoint(file), target_depth)


def small_sizes(path: str) -> Sizes:
    """Returns a small model's sizes, with no download if it has a preset."""
    preset = next((preset for preset in presets().values() if preset.source == path), None)
    return from_config(Config(preset.config, Path(path))) if preset else read_sizes(path, "drafter.path")


def drafter_sizes(choice: DrafterChoice, target: Sizes) -> DrafterSizes:
    bits = bits_of(choice.quant)
    if choice.settings.corrects and (choice.path is None or choice.kind not in DSPARK_KINDS):
        raise UserError("This drafter has no config to correct. Give a DSpark's drafter.path, or drop those settings.")
    if choice.kind == "ngram":
        return DrafterSizes()
    if choice.kind == "mtp":
        return mtp_drafter(target)
    if choice.kind == "model":
        if choice.path is None:
            raise UserError("drafter=model needs drafter.path, the small model or its config.json.")
        return model_drafter(small_sizes(choice.path).with_bits(bits))
    if choice.path is None:
        return built_in_dspark(target) if target.drafter == "dspark" else usual_drafter(target, bits or 16)
    file = None if choice.path in PUBLISHED else locate_headers(choice.path, "drafter.path")
    if file and file.suffix.lower() != ".json" and holds_v4_layers(header := read_shards(file, whole=False)):
        files = DrafterFile(file, header)
        if "dspark_block_size" not in files.config:
            return mtp_drafter(target)
        stages = sum(name.endswith("input_layernorm.weight") for name in files)
        return built_in_dspark(replace(target, drafter_depth=stages, block=files.config.size("dspark_block_size")))
    return trained_drafter(choice.settings.apply(trained_config(choice.path, target.depth)), target, bits or 16)
