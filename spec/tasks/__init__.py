"""One module for each `task=NAME` that needs only the loop."""
