# @package _global_
# The DSpark paper's ablations at our scale. The budget is about 15 minutes on two cores; raise train.steps and
# train.conversations to spend more.
defaults:
  - override /target: smollm2

task: ablate
max_new_tokens: 64
train:
  conversations: 384
  answer_tokens: 96
  layers: 2
  steps: 120
  batch: 4
  anchors: 48
  draft_vocab: 4096
  scored: 1536
