name: qwen3_5_27b
preset:
  label: Qwen3.5-27B
  source: Qwen/Qwen3.5-27B
  revision: fc05daec18b0a78c049392ed2e771dde82bdf654
  gigabytes: 55.6
  model_type: qwen3_5
  shape: [5120, 64, 248320]
  drafter: z-lab/Qwen3.5-27B-DFlash
  drafter_revision: 25ee0025ff950496a634e100b75c2db4515e9824
  drafter_quant: q8_0
  sizes:
    hidden_size: 5120
    num_hidden_layers: 64
    vocab_size: 248320
    num_attention_heads: 24
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 48
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    intermediate_size: 17408
  traits:
    max_position_embeddings: 262144
    rope_theta: 10000000
  other_names: 'Qwen.?3[._ p-]?[0-46-9](?![0-9b])|B.Base'
  rest:
    full_attention_interval: 4
    linear_conv_kernel_dim: 4
    num_nextn_predict_layers: 1
    rms_norm_eps: 1.0e-06
