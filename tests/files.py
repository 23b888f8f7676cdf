"""Writes checkpoints as other programs do, without the project's own writer. A `Hole` takes no disk."""

import json
import math
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from target.checkpoint.kinds import block_of
from target.checkpoint.synthetic import random_weight
from tests.support import shared

ITEM_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "I64": 8, "BOOL": 1, "I8": 1, "F8_E8M0": 1}


class Hole(NamedTuple):
    kind: str
    shape: tuple


class Packed(NamedTuple):
    kind: str
    shape: tuple
    data: object  # bytes as an array, or a function that makes them


def random_matrix(kind, shape, rng):
    seed = rng.integers(1 << 30)
    return Packed(
        kind,
        tuple(shape),
        lambda: random_weight(kind.lower(), tuple(shape), seed).bytes.reshape(-1, block_of(kind.lower())[1]),
    )


def packed(tensor, kind="F32"):
    data = tensor.numpy() if kind.startswith("I") else gguf.quantize(tensor.float().contiguous().numpy(), Type[kind])
    return Packed(kind, tuple(tensor.shape), data)


def write_gguf(path, layout, keys, tensors):
    """A key that starts with a dot belongs to the layout. A value may be a (value, type) pair."""
    writer, sizes = gguf.GGUFWriter(path, layout or ""), []
    if layout is None:
        writer.kv_data[0].clear()
    for key, value in keys.items():
        usual = gguf.GGUFValueType.UINT32 if type(value) is int else None
        value, kind = value if isinstance(value, tuple) else (value, usual)
        kind = gguf.GGUFValueType.get_type(value) if kind is None else kind
        writer.add_key_value(layout + key if key.startswith(".") else key, value, kind)
    for name, tensor in tensors.items():
        block, size = gguf.GGML_QUANT_SIZES[Type[tensor.kind]]
        sizes.append(math.prod(tensor.shape) // block * size)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), sizes[-1], Type[tensor.kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "r+b") as file:
        at = file.seek(0, 2)
        for tensor, size in zip(tensors.values(), sizes, strict=True):
            file.seek(at := at + -at % 32)
            if isinstance(tensor, Packed):
                assert file.write(np.ascontiguousarray(tensor.data() if callable(tensor.data) else tensor.data)) == size
            at += size
        file.truncate(at + -at % 32)
    return path


def read_gguf(path):
    """The layout, keys and tensors of a small file, by the `gguf` package, in the form that `write_gguf` takes."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    layout = keys.pop("general.architecture")
    tensors = {t.name: Packed(t.tensor_type.name, tuple(map(int, t.shape[::-1])), t.data) for t in reader.tensors}
    return layout, {key.removeprefix(layout): value for key, value in keys.items()}, tensors


def altered_gguf(source, path, keys=None, tensors=None, layout=None):
    """A copy with these keys and tensors replaced. None removes one."""
    own, *parts = read_gguf(source)
    merged = [part | (changes or {}) for part, changes in zip(parts, (keys, tensors), strict=True)]
    return write_gguf(path, layout or own, *({k: v for k, v in part.items() if v is not None} for part in merged))


def write_safetensors(path, tensors):
    header, at = {}, 0
    for name, (kind, shape, *_) in tensors.items():
        header[name] = {
            "dtype": kind,
            "shape": shape,
            "data_offsets": [at, at := at + math.prod(shape) * ITEM_BYTES[kind]],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            if isinstance(tensor, Packed):
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(np.ascontiguousarray(tensor.data() if callable(tensor.data) else tensor.data))
        file.truncate(8 + len(text) + at)


def tiny(name="hf"):
    return shared(f"golden/glm-tiny/{name}")


def as_fp8(source, folder, widened, tile=(128, 128), scale_type=torch.float32):
    """Saves the model in block-scaled FP8, and again in float32 with the values that FP8 keeps."""
    stored, kept = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        stored[name] = kept[name] = tensor
        if (
            not name.endswith(("_proj.weight", "mqa.weight", "wk.weight", "wq_b.weight", "_qkv.weight", "_z.weight"))
            or "eh_proj" in name
        ):
            continue
        values, kept[name] = tensor.to(torch.float8_e4m3fn), tensor.float()
        scales = torch.empty(
            [-(-size // step) for size, step in zip(tensor.shape, tile, strict=True)], dtype=scale_type
        )
        for row, column in np.ndindex(scales.shape):
            part = slice(row * tile[0], (row + 1) * tile[0]), slice(column * tile[1], (column + 1) * tile[1])
            scales[row, column] = kept[name][part].abs().max() / 440
            values[part] = (kept[name][part] / scales[row, column].float()).to(values.dtype)
            kept[name][part] = values[part].float() * scales[row, column].float()
        stored |= {name: values, f"{name}_scale_inv": scales}
    config = json.loads((source / "config.json").read_text())
    fp8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(tile)}}
    for place, tensors, extra in ((folder, stored, fp8), (widened, kept, {})):
        place.mkdir()
        save_file(tensors, place / "model.safetensors")
        (place / "config.json").write_text(json.dumps(config | extra))
        (place / "tokenizer.json").write_bytes((source / "tokenizer.json").read_bytes())


def port_layout(config, tokens, merges, experts="Q2_K", matrices="Q8_0", halves="F16"):
    """The keys of the ds4 port's converter, and a hole for each of its tensors."""
    c = type("Sizes", (), config)
    hidden, heads, row, depth = (
        c.hidden_size,
        c.num_attention_heads,
        c.kv_lora_rank + c.qk_rope_head_dim,
        c.num_hidden_layers,
    )
    keys = {
        "general.name": "GLM 5.2",
        ".block_count": depth,
        ".embedding_length": hidden,
        ".vocab_size": c.vocab_size,
        ".attention.head_count": heads,
        ".attention.head_count_kv": 1,
        ".attention.key_length": row,
        ".attention.value_length": c.kv_lora_rank,
        ".attention.q_lora_rank": c.q_lora_rank,
        ".attention.output_group_count": heads,
        ".attention.output_lora_rank": c.v_head_dim,
        ".attention.sliding_window": 128,
        ".attention.indexer.head_count": c.index_n_heads,
        ".attention.indexer.key_length": c.index_head_dim,
        ".attention.indexer.top_k": c.index_topk,
        ".attention.compress_ratios": [0] * depth,
        ".attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        ".rope.dimension_count": c.qk_rope_head_dim,
        ".rope.freq_base": 8e6,
        ".expert_count": c.n_routed_experts,
        ".expert_used_count": c.num_experts_per_tok,
        ".expert_feed_forward_length": c.moe_intermediate_size,
        ".expert_shared_count": 1,
        ".expert_group_count": 0,
        ".expert_group_used_count": 0,
        ".expert_weights_scale": c.routed_scaling_factor,
        ".expert_weights_norm": True,
        ".hash_layer_count": c.first_k_dense_replace,
        ".hyper_connection.count": 1,
        ".swiglu_clamp_exp": [10.0] * depth,
        "tokenizer.ggml.tokens": [f"<unused_{n}>" if t == f"[PAD{n}]" else t for n, t in enumerate(tokens)],
        "tokenizer.ggml.merges": merges,
    }
    top = {"token_embd": (halves, c.vocab_size, hidden), "output": (matrices, c.vocab_size, hidden)}
    top |= {"output_norm": ("F32", hidden), "output_hc_fn": (halves, 1, hidden), "output_hc_base": ("F32", 1)}
    holes = {f"{name}.weight": Hole(kind, tuple(shape)) for name, (kind, *shape) in top.items()}
    for layer in range(depth):
        dense, stack = layer < c.first_k_dense_replace, (experts, c.n_routed_experts)
        width = c.intermediate_size if dense else c.moe_intermediate_size
        parts = {
            **dict.fromkeys(["attn_norm", "ffn_norm"], ("F32", hidden)),
            **dict.fromkeys(["hc_attn_base", "hc_attn_scale", "hc_ffn_base", "hc_ffn_scale"], ("F32", 3)),
            **dict.fromkeys(["hc_attn_fn", "hc_ffn_fn"], (halves, 3, hidden)),
            **dict.fromkeys(["ffn_gate_shexp", "ffn_up_shexp"], (matrices, width, hidden)),
            **dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (*stack, c.moe_intermediate_size, hidden)),
            "ffn_down_shexp": (matrices, hidden, width),
            "ffn_down_exps": (*stack, hidden, c.moe_intermediate_size),
            "ffn_gate_inp": (halves, c.n_routed_experts, hidden),
            "attn_q_a": (matrices, c.q_lora_rank, hidden),
            "attn_q_a_norm": ("F32", c.q_lora_rank),
            "attn_q_b": (matrices, heads * row, c.q_lora_rank),
            "attn_kv": (matrices, row, hidden),
            "attn_kv_a_norm": ("F32", row),
            "attn_sinks": ("F32", heads),
            "attn_output_a": (matrices, heads * c.v_head_dim, row),
            "attn_output_b": (matrices, hidden, heads * c.v_head_dim),
        } | ({"ffn_gate_tid2eid": ("I32", c.vocab_size, c.num_experts_per_tok)} if dense else {})
        holes |= {f"blk.{layer}.{name}.weight": Hole(kind, tuple(shape)) for name, (kind, *shape) in parts.items()}
        holes[f"blk.{layer}.exp_probs_b.bias"] = Hole("F32", (c.n_routed_experts,))
    return keys, holes


