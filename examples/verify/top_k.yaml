_target_: top_k_rule.TopK
options:
  k: 3
