"""The parts of task=selftest."""
