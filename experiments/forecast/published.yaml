# The sizes in the config.json of each target that the published rows name. A later point release is taken to have the
# sizes of the one before, and so is the ternary model. LFM2.5-2.6B has LFM2-2.6B's.
GLM-5.2: glm_5_2
Qwen3-8B: qwen3_8b
Qwen3-4B: &qwen3
  {hidden_size: 2560, num_hidden_layers: 36, vocab_size: 151936, intermediate_size: 9728, num_attention_heads: 32,
   num_key_value_heads: 8, head_dim: 128}
Qwen3-14B: {<<: *qwen3, hidden_size: 5120, num_hidden_layers: 40, intermediate_size: 17408, num_attention_heads: 40}
Qwen3.6-27B: qwen3_6_27b
Qwen3.8-27B: qwen3_8_27b
Ternary-Bonsai-27B: qwen3_6_27b
Qwen3.6-35B-A3B: qwen3_6_35b_a3b
Nemotron-3.5-Lightning-30B-A3B:
  {model_type: nemotron_h, hidden_size: 2688, vocab_size: 131072, num_attention_heads: 32, num_key_value_heads: 2,
   head_dim: 128, hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME, mamba_num_heads: 64,
   mamba_head_dim: 64, n_groups: 8, ssm_state_size: 128, n_routed_experts: 128, num_experts_per_tok: 6,
   moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712}
Muse-Glimmer-30B:
  {model_type: muse_glimmer, hidden_size: 6656, num_hidden_layers: 52, vocab_size: 202048, intermediate_size: 19968,
   num_attention_heads: 32, num_key_value_heads: 2, head_dim: 128, sliding_window: 2048, sliding_window_pattern: 4}
Gemma-4 12B:
  {model_type: gemma4, hidden_size: 3840, num_hidden_layers: 48, vocab_size: 262144, intermediate_size: 15360,
   num_attention_heads: 16, num_key_value_heads: 8, head_dim: 256, num_global_key_value_heads: 1, global_head_dim: 512,
   attention_k_eq_v: true, sliding_window: 1024, sliding_window_pattern: 6}
LFM2.5-1.2B: &lfm2
  {model_type: lfm2, hidden_size: 2048, num_hidden_layers: 16, vocab_size: 65536, intermediate_size: 8192,
   num_attention_heads: 32, num_key_value_heads: 8, full_attn_idxs: [2, 5, 8, 10, 12, 14]}
LFM2.5-2.6B: {<<: *lfm2, num_hidden_layers: 30, intermediate_size: 10752, full_attn_idxs: [2, 5, 9, 13, 17, 21, 24, 27]}
Vicuna-7B: {hidden_size: 4096, num_hidden_layers: 32, vocab_size: 32000, intermediate_size: 11008, num_attention_heads: 32}
Vicuna-33B: {hidden_size: 6656, num_hidden_layers: 60, vocab_size: 32000, intermediate_size: 17920, num_attention_heads: 52}
Vicuna-68M: {hidden_size: 768, num_hidden_layers: 2, vocab_size: 32000, intermediate_size: 3072, num_attention_heads: 12}
