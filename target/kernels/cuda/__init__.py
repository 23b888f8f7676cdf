"""Triton kernels for NVIDIA cards. Triton reads TRITON_INTERPRET when it is imported, so import these late."""
