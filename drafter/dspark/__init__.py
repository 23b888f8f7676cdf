"""The DSpark block drafter, and DFlash, which is its backbone alone."""
