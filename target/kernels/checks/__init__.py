"""Holds every back end to the reference kernels. `operations.py` has the one table that drives it all."""
