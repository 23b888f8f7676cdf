"""The memory that a model will take, from its headers alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from target.base.constants import CACHE_BYTES
from target.checkpoint.kinds import DTYPES
from target.checkpoint.weight import Weight
from target.kernels.matrix import TILE, Packing, tile_bytes
from target.layers.common import under
from target.models.architecture import Architecture
from target.state.pools import Pool

FLOAT, ID = 4, 8  # bytes of an activation, and of an index
TABLES = "embed_tokens.weight", "embed_tokens_per_layer.weight", "markov_w1.weight", "_codebook"
UNROUNDED = "mlp.gate.weight", "weights_proj.weight", "confidence_head.proj.weight", "base_kernel", "fn"
JOINED = re.compile(r"([qkv]|gate|up)_proj\.weight$")  # a module's such matrices fill one run of tiles
UNROUNDED_GATES = re.compile(r"\.(shared_expert_gate|in_proj_[ab]|b_proj|[fg]_[ab]_proj)\.")


@dataclass(frozen=True)
class Footprint:
    """The memory needs of a piece of a model that stays together on one device."""

    mapped: tuple[Weight, ...] = ()  # weights that are read in place from the file
    copied: int = 0  # bytes of the other weights
    cache: int = 0  # KV cache bytes per token
    floats: int = 0  # activation floats per token
    experts: int = 0  # how many of the weights' bytes are routed experts'
    repeated: int = 0  # bytes that are used twice in place, and that a GPU therefore holds twice
    expert_matrix: int = 0  # the stored bytes of a routed expert's largest matrix
    pools: tuple[tuple[Pool, int], ...] = ()  # each with the bytes of a row

    @property
    def weights(self) -> int:
        return self.copied + sum(weight.size + (weight.scales.size if weight.scales else 0) for weight in self.mapped)


def weigh(
    weights: Iterable[tuple[str, Weight]], packing: Packing, pools: Iterable[Pool] = (), floats: int = 0
) -> Footprint:
    mapped, copied, experts, largest = [], 0, 0, 0
    spare = Counter[tuple[str, str | None]]()  # the rows that are free in a copy's last tile
    for name, weight in weights:
        kind, inputs = weight.kind, weight.shape[-1]
        split = name.endswith("kv_b_proj.weight")  # into two stacks, in memory
        if split and (kind == "fp8" or kind not in DTYPES):
            kind = "f32"
        if len(weight.shape) == 1 or name.endswith(("position_bias", "tid2eid")) or "conv1d" in name:
            copied += (ID if name.endswith("tid2eid") else FLOAT) * weight.rows * inputs
            continue
        rules = packing._replace(quant="none") if name.endswith(UNROUNDED) or UNROUNDED_GATES.search(name) else packing
        copy = None if name.endswith(TABLES) else rules.kind_of_copy(kind, inputs)
        size = weight.size
        if copy or split:
            joined = JOINED.sub("", name), copy
            tiles, spare[joined] = divmod(spare[joined] - weight.rows, TILE)
            copied += (size := -tiles * tile_bytes(copy or kind, inputs))
        else:
            mapped.append(weight)
        if ".experts." in name:
            experts, largest = experts + size, max(largest, weight.size)
    sizes = tuple(
        (pool, pool.heads * pool.dim * (FLOAT if pool.exact else CACHE_BYTES[packing.cache])) for pool in pools
    )
    cache = sum(-(-size // pool.ratio) for pool, size in sizes if pool.ratio)
    return Footprint(tuple(mapped), copied, cache, floats, experts, expert_matrix=largest, pools=sizes)


def weigh_target(architecture: Architecture, weights: Mapping[str, Weight], packing: Packing) -> list[Footprint]:
    """Returns the footprints of the embedding, each layer, and the head."""
    floats = architecture.floats + 5 * architecture.hidden
    pieces = [weigh(((name, weights[name]) for name in architecture.first_shapes()), packing)]
    for layer in range(architecture.depth):
        names = under(f"model.layers.{layer}", architecture.layer_shapes(layer))
        pieces.append(weigh(((name, weights[name]) for name in names), packing, architecture.pools(layer), floats))
    ends = [(name, weights[name]) for name in architecture.final_shapes()]
    head = weigh([("head", weights[f"{architecture.head}.weight"]), *ends], packing)
    return [*pieces, Footprint(copied=head.copied) if architecture.tied else head]
