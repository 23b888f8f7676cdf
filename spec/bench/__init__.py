"""Paired timing against the baseline, and its figures."""
