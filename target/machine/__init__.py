"""The hardware at hand, its limits, and where weights may lie."""
