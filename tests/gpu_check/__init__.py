"""One offline command that checks, times and tunes the CUDA path. docs/gpu-check.md describes it."""
