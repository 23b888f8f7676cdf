"""Several processes that run one target together, on torch.distributed."""
