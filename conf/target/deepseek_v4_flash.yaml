# Its DSpark is in the same files.
name: deepseek_v4_flash
preset:
  label: DeepSeek-V4-Flash-0731
  source: deepseek-ai/DeepSeek-V4-Flash-0731
  revision: 7872f01b1d1fe23eabc4c98b48bffcef5a386062
  gigabytes: 167
  model_type: deepseek_v4
  shape: [4096, 43, 129280]
  sizes:
    hidden_size: 4096
    num_hidden_layers: 43
    vocab_size: 129280
    num_attention_heads: 64
    head_dim: 512
    qk_rope_head_dim: 64
    q_lora_rank: 1024
    o_groups: 8
    o_lora_rank: 1024
    sliding_window: 128
    index_n_heads: 64
    index_head_dim: 128
    index_topk: 512
    moe_intermediate_size: 2048
    n_routed_experts: 256
    n_shared_experts: 1
    num_experts_per_tok: 6
    num_hash_layers: 3
    hc_mult: 4
  rest:
    compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
      4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0, 0, 0]
    max_position_embeddings: 1048576
    rope_theta: 10000
    compress_rope_theta: 160000
    rope_scaling: {type: yarn, factor: 16, original_max_position_embeddings: 65536, beta_fast: 32, beta_slow: 1}
    rms_norm_eps: 1.0e-06
    hc_eps: 1.0e-06
    hc_sinkhorn_iters: 20
    routed_scaling_factor: 1.5
    swiglu_limit: 10.0
    expert_dtype: fp4
    quantization_config: {quant_method: fp8}
    dspark_block_size: 5
    dspark_noise_token_id: 128799
    dspark_target_layer_ids: [40, 41, 42]
    dspark_markov_rank: 256
