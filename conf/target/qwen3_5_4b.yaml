name: qwen3_5_4b
preset:
  label: Qwen3.5-4B
  source: Qwen/Qwen3.5-4B
  revision: 851bf6e806efd8d0a36b00ddf55e13ccb7b8cd0a
  gigabytes: 9.3
  model_type: qwen3_5
  shape: [2560, 32, 248320]
  drafter: z-lab/Qwen3.5-4B-DFlash
  drafter_revision: 9a1996ccf887b79ab3af4fcbf8c1d1f4b5658bcf
  drafter_quant: q8_0
  sizes:
    hidden_size: 2560
    num_hidden_layers: 32
    vocab_size: 248320
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    intermediate_size: 9216
  traits:
    max_position_embeddings: 262144
    rope_theta: 10000000
  other_names: 'Qwen.?3[._ p-]?[0-46-9](?![0-9b])|B.Base'
  rest:
    full_attention_interval: 4
    linear_conv_kernel_dim: 4
    num_nextn_predict_layers: 1
    rms_norm_eps: 1.0e-06
    tie_word_embeddings: true
