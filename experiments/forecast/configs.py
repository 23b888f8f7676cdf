"""Sizes from a config.json: which layers attend, recur or hold experts, and how each part is stored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from experiments.forecast import mixers
from experiments.forecast.mixers import Part, family, size
from experiments.forecast.quantization import Quantization
from experiments.forecast.sizes import Recurrence, Sizes, last_cut, merged
from target.checkpoint.config import Config
from target.checkpoint.nested import text_config
from target.models.glm import indexed_layers

MOST_LAYERS = 4096
EXPERTS = "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"
TOP_K = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "experts_per_token", "moe_topk", "moe_k"
SHARED = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}  # Nemotron-H's layers have one block each
RECURRENT = "linear_attention", "mamba"
SLIDING = "sliding_attention", "chunked_attention"
COMPRESSED = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128, "sliding_attention": 0}
ATTENTION = "attention", "full_attention", "deepseek_sparse_attention", "indexed_attention", *SLIDING, *COMPRESSED
UNGATED = "gpt2", "gpt_neox", "gptj", "gpt_bigcode", "nemotron", "starcoder2", "apertus"
TIED = "gemma", "gpt2", "lfm2"  # where the config does not say


def layer_kinds(config: Config) -> list[str]:
    """Returns what mixes tokens in each layer, by whichever of the families' ways the config says it."""
    if "hybrid_override_pattern" in config:
        return [LETTERS.get(letter, letter) for letter in config.get("hybrid_override_pattern", str)]
    if listed := next((key for key in ("layers_block_type", "layer_types") if key in config), None):
        return config.items(listed, str)
    if (depth := size(config, "num_hidden_layers", "n_layer")) > MOST_LAYERS:
        raise config.error(f"it has {depth:,} layers, and a forecast takes at most {MOST_LAYERS:,}.")
    other, full = attending_layers(config, range(depth))
    return ["attention" if layer in full else other for layer in range(depth)]


def attending_layers(config: Config, layers: range) -> tuple[str, Sequence[int]]:
    """Returns the kind of the other layers, and those with full attention."""
    if every := size(config, "full_attention_interval", default=0):
        return "linear_attention", layers[every - 1 :: every]
    if every := size(config, "attn_layer_period", default=0):
        return "mamba", layers[config.size("attn_layer_offset", least=0) :: every]
    if "linear_attn_config" in config:
        return "linear_attention", [n - 1 for n in config.section("linear_attn_config").items("full_attn_layers", int)]
    for key, other in (("full_attn_idxs", "conv"), ("attn_layer_indices", "mamba")):
        if key in config:
            return other, config.items(key, int)
    if "hybrid_layer_pattern" in config:
        return SLIDING[0], [n for n, sliding in enumerate(config.items("hybrid_layer_pattern", int)) if not sliding]
    usual = 4 if "attention_chunk_size" in config else 6 if family(config, "gemma4") else 0
    if every := size(config, "sliding_window_pattern", default=usual):
        return SLIDING[0], layers[every - 1 :: every]
    slides = "sliding_window" in config and config.get("use_sliding_window", bool, True)
    return SLIDING[0], () if slides else layers


def expert_layers(config: Config, depth: int) -> list[bool]:
    layers = range(depth)
    if not size(config, *EXPERTS, default=0):
        return [False] * depth
    if "mlp_layer_types" in config:
        return [kind != "dense" for kind in config.items("mlp_layer_types", str, count=depth)]
    if isinstance(config.values.get("moe_layer_freq"), list):
        return [*map(bool, config.items("moe_layer_freq", int, count=depth))]
    every = size(config, "interleave_moe_layer_step", "decoder_sparse_step", "expert_layer_period", default=1)
    sparse = config.items("moe_layers", int, [*layers[config.size("expert_layer_offset", every - 1, least=0) :: every]])
    first, dense = size(config, "first_k_dense_replace", "num_dense_layers", default=0), config.values
    skipped, spacing = dense.get("mlp_only_layers") or (), config.size("moe_layer_freq", 1)
    return [n in sparse and n >= first and n not in skipped and n % spacing == 0 for n in layers]


def mixer(config: Config, hidden: int, kind: str, layer: int, indexed: bool, shared: bool) -> list[Part]:
    if "o_lora_rank" in config:
        ratios = config.items("compress_ratios", int, [])[layer : layer + 1]
        return mixers.compressed_attention(config, hidden, ratios[0] if ratios else COMPRESSED.get(kind, 0))
    if kind in RECURRENT:
        return [mixers.recurrent(config, hidden)]
    if kind == "conv":
        return [Part("recurrent", 4 * hidden**2)]
    if kind not in ATTENTION:
        raise config.error(f"layer {layer} is of the kind {kind!r}, which a forecast cannot size. Give a GGUF header.")
    if "kv_lora_rank" in config:
        chooser = mixers.indexer(config, hidden, config.size("index_kpool", 1)) if indexed else []
        return [mixers.latent_attention(config, hidden), *chooser]
    beside = [mixers.mamba(config, hidden)] if family(config, "falcon_h1") else []
    return [mixers.grouped_attention(config, hidden, kind in SLIDING, shared), *beside]


