# @package _global_
# The same engine and kernels, with no speculation.
defaults:
  - override /drafter: none

task: generate
