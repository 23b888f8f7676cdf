# @package _global_
# The main job's curve, measured on real targets of many speeds.
task: speeds