def tiny_as_port(path):
    """The golden GLM in the port's layout, in float32."""
    config, (_, keys, stored) = json.loads((tiny() / "config.json").read_text()), read_gguf(tiny("glm-tiny-bf16.gguf"))
    vocabulary = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.merges"]
    keys, tensors = port_layout(config, *vocabulary, "F32", "F32", "F32")
    w = {n: torch.from_numpy(gguf.dequantize(t.data, Type[t.kind]).copy()).view(t.shape) for n, t in stored.items()}
    nope, rope, rank = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["kv_lora_rank"]
    for layer in range(config["num_hidden_layers"]):

        def get(name, layer=layer, w=w):
            return w.get(f"blk.{layer}.{name}.weight")

        q = get("attn_q_b").unflatten(0, (config["num_attention_heads"], -1))
        changed = {
            "attn_q_b": torch.cat([get("attn_k_b") @ q[:, :nope], q[:, nope:]], 1)
            * ((rank + rope) / (nope + rope)) ** 0.5,
            "attn_kv": get("attn_kv_a_mqa"),
            "attn_kv_a_norm": torch.cat([get("attn_kv_a_norm"), torch.ones(rope)]),
            "attn_output_a": torch.nn.functional.pad(get("attn_v_b"), (0, rope)),
            "attn_output_b": get("attn_output"),
        } | {f"ffn_{part}_shexp": get(f"ffn_{part}") for part in ("gate", "up", "down") if get("ffn_up") is not None}
        w |= {f"blk.{layer}.{name}.weight": tensor for name, tensor in changed.items()}
    filled = {name: packed(w[name].reshape(hole.shape)) if name in w else hole for name, hole in tensors.items()}
    return write_gguf(path, "deepseek4", keys, filled)


