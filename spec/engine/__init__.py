"""The loop that schedules, verifies and commits, with its requests and its paged KV cache."""
