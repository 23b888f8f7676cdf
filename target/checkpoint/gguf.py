"""A GGUF file, presented as the Hugging Face folder that it was made from: the same config keys and tensor names."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from target.checkpoint import deepseek_v4
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.checkpoint.names import EXPERTS, NAMES, Names
from target.checkpoint.scales import with_scales
from target.checkpoint.shards import SHARD, read_shards
from target.checkpoint.weight import Weight

# config.json's keys, and GGUF's under the architecture's name
SIZES = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
}
GLM_SIZES = {
    "q_lora_rank": "attention.q_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
YARN = {  # under `rope.scaling.`
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "attn_factor": "yarn_attn_factor",
    "extrapolation_factor": "yarn_ext_factor",
}
IN_TRANSFORMERS = "Other language models run in transformers, which needs their safetensors in place of GGUF."
SIGMOID = 2  # the value of `expert_gating_func` for a sigmoid router
GLM_5_2_CONTEXT = 1 << 20
GLM_4_7_FLASH = (47, 154880), (48, 154880)  # layers and vocabulary
PORT_FILLER = re.compile(r"output_hc_|blk\.\d+\.(hc_|attn_sinks|ffn_gate_tid2eid)")


class GgufCheckpoint(Checkpoint):
    """A GGUF model. Its config's `gguf` section says where the file's matrices differ from the original's."""

    def __init__(self, path: Path) -> None:
        metadata, stored = read_shards(path)
        self.path, self.metadata = path, Config(metadata, path)
        deepseek_v4.refuse_v4_1(self.metadata)
        if "mtp.0.attn_norm.weight" in stored or "dflash.hyper_connection.count" in self.metadata:
            raise self.metadata.error("this is a drafter for DeepSeek V4. Give it as drafter.path, beside that target.")
        self.metadata.require("general.architecture", *NAMES, remedy=IN_TRANSFORMERS)
        self.layout = self.metadata.get("general.architecture", str)
        self.names, keys = NAMES[self.layout], self.metadata.under(f"{self.layout}.")
        translate = TRANSLATIONS[self.layout]
        if is_v4(self.metadata):
            self.names, translate = deepseek_v4.NAMES, deepseek_v4.translated
            keys = replace(keys, values={"rope.scaling.type": "yarn"} | keys.values)  # which ds4 takes for granted
        self.config = Config(common(keys, stored, self.metadata) | translate(keys, stored), path)
        self.weights = named(with_scales(stored, self.metadata), self.names)
        if "kv_lora_rank" in self.config:
            self.weights |= named(optional_tensors(stored), self.names)

    @property
    def label(self) -> str:
        return match[1] if (match := SHARD.fullmatch(self.path.name)) else self.path.stem

    def stored_name(self, name: str) -> str:
        return self.names.to_gguf(name)


def is_v4(metadata: Config) -> bool:
    """The ds4 port's GLM has the same architecture name, and one stream."""
    return (
        metadata.values.get("general.architecture") == "deepseek4"
        and metadata.values.get("deepseek4.hyper_connection.count") != 1
    )


def named(stored: dict[str, Weight], names: Names) -> dict[str, Weight]:
    """Returns the tensors under Hugging Face's names, with each expert apart."""
    weights: dict[str, Weight] = {}
    for name, weight in stored.items():
        layer, _, part = name.removeprefix("blk.").partition(".")
        if part in EXPERTS and len(weight.shape) == 3:
            prefix = f"{names.layers}.{layer}.mlp.experts"
            weights |= {f"{prefix}.{n}.{EXPERTS[part]}": expert for n, expert in enumerate(weight.unbind())}
        else:
            weights[names.from_gguf(name)] = weight
    return weights


def optional_tensors(stored: dict[str, Weight]) -> dict[str, Weight]:
    """Returns what llama.cpp uses where a file of GLM or DeepSeek V3 has no router's bias, or no MTP's final norm."""
    found = {}
    for name, weight in stored.items():
        if name.endswith(".ffn_gate_inp.weight"):
            found[name.replace("ffn_gate_inp.weight", "exp_probs_b.bias")] = Weight.of(torch.zeros(weight.shape[0]))
        elif name.endswith(".nextn.eh_proj.weight") and "output_norm.weight" in stored:
            found[name.replace("eh_proj", "shared_head_norm")] = stored["output_norm.weight"]
    return {name: weight for name, weight in found.items() if name not in stored}


