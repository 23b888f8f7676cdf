"""Routed experts that stay on disk, and are read through a cache."""
