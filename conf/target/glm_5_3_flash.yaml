# The drafter's licence, CC BY-NC-ND 4.0, forbids commercial use. drafter=mtp needs no other files.
name: glm_5_3_flash
preset:
  label: GLM-5.3-Flash
  source: zai-org/GLM-5.3-Flash
  revision: eb9eb208eb0d988989d07a6a12d0fdeb5f52574a
  gigabytes: 328
  model_type: glm5_next
  shape: [4096, 45, 154880]
  drafter: incoai/GLM-5.3-Flash-DFlash2
  drafter_revision: bf582e4eacc1810f76656d1811693ff6c6737d2a
  drafter_quant: q8_0
  sizes:
    hidden_size: 4096
    num_hidden_layers: 45
    vocab_size: 154880
    intermediate_size: 12288
    num_attention_heads: 64
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 256
    qk_rope_head_dim: 0
    v_head_dim: 256
    index_topk: 2048
    index_kpool: 4
    first_k_dense_replace: 3
    moe_intermediate_size: 2048
    n_routed_experts: 288
    n_shared_experts: 1
    num_experts_per_tok: 8
    hc_mult: 4
  traits:
    max_position_embeddings: 1048576
  other_names: 'GLM.?5[._ -]?[0-24-9](?![0-9b])|Flash.Base'
  rest:
    full_attention_interval: 4
    linear_attn_config: {num_heads: 64, head_dim: 128, short_conv_kernel_size: 4, gate_lower_bound: -5.0}
    index_n_heads: 32
    index_head_dim: 128
    num_nextn_predict_layers: 1
    routed_scaling_factor: 2.5
    swiglu_limit: 10.0
    hc_eps: 1.0e-06
    hc_sinkhorn_iters: 20
    rms_norm_eps: 1.0e-05
    quantization_config:
      quant_method: fp8
      # The recurrent layers, whose modules the release lists one by one.
      modules_to_not_convert: ['re:model\.layers\.(?!(3|7|11|15|19|23|27|31|35|39|43|45)\.)\d+\.self_attn']
