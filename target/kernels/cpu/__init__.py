"""Tuned CPU kernels, in C."""