def rope_of(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    keys.require("rope.scaling.type", "none", "linear", "yarn")
    rope: dict[str, Any] = {"rope_theta": keys.get("rope.freq_base", float, 10000.0)}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0)) or 1.0
    if kind != "none" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    if rope.get("rope_type") == "yarn":
        scaling = keys.under("rope.scaling.")
        rope |= {ours: scaling.values[theirs] for ours, theirs in YARN.items() if theirs in scaling}
    elif "rope_freqs.weight" in stored:  # Llama 3's scaling, worked out for each pair
        factors = (stored.pop("rope_freqs.weight").read().flatten() * rope.get("factor", 1)).tolist()
        rope |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    if (gain := keys.get("rope.scaling.attn_factor", float, 1.0)) != 1:
        rope["gguf_gain"] = gain
    return rope


def common(keys: Config, stored: dict[str, Weight], metadata: Config) -> dict[str, Any]:
    metadata.require("prism.hadamard.version")  # its matrices expect rotated inputs
    rope = rope_of(keys, stored)
    table = (
        stored.get("token_embd.weight") or stored.get("markov_w1.weight") or stored.get("selector_predecessor.weight")
    )
    tokens = len(metadata.get("tokenizer.ggml.tokens", list, []))
    return {ours: keys.size(theirs) for ours, theirs in SIZES.items()} | {
        "num_hidden_layers": keys.size("block_count"),
        "vocab_size": table.shape[0] if table else keys.size("vocab_size", tokens or None),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in stored,
    }


