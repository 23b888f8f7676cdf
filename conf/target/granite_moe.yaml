name: granite_moe
preset:
  label: Granite-3.1-1B-A400M
  source: ibm-granite/granite-3.1-1b-a400m-instruct
  revision: 0da7a48b0276d500ce5922fd2b33944091fc6c09
  gigabytes: 2.7
  model_type: granitemoe
  shape: [1024, 24, 49155]
  quant: q8_0
  without_dspark: ngram
  sizes:
    hidden_size: 1024
    num_hidden_layers: 24
    vocab_size: 49155
    intermediate_size: 512
    num_attention_heads: 16
    num_key_value_heads: 8
    num_local_experts: 32
    num_experts_per_tok: 8
  rest:
    max_position_embeddings: 131072
    rms_norm_eps: 1.0e-06
    tie_word_embeddings: true
