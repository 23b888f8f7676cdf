name: gemma4_31b
preset:
  label: Gemma-4-31B
  source: google/gemma-4-31B-it
  revision: 842da3794eaa0b77d5f08bae87a17459d91ff475
  gigabytes: 62.5
  model_type: gemma4
  shape: [5376, 60, 262144]
  drafter: z-lab/gemma-4-31B-it-DFlash
  drafter_revision: eabd648301ce28583cc14757912e5e0f84e152e1
  drafter_quant: q8_0
  sizes:
    hidden_size: 5376
    num_hidden_layers: 60
    vocab_size: 262144
    intermediate_size: 21504
    num_attention_heads: 32
    num_key_value_heads: 16
    head_dim: 256
    global_head_dim: 512
    sliding_window: 1024
    num_global_key_value_heads: 4
  traits:
    max_position_embeddings: 262144
  other_names: 'Gemma.?4.?31B(?!.*(?<![a-z])it(?![a-z]))'
  rest:
    attention_k_eq_v: true
    final_logit_softcapping: 30.0
    rms_norm_eps: 1.0e-06
