# @package _global_
# The main job on the stand-in's dense source alone.
defaults:
  - override /target: smollm2

task: sweep
