"""The sizes of the part of a layer that mixes tokens, from any family's config: attention, or a recurrent block."""

import math
from typing import NamedTuple

from experiments.forecast.sizes import Cached, Recurrence
from target.checkpoint.config import Config

HEADS = "num_attention_heads", "n_head", "num_heads"
GATED = "qwen3_next", "qwen3_5", "muse_glimmer"  # families whose attention has an output gate


class Part(NamedTuple):
    """A block of a layer. Its `role` is attention, recurrent, mlp, shared, routed, or other: never quantized."""

    role: str
    weights: float
    cached: tuple[Cached, ...] = ()
    recurrence: Recurrence = Recurrence()


def size(config: Config, *names: str, default: int | None = None) -> int:
    """Reads a size that families give several names to. With a default of 0 it is optional."""
    return config.size(next((name for name in names if name in config), names[0]), default, least=int(default != 0))


def family(config: Config, *prefixes: str) -> bool:
    return config.get("model_type", str, "").startswith(prefixes)


def grouped_attention(config: Config, hidden: int, sliding: bool, shared: bool) -> Part:
    """A layer that is `shared` reads an earlier one's cache, and projects no keys or values."""
    heads = size(config, *HEADS)
    dim = size(config, "head_dim", "attention_head_dim", default=max(hidden // heads, 1))
    keys = 1 if config.values.get("multi_query") else size(config, "num_key_value_heads", default=heads)
    window = size(config, "sliding_window", "attention_chunk_size", default=0) if sliding else 0
    if sliding:
        keys = config.size("swa_num_key_value_heads", keys)
    elif "per_layer_config" not in config:
        dim = config.size("global_head_dim", dim)
        keys = config.size("num_global_key_value_heads", keys) if config.values.get("attention_k_eq_v") else keys
    value = config.size("v_head_dim", dim)
    gate = config.get("attn_output_gate", bool, family(config, *GATED))
    value_keys = 0 if config.values.get("attention_k_eq_v") and not sliding else keys
    weights = hidden * (heads * (dim + (1 + gate) * value) + (0 if shared else keys * dim + value_keys * value))
    row = Cached(keys * (dim + value), heads * (dim + value), window or math.inf, shared=shared)
    return Part("attention", weights, (row,))


def latent_attention(config: Config, hidden: int) -> Part:
    heads, q_rank = size(config, *HEADS), config.size("q_lora_rank", 0, least=0)
    rank, nope, value = map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    rope = config.size("qk_rope_head_dim", least=0)
    queries = q_rank * hidden + (q_rank or hidden) * heads * (nope + rope)
    rest = hidden * (rank + rope) + heads * (rank * (nope + value) + value * hidden)
    seen = size(config, "index_topk", default=0) or math.inf
    return Part("attention", queries + rest, (Cached(rank + rope, heads * (2 * rank + rope), seen=seen),))


def indexer(config: Config, hidden: int, stride: int = 1, overlap: int = 1) -> list[Part]:
    """With a `stride`, its keys are pooled by gates, and each token is in `overlap` pools."""
    heads, dim = config.size("index_n_heads"), config.size("index_head_dim")
    queries = Part("attention", config.size("q_lora_rank") * heads * dim, (Cached(dim, heads * dim, stride=stride),))
    return [queries, Part("other", hidden * (heads + (dim if stride == 1 else 2 * overlap * dim)))]


def compressed_attention(config: Config, hidden: int, ratio: int) -> list[Part]:
    """DeepSeek V4's: a window, and a pooled row for each `ratio` tokens. At 4, an indexer chooses among those."""
    names = "num_attention_heads head_dim q_lora_rank o_lora_rank o_groups sliding_window"
    heads, dim, q_rank, o_rank, groups, window = map(config.size, names.split())
    weights = hidden * (q_rank + dim + groups * o_rank) + heads * dim * (q_rank + o_rank)
    parts = [Part("attention", weights, (Cached(dim, 2 * heads * dim, window),))]
    if ratio == 4:
        pooled = Cached(dim, 2 * heads * dim, seen=config.size("index_topk"), stride=ratio)
        return [*parts, Part("other", 4 * dim * hidden, (pooled,)), *indexer(config, hidden, ratio, overlap=2)]
    return [*parts, Part("other", 2 * dim * hidden, (Cached(dim, 2 * heads * dim, stride=ratio),))] if ratio else parts


def mamba(config: Config, hidden: int) -> Part:
    state = size(config, "ssm_state_size", "mamba_d_state", "state_size")
    if "mamba_num_heads" in config:
        inner = config.size("mamba_num_heads") * config.size("mamba_head_dim")
    else:
        inner = config.size("mamba_d_ssm", hidden * size(config, "mamba_expand", "expand", default=2))
    if heads := size(config, "mamba_num_heads", "mamba_n_heads", default=0):
        selection = hidden * (2 * size(config, "n_groups", "mamba_n_groups", default=1) * state + heads)
    else:  # the first Mamba
        selection = 2 * inner * (state + -(-hidden // 16))
    return Part("recurrent", 3 * hidden * inner + selection, recurrence=Recurrence(inner * state))


def delta_rule(config: Config, matrices: int, channels: int, gates: int) -> Recurrence:
    """`channels` of queries, keys and values pass a convolution, and `gates` are the decays and write strengths."""
    taps = config.section("linear_attn_config").size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4))
    return Recurrence(matrices, (taps - 1) * channels, channels + gates)


def recurrent(config: Config, hidden: int) -> Part:
    """Returns a Mamba, a gated delta rule, or a linear attention, whichever the config has the sizes of."""
    if "linear_num_value_heads" in config:
        names = "linear_num_key_heads linear_key_head_dim linear_num_value_heads linear_value_head_dim"
        keys, dim, values, value = map(config.size, names.split())
        weights = hidden * (2 * keys * dim + 3 * values * value + 2 * values)
        kept = delta_rule(config, values * dim * value, 2 * keys * dim + values * value, 2 * values)
        return Part("recurrent", weights, recurrence=kept)
    if any(key.startswith(("mamba_", "ssm_")) for key in config.values):
        return mamba(config, hidden)
    own = config.section("linear_attn_config")
    heads = own.size("num_heads", size(config, "linear_num_heads", *HEADS))
    dim = own.size("head_dim", size(config, "linear_head_dim", "head_dim", default=0) or max(hidden // heads, 1))
    width, kda = heads * dim, family(config, "kimi", "glm5")
    gate = hidden * width if own.get("use_full_rank_gate", bool, not kda) else dim * (hidden + width)
    if not kda:
        return Part("recurrent", 4 * hidden * width + gate, recurrence=Recurrence(width * dim))
    weights = 4 * hidden * width + gate + dim * (hidden + width) + hidden * heads
    # KDA's matrices are named, and so quantized, as attention's are.
    return Part("attention", weights, recurrence=delta_rule(config, width * dim, 3 * width, heads + width))
