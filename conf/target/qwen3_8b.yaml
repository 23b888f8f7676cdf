name: qwen3_8b
preset:
  label: Qwen3-8B
  source: Qwen/Qwen3-8B
  revision: b968826d9c46dd6066d109eabc6255188de91218
  gigabytes: 16
  model_type: qwen3
  shape: [4096, 36, 151936]
  drafter: deepseek-ai/dspark_qwen3_8b_block7
  drafter_revision: 03326e5043815da1f81b109078b2889737c26017
  drafter_quant: q8_0
  sizes:
    hidden_size: 4096
    num_hidden_layers: 36
    vocab_size: 151936
    intermediate_size: 12288
    num_attention_heads: 32
    num_key_value_heads: 8
  traits:
    max_position_embeddings: 40960
    rope_theta: 1000000
    eos_token_id: 151645
  other_names: '8B.Base|R1.0528'
  rest:
    head_dim: 128
    rms_norm_eps: 1.0e-06
