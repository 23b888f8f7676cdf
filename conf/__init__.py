"""Hydra configuration. spec/config.py holds its schema and defaults."""
