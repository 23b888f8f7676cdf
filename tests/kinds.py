"""Tiny random models of the kinds that only transformers runs."""

import shutil
from copy import deepcopy

import torch

SIZES = dict(vocab_size=264, hidden_size=32, num_hidden_layers=2, pad_token_id=0, bos_token_id=0, eos_token_id=256)
BARE = SIZES | dict(num_attention_heads=4, initializer_range=0.2, tie_word_embeddings=False)
DENSE = BARE | dict(intermediate_size=48, num_key_value_heads=2, head_dim=8, max_position_embeddings=256)
EXPERTS = dict(num_local_experts=3, num_experts_per_tok=2)
SLIDING = DENSE | dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"])
HYBRID = DENSE | dict(layer_types=["linear_attention", "full_attention"])
MAMBA = SIZES | dict(state_size=8, initializer_range=0.5, tie_word_embeddings=False)
MAMBA2 = dict(mamba_n_heads=8, mamba_d_head=8, mamba_d_state=8, mamba_chunk_size=8)
DELTA = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
DELTA |= dict(mamba_ssm_dtype="float32")  # as in Qwen's configs, though they have no Mamba layer
QWEN_EXPERTS = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=16)
LLAMA4 = DENSE | EXPERTS | dict(attention_chunk_size=8, intermediate_size_mlp=48, no_rope_layers=[1, 0], floor_scale=4)
GEMMA3N = SLIDING | dict(num_hidden_layers=4, layer_types=SLIDING["layer_types"] * 2, num_kv_shared_layers=2)
GEMMA3N |= dict(vocab_size_per_layer_input=264, hidden_size_per_layer_input=8, laurel_rank=4)
GEMMA3N |= dict(activation_sparsity_pattern=[0.5, 0.0, 0.0, 0.0])
LATENT = dict(kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, num_key_value_heads=4)
INDEXED = DENSE | LATENT | dict(v_head_dim=8, index_topk=8, index_n_heads=8, index_head_dim=16)
MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1]))
LONGROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[4.0] * 4)
PHI3 = DENSE | dict(original_max_position_embeddings=24, rope_parameters=LONGROPE)
TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=14)
QWEN_TOWER = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=32)

# By `model_type`: the config of those that keep only keys and values
REWINDING = {
    "mistral": DENSE | dict(sliding_window=6),
    "gemma2": SLIDING | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": SLIDING,
    "gemma3n_text": GEMMA3N,
    "gpt_oss": SLIDING | EXPERTS,
    "cohere2": SLIDING,
    "llama4_text": LLAMA4,
    "gpt2": BARE,
    "gptj": BARE | dict(rotary_dim=4),
    "gpt_neox": BARE | dict(intermediate_size=48),
    "opt": BARE | dict(ffn_dim=48, word_embed_proj_dim=16, init_std=0.2),
    "bloom": BARE,
    "mpt": BARE,
    "falcon": BARE,
    "gemma3": dict(text_config=SLIDING, vision_config=TOWER, tie_word_embeddings=False),
    "mistral3": dict(text_config=DENSE, vision_config=TOWER, tie_word_embeddings=False),
    "llama4": dict(text_config=LLAMA4, vision_config=TOWER | dict(projector_input_dim=16, projector_output_dim=16)),
    "qwen2_5_vl": dict(text_config=DENSE | MROPE, vision_config=QWEN_TOWER),
    "qwen3_vl": dict(text_config=DENSE | MROPE, vision_config=QWEN_TOWER),
    "qwen3_vl_moe": dict(text_config=DENSE | MROPE | QWEN_EXPERTS, vision_config=QWEN_TOWER),
}
# The others, each with the layers that a refusal names
STATEFUL = {
    "mamba": ("Mamba", MAMBA),
    "falcon_mamba": ("Mamba", MAMBA),
    "mamba2": ("Mamba", MAMBA | dict(num_heads=8, head_dim=8, n_groups=1, chunk_size=8)),
    "jamba": ("Mamba", DENSE | dict(attn_layer_period=2, attn_layer_offset=1, num_experts=3, mamba_d_state=8)),
    "bamba": ("Mamba", DENSE | MAMBA2 | dict(attn_layer_indices=[1])),
    "falcon_h1": ("Mamba", DENSE | MAMBA2 | dict(mamba_d_ssm=64)),
    "granitemoehybrid": ("Mamba", HYBRID | MAMBA2 | EXPERTS | dict(shared_intermediate_size=16)),
    "nemotron_h": (
        "Mamba",
        DENSE | dict(hybrid_override_pattern="M-*", mamba_num_heads=8, mamba_head_dim=8, n_groups=1, chunk_size=8),
    ),
    "zamba2": ("Mamba", BARE | dict(layers_block_type=["mamba", "hybrid"], mamba_d_state=8, chunk_size=8)),
    "lfm2": ("convolution", DENSE | dict(layer_types=["conv", "full_attention"])),
    "lfm2_vl": (
        "convolution",
        dict(text_config=DENSE | dict(layer_types=["conv", "full_attention"]), vision_config=TOWER),
    ),
    "qwen3_next": ("linear-attention", HYBRID | DELTA | QWEN_EXPERTS | dict(shared_expert_intermediate_size=16)),
    "minimax": ("linear-attention", HYBRID | EXPERTS | dict(block_size=8)),
    "recurrent_gemma": ("recurrent", DENSE | dict(num_hidden_layers=3, attention_window_size=6, lru_width=32)),
    "rwkv": ("recurrent", SIZES),
    "axk2": ("indexed-attention", INDEXED | dict(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=16)),
}
CONFIGS = REWINDING | {kind: config for kind, (_, config) in STATEFUL.items()} | {"phi3": PHI3}


def save_kind(folder, kind, tokenizer):
    """Saves a model with the tokenizer in another folder, and returns it."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    maker = "ImageTextToText" if "text_config" in CONFIGS[kind] else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{maker}").from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():  # some start so small that a lost state would change no token
        weight.add_(torch.randn_like(weight) * 0.2)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    return model


def greedy(model, prompt, count):
    """The new tokens of transformers' own `generate`. It runs on a copy, as RecurrentGemma remembers its last text."""
    ids = torch.tensor([prompt])
    options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return deepcopy(model).generate(ids, **options)[0, len(prompt) :].tolist()
