"""Carries a trained drafter to another target."""
