name: gemma4_26b_a4b
preset:
  label: Gemma-4-26B-A4B
  source: google/gemma-4-26B-A4B-it
  revision: 4d7ae4984b7db7de8f8457170b3f1a419ee76d52
  gigabytes: 51.6
  model_type: gemma4
  shape: [2816, 30, 262144]
  drafter: z-lab/gemma-4-26B-A4B-it-DFlash
  drafter_revision: 77d4202772dfe50b2396ec7bac9cfffc7b9e7057
  drafter_quant: q8_0
  sizes:
    hidden_size: 2816
    num_hidden_layers: 30
    vocab_size: 262144
    intermediate_size: 2112
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 256
    global_head_dim: 512
    sliding_window: 1024
    num_global_key_value_heads: 2
    num_experts: 128
    top_k_experts: 8
    moe_intermediate_size: 704
  traits:
    max_position_embeddings: 262144
  other_names: 'Gemma.?4.?26B.?A4B(?!.*(?<![a-z])it(?![a-z]))'
  rest:
    attention_k_eq_v: true
    enable_moe_block: true
    final_logit_softcapping: 30.0
    rms_norm_eps: 1.0e-06
