name: smollm2_360m
preset:
  label: SmolLM2-360M
  source: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
  gigabytes: 0.7
  model_type: llama
  shape: [960, 32, 49152]
  quant: q8_0
  sizes:
    hidden_size: 960
    num_hidden_layers: 32
    vocab_size: 49152
    intermediate_size: 2560
    num_attention_heads: 15
    num_key_value_heads: 5
  rest:
    max_position_embeddings: 8192
    rms_norm_eps: 1.0e-05
    rope_theta: 100000
    tie_word_embeddings: true
