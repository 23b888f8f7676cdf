"""Re-expresses a small Llama in GLM's architecture, so that the GLM engine runs without GLM's weights.

The result computes the source's function and has its hidden states.

- MLA's down-projections are the identity. The three key heads lie side by side in the rotary part, and each query head
  fills its own third. RoPE has the source's frequencies three times over, as `longrope` factors.
- Half of each MLP is the shared expert. The rest is cut into 8 slices and copied 8 times, and a random router picks a
  copy, so that more rows read more weights. The first 3 layers stay dense.
- The indexer is untrained, so the context ends at its top-k.

It norms twice, so its logits differ from the source's by up to a measured 0.022. Its attention is relatively far dearer
than GLM-5.2's, and it cannot reveal a fault of routing or of the indexer.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from target.base.files import atomic, cache_folder, check_space, locked, write_json
from target.base.progress import progress
from target.checkpoint.hf import INDEX, Checkpoint
from target.checkpoint.hub import locate
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.layers.rotary import rope_settings
from target.models.architecture import EMBEDDING
from target.models.llama import Llama
from target.models.load import tie

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # as in conf/target/smollm2.yaml
COMMIT_FILE = "commit.txt"  # in the stand-in's folder
FORMAT_VERSION = 1
NOPE = 32  # the keys' unrotated part, which is zero
SLICES = 8  # routed slices of the MLP; as many again form the shared expert
COPIES = 8
DENSE_LAYERS = 3
CONTEXT = 2048  # also the indexer's top-k, so that its untrained scores never matter
DISK_BYTES = 1_100_000_000


def standin_folder() -> Path:
    """Returns the stand-in's folder in the user's cache, and builds it on first use."""
    folder = cache_folder() / f"glm-standin-v{FORMAT_VERSION}"
    if not folder.exists():
        with locked(folder.parent):
            if not folder.exists():  # unless another run built it meanwhile
                source = Checkpoint(locate(f"{SOURCE}@{REVISION}", "target.path"))
                check_space(folder.parent, DISK_BYTES, "The stand-in", "Free some space, or set SPEC_CACHE.")
                with atomic(folder) as partial:
                    build(source, partial)
                    (partial / COMMIT_FILE).write_text(REVISION)
    return folder


def build(source: Checkpoint, folder: Path) -> None:
    llama = Llama(source.config)
    llama.tied = llama.tied and tie(source)
    source.expect(llama.shapes(), llama.spare)
    folder.mkdir()
    files: dict[str, str] = {}

    def save(tensors: dict[str, Tensor], shard: int) -> None:
        file = f"model-{shard + 1:05}-of-{llama.depth + 1:05}.safetensors"
        save_file(
            {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / file, {"format": "pt"}
        )
        files.update(dict.fromkeys(tensors, file))

    # A second norm undoes the little that the first one's epsilon took off. Only the embeddings are small enough for
    # that to show, so layer 0 takes a typical embedding's share off again.
    squares = source[f"{EMBEDDING}.weight"].float().square().mean(1)
    shrink = float((squares / (squares + llama.eps)).sqrt().median())
    generator = torch.Generator().manual_seed(0)
    with progress("Building the stand-in (once)", llama.depth) as advance:
        for layer in range(llama.depth):
            weights = Loader(source.weights, Kernels()) / "model.layers" / layer
            tensors = attention(weights, llama, indexed=layer == 0) | mlp(weights, layer >= DENSE_LAYERS, generator)
            if layer == 0:
                tensors |= {
                    name: tensors[name].float() * shrink for name in tensors if name.endswith("a_layernorm.weight")
                }
            save({weights.prefix + name: tensor for name, tensor in tensors.items()}, layer)
            advance()
    save({name: source[name] for name in llama.shapes() if ".layers." not in name}, llama.depth)
    write_json(folder / INDEX, {"metadata": {}, "weight_map": files})
    write_json(folder / "config.json", config(source, llama))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        if (source.path / name).exists():
            shutil.copyfile(source.path / name, folder / name)


def attention(weights: Loader, llama: Llama, indexed: bool) -> dict[str, Tensor]:
    heads, hidden = llama.heads, llama.hidden
    norm, rope = weights["input_layernorm.weight"], heads.keys * heads.dim
    group_of = torch.arange(heads.queries) // (heads.queries // heads.keys)

    def interleaved(name: str) -> Tensor:
        halves = weights[f"self_attn.{name}.weight"].float().view(-1, 2, heads.dim // 2, hidden)
        return halves.transpose(1, 2).flatten(1, 2)

    # The two scaled matrices stay in float32, as their products do not fit the source's 16 bits.
    query = torch.zeros(heads.queries, heads.keys, heads.dim, hidden)
    query[torch.arange(heads.queries), group_of] = interleaved("q_proj") * ((NOPE + rope) / heads.dim) ** 0.5
    key = interleaved("k_proj").flatten(0, 1) * norm.float()
    value = weights["self_attn.v_proj.weight"].view(heads.keys, heads.dim, hidden)[group_of]
    nope = norm.new_zeros(heads.queries, NOPE, hidden)
    tensors = {
        "q_a_proj.weight": torch.eye(hidden, dtype=norm.dtype),
        "q_a_layernorm.weight": norm,
        "q_b_proj.weight": torch.cat([nope, query.flatten(1, 2)], 1).flatten(0, 1),
        "kv_a_proj_with_mqa.weight": torch.cat([torch.eye(hidden), key]),
        "kv_a_layernorm.weight": norm,
        "kv_b_proj.weight": torch.cat([nope, value], 1).flatten(0, 1),
        "o_proj.weight": weights["self_attn.o_proj.weight"],
    }
    if indexed:
        tensors |= {
            "indexer.wq_b.weight": norm.new_zeros(rope, hidden),
            "indexer.wk.weight": norm.new_zeros(rope, hidden),
            "indexer.k_norm.weight": norm.new_ones(rope),
            "indexer.k_norm.bias": norm.new_zeros(rope),
            "indexer.weights_proj.weight": norm.new_zeros(1, hidden),
        }
    return {"input_layernorm.weight": torch.ones_like(norm)} | {f"self_attn.{n}": t for n, t in tensors.items()}


def mlp(weights: Loader, sparse: bool, generator: torch.Generator) -> dict[str, Tensor]:
    tensors = {"post_attention_layernorm.weight": weights["post_attention_layernorm.weight"]}
    for name, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
        matrix = weights[f"mlp.{name}.weight"]
        if not sparse:
            tensors[f"mlp.{name}.weight"] = matrix
            continue
        tensors[f"mlp.shared_experts.{name}.weight"], routed = matrix.chunk(2, axis)
        for expert, piece in enumerate(routed.chunk(SLICES, axis) * COPIES):
            tensors[f"mlp.experts.{expert}.{name}.weight"] = piece
    if sparse:
        # The slices of one copy share a router row, so a token takes one whole copy, each slice with weight 1.
        # The rows are short, so that no sigmoid saturates and ties two copies.
        hidden = matrix.shape[0]
        rows = torch.randn(COPIES, hidden, generator=generator) / hidden**0.5
        tensors["mlp.gate.weight"] = rows.repeat_interleave(SLICES, 0).to(matrix.dtype)
        tensors["mlp.gate.e_score_correction_bias"] = torch.zeros(COPIES * SLICES)
    return tensors


def config(source: Checkpoint, llama: Llama) -> dict[str, Any]:
    heads, rope = llama.heads, llama.heads.keys * llama.heads.dim
    theta = rope_settings(source.config).get("rope_theta", float)
    wanted = llama.rotary.frequencies.double().repeat(heads.keys)
    factors = (theta ** -(torch.arange(0, rope, 2).double() / rope) / wanted).tolist()
    kept = "hidden_size intermediate_size num_hidden_layers vocab_size rms_norm_eps tie_word_embeddings"
    return {
        key: source.config.values.get(key) for key in [*kept.split(), "bos_token_id", "eos_token_id", "pad_token_id"]
    } | {
        "standin": {"format_version": FORMAT_VERSION, "source": SOURCE},
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "hidden_act": "silu",
        "max_position_embeddings": CONTEXT,
        "num_attention_heads": heads.queries,
        "num_key_value_heads": heads.queries,
        "q_lora_rank": llama.hidden,
        "kv_lora_rank": llama.hidden,
        "qk_nope_head_dim": NOPE,
        "qk_rope_head_dim": rope,
        "v_head_dim": heads.dim,
        "rope_interleave": True,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": theta,
            "short_factor": factors,
            "long_factor": factors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": CONTEXT,
        },
        "index_n_heads": 1,
        "index_head_dim": rope,
        "index_topk": CONTEXT,
        "indexer_types": ["full"] + ["shared"] * (llama.depth - 1),
        "first_k_dense_replace": DENSE_LAYERS,
        "moe_intermediate_size": llama.width // (2 * SLICES),
        "n_routed_experts": COPIES * SLICES,
        "n_shared_experts": SLICES,
        "num_experts_per_tok": SLICES,
        "routed_scaling_factor": float(SLICES),
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
    }
