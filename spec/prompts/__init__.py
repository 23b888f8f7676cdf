"""Prompts, from files, messages or token ids."""
