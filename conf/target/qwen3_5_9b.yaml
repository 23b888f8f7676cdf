name: qwen3_5_9b
preset:
  label: Qwen3.5-9B
  source: Qwen/Qwen3.5-9B
  revision: c202236235762e1c871ad0ccb60c8ee5ba337b9a
  gigabytes: 19.3
  model_type: qwen3_5
  shape: [4096, 32, 248320]
  drafter: z-lab/Qwen3.5-9B-DFlash
  drafter_revision: 5fc3b3d474760f18c516db87d84c37edbfd3ede6
  drafter_quant: q8_0
  sizes:
    hidden_size: 4096
    num_hidden_layers: 32
    vocab_size: 248320
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    intermediate_size: 12288
  traits:
    max_position_embeddings: 262144
    rope_theta: 10000000
  other_names: 'Qwen.?3[._ p-]?[0-46-9](?![0-9b])|B.Base'
  rest:
    full_attention_interval: 4
    linear_conv_kernel_dim: 4
    num_nextn_predict_layers: 1
    rms_norm_eps: 1.0e-06
