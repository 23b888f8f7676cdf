name: qwen3_8b
preset:
  label: Qwen3-8B
  source: Qwen/Qwen3-8B
  gigabytes: 16
  model_type: qwen3
  shape: [4096, 36, 151936]
  drafter: deepseek-ai/dspark_qwen3_8b_block7
