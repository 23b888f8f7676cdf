"""What a forecast needs to know of a model, from a config.json or a GGUF header of any transformer."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from target.checkpoint.config import Config
from target.checkpoint.hub import locate_header
from target.checkpoint.shards import read_shards
from target.files import read_json

GROUP_BITS = 0.5  # for the scales of an integer format
# The names that families give to one size.
HIDDEN, DEPTH, HEADS = ("hidden_size", "n_embd"), ("num_hidden_layers", "n_layer"), ("num_attention_heads", "n_head")
EXPERTS = "n_routed_experts", "num_experts", "num_local_experts"


@dataclass(frozen=True)
class Sizes:
    """A model's sizes for a forecast. Weights are counted in parameters, of `bits` or `expert_bits` each."""

    depth: int
    hidden: int
    vocab: int
    fixed: float  # parameters that every step reads, the head included
    bits: float
    routed: float = 0  # parameters in all routed experts
    expert_bits: float = 16
    experts: int = 1
    top_k: int = 1
    cached: float = 0  # KV cache values for each token of context
    cache_bytes: int = 2  # for each cached value
    attending: float = 0  # multiply-adds of a row for each token of context
    seen: float = math.inf  # the most tokens that a row attends to

    @property
    def fixed_bytes(self) -> float:
        return self.fixed * self.bits / 8

    @property
    def routed_bytes(self) -> float:
        return self.routed * self.expert_bits / 8

    @property
    def head(self) -> int:
        return self.hidden * self.vocab

    def with_bits(self, bits: float | None, expert_bits: float | None = None) -> "Sizes":
        return replace(self, bits=bits or self.bits, expert_bits=expert_bits or bits or self.expert_bits)


def size(config: Config, names: tuple[str, ...], default: int | None = None) -> int:
    return config.size(next((name for name in names if name in config), names[0]), default, least=int(default != 0))


def stored_bits(config: Config) -> float:
    section = config.section("quantization_config" if "quantization_config" in config else "quantization")
    if "bits" in section:
        return section.size("bits") + GROUP_BITS
    method = str(section.values.get("quant_method"))
    return 4.25 if "fp4" in method else 8 if method == "fp8" else 16


def attention_of(config: Config, hidden: int) -> tuple[int, int, int]:
    """Returns a layer's attention parameters, its cached values per token, and a row's multiply-adds per token."""
    heads = size(config, HEADS)
    if "kv_lora_rank" in config:
        rank, nope, rope, value = map(config.size, "kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim".split())
        q_rank = config.size("q_lora_rank", 0, least=0)
        queries = q_rank * hidden + (q_rank or hidden) * heads * (nope + rope)
        rest = hidden * (rank + rope) + heads * (rank * (nope + value) + value * hidden)
        return queries + rest, rank + rope, heads * (2 * rank + rope)
    dim, keys = config.size("head_dim", max(hidden // heads, 1)), config.size("num_key_value_heads", heads)
    return 2 * hidden * dim * (heads + keys), 2 * keys * dim, 2 * heads * dim


def from_config(config: Config) -> Sizes:
    bits, config = stored_bits(config), config.section("text_config") if "text_config" in config else config
    hidden, depth, vocab = size(config, HIDDEN), size(config, DEPTH), config.size("vocab_size")
    attention, cached, attending = attention_of(config, hidden)
    experts = size(config, EXPERTS, 0)
    dense = min(config.size("first_k_dense_replace", 0, least=0), depth) if experts else depth
    fixed = depth * attention + hidden * vocab
    if dense:  # GPT-2's MLP has no gate
        fixed += dense * hidden * (8 * hidden if "n_embd" in config else 3 * config.size("intermediate_size"))
    sizes = Sizes(depth, hidden, vocab, fixed, bits, cached=depth * cached, attending=depth * attending)
    sizes = replace(sizes, seen=config.size("index_topk")) if "index_topk" in config else sizes
    if not experts:
        return sizes
    width = size(config, ("moe_intermediate_size", "intermediate_size"))
    shared = size(config, ("shared_expert_intermediate_size",), 0) or width * size(config, ("n_shared_experts",), 0)
    if (top_k := config.size("num_experts_per_tok")) > experts:
        raise config.error(f"'num_experts_per_tok' is {top_k}, and there are {experts} experts. Correct it.")
    fixed += (depth - dense) * hidden * (3 * shared + experts)
    routed = (depth - dense) * 3 * hidden * width * experts
    return replace(sizes, fixed=fixed, routed=routed, expert_bits=bits, experts=experts, top_k=top_k)


def from_gguf(path: Path) -> Sizes:
    metadata, weights = read_shards(path, whole=False)
    keys = Config(metadata, path).under(Config(metadata, path).get("general.architecture", str) + ".")
    depth = keys.size("block_count") - keys.size("nextn_predict_layers", 0, least=0)
    hidden, heads = keys.size("embedding_length"), most(keys, "attention.head_count")
    head = weights.get("output.weight") or weights.get("token_embd.weight")
    if head is None or depth < 1:
        raise keys.error("it has no output head or no layers, so it is not a language model. Give a target's file.")
    layers = {n: w for n, w in weights.items() if (at := re.match(r"blk\.(\d+)\.", n)) and int(at[1]) < depth}
    routed = [weight for name, weight in layers.items() if "_exps" in name]
    fixed = [head, *(weight for name, weight in layers.items() if "_exps" not in name)]
    (fixed_count, routed_count), (fixed_bytes, routed_bytes) = (
        [sum(map(measure, group)) for group in (fixed, routed)]
        for measure in (lambda weight: math.prod(weight.shape), lambda weight: weight.size)
    )
    dim = keys.size("attention.key_length", max(hidden // heads, 1))
    cached = dim if "attention.kv_lora_rank" in keys else 2 * dim * most(keys, "attention.head_count_kv", heads)
    sizes = Sizes(depth, hidden, head.rows, fixed_count, 8 * fixed_bytes / fixed_count)
    sizes = replace(sizes, cached=depth * cached, attending=depth * 2 * heads * dim)
    sizes = replace(sizes, seen=keys.size("attention.indexer.top_k")) if "attention.indexer.top_k" in keys else sizes
    if not routed:
        return sizes
    experts, top_k = keys.size("expert_count"), keys.size("expert_used_count")
    bits = 8 * routed_bytes / routed_count
    return replace(sizes, routed=routed_count, expert_bits=bits, experts=experts, top_k=min(top_k, experts))


def most(keys: Config, key: str, default: int | None = None) -> int:
    """Returns a size, or its largest value where a hybrid model lists one for each layer."""
    return max([1, *keys.items(key, int)]) if isinstance(keys.values.get(key), list) else keys.size(key, default)


def read_sizes(path: str, setting: str) -> Sizes:
    file = locate_header(path, setting)
    return from_config(Config(read_json(file), file)) if file.suffix.lower() == ".json" else from_gguf(file)
