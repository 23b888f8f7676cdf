"""One table of this engine's speeds, beside its peers and the machine's limits. See docs/speeds.md."""