GGUF_NAMES = {
    **{
        "model.": "",
        "layers.": "blk.",
        "embed_tokens": "token_embd",
        "lm_head": "output",
        "hidden_norm": "enc.output_norm",
    },
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"},
    **{"self_attn.": "attn_", "mlp.": "ffn_", "_proj": "", "markov_head.": "", "confidence_head.proj": "conf_proj"},
}


FAMILY_KEYS = {
    "head_dim": ".attention.value_length",
    "num_local_experts": ".expert_count",
    "num_experts_per_tok": ".expert_used_count",
    "moe_intermediate_size": ".expert_feed_forward_length",
    "embedding_multiplier": ".embedding_scale",
    "residual_multiplier": ".residual_scale",
    "attention_multiplier": ".attention.scale",
    "logits_scaling": ".logit_scale",
}


def gguf_tensors(tensors):
    """Llama's, Qwen3's or a drafter's, renamed."""
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        renamed["output_norm.weight" if name == "norm.weight" else name] = packed(
            tensor, "I64" if name == "d2t" else "F32"
        )
    return renamed


def grouped_keys(config):
    rope = config.get("rope_parameters") or config
    return {
        ".block_count": config["num_hidden_layers"],
        ".context_length": config["max_position_embeddings"],
        ".embedding_length": config["hidden_size"],
        ".feed_forward_length": config["intermediate_size"],
        ".attention.head_count": config["num_attention_heads"],
        ".attention.head_count_kv": config["num_key_value_heads"],
        ".attention.key_length": config["head_dim"],
        ".attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        ".rope.freq_base": float(rope["rope_theta"]),
        ".vocab_size": config["vocab_size"],
    } | (
        {".rope.scaling.type": "linear", ".rope.scaling.factor": rope["factor"]}
        if rope.get("rope_type") == "linear"
        else {}
    )


