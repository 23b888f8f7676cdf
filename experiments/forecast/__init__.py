"""Forecasts of the speedup, from sizes alone."""
