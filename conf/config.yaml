defaults:
  - schema
  - target: glm_standin
  - drafter: dspark
  - policy: null
  - verify: match
  - hardware: local
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run writes to `out` and nowhere else.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