def dense_mlp(config: Config, hidden: int, doubled: bool = False) -> Part:
    usual = 4 * hidden if "n_embd" in config else None
    width = size(config, "intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", default=usual)
    if config.values.get("block_auto_adjust_ff_dim"):
        step = config.size("block_multiple_of", 256)
        width = -(-int(2 * width // 3 * config.get("block_ffn_dim_multiplier", float, 1.0)) // step) * step
    return Part("mlp", matrices(config) * hidden * width * (1 + doubled))


def matrices(config: Config) -> int:
    return 2 if family(config, *UNGATED) or "n_embd" in config else 3


def mixture(config: Config, hidden: int) -> Iterator[Part]:
    experts, width = size(config, *EXPERTS), size(config, "moe_intermediate_size", "intermediate_size")
    latent = size(config, "moe_latent_size", "routed_expert_hidden_size", default=0)
    count = size(config, "n_shared_experts", "num_shared_experts", default=0) or family(config, "llama4")
    yield Part("routed", experts * matrices(config) * (latent or hidden) * width)
    yield Part("shared", hidden * (matrices(config) * (size(config, *SHARED, default=0) or count * width) + 2 * latent))
    yield Part("other", experts * hidden)


def around(config: Config, hidden: int) -> list[Part]:
    """Returns a layer's hyper-connections, and the projections of its own embedding."""
    streams, own = (size(config, key, default=0) for key in ("hc_mult", "hidden_size_per_layer_input"))
    return [Part("other", 2 * streams * (streams + 2) * streams * hidden + 3 * own * hidden)]


def layers_of(config: Config, hidden: int) -> list[list[Part]]:
    kinds, layers = layer_kinds(config), []
    indexed = indexed_layers(config, len(kinds)) if "index_n_heads" in config else [False] * len(kinds)
    single, listed = family(config, "nemotron_h"), config.section("per_layer_config")
    own = {name.lstrip("0") or "0": listed.section(name).values for name in listed.values}
    for layer, (kind, sparse) in enumerate(zip(kinds, expert_layers(config, len(kinds)), strict=True)):
        here = replace(config, values=config.values | own.get(str(layer), {}))
        shared = layer >= len(kinds) - size(config, "num_kv_shared_layers", default=0)
        parts = [] if single and kind in ("moe", "mlp") else mixer(here, hidden, kind, layer, indexed[layer], shared)
        if not (single and parts):
            routes = sparse and kind != "mlp"
            parts += mixture(here, hidden) if routes else []
            if not routes or config.values.get("enable_moe_block"):  # Gemma 4's experts run beside an MLP
                parts.append(dense_mlp(here, hidden, shared and config.get("use_double_wide_mlp", bool, False)))
        layers.append(parts + around(here, hidden))
    return layers


def from_config(whole: Config, stored: bool = True) -> Sizes:
    """Unless `stored`, it takes the weights to be 16-bit, whatever the config says."""
    inner = next((whole.section(key) for key in ("text_config", "llm_config") if key in whole), whole)
    config = replace(whole, values=whole.values | inner.values)
    if "block_configs" in config:
        raise config.error(
            "its layers are listed in 'block_configs', which a forecast cannot size. Give a GGUF header."
        )
    hidden, vocab = size(config, "hidden_size", "n_embd"), config.size("vocab_size")
    if not (layers := layers_of(config, hidden)):
        raise config.error("it lists no layers. Restore it from the model's published config.")
    quantization = Quantization(config if stored else Config({}, config.path))
    head_bits, parts = quantization.bits("head"), [part for layer in layers for part in layer]
    counts, bits = [hidden * vocab, 0.0], [hidden * vocab * head_bits, 0.0]  # of the fixed and the routed weights
    for number, layer in enumerate(layers):
        for role, weights, *_ in layer:
            counts[role == "routed"] += weights
            bits[role == "routed"] += weights * quantization.bits(role, number)
    tied = config.get("tie_word_embeddings", bool, family(config, *TIED))
    sizes = Sizes(
        hidden,
        vocab,
        tuple(any(part.role == "routed" for part in layer) for layer in layers),
        counts[0],
        bits[0] / counts[0],
        head_bits,
        0 if tied else quantization.bits("table"),
        cached=merged(row for part in parts for row in part.cached),
        recurrence=Recurrence.of(part.recurrence for part in parts),
        layer_tables=vocab * len(layers) * size(config, "hidden_size_per_layer_input", default=0),
        layer_table_bits=quantization.bits("table"),
        last_cut=last_cut([[row for part in layer for row in part.cached] for layer in layers]),
        config=text_config(whole),
    )
    sizes = with_own_drafter(sizes, config)
    if not counts[1]:
        return sizes
    if (top_k := size(config, *TOP_K)) > (experts := size(config, *EXPERTS)):
        raise config.error(f"'num_experts_per_tok' is {top_k}, and there are {experts} experts. Correct it.")
    return replace(sizes, routed=counts[1], expert_bits=bits[1] / counts[1], experts=experts, top_k=top_k)


def with_own_drafter(sizes: Sizes, config: Config) -> Sizes:
    """A built-in DSpark has a layer for each tap, and its config still declares one MTP layer."""
    if block := size(config, "dspark_block_size", default=0):
        depth = len(config.items("dspark_target_layer_ids", int)) or 1
        return replace(sizes, drafter="dspark", drafter_depth=depth, block=block)
    declared = size(config, "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", default=0)
    return replace(sizes, drafter="mtp") if declared else sizes