def as_gguf(model, path):
    """A transformers model with grouped attention, laid out as llama.cpp's converter does it."""
    config, tensors = model.config.to_dict(), dict(model.state_dict())
    dim, rope = config["head_dim"], config["rope_parameters"]
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    for name, tensor in tensors.items():
        if config["model_type"] in ("llama", "granitemoe") and ("q_proj" in name or "k_proj" in name):
            tensors[name] = tensor.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = (
            rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim) / model.model.rotary_emb.inv_freq
        )
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        block, layer = name.removesuffix("experts.gate_up_proj"), name.split(".")[2]
        router = next(other for other in tensors if other.startswith(block) and "experts" not in other)
        stacks = *tensors.pop(name).chunk(2, 1), tensors.pop(f"{block}experts.down_proj"), tensors.pop(router)
        parts = "gate_exps", "up_exps", "down_exps", "gate_inp"
        tensors |= {f"blk.{layer}.ffn_{part}.weight": stack for part, stack in zip(parts, stacks, strict=True)}
    keys = grouped_keys(config) | {key: config[name] for name, key in FAMILY_KEYS.items() if name in config}
    return write_gguf(path, config["model_type"].replace("_", ""), keys, gguf_tensors(tensors))


def as_dflash(folder, path):
    """A drafter in the speculators or DeepSpec format, laid out as llama.cpp's converter does it."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    backbone = config.get("transformer_layer_config", config)
    keys = grouped_keys(backbone) | {
        ".block_size": config["block_size"],
        "tokenizer.ggml.mask_token_id": config["mask_token_id"],
    }
    keys[".target_layers"] = config.get("aux_hidden_state_layer_ids") or [n + 1 for n in config["target_layer_ids"]]
    if backbone is not config:
        keys[".sample_from_anchor"] = config.get("sample_from_anchor", False)
    if backbone.get("use_sliding_window"):
        keys[".attention.sliding_window"] = backbone["sliding_window"]
        keys[".attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in backbone["layer_types"]]
    if tensors.pop("t2d", None) is not None:
        tensors["d2t"] += torch.arange(len(tensors["d2t"]))
    return write_gguf(path, "dflash", keys, gguf_tensors(tensors))


def as_eagle3(folder, path, taps):
    """An EAGLE-3 drafter in the speculators format, laid out as llama.cpp's converter does it."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    layers = config["transformer_layer_config"]
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qk"):
        tensors[name] = tensors[name].unflatten(0, (-1, 2, layers["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    if tensors.pop("t2d", None) is not None:
        tensors["d2t"] += torch.arange(len(tensors["d2t"]))
    tensors["blk.0.attn_norm_2.weight"] = tensors.pop("layers.0.hidden_norm.weight")
    keys = {".target_layers": taps, ".norm_before_residual": True, ".target_hidden_size": layers["hidden_size"]}
    return write_gguf(path, "eagle3", grouped_keys(layers) | keys, gguf_tensors(tensors))
