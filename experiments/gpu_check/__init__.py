"""The GPU check, which checks, times and tunes the CUDA path."""
