name: gemma4_e4b
preset:
  label: Gemma-4-E4B
  source: google/gemma-4-E4B-it
  revision: ee0ef6023621cff504d758262d4e04895a5af4a2
  gigabytes: 16
  model_type: gemma4
  shape: [2560, 42, 262144]
  without_dspark: ngram
  sizes:
    hidden_size: 2560
    num_hidden_layers: 42
    vocab_size: 262144
    intermediate_size: 10240
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 256
    global_head_dim: 512
    sliding_window: 512
    num_kv_shared_layers: 18
    hidden_size_per_layer_input: 256
  traits:
    max_position_embeddings: 131072
  rest:
    final_logit_softcapping: 30.0
    rms_norm_eps: 1.0e-06
