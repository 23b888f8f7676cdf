name: smollm2
preset:
  label: SmolLM2-135M
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  model_type: llama
  shape: [576, 30, 49152]
  quant: q8_0
  drafter: shipped
  k: 3
  sizes:
    hidden_size: 576
    num_hidden_layers: 30
    vocab_size: 49152
    intermediate_size: 1536
    num_attention_heads: 9
    num_key_value_heads: 3
  traits:
    max_position_embeddings: 8192
    rope_theta: 100000
    eos_token_id: 2
  rest:
    rms_norm_eps: 1.0e-05
    tie_word_embeddings: true
