name: glm_5_2
preset:
  label: GLM-5.2
  source: zai-org/GLM-5.2
  revision: cf457fa734ab149ffef225f80893eb38c6ff5cdc
  gigabytes: 1507
  model_type: glm_moe_dsa
  shape: [6144, 78, 154880]
  drafter: RedHatAI/GLM-5.2-speculator.dspark
  drafter_revision: 8bc9ac46fbf507f3ee3ad82304116a1f63e9edb4
  drafter_quant: q8_0
  k: 3
  sizes:
    hidden_size: 6144
    num_hidden_layers: 78
    vocab_size: 154880
    intermediate_size: 12288
    num_attention_heads: 64
    q_lora_rank: 2048
    kv_lora_rank: 512
    qk_nope_head_dim: 192
    qk_rope_head_dim: 64
    v_head_dim: 256
    index_topk: 2048
    first_k_dense_replace: 3
    moe_intermediate_size: 2048
    n_routed_experts: 256
    n_shared_experts: 1
    num_experts_per_tok: 8
  traits:
    max_position_embeddings: 1048576
    rope_theta: 8000000
  other_names: 'GLM.?5[._ -]?[013-9](?![0-9b])'
  rest:
    index_n_heads: 32
    index_head_dim: 128
    index_topk_freq: 4
    index_skip_topk_offset: 3
    num_nextn_predict_layers: 1
    routed_scaling_factor: 2.5
    rms_norm_eps: 1.0e-05
