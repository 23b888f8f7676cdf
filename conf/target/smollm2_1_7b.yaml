name: smollm2_1_7b
preset:
  label: SmolLM2-1.7B
  source: HuggingFaceTB/SmolLM2-1.7B-Instruct
  revision: 31b70e2e869a7173562077fd711b654946d38674
  gigabytes: 3.4
  model_type: llama
  shape: [2048, 24, 49152]
  quant: q8_0
  small_model: HuggingFaceTB/SmolLM2-135M-Instruct
  without_dspark: model
  sizes:
    hidden_size: 2048
    num_hidden_layers: 24
    vocab_size: 49152
    intermediate_size: 8192
    num_attention_heads: 32
    num_key_value_heads: 32
  rest:
    max_position_embeddings: 8192
    rms_norm_eps: 1.0e-05
    tie_word_embeddings: true
