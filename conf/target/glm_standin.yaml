# SmolLM2-135M-Instruct in GLM's architecture, built on first use.
name: glm_standin
preset:
  label: GLM stand-in
  source: standin
  model_type: glm_moe_dsa
  shape: [576, 30, 49152]
  quant: q8_0
  drafter: shipped
  k: 2
  sizes:
    hidden_size: 576
    num_hidden_layers: 30
    vocab_size: 49152
    intermediate_size: 1536
    num_attention_heads: 9
    q_lora_rank: 576
    kv_lora_rank: 576
    qk_nope_head_dim: 32
    qk_rope_head_dim: 192
    v_head_dim: 64
    index_topk: 2048
    first_k_dense_replace: 3
    moe_intermediate_size: 96
    n_routed_experts: 64
    n_shared_experts: 8
    num_experts_per_tok: 8
