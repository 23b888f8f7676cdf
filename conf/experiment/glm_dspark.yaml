# @package _global_
# The main job: does DSpark pay on a GLM, and up to which target speed?
task: sweep
sweep:
  slow_speed: 16  # at which the write-up expected 1.7x
