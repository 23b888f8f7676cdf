_target_: learning_drafter.Recycling
