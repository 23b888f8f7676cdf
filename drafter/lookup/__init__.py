"""Drafts with no weights, copied from text that has been seen."""
