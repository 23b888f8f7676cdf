"""Policies, which decide how many drafts the target verifies."""
