# @package _global_
# The ds4 port write-up's experiment: Qwen3-8B with DeepSeek's released drafter, which was trained with thinking off.
defaults:
  - override /target: qwen3_8b

task: sweep
thinking: false
