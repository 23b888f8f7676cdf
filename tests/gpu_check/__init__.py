"""What a clone adds to the GPU check: the golden cases, the counts, and the pack for an offline machine."""
