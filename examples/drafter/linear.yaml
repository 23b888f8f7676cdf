_target_: linear_drafter.Linear
options:
  path: linear.safetensors
