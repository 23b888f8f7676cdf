"""The drafters, which guess the target's next tokens."""
