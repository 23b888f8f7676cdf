"""Experiments on the loop: sweeps, forecasts, replays, ablations and training."""
