# @package _global_
# The main job: does DSpark pay on a GLM, and up to which target speed?
task: sweep
