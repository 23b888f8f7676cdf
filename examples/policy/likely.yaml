_target_: learning_policy.Likely
