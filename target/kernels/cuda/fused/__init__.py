"""A GPU's kernels for the operations of target/kernels/fusions.py, their launches, and their guard."""