def grouped(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """Returns the config keys that every GQA family has."""
    heads = keys.size("attention.head_count")
    dim = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.require(key, dim)
    return {
        "max_position_embeddings": keys.size("context_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": dim,
        "attention_bias": "blk.0.attn_q.bias" in stored or "blk.0.attn_qkv.bias" in stored,
    }


def qwen3(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """Translates the keys of Qwen3, and of the drafters that are built like it."""
    keys.require("expert_count", 0)
    return grouped(keys, stored) | {"model_type": "qwen3"}


def qwen2(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    return qwen3(keys, stored) | {"model_type": "qwen2"}


def llama(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """llama.cpp's converter reorders each query and key head so that rotary pairs are neighbours."""
    return qwen3(keys, stored) | {"model_type": "llama", "gguf": {"interleaved": True}}


def mixture(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """llama.cpp always normalises these families' routing weights, and their files have no key for that."""
    keys.require("expert_weights_scale", 0, 1)
    counts = {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}
    return grouped(keys, stored) | counts | {"norm_topk_prob": True}


def qwen3_moe(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    if "feed_forward_length" not in keys:  # no layer is dense, so llama.cpp does without it
        keys = replace(keys, values=keys.values | {"feed_forward_length": keys.size("expert_feed_forward_length")})
    width = keys.size("expert_feed_forward_length", keys.size("feed_forward_length") // keys.size("expert_used_count"))
    return mixture(keys, stored) | {"model_type": "qwen3_moe", "moe_intermediate_size": width}


def granite_moe(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """Translates Granite's keys. Its heads are reordered as Llama's are, and a scale of 0 means the default."""
    keys.require("rope.scaling.finetuned", True)  # Granite's switch for rotary positions
    config = mixture(keys, stored)
    return config | {
        "model_type": "granitemoe",
        "gguf": {"interleaved": True},
        "attention_multiplier": keys.get("attention.scale", float, 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float),
    }


def any_glm(keys: Config) -> dict[str, Any]:
    keys.require("rope.scaling.type", "none", "linear")  # llama.cpp and transformers scale a GLM's YaRN differently
    keys.require("expert_gating_func", 0, SIGMOID)
    keys.require("expert_group_count", 0, 1)
    return latent_mixture(keys)


def latent_mixture(keys: Config, indexed: bool = True) -> dict[str, Any]:
    return {ours: keys.size(theirs) for ours, theirs in GLM_SIZES.items() if indexed or "index" not in ours} | {
        "model_type": "glm_moe_dsa",
        "n_shared_experts": keys.size("expert_shared_count", least=0),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 1.0),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
    }


def latent_layers(keys: Config) -> dict[str, Any]:
    mtp = keys.size("nextn_predict_layers", 0, least=0)
    return {
        "gguf": {"kv_b": "split"},
        "num_hidden_layers": keys.size("block_count", least=mtp + 1) - mtp,
        "num_nextn_predict_layers": mtp,
        "max_position_embeddings": keys.size("context_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "first_k_dense_replace": keys.size("leading_dense_block_count", 0, least=0),
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": keys.size("attention.key_length_mla") - keys.size("rope.dimension_count"),
        "v_head_dim": keys.size("attention.value_length_mla"),
    }


def glm(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    layers, newer = latent_layers(keys), keys.size("context_length") >= GLM_5_2_CONTEXT
    # Older files copy an indexer onto every layer and do not say which run one. As in llama.cpp, the context then
    # tells GLM-5.2 from its forerunners, in which all do.
    sharing: dict[str, Any] = {"index_topk_freq": 4, "index_skip_topk_offset": 3} if newer else {}
    if "attention.indexer.types" in keys:
        listed = keys.get("attention.indexer.types", list)[: layers["num_hidden_layers"]]
        sharing = {"indexer_types": ["full" if full else "shared" for full in listed]}
    return any_glm(keys) | sharing | layers | {"index_share_for_mtp_iteration": newer}


def check_router(keys: Config, depth: int, stored: dict[str, Weight]) -> None:
    """As in llama.cpp, a file that names no router has a softmax, unless it has the sizes of GLM-4.7-Flash."""
    vocab = table.shape[0] if (table := stored.get("token_embd.weight")) else 0
    if not keys.size("expert_gating_func", 0, least=0) and (depth, vocab) not in GLM_4_7_FLASH:
        raise keys.error(
            f"it has no '{keys.prefix}expert_gating_func', so its router is a softmax, as in DeepSeek V2. "
            "Only a sigmoid is supported. Use the model's safetensors, which transformers runs."
        )
    keys.require("expert_gating_func", 0, SIGMOID)


def deepseek_v3(keys: Config, stored: dict[str, Weight], indexed: bool = False) -> dict[str, Any]:
    """Older files have the key and value matrices joined, and other keys for their sizes."""
    joined = "attention.key_length_mla" not in keys
    older = {f"attention.{part}_length_mla": keys.values.get(f"attention.{part}_length") for part in ("key", "value")}
    layers = latent_layers(replace(keys, values=older | keys.values))
    check_router(keys, layers["num_hidden_layers"], stored)
    keys.require("attention.temperature_scale", 0)  # which scales the queries late in a text
    for name in [name for name in stored if name.endswith("attn_kv_b.weight") and not joined]:
        del stored[name]
    weight = 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0)
    # As in llama.cpp, a file that does not give its groups has none.
    counts = (keys.size(f"expert_group{part}_count", 0, least=0) or 1 for part in ("", "_used"))
    groups = dict(zip(("n_group", "topk_group"), counts, strict=True))
    return (latent_mixture(keys, indexed) | layers | groups) | {
        "model_type": "deepseek_v32" if indexed else "deepseek_v3",
        "gguf": {"kv_b": "joined" if joined else "split"},
        "rope_parameters": rope_of(keys, stored) | {"mscale": weight, "mscale_all_dim": weight},
    }


def port(keys: Config, stored: dict[str, Weight]) -> dict[str, Any]:
    """Translates a GLM that the ds4 port stored as DeepSeek-V4, and restores GLM's own tensors in `stored`."""
    dense, heads = keys.size("hash_layer_count", least=0), keys.size("attention.head_count")
    rank = keys.size("attention.key_length") - keys.size("rope.dimension_count")
    for name, weight in list(stored.items()):
        layer = re.match(r"blk\.(\d+)\.(ffn_(gate|up|down)|exp_probs)", name)
        if PORT_FILLER.match(name):
            del stored[name]
        elif layer and int(layer[1]) < dense:  # a dense MLP is stored as the shared expert, beside experts of zeros
            del stored[name]
            if "_shexp" in name:
                stored[name.replace("_shexp", "")] = weight
        elif name.endswith("attn_kv_a_norm.weight"):
            stored[name] = replace(weight, shape=(min(rank, weight.shape[-1]),))
        elif name.endswith("attn_output_a.weight"):
            stored[name] = replace(weight, shape=(heads, weight.rows // heads, weight.shape[-1]))
    gate = stored.get("blk.0.ffn_gate.weight")
    return any_glm(keys) | {
        "gguf": {"kv_b": "absorbed"},
        "max_position_embeddings": keys.size("context_length", GLM_5_2_CONTEXT),
        "intermediate_size": gate.rows if gate else 1,
        "first_k_dense_replace": dense,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": rank,  # the queries come already in the latent's space, and scaled for a head that wide
        "v_head_dim": keys.size("attention.output_lora_rank"),
    }


# By `general.architecture`.
TRANSLATIONS: dict[str, Callable[[Config, dict[str, Weight]], dict[str, Any]]] = {
    "glm-dsa": glm,
    "deepseek4": port,
    "deepseek2": deepseek_v3,
    "deepseek32": partial(deepseek_v3, indexed=True),
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3_moe,
    "granitemoe": granite_moe,
    "dflash": qwen3,
    "eagle3": llama,
}
