"""Triton kernels for NVIDIA GPUs. Triton reads TRITON_INTERPRET when it is imported, so import these late."""
