"""Questions asked of the loop."""
