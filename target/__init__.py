"""The model being accelerated: checkpoints, architectures and kernels."""
