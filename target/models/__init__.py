"""Architectures, written in kernel operations."""
