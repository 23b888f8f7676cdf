name: qwen3_5_35b_a3b
preset:
  label: Qwen3.5-35B-A3B
  source: Qwen/Qwen3.5-35B-A3B
  revision: 59d61f3ce65a6d9863b86d2e96597125219dc754
  gigabytes: 71.9
  model_type: qwen3_5_moe
  shape: [2048, 40, 248320]
  drafter: z-lab/Qwen3.5-35B-A3B-DFlash
  drafter_revision: 52cb554b4995dede3e2e1bdb129cdb1f3529332b
  drafter_quant: q8_0
  sizes:
    hidden_size: 2048
    num_hidden_layers: 40
    vocab_size: 248320
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
  traits:
    max_position_embeddings: 262144
    rope_theta: 10000000
  other_names: 'Qwen.?3[._ p-]?[0-46-9](?![0-9b])|B.Base'
  rest:
    full_attention_interval: 4
    linear_conv_kernel_dim: 4
    num_nextn_predict_layers: 1
    rms_norm_eps: 1.0e-06
